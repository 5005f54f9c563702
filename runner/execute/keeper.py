"""Keeps loaded models, and what was learnt of them, from one job to the next."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from rowmill.backends.devices import host_memory
from rowmill.backends.model.families import DECODING
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.child import Died
from rowmill.runner.execute.supervisor import Process, Report
from rowmill.schemas.digests import digest
from rowmill.schemas.job import Job
from rowmill.schemas.tasks import TaskSettings

Value = TypeVar("Value")
_MAX_REMEMBERED = 64
# Other models stay loaded only while all of them together take at most so much of the memory.
_MAX_SHARE = 0.6


def loading_key(job: Job, sources: ModelSources, execution: ExecutionConfig) -> str | None:
    """Equal for jobs that one loaded replica can serve. None: it serves no other."""
    if execution.codebooks is not None:
        return None
    switches = execution.task.kind in DECODING and not execution.server
    task = TaskSettings() if switches else execution.task
    # `samples` only says what to compile ahead: any replica can draw.
    loaded = replace(execution, task=task, devices=execution.devices[:1], samples=False)
    return digest(sources.identity, job.hardware.executor, repr(loaded))


class Kept:
    """A process that outlives its job. Its messages go to whoever has it now."""

    def __init__(self, role: str, replica: int, key: str, start: Callable[[Report], Process], report: Report) -> None:
        self.role, self.replica, self.key = role, replica, key
        self.report: Report | None = report
        self.is_alive = True
        self._process = start(self._relay)

    def send(self, message: Any) -> None:
        self._process.send(message)

    def stop(self) -> None:
        self._process.stop()

    def _relay(self, _: Process, message: Any) -> None:
        self.is_alive &= not isinstance(message, Died)
        if report := self.report:
            report(self, message)


class WarmPool:
    def __init__(self) -> None:
        self._resting: list[Kept] = []
        self._remembered: OrderedDict[Hashable, Any] = OrderedDict()

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._remembered:
            self._remembered[key] = make()
        self._remembered.move_to_end(key)
        if len(self._remembered) > _MAX_REMEMBERED:
            self._remembered.popitem(last=False)
        return self._remembered[key]

    @property
    def role(self) -> Any:
        """Of the process that was used last, or None."""
        return self._resting[-1].role if self._resting else None

    def take(self, role: str, replica: int, key: str | None, report: Report) -> Kept | None:
        for kept in self._resting:
            if (kept.role, kept.replica, kept.key) == (role, replica, key) and kept.is_alive:
                self._resting.remove(kept)
                kept.report = report
                return kept
        return None

    def rest(self, kept: Kept) -> None:
        kept.report = None
        self._resting.append(kept)

    def make_room(self, role: str, key: str | None, needed_bytes: int | None) -> None:
        """Ends the replicas of other models, oldest first. All of them, unless the new one's size in this machine's
        memory is given: a GPU's cache takes whatever is free."""
        for kept in [each for each in self._resting if (each.role, each.key) != (role, key) or not each.is_alive]:
            if needed_bytes is None or not kept.is_alive or not _has_room(needed_bytes):
                self._resting.remove(kept)
                kept.stop()

    def close(self) -> None:
        """What it remembers stays."""
        while self._resting:
            self._resting.pop().stop()


def _has_room(needed_bytes: int) -> bool:
    used = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            used += process.memory_info().rss
    return used + needed_bytes <= _MAX_SHARE * host_memory() and needed_bytes <= psutil.virtual_memory().available
