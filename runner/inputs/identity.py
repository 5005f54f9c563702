"""A row's identity, whether it failed in an earlier job, and the check that ids are unique."""

import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.readers.base import Batch
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import Input

Identity = int | tuple[str, ...]
# Finds the code of the first error in the text of an `upstream` one, which `upstream_error` has written.
_FIRST_CAUSE = re.compile(r"upstream: (?:.* The first cause was|it failed earlier with) (\w+)[.,]")


def is_named_in(where: str | None, column: str) -> bool:
    """Whether a condition names a column. One that names a column of errors decides about the failed rows itself."""
    return bool(re.search(rf"(?<!\w){re.escape(column)}(?!\w)", where or "", re.IGNORECASE))


def upstream_error(values: dict[str, Any], columns: Sequence[str]) -> RowError | None:
    """The error for a row that failed earlier, going by the last of these columns that holds one."""
    if not (failed := [column for column in columns if values[column]]):
        return None
    text = str(values[failed[-1]])
    code, first = text.partition(":")[0][:80], _FIRST_CAUSE.match(text)
    note = f"The first cause was {first[1]}." if first and first[1] != code else ""
    return RowError("upstream", f"it failed earlier with {code}, as {failed[-1]} says.", note)


def stays_failed(values: dict[str, Any], settings: Input) -> bool:
    """Whether a row failed earlier, and `where` names none of the columns that hold its error."""
    failed = [column for column in settings.error_columns if values[column]]
    return bool(failed) and not any(is_named_in(settings.where, column) for column in failed)


def check_upstream(values: dict[str, Any], settings: Input) -> None:
    """Raises RowError for a row that stays failed."""
    error = settings.error_column and upstream_error(values, settings.error_columns)
    if error and stays_failed(values, settings):
        raise error


def row_identity(values: dict[str, Any], position: int, settings: Input) -> Identity:
    """What decides a row's random draws: its ids, or else its position. Raises RowError for a failed row.

    Ids count as text, so that a table gives the same samples from CSV, JSONL or Parquet.
    """
    check_upstream(values, settings)
    ids = [values[column] for column in settings.id_column]
    if None in ids and settings.error_column:
        raise RowError("null_value", "it has no id. Give it one in the step before, or choose another id_column.")
    if None in ids:
        raise RowError(
            "upstream", "it has no id: the job that wrote it gave it none, or could not read its line. Mend that."
        )
    if settings.chunk:
        return tuple(map(str, [*(ids or [position]), values["chunk_index"]]))
    return tuple(map(str, ids)) if ids else position


class IdCheck:
    """Checks that every row has a unique id, by a hash of eight bytes. Equal hashes cause a second pass."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self._hashes = array("q")
        self._rows = 0
        self._first_missing: int | None = None

    def add(self, batch: Batch, is_output: bool) -> None:
        """With `is_output`, the rows are another job's, where an unreadable line has left a row without an id."""
        for position, values in enumerate(batch.values(self.columns) if self.columns else (), self._rows):
            if isinstance(values, RowError) or (is_output and _has_no_id(values)):
                continue
            if any(value in (None, "") for value in values.values()):
                self._first_missing = position if self._first_missing is None else self._first_missing
                continue
            self._hashes.append(hash(self._ids(values)))
        self._rows += len(batch)

    def finish(self, schema: pa.Schema, batches_again: Iterable[Batch]) -> None:
        """Raises JobError for a missing or repeated id. `batches_again` is read only to name the rows."""
        for column in self.columns:
            require_column("input.id_column", column, schema)
        if self._first_missing is not None:
            raise JobError(
                f"input.id_column: row {self._first_missing} (from 0) has no id. Fill it in, or choose another column."
            )
        hashes, counts = np.unique(self._hashes, return_counts=True)
        if not (doubled := set(hashes[counts > 1].tolist())):
            return
        seen: dict[Identity, int] = {}
        for position, values in enumerate(row for batch in batches_again for row in batch.values(self.columns)):
            if isinstance(values, RowError) or _has_no_id(values):
                continue
            ids = self._ids(values)
            if hash(ids) in doubled and seen.setdefault(ids, position) != position:
                raise JobError(
                    f"input.id_column: rows {seen[ids]} and {position} (from 0) are both {values}. "
                    "Make the ids unique, or list several columns."
                )

    def _ids(self, values: dict[str, Any]) -> tuple[str, ...]:
        return tuple(str(values[column]) for column in self.columns)


def _has_no_id(ids: dict[str, Any]) -> bool:
    return any(value is None for value in ids.values())
