"""What a replica's process and a worker's have in common: the way to their parent, and some messages."""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from loguru import logger

from rowmill.schemas.errors import RowmillError, describe

Send = Callable[[Any], None]


@dataclass(frozen=True)
class Started:
    """The process has a place to run."""


@dataclass(frozen=True)
class Log:
    level: str
    text: str


@dataclass(frozen=True)
class Refusal:
    """No other process would do better."""

    error: RowmillError


@dataclass(frozen=True)
class Died:
    how: str
    code: str = "worker_crashed"


@contextmanager
def parent_channel() -> Iterator[tuple[Send, Callable[[], Any], dict[str, Any]]]:
    """How to send and to receive, and the options that the process was started with."""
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
