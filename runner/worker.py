"""A worker process: loads one replica of the model, and pulls groups of requests until there are none."""

import os
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import Connection

from loguru import logger

from rowmill.backends.api import Group, ModelFiles, Progress, Route
from rowmill.schemas.errors import RowmillError, RunError, describe

_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    files: ModelFiles
    route: Route
    replica: int


@dataclass(frozen=True)
class Pull:
    """Asks for a Group. None is the answer when there are no more."""


@dataclass(frozen=True)
class Log:
    level: str
    text: str


@dataclass(frozen=True)
class End:
    error: RowmillError | None = None


def serve(connection: Connection, load: Load) -> None:
    from rowmill.backends.route import open_backend

    def pull() -> Group | None:
        connection.send(Pull())
        return connection.recv()

    try:
        backend = open_backend(load.files, load.route, load.replica)
        counters: Counter[str] = Counter()
        reported = 0.0
        for progress in backend.run(iter(pull, None)):
            counters.update(progress.counters)
            if progress.results or progress.degraded or time.monotonic() - reported > _REPORT_SECONDS:
                connection.send(Progress(progress.results, progress.degraded, dict(counters)))
                counters.clear()
                reported = time.monotonic()
        connection.send(End())
    except RowmillError as error:
        connection.send(End(error))
    except (ConnectionError, EOFError):
        pass  # The parent has gone.
    except Exception as error:
        connection.send(Log("DEBUG", traceback.format_exc()))
        reason = f"{type(error).__name__}: {describe(error)}"
        connection.send(End(RunError(f"The model failed with {reason}. Finished work is kept; --verbose shows where.")))


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, so it closes however the parent ends, kill -9 included."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    logger.remove()
    logger.add(lambda line: connection.send(Log(line.record["level"].name, line.record["message"])))
    from rowmill.backends.route import import_libraries

    import_libraries(sys.argv[2])  # while the parent is still planning
    try:
        load = connection.recv()
    except (ConnectionError, EOFError):
        return
    os.environ["NUMBA_NUM_THREADS"] = str(load.route.limits.threads)
    serve(connection, load)


if __name__ == "__main__":
    # Messages must be pickled under the module's real name.
    from rowmill.runner import worker

    worker.main()
