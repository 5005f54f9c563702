"""Has the parts that a plan lacks computed: by a pool of workers, or else by one worker in this process."""

import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from loguru import logger

from rowmill.backends.types.funds import Statement
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.messages import (
    Assign,
    Died,
    Finished,
    Load,
    PartPublished,
    ProgressUpdate,
    ShardLease,
    Stop,
    Unreachable,
    WantModel,
    WantShard,
)
from rowmill.runner.execute.pool import WorkerHandle, keeps_failing, loading_key
from rowmill.runner.execute.progress import Progress
from rowmill.runner.execute.worker import LAST_WRITES_SECONDS, Worker
from rowmill.runner.inputs.listing import InputFile
from rowmill.runner.inputs.splits import InputSplit
from rowmill.runner.plan.scanning import ScannedInput
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import redact

# A worker that has stopped altogether is replaced after this, or hardware.worker_timeout if that is longer.
MIN_SILENCE_SECONDS = 60.0
# Beyond one for each worker, with no part published between them.
_MAX_LOSSES_IN_A_ROW = 3
# For a cluster to find room for the first worker.
_PLACEMENT_SECONDS = 3600.0


def compute_parts(
    executor: Executor, source: ScannedInput, assignment: Assignment, wanted: Sequence[int], progress: Progress
) -> int:
    """Compute and publish the `wanted` parts. Returns how many replicas were given work."""
    plan, replicas = assignment.plan, len(assignment.execution.devices)

    def splits() -> Iterator[InputSplit]:
        return source.files.splits(source.scan, plan.rows_per_part, [i for i in wanted if i not in progress.parts])

    @cache
    def load() -> Load:
        """The model is fetched once for all workers, and only if a row needs it."""
        progress.announce_loading()
        return executor.load(assignment.builder.sources, assignment.execution)

    rows = sum(map(plan.rows_of, wanted)) // plan.results_per_row
    # At level `batch` several replicas can share a shard, if it is prepared in one place.
    divides = len(wanted) >= replicas and source.scan.page_bytes <= executor.max_page_bytes
    sample = source.files.first_file if executor.role_for(rows, replicas) == "worker" and divides else None
    if sample and not source.files.is_downloaded:
        try:
            ShardScheduler(executor, assignment, load, progress).run(splits(), len(wanted), sample)
            return len(executor.replicas_used)
        except _UnreachableError as error:
            logger.warning("This process reads and writes all rows, since the workers cannot: {}", error)
            progress.done = sum(map(plan.rows_of, progress.parts))
    leases = map(ShardLease, splits())
    Worker(assignment, lambda _: next(leases, None), progress.update).run(lambda groups: executor.run(load(), groups))
    return len(executor.replicas_used)


class _UnreachableError(Exception):
    """The workers cannot take the shards from storage to storage."""


@dataclass
class _WorkerState:
    has_asked: bool = False
    held: dict[int, InputSplit] = field(default_factory=dict)
    # Rows that the worker has counted as done, and that are in no part yet.
    unpublished: int = 0


class ShardScheduler:
    """Leases shards to worker processes, and leases those of a lost worker again."""

    def __init__(
        self, executor: Executor, assignment: Assignment, load: Callable[[], Load], progress: Progress
    ) -> None:
        self._assignment, self._load, self._progress, self._used = assignment, load, progress, executor.replicas_used
        key = loading_key(executor.job, assignment.builder.sources, assignment.execution)
        self._pool = executor.pool("worker", assignment.execution, key)
        self._funds = executor.funds
        self._workers: dict[WorkerHandle, _WorkerState] = {}
        self._lost: deque[InputSplit] = deque()
        self._losses_in_a_row = 0

    def run(self, splits: Iterator[InputSplit], count: int, sample: InputFile) -> None:
        """Return when all `count` splits are published. A worker first checks that it sees the output and `sample`."""
        try:
            self._payload = pickle.dumps((self._assignment, sample))
        except Exception as error:
            raise _UnreachableError(f"the job cannot be sent to them ({type(error).__name__})") from None
        self._splits, self._fresh = splits, count
        try:
            for replica in range(len(self._assignment.execution.devices)):
                self._begin(self._pool.add(replica))
            while self._fresh or self._lost or any(state.has_asked for state in self._workers.values()):
                if received := self._pool.receive(self._timeout_of):
                    self._handle(*received)
        finally:
            with closing(self._pool):
                self._let_workers_save()

    def _begin(self, handle: WorkerHandle) -> None:
        self._workers[handle] = _WorkerState()
        handle.send(Assign(handle.replica, self._payload))

    def _handle(self, handle: WorkerHandle, message: Any) -> None:
        state = self._workers[handle]
        match message:
            case WantShard(urgent):
                handle.send(self._lease(state, urgent))
            case WantModel():
                handle.send(self._load())
            case Statement():
                handle.send(self._funds(message._replace(replica=handle.replica)))
            case ProgressUpdate():
                self._progress.update(message)
                state.unpublished += message.settled + message.computed
                self._used.update([] if message.counters is None else [handle.replica])
            case PartPublished(index):
                self._progress.update(message)
                del state.held[index]
                state.unpublished -= self._assignment.plan.rows_of(index)
                self._losses_in_a_row = 0
            case Finished():
                del self._workers[handle]
                self._pool.release(handle)
            case Died():
                self._funds(Statement(is_gone=True, replica=handle.replica))
                del self._workers[handle]
                self._lost += state.held.values()
                self._progress.done -= state.unpublished
                self._progress.counters["workers_lost"] += 1
                self._losses_in_a_row += 1
                if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW + len(self._assignment.execution.devices):
                    raise keeps_failing(message)
                self._begin(self._pool.replace(handle, message))
            case Unreachable(why):
                raise _UnreachableError(redact(self._pool.job, why))

    def _lease(self, state: _WorkerState, urgent: bool) -> ShardLease | None:
        """One shard is kept for each worker that has yet to ask. Only while all can have one is any leased ahead."""
        others = [other for handle, other in self._workers.items() if other is not state and handle.started]
        kept = sum(not other.has_asked or not urgent for other in others) if state.has_asked else 0
        state.has_asked = True
        if self._fresh + len(self._lost) <= kept:
            return None
        lease = ShardLease(self._lost.popleft(), again=True) if self._lost else ShardLease(next(self._splits))
        self._fresh -= not lease.again
        state.held[lease.split.index] = lease.split
        return lease

    def _timeout_of(self, handle: WorkerHandle) -> float:
        if handle.started:
            return max(self._pool.job.hardware.worker_timeout, MIN_SILENCE_SECONDS)
        return math.inf if any(other.started for other in self._workers) else _PLACEMENT_SECONDS

    def _let_workers_save(self) -> None:
        """Give the workers that hold shards the time to save their finished rows."""
        for handle in self._pool.handles:
            handle.send(Stop())
        deadline = time.monotonic() + LAST_WRITES_SECONDS + 1
        while any(self._workers[handle].held for handle in self._pool.handles) and time.monotonic() < deadline:
            with suppress(RowmillError):
                match self._pool.receive(lambda _: math.inf):
                    case (handle, Finished()):
                        self._pool.stop(handle)
                    case (handle, PartPublished() | ProgressUpdate() as message):
                        self._handle(handle, message)
