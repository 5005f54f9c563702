"""Reading ahead and writing behind, so that storage never keeps the model waiting.

The threads are daemons: one that waits on a dead connection must not keep an interrupted run from ending.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import cycle
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
_END: Any = object()


class BackgroundQueue:
    """Runs calls in order in one thread, with at most `depth` of them unfinished."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._pending: deque[Future[Any]] = deque()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Any], wait_for_room: bool = True) -> None:
        """Queue a call. With `wait_for_room`, block while the queue is full, and raise an earlier call's error."""
        future: Future[Any] = Future()
        self._pending.append(future)
        self._calls.put((future, call))
        while wait_for_room and self._pending and (self._pending[0].done() or len(self._pending) > self._depth):
            self.take()

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self._pending)

    def take(self) -> Any:
        """Wait for the oldest call, and return its result."""
        wait([self._pending[0]])
        return self._pending.popleft().result()

    def check(self) -> None:
        """Raise the error of a call that has failed, without waiting."""
        while self._pending and self._pending[0].done():
            self.take()

    def finish(self) -> None:
        while self._pending:
            self.take()

    def close(self, seconds: float) -> None:
        """Wait up to `seconds` for the remaining calls, and cancel those that have not begun by then."""
        deadline = time.monotonic() + seconds
        self._calls.put(None)
        wait(self._pending, seconds)
        for future in self._pending:
            future.cancel()
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


def in_parallel(call: Callable[[Item], Any], items: Sequence[Item], threads: int) -> list[Any]:
    if min(threads, len(items)) <= 1:
        return list(map(call, items))
    queues = [BackgroundQueue(len(items)) for _ in range(min(threads, len(items)))]
    try:
        for item, queue in zip(items, cycle(queues)):
            queue.submit(partial(call, item), wait_for_room=False)
        return [queue.take() for _, queue in zip(items, cycle(queues))]
    finally:
        for queue in queues:
            queue.close(0)


def prefetch(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Yield `items`, fetching the next one in a thread while the caller works."""
    source, queue = iter(items), BackgroundQueue(1)
    try:
        queue.submit(lambda: next(source, _END), wait_for_room=False)
        while (item := queue.take()) is not _END:
            queue.submit(lambda: next(source, _END), wait_for_room=False)
            yield item
    finally:
        queue.close(1.0)
