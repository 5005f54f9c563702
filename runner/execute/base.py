"""What every executor provides."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

from rowmill.backends.configure import configure_execution, find_machine
from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.torch.verdicts import cuda_verdict
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute.child import Started
from rowmill.runner.execute.keeper import Kept, WarmPool, loading_key
from rowmill.runner.execute.replica import Load
from rowmill.runner.execute.supervisor import Process, Report, Supervisor
from rowmill.schemas.job import DTYPE_BYTES, Dtype, Job

# A replica computes groups. A worker takes shards from storage to storage, and has a replica of its own.
Role = Literal["replica", "worker"]
Value = TypeVar("Value")


class Executor:
    # With one replica and fewer input rows than this, the parent is the worker, which spares starting a process.
    min_rows_for_workers: ClassVar[float] = 0
    # With larger pages of input the parent is the worker too, so that one process holds them and not each.
    max_page_bytes: ClassVar[float] = math.inf

    def __init__(self, job: Job) -> None:
        self.job = job
        self.warm_pool: WarmPool | None = None
        self._supervisor: Supervisor | None = None
        # What the model takes of this machine's memory. None: it may take all that a device has.
        self._model_bytes: int | None = None

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What an earlier job with this keeper has made under the same key."""
        return self.warm_pool.remember(key, make) if self.warm_pool else make()

    def machine(self, job: Job) -> Machine:
        """What a replica has."""
        return self.remember(
            ("machine", job.hardware.backend, job.hardware.accelerator), partial(find_machine, job.hardware)
        )

    def execution(self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool) -> ExecutionConfig:
        self._model_bytes = 2 * facts.parameters * DTYPE_BYTES[dtype] if machine.accelerator == "cpu" else None
        return configure_execution(job, facts, dtype, machine, images, self.self_test)

    def self_test(self, *arguments: Any) -> Any:
        return self.remember(("self-test", repr(arguments)), partial(self.with_devices_free, self.test_gpu, *arguments))

    def test_gpu(self, *arguments: Any) -> Any:
        return cuda_verdict(*arguments)

    def with_devices_free(self, call: Callable[..., Value], *arguments: Any) -> Value:
        if self.warm_pool:
            self.warm_pool.close()
        return call(*arguments)

    def near_storage(self, shared: bool, call: Callable[[], Value]) -> Value:
        """For a call that reads much and returns little. `shared`: whether other machines can make it."""
        return call()

    def role_for(self, rows: int, replicas: int) -> Role:
        """Of the processes that the parent starts."""
        if self.warm_pool and self.warm_pool.role and replicas == 1:
            return self.warm_pool.role
        return "worker" if replicas > 1 or rows >= self.min_rows_for_workers else "replica"

    def warm_up(self, rows: int) -> None:
        """Start what can be started before the model is known."""

    def load(self, sources: ModelSources, execution: ExecutionConfig) -> Load:
        """How a replica gets the model."""
        return Load(self.remember(("weights", sources.identity), partial(sources.fetch, tensors=True)), execution, 0)

    def start(self, role: Role, execution: ExecutionConfig, report: Report) -> Process:
        raise NotImplementedError

    def engage(self, role: Role, execution: ExecutionConfig, key: str | None, replica: int, report: Report) -> Process:
        """A kept process that has loaded this `key`, or else a new one."""
        if self.warm_pool is None:
            return self.start(role, execution, report)
        if kept := self.warm_pool.take(role, replica, key, report):
            report(kept, Started())
            return kept
        self.warm_pool.make_room(role, key, self._model_bytes and self._model_bytes * len(execution.devices))
        start = partial(self.start, role, execution)
        return Kept(role, replica, key, start, report) if key else start(report)

    def release(self, process: Process) -> None:
        """For one that has nothing left to do."""
        self.warm_pool.rest(process) if self.warm_pool and isinstance(process, Kept) else process.stop()

    def run(
        self, sources: ModelSources, execution: ExecutionConfig, groups: Iterator[RequestGroup]
    ) -> Iterator[EngineOutput]:
        """Has the route's replicas compute groups that are made in this process."""
        key = loading_key(self.job, sources, execution)
        return self.supervise(replace(self.load(sources, execution), key=key), groups, range(len(execution.devices)))

    def supervise(self, load: Load, groups: Iterator[RequestGroup], replicas: Sequence[int]) -> Iterator[EngineOutput]:
        engage = partial(self.engage, "replica", load.execution, load.key)
        self._supervisor = Supervisor(self.job, load, engage, self.release if self.warm_pool else None)
        return self._supervisor.run(groups, replicas)

    @property
    def replicas_used(self) -> int:
        """By `run`."""
        return len(self._supervisor.busy) if self._supervisor else 0

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
