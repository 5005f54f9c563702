"""Classifies storage errors, and retries the transient ones."""

import errno
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal, TypeVar

from loguru import logger

from rowmill.schemas.errors import RowmillError, RunError, describe

# Waits double from the first up to the longest, so these attempts span about half a minute.
ATTEMPTS, FIRST_WAIT, _LONGEST_WAIT = 7, 0.5, 30.0
_NO_CREDENTIALS = ("NoCredentialsError", "DefaultCredentialsError", "ClientAuthenticationError", "RefreshError")

Value = TypeVar("Value")


def _waits() -> Iterator[float]:
    seconds = FIRST_WAIT
    while True:
        yield seconds
        seconds = min(2 * seconds, _LONGEST_WAIT)


def pauses() -> Iterator[None]:
    """For polling: each step sleeps twice as long as the last, up to a limit."""
    for seconds in _waits():
        time.sleep(seconds)
        yield


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def temporary_space() -> Iterator[None]:
    """Turn a full disk into a RunError that points to TMPDIR."""
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise
        raise RunError(f"Cannot write a temporary file: {describe(error)}. Make room, or set TMPDIR.") from None


def fault_of(error: BaseException) -> Literal["missing", "refused", "passing", "ours"]:
    """Classify an error of any storage library. "passing" is transient, and "ours" did not come from storage."""
    if isinstance(error, RowmillError) or not isinstance(error, Exception):
        return "ours"
    # Some libraries report any failure as a missing file, with the real one as its cause.
    source = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    codes = [getattr(source, name, None) for name in ("status_code", "status", "code")]
    codes.append(getattr(getattr(source, "response", None), "status_code", None))
    if (status := next((code for code in codes if isinstance(code, int)), 0)) >= 400:
        return "missing" if status in (404, 410) else "passing" if status in (408, 429) or status >= 500 else "refused"
    if isinstance(error, FileNotFoundError):
        return "passing" if isinstance(source, OSError) and not isinstance(source, FileNotFoundError) else "missing"
    refusals = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError | ValueError | TypeError
    forbidden = type(error).__name__ in _NO_CREDENTIALS or str(error).startswith("Forbidden")
    return "refused" if forbidden or isinstance(error, refusals) else "passing"


def retried(call: Callable[[], Value], patience: int = 1) -> Value:
    """Retry transient faults; `patience` multiplies the attempts. A missing file raises FileNotFoundError."""
    # No error outlives its `except`. A kept one makes a cycle that holds every caller's buffers.
    waits = islice(_waits(), ATTEMPTS * patience - 1)
    while True:
        try:
            return call()
        except Exception as error:
            fault = fault_of(error)
            if fault == "missing" and not isinstance(error, FileNotFoundError):
                raise FileNotFoundError(describe(error)) from None
            if fault != "passing" or (seconds := next(waits, None)) is None:
                raise
            seconds += random.uniform(0, FIRST_WAIT)
            logger.warning("Storage failed with {}; trying again in {:.1f} s", _name_of(error), seconds)
        time.sleep(seconds)


def _name_of(error: Exception) -> str:
    """An error's own text may hold a signed address, and so is not logged."""
    number = error.errno if isinstance(error, OSError) else None
    return f'"{os.strerror(number)}"' if number and number in errno.errorcode else type(error).__name__
