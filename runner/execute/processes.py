"""A child process, from both sides: how the parent starts it and hears from it, and how it talks back."""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Literal, Protocol

from loguru import logger

from rowmill.runner.execute.messages import Died, Log, Refusal, Started
from rowmill.schemas.errors import RowmillError, describe

Send = Callable[[Any], None]
# A replica computes request groups. A worker takes shards from storage to storage, and has a replica of its own.
Role = Literal["replica", "worker"]

# OpenMP's default of spinning for milliseconds cripples replicas that have to share a core.
_ENVIRONMENT_DEFAULTS = {"GOMP_SPINCOUNT": "10000", "TOKENIZERS_PARALLELISM": "false"}
_STOP = object()


class Process(Protocol):
    """A replica or a worker, on this machine or on a cluster."""

    def send(self, message: Any) -> None:
        """Never blocks, and never fails: a lost process is reported as `Died`."""

    def stop(self) -> None: ...


class ChildProcess:
    """A fresh interpreter. Unlike multiprocessing's spawn, it does not run the user's main script again."""

    def __init__(self, role: Role, options: dict[str, Any]) -> None:
        self.role = role
        self._connection, theirs = Pipe()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", options["modules"][role], str(theirs.fileno()), json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=2,  # Our stdout holds only the result.
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT_DEFAULTS | dict(os.environ),
                # Ctrl-C goes to the parent alone, which has finished rows saved and then ends the others.
                start_new_session=True,
            )

    def listen(self, deliver: Send) -> None:
        """Pass on the process's messages. Threads do that, so a process that hangs in mid-message holds up nothing."""

        def read() -> None:
            with suppress(EOFError, OSError):
                while True:
                    deliver(self._connection.recv())
            status = self._process.wait()
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            deliver(Died(how))

        def write() -> None:
            with suppress(OSError):
                for message in iter(self._outbox.get, _STOP):
                    self._connection.send(message)

        for task in (read, write):
            threading.Thread(target=task, daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        self._outbox.put(_STOP)


@contextmanager
def parent_channel() -> Iterator[tuple[Send, Callable[[], Any], dict[str, Any]]]:
    """In a child: how to send and to receive, and the options that it was started with."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection, sending = Connection(int(sys.argv[1])), threading.Lock()

    def send(message: Any) -> None:
        with sending:
            connection.send(message)

    with suppress(ConnectionError, EOFError):  # The parent has gone.
        send(Started())
        yield send, connection.recv, json.loads(sys.argv[2])


def send_logs(send: Send) -> None:
    logger.remove()
    logger.add(lambda line: send(Log(line.record["level"].name, line.record["message"])))


@contextmanager
def reporting_failure(send: Send) -> Iterator[None]:
    """Turn an exception into a message to the parent."""
    try:
        yield
    except RowmillError as error:
        send(Refusal(error))
    except Exception as error:
        send(Log("DEBUG", traceback.format_exc()))
        send(Died(f"failed with {type(error).__name__}: {describe(error)}"))


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, so it closes however the parent ends, kill -9 included."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
