"""Hands the places of shards to workers, wherever they run, and replaces those that die or hang."""

import math
import pickle
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

from loguru import logger

from rowmill.runner.execute import orders
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.child import Died, Log, Refusal, Started
from rowmill.runner.execute.events import Published, ShardLease, Tally
from rowmill.runner.execute.flow import LAST_WRITES_SECONDS
from rowmill.runner.execute.keeper import loading_key
from rowmill.runner.execute.progress import Progress
from rowmill.runner.execute.replica import Load
from rowmill.runner.execute.supervisor import TICK_SECONDS, Process
from rowmill.runner.inputs.listing import InputFile
from rowmill.runner.inputs.splits import InputSplit
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import redact

# A worker that has stopped altogether is replaced after this, or hardware.worker_timeout if that is longer.
MIN_SILENCE_SECONDS = 60.0
# Beyond one for each worker, with no part published between them.
_MAX_LOSSES_IN_A_ROW = 3
# For a cluster to find room for the first worker.
_PLACEMENT_SECONDS = 3600.0


class UnreachableError(Exception):
    """The workers cannot take the shards from storage to storage."""


@dataclass(eq=False)
class _Post:
    """A worker, and what is known of it."""

    process: Process
    replica: int
    heard: float = field(default_factory=time.monotonic)
    started: bool = False
    has_asked: bool = False
    held: dict[int, InputSplit] = field(default_factory=dict)
    # Rows that it has counted as done, and that are in no part yet.
    unpublished: int = 0


class Dispatcher:
    def __init__(self, executor: Executor, assignment: Assignment, meter: Progress) -> None:
        self._executor, self._assignment, self._meter = executor, assignment, meter
        self._inbox: SimpleQueue[tuple[Process, Any]] = SimpleQueue()
        self._posts: dict[Process, _Post] = {}
        self._lost: deque[InputSplit] = deque()
        self._losses_in_a_row = 0
        self._key = loading_key(executor.job, assignment.preparer.sources, assignment.execution)
        # The replicas that have loaded the model.
        self.busy: set[int] = set()

    def run(self, splits: Iterator[InputSplit], count: int, sample: InputFile) -> None:
        """Until all `count` are published. A worker first checks that it sees the output folder, and `sample`."""
        try:
            self._payload = pickle.dumps((self._assignment, sample))
        except Exception as error:
            raise UnreachableError(f"the job cannot be sent to them ({type(error).__name__})") from None
        self._places, self._fresh = splits, count
        try:
            for replica in range(len(self._assignment.execution.devices)):
                self._open_post(replica)
            while self._fresh or self._lost or any(post.has_asked for post in self._posts.values()):
                if found := self._receive(TICK_SECONDS):
                    self._handle(*found)
                self._replace_silent()
        finally:
            self._stop_all()

    @cached_property
    def _load(self) -> Load:
        """Fetched once for all workers, and only if a row needs it."""
        self._meter.announce_loading()
        return replace(
            self._executor.load(self._assignment.preparer.sources, self._assignment.execution), key=self._key
        )

    def _open_post(self, replica: int) -> None:
        process = self._executor.engage(
            "worker", self._assignment.execution, self._key, replica, lambda *sent: self._inbox.put(sent)
        )
        self._posts[process] = _Post(process, replica)
        process.send(orders.Assign(replica, self._payload))

    def _receive(self, seconds: float) -> tuple[_Post, Any] | None:
        with suppress(Empty):
            sender, message = self._inbox.get(timeout=seconds)
            if post := self._posts.get(sender):
                post.heard = time.monotonic()
                return post, message
        return None

    def _handle(self, post: _Post, message: Any) -> None:
        match message:
            case Started():
                post.started = True
            case orders.WantShard(urgent):
                post.process.send(self._grant(post, urgent))
            case orders.WantModel():
                post.process.send(self._load)
            case Tally():
                self._meter.count(message)
                post.unpublished += message.settled + message.computed
                self.busy |= set() if message.counters is None else {post.replica}
            case Published(index):
                self._meter.published(message)
                del post.held[index]
                post.unpublished -= self._assignment.plan.rows_of(index)
                self._losses_in_a_row = 0
            case Log(level, text):
                logger.log(level, "{}", redact(self._executor.job, text))
            case orders.Finished():
                self._executor.release(self._posts.pop(post.process).process)
            case Died(how):
                self._replace(post, how)
            case Refusal(error):
                self._dismiss(post)
                raise error
            case orders.Unreachable(why):
                raise UnreachableError(redact(self._executor.job, why))

    def _grant(self, post: _Post, urgent: bool) -> ShardLease | None:
        """One shard is kept for each worker that has yet to ask. Only while all can have one is any given ahead."""
        others = [other for other in self._posts.values() if other is not post and other.started]
        kept = sum(not other.has_asked or not urgent for other in others) if post.has_asked else 0
        post.has_asked = True
        if self._fresh + len(self._lost) <= kept:
            return None
        grant = ShardLease(self._lost.popleft(), again=True) if self._lost else ShardLease(next(self._places))
        self._fresh -= not grant.again
        post.held[grant.split.index] = grant.split
        return grant

    def _replace_silent(self) -> None:
        # A message that waits in the inbox may be the very sign of life.
        for post in list(self._posts.values()) if self._inbox.empty() else ():
            limit = max(self._executor.job.hardware.worker_timeout, MIN_SILENCE_SECONDS)
            if not post.started:
                limit = math.inf if any(other.started for other in self._posts.values()) else _PLACEMENT_SECONDS
            if time.monotonic() - post.heard > limit:
                self._replace(post, f"gave no sign of life for {limit:g} seconds")

    def _replace(self, post: _Post, how: str) -> None:
        self._dismiss(post)
        self._lost += post.held.values()
        self._meter.take_back(post.unpublished)
        self._meter.counters["workers_lost"] += 1
        self._losses_in_a_row += 1
        how = redact(self._executor.job, how)
        if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW + len(self._assignment.execution.devices):
            raise RunError(
                f"Workers keep failing; the last {how}. Finished work is kept, and the same command resumes. "
                "If memory ran out, lower hardware.data_parallel; --verbose shows more."
            )
        logger.warning("Worker {} {}; another takes over", post.replica, how)
        self._open_post(post.replica)

    def _dismiss(self, post: _Post) -> None:
        del self._posts[post.process]
        post.process.stop()

    def _stop_all(self) -> None:
        """Those that hold shards get the time to save their finished rows."""
        try:
            for post in self._posts.values():
                post.process.send(orders.Stop())
            deadline = time.monotonic() + LAST_WRITES_SECONDS + 1
            while any(post.held for post in self._posts.values()) and time.monotonic() < deadline:
                match found := self._receive(TICK_SECONDS):
                    case (post, orders.Finished() | Died() | Refusal()):
                        self._dismiss(post)
                    case (_, Published() | Tally() | Log()):
                        self._handle(*found)
        finally:
            for post in list(self._posts.values()):
                self._dismiss(post)
