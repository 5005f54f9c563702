"""Lets any back end take bundles: it gets their requests one by one, and the results are gathered again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from rowmill.backends.types.execution import Backend, DecoderBackend, ExecutionConfig
from rowmill.backends.types.requests import Bundle, GenerateRequest, Request, RequestGroup
from rowmill.backends.types.results import Bundled, EngineOutput, Failure, Result


@dataclass
class _Gathering:
    key: str
    size: int
    results: dict[str, Result] = field(default_factory=dict)


def unbundle(request: Request) -> list[Request]:
    return list(request.requests) if isinstance(request, Bundle) else [request]


class Bundling:
    def __init__(self, inner: Backend) -> None:
        self._inner = inner
        # By group, and by the key that the inner back end knows.
        self._open: dict[tuple[int, str], tuple[_Gathering, str]] = {}

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        for progress in self._inner.run(map(self._unpack, groups)):
            if self._open:
                gathered = ((group, self._gather(group, result)) for group, result in progress.results)
                progress.results = [(group, result) for group, result in gathered if result]
            yield progress

    def switch_task(self, execution: ExecutionConfig) -> None:
        cast(DecoderBackend, self._inner).switch_task(execution)

    def _unpack(self, group: RequestGroup) -> RequestGroup:
        requests: list[Request] = []
        for bundle in group.requests:
            if not isinstance(bundle, Bundle):
                requests.append(bundle)
                continue
            keys = [key for request in bundle.requests for key in request.keys]
            gathering = _Gathering(bundle.key, len(keys))
            # Two bundles may hold the same request.
            self._open |= {(group.id, bundle.key + key): (gathering, key) for key in keys}
            requests += [_with_prefix(request, bundle.key) for request in bundle.requests]
        return RequestGroup(group.id, requests)

    def _gather(self, group: int, result: Result) -> Result | None:
        gathering, key = self._open.pop((group, result.key))
        gathering.results[key] = result
        if len(gathering.results) < gathering.size:
            return None
        failures = [each for _, each in sorted(gathering.results.items()) if isinstance(each, Failure)]
        return replace(failures[0], key=gathering.key) if failures else Bundled(gathering.key, gathering.results)


def _with_prefix(request: Any, prefix: str) -> Request:
    if isinstance(request, GenerateRequest):
        return replace(request, samples=tuple(replace(each, key=prefix + each.key) for each in request.samples))
    return replace(request, key=prefix + request.key)
