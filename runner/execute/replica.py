"""A replica: the process that loads the model, and computes the request groups that it is given."""

import gc
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from queue import Empty, Queue
from typing import Any

from loguru import logger

from rowmill.backends import registry
from rowmill.backends.configure import find_machine
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.funds import Statement
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute.messages import Idle, Load, Pull
from rowmill.runner.execute.processes import Send, parent_channel, reporting_failure, send_logs

_REPORT_SECONDS, _WAIT_SECONDS = 0.25, 0.0002


def serve(send: Send, receive: Callable[[], Any], load: Load) -> None:
    """Load the model, and compute groups until the process is ended."""

    def ask(question: Idle | Pull | Statement) -> Any:
        send(question)
        return receive()

    send_logs(send)
    os.environ["NUMBA_NUM_THREADS"] = str(load.execution.limits.threads)
    with reporting_failure(send):
        kernels, portable = load.execution.kernels, load.execution.environment.portable
        # On a cluster, only the replica can say where it really computes.
        environment = load.hardware and find_machine(load.hardware).environment(kernels, portable)
        files = load.model if isinstance(load.model, ModelFiles) else load.model.fetch(tensors=True)
        backend = registry.open_backend(files, load.execution, load.replica, ask)
        logger.debug("Loaded the model in replica {}", load.replica)
        # Steps make many objects and no cycles, and a full collection would walk through every token of every row.
        gc.set_threshold(200_000, *gc.get_threshold()[1:])
        pull = partial(ask, Pull())
        while True:
            if environment:
                send(environment)
            if isinstance(first := ask(Idle()), Load):
                if first.execution.task.kind != load.execution.task.kind:
                    backend.switch_task(first.execution)
                load = first
                continue
            counters: Counter[str] = Counter()
            reported = 0.0
            later = prefetched(pull) if load.execution.plans_ahead else iter(pull, None)
            for output in backend.run(chain([first], later)):
                counters.update(output.counters)
                if output.results or output.degraded or time.monotonic() - reported > _REPORT_SECONDS:
                    send(EngineOutput(output.results, output.degraded, dict(counters)))
                    counters.clear()
                    reported = time.monotonic()


def prefetched(pull: Callable[[], RequestGroup | None]) -> Iterator[RequestGroup]:
    """The groups of `pull`, each asked for before it is needed. Until one comes, empty ones keep the engine going."""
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


def main() -> None:
    with parent_channel() as (send, receive, options):
        gc.disable()  # Collections would add about a quarter to the imports' time.
        registry.import_libraries(options["libraries"])  # while the parent is still planning
        gc.freeze()
        gc.enable()
        serve(send, receive, receive())


if __name__ == "__main__":
    main()
