"""Feeds one replica with requests as they arrive."""

import atexit
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from itertools import count
from queue import Empty, SimpleQueue

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Bundle, RequestGroup
from rowmill.backends.types.results import Result
from rowmill.runner.execute import Executor
from rowmill.runner.execute.messages import Load
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.schemas.errors import RunError

CLOSED = "The model was closed before it had answered. Close it only after its last call."
_Call = tuple[Bundle, Future[Result]]


class ReplicaFeeder:
    """A thread that starts a replica for the first request, and keeps it loaded until `close`.

    A request joins the running batch. At level `batch`, where neighbours would change its bits, it runs alone.
    """

    def __init__(self, executor: Executor, load: Callable[[], Load], execution: ExecutionConfig, replica: int) -> None:
        self._executor, self._load, self._replica = executor, load, replica
        self._group_size = 1 if BatchPolicy(execution).is_fixed else execution.limits.max_batch_rows
        # None only wakes the thread.
        self._arrived: SimpleQueue[_Call | None] = SimpleQueue()
        # The calls that the scheduler has taken, by their keys. Only the thread touches this.
        self._running: dict[str, Future[Result]] = {}
        self._numbers, self._is_closed = count(), False
        self._thread = threading.Thread(target=self._serve, name=f"rowmill-replica-{replica}", daemon=True)
        self._thread.start()
        # inspect never closes the model of an eval.
        atexit.register(executor.close)

    def submit(self, request: Bundle) -> Future[Result]:
        """The request's result. Cancelling the future withdraws the request, unless the replica has it already."""
        future: Future[Result] = Future()
        # Equal requests have equal keys, and each still needs a result of its own.
        self._arrived.put((replace(request, key=str(next(self._numbers))), future))
        return future

    def close(self) -> None:
        """End the replica, after it has loaded, and fail the unanswered requests. No `submit` may follow."""
        self._is_closed = True
        self._arrived.put(None)
        self._thread.join()
        atexit.unregister(self._executor.close)
        self._take(self._arrived.qsize(), wait=False)
        self._fail_running(RunError(CLOSED))

    def _serve(self) -> None:
        while first := self._next_group():
            try:
                with closing(self._executor):
                    self._compute(first)
            except Exception as error:  # The next request starts a new replica.
                self._fail_running(error)

    def _compute(self, first: RequestGroup) -> None:
        def groups() -> Iterator[RequestGroup]:
            yield first
            yield from iter(self._next_group, None)

        for output in self._executor.run(self._load(), groups(), [self._replica]):
            for _, result in output.results:
                self._running.pop(result.key).set_result(result)
            if self._is_closed:
                return

    def _next_group(self) -> RequestGroup | None:
        """The requests that have arrived, or None once closed. Waits for one only if the replica has nothing to do."""
        while not self._is_closed:
            if requests := self._take(self._group_size, wait=not self._running):
                return RequestGroup(0, list(requests))
            if self._running:
                return RequestGroup(-1, [])
        return None

    def _take(self, limit: int, wait: bool) -> list[Bundle]:
        """Move up to `limit` calls that have not been cancelled to the running ones, and return their requests."""
        requests: list[Bundle] = []
        while len(requests) < limit:
            try:
                call = self._arrived.get(block=wait)
            except Empty:
                break
            wait = False
            if call and call[1].set_running_or_notify_cancel():
                requests.append(call[0])
                self._running[call[0].key] = call[1]
        return requests

    def _fail_running(self, error: Exception) -> None:
        while self._running:
            self._running.popitem()[1].set_exception(error)
