"""Deals groups out to workers, wherever they run, and replaces those that die or hang."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from loguru import logger

from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.route import choose_route, find_machine
from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import Progress
from rowmill.backends.types.route import ModelFiles, Route
from rowmill.runner.executors.ledger import Ledger, Ticket
from rowmill.runner.executors.replica import Died, Idle, Load, Log, Pull, Refusal, Started
from rowmill.schemas.job import Dtype, Job, redact
from rowmill.schemas.stored import Environment

# Loading includes a download on a cluster, and a wait for the cluster to grow.
_LOADING_SECONDS = 3600.0
_TICK_SECONDS = 0.5


class Worker(Protocol):
    def send(self, message: Any) -> None:
        """Never blocks, and never fails: a lost worker is reported as `Died`."""

    def stop(self) -> None: ...


@dataclass(eq=False)
class _Post:
    """A worker, and what is known of it."""

    worker: Worker
    replica: int
    heard: float = field(default_factory=time.monotonic)
    started: bool = False
    loaded: bool = False
    idle: bool = False
    environment: Environment | None = None
    # Kept for it while it loads, so that the first to load cannot take all.
    promised: Ticket | None = None
    held: dict[int, Ticket] = field(default_factory=dict)


class Executor:
    def __init__(self, job: Job) -> None:
        self.job = job
        # How many replicas were given work.
        self.workers = 0
        self._inbox: SimpleQueue[tuple[Worker, Any]] = SimpleQueue()
        self._posts: dict[Worker, _Post] = {}
        self._numbers = count()
        self._busy: set[int] = set()

    @classmethod
    def machine(cls, job: Job) -> Machine:
        """What a worker has."""
        return find_machine(job.hardware)

    @classmethod
    def route(cls, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine) -> Route:
        return choose_route(job, facts, dtype, machine)

    def warm_up(self) -> None:
        """Start what can be started before the model is known."""

    def model_for_workers(self, sources: ModelSources) -> ModelFiles | ModelSources:
        return sources.fetch(tensors=True)

    def start(self, route: Route, report: Callable[[Worker, Any], None]) -> Worker:
        raise NotImplementedError

    def run(self, sources: ModelSources, route: Route, groups: Iterator[Group]) -> Iterator[Progress]:
        """Gives each key one result. Reports begin when a replica has loaded, and go on while nothing happens."""
        self._ledger = ledger = Ledger(groups, whole_groups=route.level == "batch")
        self._load = Load(self.model_for_workers(sources), route, 0)
        ledger.fill(len(route.devices))
        for replica in range(len(ledger.fresh)):
            self._open_post(replica).promised = ledger.fresh.popleft()
        while True:
            ledger.fill(1)  # Prepared while the workers compute.
            self._employ_idle()
            if not (ledger.fresh or ledger.suspect or any(post.held or post.promised for post in self._posts.values())):
                return
            progress = None
            with suppress(Empty):
                worker, message = self._inbox.get(timeout=_TICK_SECONDS)
                if post := self._posts.get(worker):
                    progress = self._handle(post, message)
            if progress or self._busy:
                yield progress or Progress()
            yield from self._replace_silent()

    def close(self) -> None:
        while self._posts:
            self._posts.popitem()[0].stop()

    def _open_post(self, replica: int) -> _Post:
        worker = self.start(self._load.route, lambda sender, message: self._inbox.put((sender, message)))
        post = self._posts[worker] = _Post(worker, replica)
        worker.send(replace(self._load, replica=replica))
        return post

    def _handle(self, post: _Post, message: Any) -> Progress | None:
        post.heard = time.monotonic()
        match message:
            case Started(machine):
                post.started = True
                post.environment = machine.environment(self._load.route.kernels) if machine else None
            case Idle():
                post.loaded = post.idle = True
                return Progress()
            case Pull() if self._ledger.fresh and not any(
                t.losses for t in (*self._ledger.suspect, *post.held.values())
            ):
                self._give(post, self._ledger.fresh.popleft())
            case Pull():
                post.worker.send(None)
            case Log(level, text):
                logger.log(level, "{}", redact(self.job, text))
            case Refusal(error):
                raise error
            case Died():
                return self._replace(post, message)
            case Progress():
                return replace(self._ledger.settle(post.held, message), environment=post.environment)
        return None

    def _employ_idle(self) -> None:
        ledger = self._ledger
        for post in [post for post in self._posts.values() if post.idle]:
            # A worker that the cluster has found no place for cannot keep its promise.
            waiting = [
                other
                for other in (post, *self._posts.values())
                if other.promised and (other is post or not other.started)
            ]
            ledger.fill(1)
            if post.promised or (waiting and not ledger.suspect and not ledger.fresh):
                ticket, waiting[0].promised = waiting[0].promised, None
            else:
                ticket = next((queue.popleft() for queue in (ledger.suspect, ledger.fresh) if queue), None)
            if ticket:
                self._give(post, ticket)
        ledger.fill(1)

    def _give(self, post: _Post, ticket: Ticket) -> None:
        number = next(self._numbers)
        post.held[number], post.idle, post.heard = ticket, False, time.monotonic()
        post.worker.send(Group(number, ticket.requests))
        self._busy.add(post.replica)
        self.workers = len(self._busy)

    def _replace_silent(self) -> Iterator[Progress]:
        timeout = self.job.hardware.worker_timeout
        # A message that waits in the inbox may be the very sign of life.
        for post in list(self._posts.values()) if self._inbox.empty() else ():
            limit = timeout if post.loaded else max(timeout, _LOADING_SECONDS)
            unplaced = not post.started and any(other.loaded for other in self._posts.values())
            if not (post.idle or unplaced) and time.monotonic() - post.heard > limit:
                yield self._replace(post, Died(f"gave no sign of life for {limit:g} seconds", "worker_timeout"))

    def _replace(self, post: _Post, death: Died) -> Progress:
        del self._posts[post.worker]
        post.worker.stop()
        death = replace(death, how=redact(self.job, death.how))
        lost = list(post.held.values())
        progress = Progress() if post.loaded and not lost else self._ledger.lose(lost, death)
        logger.warning("Worker {} {}; another takes over", post.replica, death.how)
        if post.promised:
            self._ledger.fresh.appendleft(post.promised)
        self._open_post(post.replica)
        return progress
