"""A worker: loads one replica of the model, and computes the groups that it is given."""

import gc
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any

from loguru import logger

from rowmill.backends import registry
from rowmill.backends.devices import Machine
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.types.results import Progress
from rowmill.backends.types.route import ModelFiles, Route
from rowmill.runner.executors.intake import pulled_ahead
from rowmill.schemas.errors import RowmillError, describe

_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    # Sources, for a worker on another machine, which fetches its own copy.
    model: ModelFiles | ModelSources
    route: Route
    replica: int


@dataclass(frozen=True)
class Started:
    """The worker has a place to run. `machine` is given where it may differ from the parent's."""

    machine: Machine | None = None


@dataclass(frozen=True)
class Idle:
    """The worker has no work, and waits for a Group."""


@dataclass(frozen=True)
class Pull:
    """The worker has room for another Group. After the answer None, it finishes what it has and becomes idle."""


@dataclass(frozen=True)
class Log:
    level: str
    text: str


@dataclass(frozen=True)
class Refusal:
    """No other worker would do better."""

    error: RowmillError


@dataclass(frozen=True)
class Died:
    how: str
    code: str = "worker_crashed"


def serve(send: Callable[[Any], None], receive: Callable[[], Any], load: Load) -> None:
    def ask(question: Idle | Pull) -> Any:
        send(question)
        return receive()

    logger.remove()
    logger.add(lambda line: send(Log(line.record["level"].name, line.record["message"])))
    os.environ["NUMBA_NUM_THREADS"] = str(load.route.limits.threads)
    try:
        files = load.model if isinstance(load.model, ModelFiles) else load.model.fetch(tensors=True)
        backend = registry.open_backend(files, load.route, load.replica)
        # Steps make many objects and no cycles, and a full collection would walk through every token of every row.
        gc.set_threshold(200_000, *gc.get_threshold()[1:])
        pull = partial(ask, Pull())
        while True:
            counters: Counter[str] = Counter()
            reported = 0.0
            later = pulled_ahead(pull) if load.route.plans_ahead else iter(pull, None)
            for progress in backend.run(chain([ask(Idle())], later)):
                counters.update(progress.counters)
                if progress.results or progress.degraded or time.monotonic() - reported > _REPORT_SECONDS:
                    send(Progress(progress.results, progress.degraded, dict(counters)))
                    counters.clear()
                    reported = time.monotonic()
    except RowmillError as error:
        send(Refusal(error))
    except Exception as error:
        send(Log("DEBUG", traceback.format_exc()))
        send(Died(f"failed with {type(error).__name__}: {describe(error)}"))


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, so it closes however the parent ends, kill -9 included."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection, sending = Connection(int(sys.argv[1])), threading.Lock()

    def send(message: Any) -> None:
        with sending:  # A back end may log from threads of its own.
            connection.send(message)

    try:
        send(Started())
        gc.disable()  # Collections would add about a quarter to the imports' time.
        registry.import_libraries(sys.argv[2])  # while the parent is still planning
        gc.freeze()
        gc.enable()
        serve(send, connection.recv, connection.recv())
    except (ConnectionError, EOFError):
        pass  # The parent has gone.


if __name__ == "__main__":
    # Messages must be pickled under the module's real name.
    from rowmill.runner.executors import replica

    replica.main()
