"""The failures that are reported as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class RowmillError(Exception):
    """A failure whose message names its cause and its fix."""

    exit_status = 1


class JobError(RowmillError):
    """The job or its input is wrong. Running it again will not help."""

    exit_status = 2


class DamagedRecordError(JobError):
    """An output folder's plan or manifest is not as it was written."""


class RunError(RowmillError):
    """The run failed, and running it again may help. Finished work is kept."""


class RowError(Exception):
    """One row cannot be processed. It becomes that row's `out_error` and stops no other."""

    def __init__(self, code: str, sentence: str) -> None:
        super().__init__(code, sentence)

    def __str__(self) -> str:
        return ": ".join(self.args)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name closest to `name`, or with all of them."""
    by_folded = {candidate.strip().casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.strip().casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    names = [repr(candidate) for candidate in by_folded.values()]
    if not names:
        return "There are none."
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def describe(error: BaseException) -> str:
    """Another library's exception as one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:3])[:500].rstrip(".") if lines else type(error).__name__
