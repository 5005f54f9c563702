"""Deals groups out to replicas, wherever they run, and replaces those that die or hang."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from loguru import logger

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute.child import Died, Log, Refusal, Started
from rowmill.runner.execute.ledger import RetryQueue, WorkItem
from rowmill.runner.execute.replica import Idle, Load, Located, Pull
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import Environment

# Loading includes a download on a cluster, and a wait for the cluster to grow.
_LOADING_SECONDS = 3600.0
TICK_SECONDS, _RESTING_SECONDS = 0.5, 5.0


class Process(Protocol):
    def send(self, message: Any) -> None:
        """Never blocks, and never fails: a lost process is reported as `Died`."""

    def stop(self) -> None: ...


Report = Callable[[Process, Any], None]


@dataclass(eq=False)
class _Post:
    """A replica, and what is known of it."""

    process: Process
    replica: int
    heard: float = field(default_factory=time.monotonic)
    started: bool = False
    loaded: bool = False
    idle: bool = False
    # It has run out of memory, and may make smaller batches since.
    degraded: bool = False
    environment: Environment | None = None
    # Kept for it while it loads, so that the first to load cannot take all.
    promised: WorkItem | None = None
    held: dict[int, WorkItem] = field(default_factory=dict)


class Supervisor:
    def __init__(
        self, job: Job, load: Load, start: Callable[[int, Report], Process], keep: Callable[[Process], None] | None
    ) -> None:
        """`keep` is handed the replicas that have finished their work."""
        self._job, self._load, self._start, self._keep = job, load, start, keep
        self._inbox: SimpleQueue[tuple[Process, Any]] = SimpleQueue()
        self._posts: dict[Process, _Post] = {}
        self._numbers = count()
        # The replicas that were given work.
        self.busy: set[int] = set()

    def run(self, groups: Iterator[RequestGroup], replicas: Sequence[int]) -> Iterator[EngineOutput]:
        """Gives each key one result. Reports begin when a replica has loaded, and go on while nothing happens.

        A group is taken only when a replica has room for it, so that none is kept from another supervisor's.
        """
        self._ledger = ledger = RetryQueue(groups, whole_groups=self._load.execution.level == "batch")
        ledger.fill(len(replicas))
        for replica in replicas[: len(ledger.fresh)]:
            self._open_post(replica).promised = ledger.fresh.popleft()
        while True:
            self._employ_idle()
            if not (ledger.suspect or any(post.held or post.promised for post in self._posts.values())):
                ledger.fill(1)
                if not ledger.fresh:
                    return self._hand_over()
            progress = None
            with suppress(Empty):
                sender, message = self._inbox.get(timeout=TICK_SECONDS)
                if post := self._posts.get(sender):
                    progress = self._handle(post, message)
            if progress or self.busy:
                yield progress or EngineOutput()
            yield from self._replace_silent()

    def _hand_over(self) -> None:
        """A replica says that it is idle just after its last result."""
        with suppress(Empty):
            while self._keep and any(post.loaded and not post.idle for post in self._posts.values()):
                sender, message = self._inbox.get(timeout=_RESTING_SECONDS)
                if post := self._posts.get(sender):
                    self._handle(post, message)
        for post in [post for post in self._posts.values() if post.idle and not post.degraded]:
            if self._keep:
                self._keep(self._posts.pop(post.process).process)

    def close(self) -> None:
        while self._posts:
            self._posts.popitem()[0].stop()

    def _open_post(self, replica: int) -> _Post:
        process = self._start(replica, lambda sender, message: self._inbox.put((sender, message)))
        post = self._posts[process] = _Post(process, replica)
        process.send(replace(self._load, replica=replica))
        return post

    def _handle(self, post: _Post, message: Any) -> EngineOutput | None:
        post.heard = time.monotonic()
        match message:
            case Started():
                post.started = True
            case Located(environment):
                post.environment = environment
            case Idle():
                post.loaded = post.idle = True
                return EngineOutput()
            case Pull():
                if has_room := not any(t.losses for t in (*self._ledger.suspect, *post.held.values())):
                    self._ledger.fill(1)
                if has_room and self._ledger.fresh:
                    self._give(post, self._ledger.fresh.popleft())
                else:
                    post.process.send(None)
                    post.heard = time.monotonic()
            case Log(level, text):
                logger.log(level, "{}", redact(self._job, text))
            case Refusal(error):
                raise error
            case Died():
                return self._replace(post, message)
            case EngineOutput():
                post.degraded |= bool(message.degraded)
                return replace(self._ledger.settle(post.held, message), environment=post.environment)
        return None

    def _employ_idle(self) -> None:
        ledger = self._ledger
        for post in [post for post in self._posts.values() if post.idle]:
            # A replica that the cluster has found no place for cannot keep its promise.
            waiting = [
                other
                for other in (post, *self._posts.values())
                if other.promised and (other is post or not other.started)
            ]
            ledger.fill(0 if post.promised or ledger.suspect else 1)
            if post.promised or (waiting and not ledger.suspect and not ledger.fresh):
                ticket, waiting[0].promised = waiting[0].promised, None
            else:
                ticket = next((queue.popleft() for queue in (ledger.suspect, ledger.fresh) if queue), None)
            if ticket:
                self._give(post, ticket)

    def _give(self, post: _Post, ticket: WorkItem) -> None:
        number = next(self._numbers)
        post.held[number], post.idle, post.heard = ticket, False, time.monotonic()
        post.process.send(RequestGroup(number, ticket.requests))
        self.busy.add(post.replica)

    def _replace_silent(self) -> Iterator[EngineOutput]:
        timeout = self._job.hardware.worker_timeout
        # A message that waits in the inbox may be the very sign of life.
        for post in list(self._posts.values()) if self._inbox.empty() else ():
            limit = timeout if post.loaded else max(timeout, _LOADING_SECONDS)
            unplaced = not post.started and any(other.loaded for other in self._posts.values())
            if not (post.idle or unplaced) and time.monotonic() - post.heard > limit:
                yield self._replace(post, Died(f"gave no sign of life for {limit:g} seconds", "worker_timeout"))

    def _replace(self, post: _Post, death: Died) -> EngineOutput:
        del self._posts[post.process]
        post.process.stop()
        death = replace(death, how=redact(self._job, death.how))
        lost = list(post.held.values())
        progress = EngineOutput() if post.loaded and not lost else self._ledger.lose(lost, death)
        logger.warning("Worker {} {}; another takes over", post.replica, death.how)
        if post.promised:
            self._ledger.fresh.appendleft(post.promised)
        self._open_post(post.replica)
        return progress
