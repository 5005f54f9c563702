"""Support for `Bundle` requests on any back end."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from rowmill.backends.types.execution import Backend, DecoderBackend, ExecutionConfig
from rowmill.backends.types.requests import Bundle, GenerateRequest, Request, RequestGroup
from rowmill.backends.types.results import Bundled, EngineOutput, Failure, Result, usage_of


@dataclass
class _OpenBundle:
    key: str
    size: int
    results: dict[str, Result] = field(default_factory=dict)


def unbundle(request: Request) -> list[Request]:
    return list(request.requests) if isinstance(request, Bundle) else [request]


class BundlingBackend:
    """Passes a bundle's requests to the inner back end one by one, and gathers their results."""

    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        # (group id, the key that the inner back end sees) -> (the bundle, the request's original key)
        self._open: dict[tuple[int, str], tuple[_OpenBundle, str]] = {}

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        for output in self._inner.run(map(self._unpack, groups)):
            if self._open:
                gathered = ((group, self._gather(group, result)) for group, result in output.results)
                output.results = [(group, result) for group, result in gathered if result]
            yield output

    def switch_task(self, execution: ExecutionConfig) -> None:
        cast(DecoderBackend, self._inner).switch_task(execution)

    def _unpack(self, group: RequestGroup) -> RequestGroup:
        requests: list[Request] = []
        for bundle in group.requests:
            if not isinstance(bundle, Bundle):
                requests.append(bundle)
                continue
            keys = [key for request in bundle.requests for key in request.keys]
            open_bundle = _OpenBundle(bundle.key, len(keys))
            # Two bundles may hold the same request.
            self._open |= {(group.id, bundle.key + key): (open_bundle, key) for key in keys}
            requests += [_with_prefix(request, bundle.key) for request in bundle.requests]
        return RequestGroup(group.id, requests)

    def _gather(self, group: int, result: Result) -> Result | None:
        open_bundle, key = self._open.pop((group, result.key))
        open_bundle.results[key] = result
        if len(open_bundle.results) < open_bundle.size:
            return None
        failures = [member for _, member in sorted(open_bundle.results.items()) if isinstance(member, Failure)]
        bundled = Bundled(open_bundle.key, open_bundle.results)
        return replace(failures[0], key=bundled.key, usage=usage_of(bundled)) if failures else bundled


def _with_prefix(request: Any, prefix: str) -> Request:
    if isinstance(request, GenerateRequest):
        return replace(request, samples=tuple(replace(sample, key=prefix + sample.key) for sample in request.samples))
    return replace(request, key=prefix + request.key)
