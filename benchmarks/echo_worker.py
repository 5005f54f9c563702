"""A worker whose model costs nothing: it answers each prompt with its last tokens. Run as a module."""

from collections.abc import Iterable, Iterator
from typing import Any

from rowmill.backends import registry
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput, Generation
from rowmill.runner.execute import replica


def echo(request: Any) -> list[Generation]:
    tokens = list(request.prompt[-4:])
    return [Generation(sample.key, "echo", tokens, [-0.5] * len(tokens), "length") for sample in request.samples]


class EchoBackend:
    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        for group in groups:
            yield EngineOutput([(group.id, result) for request in group.requests for result in echo(request)])


def serve(backend: Any) -> None:
    registry.import_libraries = lambda name: None
    registry.open_backend = lambda *arguments: backend()
    replica.main()


if __name__ == "__main__":
    serve(EchoBackend)
