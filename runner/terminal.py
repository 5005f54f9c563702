"""Printing and logging. Control characters are escaped, so that no row's text can act on the terminal."""

import json
import os
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters escaped, except for line breaks and tabs."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def write_line(line: str, stream: TextIO | None) -> None:
    """Print a line. A closed pipe, as after `| head`, changes neither the work nor the exit status."""
    if stream is None:
        return
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str) -> None:
    write_line(printable(text), sys.stdout)


class _Log:
    as_json = False
    # Takes the job's secrets out of a line, once the job is known.
    clean: Callable[[str], str] = staticmethod(str)


def shows_bars() -> bool:
    return sys.stderr.isatty() and not _Log.as_json


def hide_secrets(clean: Callable[[str], str]) -> None:
    _Log.clean = staticmethod(clean)


def log_line(level: str, message: str, plain_prefix: str | None = None) -> None:
    now, message = datetime.now().astimezone(), _Log.clean(message)
    if _Log.as_json:
        line = json.dumps({"time": now.isoformat(timespec="milliseconds"), "level": level, "message": message})
    else:
        prefix = f"{now:%Y-%m-%d %H:%M:%S} {level:<7} " if plain_prefix is None else plain_prefix
        # Further lines are indented, so that no text can pass for a log line of its own.
        line = prefix + printable(message).replace("\n", "\n    ")
    # sys.stderr is looked up each time: the progress bar swaps it, to stay below the log.
    write_line(line, sys.stderr)


def start_logging(verbose: bool, as_json: bool) -> None:
    from loguru import logger

    _Log.as_json, _Log.clean = as_json, staticmethod(str)
    logger.remove()
    logger.add(
        lambda line: log_line(line.record["level"].name, line.record["message"]), level="DEBUG" if verbose else "INFO"
    )
