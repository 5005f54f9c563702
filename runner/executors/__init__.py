"""One executor per `hardware.executor`: it starts the replicas and deals groups out to them."""

from collections.abc import Callable, Iterator
from typing import Protocol

from rowmill.backends.api import Group, ModelFiles, Progress, Route
from rowmill.runner.executors.local import LocalExecutor
from rowmill.schemas.job import Hardware


class Executor(Protocol):
    # How many replicas were given work.
    workers: int

    def warm_up(self, replicas: int) -> None:
        """Start what can be started before the model is known."""

    def run(self, files: ModelFiles, route: Route, groups: Iterator[Group]) -> Iterator[Progress]:
        """The first report comes when a replica has loaded its model."""

    def close(self) -> None: ...


EXECUTORS: dict[str, Callable[[Hardware], Executor]] = {"local": LocalExecutor}
