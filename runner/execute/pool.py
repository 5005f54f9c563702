"""The process pool. It starts, watches, times out and replaces replicas and workers alike."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import psutil
from loguru import logger

from rowmill.backends.devices import host_memory
from rowmill.backends.model.families import DECODING
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.messages import Died, Log, Refusal, Started
from rowmill.runner.execute.processes import Process, Role, Send
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.tasks import TaskSettings

TICK_SECONDS = 0.5
_MAX_REMEMBERED = 64
# Other models stay loaded only while all of them together take at most so much of the memory.
_MAX_MEMORY_SHARE = 0.6

Value = TypeVar("Value")
Inbox = SimpleQueue[tuple["WorkerHandle", Any]]


class WorkerHandle:
    """A replica's or a worker's process. Its messages go to the inbox of the pool that has it now."""

    def __init__(
        self, role: Role, replica: int, key: str | None, inbox: Inbox, start: Callable[[Send], Process]
    ) -> None:
        self.role, self.replica, self.key = role, replica, key
        self.inbox: Inbox | None = inbox
        self.started, self.is_alive, self.last_contact = False, True, time.monotonic()
        self.process = start(self._deliver)

    def send(self, message: Any) -> None:
        self.last_contact = time.monotonic()
        self.process.send(message)

    def _deliver(self, message: Any) -> None:
        self.is_alive &= not isinstance(message, Died)
        if inbox := self.inbox:
            inbox.put((self, message))


class WarmPool:
    """Keeps loaded models, and what was learnt about them, from one job to the next."""

    def __init__(self) -> None:
        self.resting: list[WorkerHandle] = []
        self._remembered: OrderedDict[Hashable, Any] = OrderedDict()

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._remembered:
            self._remembered[key] = make()
        self._remembered.move_to_end(key)
        if len(self._remembered) > _MAX_REMEMBERED:
            self._remembered.popitem(last=False)
        return self._remembered[key]

    def take(self, role: Role, replica: int, key: str | None, model_bytes: int | None) -> WorkerHandle | None:
        """A resting process that has loaded `key`. Failing that, make room for a new one, and return None.

        The processes of other models end, oldest first, until `model_bytes` fit. Where that is None they all end,
        since a GPU's cache takes whatever is free.
        """
        for handle in self.resting:
            if (handle.role, handle.replica, handle.key) == (role, replica, key) and handle.is_alive:
                self.resting.remove(handle)
                return handle
        for handle in list(self.resting):
            is_in_the_way = (handle.role, handle.key) != (role, key) and not (model_bytes and _has_room(model_bytes))
            if is_in_the_way or not handle.is_alive:
                self.resting.remove(handle)
                handle.process.stop()
        return None

    def close(self) -> None:
        """End all resting processes. What the pool remembers stays."""
        while self.resting:
            self.resting.pop().process.stop()


@dataclass
class ProcessPool:
    """The processes of one role that work on one job."""

    job: Job
    role: Role
    # Equal for jobs that one loaded process can serve. With None it serves no other.
    key: str | None
    start: Callable[[Send], Process]
    warm_pool: WarmPool | None
    # What the model takes of this machine's memory, if that is known.
    model_bytes: int | None
    handles: list[WorkerHandle] = field(default_factory=list)
    _inbox: Inbox = field(default_factory=SimpleQueue)

    def add(self, replica: int) -> WorkerHandle:
        handle = self.warm_pool.take(self.role, replica, self.key, self.model_bytes) if self.warm_pool else None
        handle = handle or WorkerHandle(self.role, replica, self.key, self._inbox, self.start)
        handle.inbox = self._inbox
        self.handles.append(handle)
        return handle

    def receive(
        self, timeout_of: Callable[[WorkerHandle], float], seconds: float = TICK_SECONDS
    ) -> tuple[WorkerHandle, Any] | None:
        """The next message with its sender, or None if none comes in `seconds`. Raises the error of a Refusal.

        A process that is silent for longer than `timeout_of` it has `Died`. One that has died is out of the pool.
        """
        handle, message = self._overdue(timeout_of) or self._next_message(seconds)
        if handle is None or handle not in self.handles:
            return None
        handle.last_contact = time.monotonic()
        match message:
            case Started():
                handle.started = True
            case Log(level, text):
                logger.log(level, "{}", redact(self.job, text))
            case Refusal(error):
                self.stop(handle)
                raise error
            case Died(how, code):
                self.stop(handle)
                message = Died(redact(self.job, how), code)
        return handle, message

    def replace(self, handle: WorkerHandle, death: Died) -> WorkerHandle:
        logger.warning("Worker {} {}; another takes over", handle.replica, death.how)
        return self.add(handle.replica)

    def release(self, handle: WorkerHandle) -> None:
        """Hand a process that has nothing left to do to the warm pool, or else end it."""
        if self.warm_pool is None or self.key is None:
            return self.stop(handle)
        self.handles.remove(handle)
        handle.inbox = None
        return self.warm_pool.resting.append(handle)

    def stop(self, handle: WorkerHandle) -> None:
        self.handles.remove(handle)
        handle.process.stop()

    def close(self) -> None:
        while self.handles:
            self.stop(self.handles[-1])

    def _overdue(self, timeout_of: Callable[[WorkerHandle], float]) -> tuple[WorkerHandle, Died] | None:
        # A message that waits in the inbox may be the very sign of life.
        for handle in self.handles if self._inbox.empty() else ():
            if time.monotonic() - handle.last_contact > (limit := timeout_of(handle)):
                return handle, Died(f"gave no sign of life for {limit:g} seconds", "worker_timeout")
        return None

    def _next_message(self, seconds: float) -> tuple[WorkerHandle | None, Any]:
        with suppress(Empty):
            return self._inbox.get(timeout=seconds)
        return None, None


def loading_key(job: Job, sources: ModelSources, execution: ExecutionConfig) -> str | None:
    """A key that is equal for jobs that one loaded replica can serve. None if the replica can serve no other."""
    if execution.codebooks is not None:
        return None
    task = TaskSettings() if execution.task.kind in DECODING and not execution.server else execution.task
    # `samples` only says what to compile ahead: any replica can sample.
    loaded = replace(execution, task=task, devices=execution.devices[:1], samples=False)
    return digest(sources.identity, job.hardware.executor, repr(loaded))


def keeps_failing(death: Died) -> RunError:
    return RunError(
        f"Workers keep failing; the last {death.how}. Finished work is kept, and the same command resumes. "
        "If memory ran out, lower hardware.data_parallel or hardware.max_batch_rows; --verbose shows more."
    )


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _has_room(needed: int) -> bool:
    used = resident_bytes(psutil.Process().children(recursive=True))
    return used + needed <= _MAX_MEMORY_SHARE * host_memory() and needed <= psutil.virtual_memory().available
