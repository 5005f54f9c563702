"""Spreads NumPy's work over all cores, and takes the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from rowmill.backends.devices import host_machine

# Like the built-in `map`, over one iterable.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def thread_count() -> int:
    return host_machine(()).cores


@contextmanager
def parallel_map() -> Iterator[Map]:
    """A `map` that has a thread for each core, and reads only a few items ahead. The BLAS gets one thread meanwhile."""
    threads = thread_count()

    def mapped(call: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(call, item))
            while pending and (pending[0].done() or len(pending) > threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        yield mapped
