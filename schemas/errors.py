"""The failures that are reported as a message instead of a traceback."""

import difflib
from collections.abc import Iterable

# At difflib's default of 0.6, `filter` would pass for a misspelt `delimiter`.
_MIN_SIMILARITY = 0.75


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


class ClaimError(RunError):
    """Another run is paying for the same rows."""


class BudgetError(RowmillError):
    """The next request might pass `budget.max_cost`. Finished work is kept."""

    exit_status = 4


class PendingError(RowmillError):
    """A provider is at work on the job's batches, and the run was told not to wait."""

    exit_status = 5


class RowError(Exception):
    """One row cannot be processed. The error goes into that row's `out_error`, and the job goes on."""

    def __init__(self, code: str, sentence: str, note: str = "") -> None:
        """`note` is said after the sentence. It is no part of the row's key, so it can be reworded freely."""
        super().__init__(code, sentence)
        self.note = note

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.reason}"

    @property
    def reason(self) -> str:
        return " ".join(filter(None, [self.args[1], self.note]))

    @property
    def keyed_text(self) -> str:
        """What the key of the failed row is made from."""
        return ": ".join(self.args)


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` misspells, or the only one that has all of its words."""
    by_folded, name = {candidate.strip().casefold(): candidate for candidate in known}, name.strip().casefold()
    longer = [folded for folded in by_folded if set(name.split("_")) <= set(folded.split("_"))]
    close = difflib.get_close_matches(name, by_folded, n=1, cutoff=_MIN_SIMILARITY) or longer
    return by_folded[close[0]] if len(close) == 1 else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to `name`, or else lists them."""
    known = list(dict.fromkeys(known))
    if close := closest(name, known):
        return f"Did you mean {close!r}?"
    names = list(map(repr, known))
    if not names:
        return "There are none."
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def describe(error: BaseException) -> str:
    """Another library's exception as one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:3])[:500].rstrip(".") if lines else type(error).__name__
