"""Several back ends in one process, since one process must own all the chips of a TPU host."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from queue import SimpleQueue

from rowmill.backends.types.execution import Backend, DecoderBackend, ExecutionConfig
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput


class ReplicatedBackend:
    """Runs each back end in a thread, and gives the next request group to whichever asks first."""

    def __init__(self, backends: Sequence[DecoderBackend]) -> None:
        self._backends = backends

    def switch_task(self, execution: ExecutionConfig) -> None:
        for backend in self._backends:
            backend.switch_task(execution)

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        # A replica sends an output, its inbox to ask for a group, an error, or None when it has finished.
        messages: SimpleQueue[EngineOutput | SimpleQueue[RequestGroup | None] | Exception | None] = SimpleQueue()

        def serve(backend: Backend) -> None:
            inbox: SimpleQueue[RequestGroup | None] = SimpleQueue()

            def pull() -> RequestGroup | None:
                messages.put(inbox)
                return inbox.get()

            try:
                for output in backend.run(iter(pull, None)):
                    messages.put(output)
                messages.put(None)
            except Exception as error:
                messages.put(error)

        for backend in self._backends:
            threading.Thread(target=serve, args=[backend], daemon=True).start()
        pending, num_running = iter(groups), len(self._backends)
        while num_running:
            match message := messages.get():
                case EngineOutput():
                    yield message
                case SimpleQueue():
                    message.put(next(pending, None))
                case Exception():
                    raise message
                case None:
                    num_running -= 1
