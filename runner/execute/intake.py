"""How a worker gets its groups."""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, Queue

from rowmill.backends.types.requests import RequestGroup

_WAIT_SECONDS = 0.0002


def pulled_ahead(pull: Callable[[], RequestGroup | None]) -> Iterator[RequestGroup]:
    """A thread asks for each group before it is needed. While none has come, an empty one lets the engine go on."""
    arrived: Queue[RequestGroup | Exception | None] = Queue()

    def fetch() -> None:
        try:
            while group := pull():
                arrived.put(group)
                arrived.join()
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    while True:
        try:
            message = arrived.get(timeout=_WAIT_SECONDS)
        except Empty:
            yield RequestGroup(-1, [])
            continue
        arrived.task_done()
        if isinstance(message, Exception):
            raise message
        if message is None:
            return
        yield message
