"""A row's identity, and the check that `input.id_column` gives every row its own."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.readers.base import Batch
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import Input

Identity = int | tuple[str, ...]


def identity(values: dict[str, Any], position: int, id_columns: tuple[str, ...]) -> Identity:
    """Ids count as text, so that a table gives the same samples from CSV, JSONL or Parquet."""
    if id_columns and any(values[column] is None for column in id_columns):
        raise RowError("upstream", "it has no id, since the job that wrote it could not read its line. Mend that line.")
    return tuple(str(values[column]) for column in id_columns) if id_columns else position


def check_upstream(values: dict[str, Any], settings: Input) -> None:
    """Raises RowError for a row that an earlier job failed on."""
    if settings.error_column and (error := values[settings.error_column]):
        code = str(error).partition(":")[0][:80]
        raise RowError("upstream", f"it failed earlier with {code}, as {settings.error_column} says.")


def row_identity(values: dict[str, Any], position: int, settings: Input) -> Identity:
    check_upstream(values, settings)
    own = identity(values, position, settings.id_column)
    if not settings.chunk:
        return own
    return (*(own if isinstance(own, tuple) else [str(own)]), str(values["chunk_index"]))


class IdCheck:
    """Keeps eight bytes a row. Only if two are equal is the input read again, to name the rows."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns = columns
        self._hashes = array("q")
        self._rows = 0
        self._first_missing: int | None = None

    def add(self, batch: Batch, is_output: bool) -> None:
        """In another job's output, a line that could not be read has left a row without an id."""
        for position, values in enumerate(batch.values(self.columns) if self.columns else (), self._rows):
            if isinstance(values, RowError) or (is_output and _has_no_id(values)):
                continue
            if any(value in (None, "") for value in values.values()):
                self._first_missing = position if self._first_missing is None else self._first_missing
                continue
            self._hashes.append(hash(identity(values, position, self.columns)))
        self._rows += len(batch)

    def finish(self, schema: pa.Schema, batches_again: Iterable[Batch]) -> None:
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
            own = identity(values, position, self.columns)
            if hash(own) in doubled and seen.setdefault(own, position) != position:
                raise JobError(
                    f"input.id_column: rows {seen[own]} and {position} (from 0) are both {values}. "
                    "Make the ids unique, or list several columns."
                )


def _has_no_id(ids: dict[str, Any]) -> bool:
    return any(value is None for value in ids.values())
