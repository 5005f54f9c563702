"""Rows that are parsed into Python values."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.readers.base import BATCH_ROWS, Reader, Values
from rowmill.runner.inputs.readers.names import ColumnNames
from rowmill.runner.inputs.shapes import Shape, arrow_type, fit, widen_fields
from rowmill.schemas.errors import RowError
from rowmill.schemas.job import Input


@dataclass(frozen=True)
class RecordBatch:
    records: list[Values]

    def __len__(self) -> int:
        return len(self.records)

    def slice(self, start: int, stop: int) -> "RecordBatch":
        return RecordBatch(self.records[start:stop])

    def with_constants(self, constants: dict[str, Any]) -> "RecordBatch":
        return RecordBatch([row if isinstance(row, RowError) else row | (constants | row) for row in self.records])

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row if isinstance(row, RowError) else {name: row.get(name) for name in columns} for row in self.records]

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        rows = [{} if isinstance(row, RowError) else row for row in self.records]
        return [_column([row.get(field.name) for row in rows], field.type) for field in schema]


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(values if pa.types.is_primitive(kind) else [fit(value, kind) for value in values], kind)


class RecordReader(Reader):
    """Its columns take the types that hold all of their values."""

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        self._fields: dict[str, Shape] = {}

    def observe(self, batch: RecordBatch) -> None:
        for record in batch.records:
            if not isinstance(record, RowError):
                widen_fields(self._fields, record)

    def schema(self) -> pa.Schema:
        return pa.schema({name: arrow_type(shape) for name, shape in self._fields.items()})


def in_batches(rows: Iterable[Values]) -> Iterator[list[Values]]:
    left = iter(rows)
    while records := list(islice(left, BATCH_ROWS)):
        yield records


def bad_encoding(line: int) -> RowError:
    return RowError("bad_encoding", f"line {line} has bytes that its encoding lacks. Mend it, or set input.encoding.")
