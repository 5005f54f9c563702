"""Runs rows of several turns. Each advances by itself, and its caller sees only its last result."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.types.results import EngineOutput, EngineOutputs
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.tasks.base import Task, Turns
from rowmill.schemas.stored import Environment

# Gives each key of some request groups one result.
Compute = Callable[[Iterator[RequestGroup]], EngineOutputs]
# Given a row's turns and the id of its group: the turns to play in their place.
Wrap = Callable[[Turns, int], Turns]

# Each row under way may hold a process. A batch of more rows raises the limit.
MAX_OPEN_ROWS = 256
_WAIT_SECONDS = 0.02


def with_turns(compute: Compute, task: Task, execution: ExecutionConfig, wrap: Wrap | None = None) -> Compute:
    """`compute`, with each request played to its end if the task's rows take several turns. `wrap` sees each row."""
    return (lambda groups: TurnScheduler(task, execution, groups, wrap).run(compute)) if task.has_turns else compute


@dataclass(eq=False)
class _Row:
    """One sample under way."""

    group: int
    turns: Turns
    # The open rows whose requests go to the model together, this one among them.
    cohort: list["_Row"] = field(repr=False)
    # What it asks of the model next, until that is sent.
    request: Request | None = None


class TurnScheduler:
    """Sends each row's next request as soon as it has one, and starts new rows while the batch has room.

    At level `batch` a row's bits depend on its neighbours, so the rows of a group go in lockstep.
    """

    def __init__(
        self, task: Task, execution: ExecutionConfig, groups: Iterator[RequestGroup], wrap: Wrap | None = None
    ) -> None:
        self._wrap = wrap or (lambda turns, _: turns)
        self._task, self._groups, self._is_lockstep = task, groups, BatchPolicy(execution).is_fixed
        self._batch_rows = execution.limits.max_batch_rows * len(execution.devices) * execution.mesh[0]
        # The requests of each cohort that has not started, with their group's id.
        self._unstarted: deque[tuple[int, list[Request]]] = deque()
        self._open: set[_Row] = set()
        # The open rows that have yet to make their first request, and those that wait for the model's answer.
        self._starting: set[_Row] = set()
        self._asking: dict[tuple[int, str], _Row] = {}
        self._ready: deque[RequestGroup] = deque()
        # Other threads put the futures here that rows have waited for.
        self._arrived: SimpleQueue[tuple[_Row, Future[Any]]] = SimpleQueue()
        self._finished = EngineOutput()
        self._environment: Environment | None = None

    def run(self, compute: Compute) -> EngineOutputs:
        with closing(self):
            for output in compute(self._requests()):
                for group, result in output.results:
                    row = self._asking.pop((group, result.key))
                    self._advance(row, partial(row.turns.send, result))
                self._take_arrivals()
                self._environment = output.environment or self._environment
                yield self._report(output)
            yield self._report(EngineOutput())

    def close(self) -> None:
        while self._open:
            self._open.pop().turns.close()
        self._task.close()

    def _report(self, output: EngineOutput) -> EngineOutput:
        finished, self._finished = self._finished, EngineOutput()
        return EngineOutput(finished.results, finished.degraded | output.degraded, output.counters, self._environment)

    def _requests(self) -> Iterator[RequestGroup]:
        """The groups for the model, until every row has ended. An empty one means that none is ready yet."""
        while self._start_rows() or self._open:
            # With nothing at the model, no output would come to end the caller's wait.
            self._take_arrivals(0 if self._asking else _WAIT_SECONDS)
            yield self._ready.popleft() if self._ready else RequestGroup(-1, [])

    def _start_rows(self) -> bool:
        """Start rows while the batch has room. Rows under way go first, so their tokens are still in the cache."""
        while len(self._asking) + len(self._starting) <= self._batch_rows:
            if not self._unstarted:
                if (group := next(self._groups, None)) is None:
                    return False
                samples = [request.only({key}) for request in group.requests for key in request.keys]
                size = self._max_open if self._is_lockstep else 1
                self._unstarted += ((group.id, samples[at : at + size]) for at in range(0, len(samples), size))
            if len(self._open) + len(self._unstarted[0][1]) > self._max_open:
                break
            number, requests = self._unstarted.popleft()
            cohort: list[_Row] = []
            cohort += [_Row(number, self._wrap(self._task.turns(request), number), cohort) for request in requests]
            self._open.update(cohort)
            self._starting.update(cohort)
            for row in cohort.copy():
                self._advance(row, row.turns.__next__)
        return True

    @property
    def _max_open(self) -> int:
        """It cuts cohorts at level `batch`, where it must not follow the number of replicas."""
        return MAX_OPEN_ROWS if self._is_lockstep else max(MAX_OPEN_ROWS, 2 * self._batch_rows)

    def _take_arrivals(self, seconds: float = 0) -> None:
        with suppress(Empty):
            while True:
                row, future = self._arrived.get(timeout=seconds)
                error, seconds = future.exception(), 0
                self._advance(
                    row, partial(row.turns.throw, error) if error else partial(row.turns.send, future.result())
                )

    def _advance(self, row: _Row, resume: Callable[[], Any]) -> None:
        """Resume a row until it needs the model, waits for something else, or ends."""
        try:
            with self._task.lock:
                wanted = resume()
        except StopIteration as end:
            self._finish(row, end.value)
        else:
            if isinstance(wanted, Future):
                return wanted.add_done_callback(lambda future: self._arrived.put((row, future)))
            row.request = wanted
        return self._send_if_ready(row.group, row.cohort)

    def _finish(self, row: _Row, result: Any) -> None:
        self._open.remove(row)
        self._starting.discard(row)
        row.cohort.remove(row)
        self._finished.results.append((row.group, result))
        # A failure that another run may not have leaves the cohort's other rows with other neighbours.
        if row.cohort and getattr(result, "retryable", False):
            self._finished.degraded.add(row.group)

    def _send_if_ready(self, group: int, cohort: list[_Row]) -> None:
        requests = [row.request for row in cohort if row.request]
        if not requests or len(requests) < len(cohort):
            return
        for row, request in zip(cohort, requests, strict=True):
            self._asking[group, request.keys[0]], row.request = row, None
        self._starting.difference_update(cohort)
        if self._ready and self._ready[-1].id == group and not self._is_lockstep:
            self._ready[-1].requests.extend(requests)
        else:
            self._ready.append(RequestGroup(group, requests))
