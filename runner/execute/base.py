"""An executor knows what machine the replicas have, and starts processes there."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from rowmill.backends.configure import configure_execution, find_machine
from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.torch.verdicts import cuda_verdict
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.funds import Funds, no_funds
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutputs
from rowmill.runner.execute.messages import Load
from rowmill.runner.execute.pool import ProcessPool, Value, WarmPool, loading_key
from rowmill.runner.execute.processes import Process, Role, Send
from rowmill.runner.execute.request_scheduler import RequestScheduler
from rowmill.schemas.job import DTYPE_BYTES, Dtype, Job
from rowmill.schemas.spending import PayingShard

if TYPE_CHECKING:  # Every replica imports this module, and need not wait for Arrow.
    from rowmill.runner.output.accounts import Payer


class Executor:
    """The part of an executor that is the same locally and on Ray."""

    # With one replica and fewer input rows than this, the parent is the worker, which spares starting a process.
    min_rows_for_workers: ClassVar[float] = 0
    # With larger pages of input the parent is the worker too, so that one process holds them and not each.
    max_page_bytes: ClassVar[float] = math.inf

    def __init__(self, job: Job, warm_pool: WarmPool | None = None) -> None:
        self.job, self.warm_pool = job, warm_pool
        # The replicas that `run` has given work to.
        self.replicas_used: set[int] = set()
        # Where replicas get their money, within `paying`.
        self.funds: Funds = no_funds
        self._pools: list[ProcessPool] = []
        # What the model takes of this machine's memory. None: it may take all that a device has.
        self._model_bytes: int | None = None

    @cached_property
    def payer(self) -> "Payer":
        """A run sets its own."""
        from rowmill.runner.output.accounts import Payer

        return Payer.of(self.job, is_sample=True)

    @contextmanager
    def paying(self, shard: PayingShard | None = None) -> Iterator[Funds]:
        """Open an account for the job's requests, if its server has a price."""
        if not (self.job.hardware.server and self.job.hardware.server.price):
            yield no_funds
            return
        with self.payer.account(self.job, shard) as self.funds:
            yield self.funds

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What an earlier job with this warm pool has made under the same key, or else `make()`."""
        return self.warm_pool.remember(key, make) if self.warm_pool else make()

    def machine(self, job: Job) -> Machine:
        """The cores and devices that a replica has."""
        key = "machine", job.hardware.backend, job.hardware.accelerator
        return self.remember(key, partial(find_machine, job.hardware))

    def configure(self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool) -> ExecutionConfig:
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
        """Make a call that reads much and returns little. `shared` says whether other machines see its files."""
        return call()

    def role_for(self, rows: int, replicas: int) -> Role:
        """The role of the processes that the parent starts."""
        if self.warm_pool and self.warm_pool.resting and replicas == 1:
            return self.warm_pool.resting[-1].role
        return "worker" if replicas > 1 or rows >= self.min_rows_for_workers else "replica"

    def warm_up(self, rows: int) -> None:
        """Start what can be started before the model is known."""

    def load(self, sources: ModelSources, execution: ExecutionConfig) -> Load:
        """The message that gives a replica its model."""
        files = self.remember(("weights", sources.identity), partial(sources.fetch, tensors=True))
        return Load(files, execution, key=loading_key(self.job, sources, execution))

    def start(self, role: Role, execution: ExecutionConfig, deliver: Send) -> Process:
        """Start a process, whose messages go to `deliver`."""
        raise NotImplementedError

    def pool(self, role: Role, execution: ExecutionConfig, key: str | None) -> ProcessPool:
        """An empty pool, whose processes end with this executor unless they have been released."""
        model_bytes = self._model_bytes and self._model_bytes * len(execution.devices)
        pool = ProcessPool(self.job, role, key, partial(self.start, role, execution), self.warm_pool, model_bytes)
        self._pools.append(pool)
        return pool

    def run(self, load: Load, groups: Iterator[RequestGroup], replicas: Sequence[int] = ()) -> EngineOutputs:
        """Have these replicas, or else all, compute groups that are made in this process."""
        pool = self.pool("replica", load.execution, load.key)
        scheduler = RequestScheduler(pool, load, groups, self.replicas_used, self.funds)
        return scheduler.run(replicas or range(len(load.execution.devices)))

    def close(self) -> None:
        while self._pools:
            self._pools.pop().close()
