"""Output for people. Whatever a row holds is shown as text, and never acts on the terminal."""

import re
import sys
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters other than line breaks and tabs, written out as escapes."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def say(text: str) -> None:
    print(printable(text))


def start_logging(verbose: bool) -> None:
    from loguru import logger

    def write(line: Any) -> None:
        record = line.record
        # Further lines are indented, so that no text can pass for a log line of its own.
        message = printable(record["message"]).replace("\n", "\n    ")
        # sys.stderr is looked up each time: the progress bar swaps it, to stay below the log.
        print(f"{record['time']:%Y-%m-%d %H:%M:%S} {record['level'].name:<7} {message}", file=sys.stderr, flush=True)

    logger.remove()
    logger.add(write, level="DEBUG" if verbose else "INFO")
