"""What every executor provides."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Literal, TypeVar

from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.route import choose_route, find_machine
from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import Progress
from rowmill.backends.types.route import Route
from rowmill.runner.executors.replica import Load
from rowmill.runner.executors.supervisor import Process, Report, Supervisor
from rowmill.schemas.job import Dtype, Job

# A replica computes groups. A worker takes shards from storage to storage, and has a replica of its own.
Role = Literal["replica", "worker"]
Value = TypeVar("Value")


class Executor:
    # With one replica and fewer input rows than this, the parent is the worker, which spares starting a process.
    fewest_rows_for_workers: ClassVar[float] = 0
    # With larger pages of input the parent is the worker too, so that one process holds them and not each.
    most_page_bytes: ClassVar[float] = math.inf

    def __init__(self, job: Job) -> None:
        self.job = job
        self._supervisor: Supervisor | None = None

    @classmethod
    def machine(cls, job: Job) -> Machine:
        """What a replica has."""
        return find_machine(job.hardware)

    @classmethod
    def route(cls, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool) -> Route:
        return choose_route(job, facts, dtype, machine, images)

    def near_storage(self, shared: bool, call: Callable[[], Value]) -> Value:
        """For a call that reads much and returns little. `shared`: whether other machines can make it."""
        return call()

    def role_for(self, rows: int, replicas: int) -> Role:
        """Of the processes that the parent starts."""
        return "worker" if replicas > 1 or rows >= self.fewest_rows_for_workers else "replica"

    def warm_up(self, rows: int) -> None:
        """Start what can be started before the model is known."""

    def load(self, sources: ModelSources, route: Route) -> Load:
        """How a replica gets the model."""
        return Load(sources.fetch(tensors=True), route, 0)

    def start(self, role: Role, route: Route, report: Report) -> Process:
        raise NotImplementedError

    def run(self, sources: ModelSources, route: Route, groups: Iterator[Group]) -> Iterator[Progress]:
        """Has the route's replicas compute groups that are made in this process."""
        return self.supervise(self.load(sources, route), groups, range(len(route.devices)))

    def supervise(self, load: Load, groups: Iterator[Group], replicas: Sequence[int]) -> Iterator[Progress]:
        self._supervisor = Supervisor(self.job, load, partial(self.start, "replica", load.route))
        return self._supervisor.run(groups, replicas)

    @property
    def replicas_used(self) -> int:
        """By `run`."""
        return len(self._supervisor.busy) if self._supervisor else 0

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
