"""Applies `input.where` and `input.chunk` to the rows of the input files, a batch at a time."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.chunking import Chunker
from rowmill.runner.inputs.columns import is_text, require_column
from rowmill.runner.inputs.conditions import RowFilter
from rowmill.runner.inputs.identity import stays_failed
from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Batch, Values
from rowmill.runner.inputs.readers.records import is_blank_row
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import CHUNK_COLUMNS, Input


@dataclass(frozen=True)
class SelectedBatch:
    """A batch of selected rows, each with its position among all rows of the files."""

    rows: Batch
    positions: np.ndarray

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def entry(self) -> None:
        return None

    def __len__(self) -> int:
        return len(self.positions)

    def slice(self, start: int, stop: int) -> "SelectedBatch":
        return SelectedBatch(self.rows.slice(start, stop), self.positions[start:stop])

    def take(self, rows: Sequence[int], columns: dict[str, list[Any]]) -> "SelectedBatch":
        return SelectedBatch(self.rows.take(rows, columns), self.positions[np.array(rows, int)])

    def only(self, columns: Collection[str]) -> "SelectedBatch":
        return replace(self, rows=self.rows.only(columns))

    def content(self) -> None:
        return None

    def in_file(self, name: str, constants: dict[str, Any]) -> "SelectedBatch":
        return replace(self, rows=self.rows.in_file(name, constants))

    def values(self, columns: Collection[str]) -> list[Values]:
        return self.rows.values(columns)

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        return self.rows.arrays(schema)


def positions_of(batch: Batch, first: int) -> Sequence[int]:
    """The positions of a batch's rows in the files. `first` counts the job's rows before the batch."""
    return batch.positions.tolist() if isinstance(batch, SelectedBatch) else range(first, first + len(batch))


def _selected_schema(settings: Input, schema: pa.Schema) -> pa.Schema:
    """The columns after `input.chunk`. Raises JobError if that setting does not fit `schema`."""
    if not (chunk := settings.chunk):
        return schema
    if not is_text(kind := require_column("input.chunk.column", chunk.column, schema)):
        raise JobError(f"input.chunk.column: {chunk.column!r} holds {kind}. Name a column of text.")
    if taken := [name for name in schema.names if name.casefold() in CHUNK_COLUMNS]:
        raise JobError(f"input.chunk: the input already has a column {taken[0]!r}. Rename it.")
    fields = [pa.field(field.name, pa.string()) if field.name == chunk.column else field for field in schema]
    return pa.schema([*fields, *(pa.field(name, pa.int64()) for name in CHUNK_COLUMNS)])


class Selection:
    """Filters rows by `input.where`, then cuts them into pieces by `input.chunk`."""

    def __init__(self, settings: Input, schema: pa.Schema, chunker: Chunker | None) -> None:
        """`schema` has the columns of the files, and `self.schema` those of the selected rows."""
        self._condition = RowFilter("input.where", settings.where, schema) if settings.where else None
        self._chunker, self.schema = chunker, _selected_schema(settings, schema)
        self._settings = settings
        # A document's path is known even where the file cannot be read.
        self._judges_unread = settings.format == "documents" and self._condition and self._condition.reads_only_path
        # The columns that filtering and cutting read.
        self.columns = {*self._condition.schema.names, *settings.error_columns} if self._condition else set()
        self.columns |= chunker.columns if chunker else set()

    def filter(self, batch: Batch, position: int) -> SelectedBatch:
        """The rows that meet the condition. Unreadable lines and rows that failed earlier stay, to be reported."""
        rows = SelectedBatch(batch, np.arange(position, position + len(batch)))
        if not (self._condition and len(batch)):
            return rows
        holds = self._condition.holds(batch.arrays(self._condition.schema), len(batch))
        errors = batch.values(self._settings.error_columns)
        failed = [
            not (self._judges_unread or is_blank_row(row))
            if isinstance(row, RowError)
            else stays_failed(row, self._settings)
            for row in errors
        ]
        return rows.take(np.flatnonzero(holds | failed).tolist(), {})

    def cut(self, batch: SelectedBatch) -> Iterator[SelectedBatch]:
        """A row for each piece of text, in batches of a bounded size."""
        if self._chunker is None or not len(batch):
            yield batch
            return
        column = self._chunker.settings.column
        rows = [{} if isinstance(row, RowError) else row for row in batch.values(self._chunker.columns)]
        texts = [row.get(column) for row in rows]
        # Each piece has a copy of its row's other cells.
        other_bytes = max(1, (batch.size - sum(len(text) for text in texts if isinstance(text, str))) // len(batch))
        max_pieces, pieces = max(1, min(BATCH_ROWS, BATCH_BYTES // other_bytes)), []
        for row, text in enumerate(texts):
            text = text if text is None or isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
            for index, (start, end) in enumerate(self._chunker.spans(text or "", rows[row])):
                pieces.append((row, text and text[start:end], index, start, end))
                if len(pieces) == max_pieces:
                    yield _with_pieces(batch, column, pieces)
                    pieces = []
        if pieces:
            yield _with_pieces(batch, column, pieces)

    def apply(self, batches: Iterator[Batch], position: int) -> Iterator[Batch]:
        """Filter and cut `batches`, whose first row lies at `position` in the files."""
        for batch in batches:
            yield from filter(None, self.cut(self.filter(batch, position)))
            position += len(batch)


def _with_pieces(batch: SelectedBatch, column: str, pieces: list[tuple[Any, ...]]) -> SelectedBatch:
    rows, *cells = map(list, zip(*pieces, strict=True))
    return batch.take(rows, dict(zip((column, *CHUNK_COLUMNS), cells, strict=True)))
