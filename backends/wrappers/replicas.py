"""Several back ends in one process, each in a thread. One process must own all the chips of a TPU host."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from queue import SimpleQueue

from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import Progress
from rowmill.backends.types.route import Backend, Decoding, Route


class Replicas:
    def __init__(self, backends: Sequence[Decoding]) -> None:
        self._backends = backends

    def take_up(self, route: Route) -> None:
        for backend in self._backends:
            backend.take_up(route)

    def run(self, groups: Iterable[Group]) -> Iterator[Progress]:
        # A queue as a message asks for a group to be put into it. None: that replica has ended.
        messages: SimpleQueue[Progress | SimpleQueue[Group | None] | Exception | None] = SimpleQueue()

        def serve(backend: Backend) -> None:
            inbox: SimpleQueue[Group | None] = SimpleQueue()

            def pull() -> Group | None:
                messages.put(inbox)
                return inbox.get()

            try:
                for progress in backend.run(iter(pull, None)):
                    messages.put(progress)
                messages.put(None)
            except Exception as error:
                messages.put(error)

        for backend in self._backends:
            threading.Thread(target=serve, args=[backend], daemon=True).start()
        pending, working = iter(groups), len(self._backends)
        while working:
            match message := messages.get():
                case Progress():
                    yield message
                case SimpleQueue():
                    message.put(next(pending, None))
                case Exception():
                    raise message
                case None:
                    working -= 1
