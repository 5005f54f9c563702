"""Rows that are parsed into Python values."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Reader, Values
from rowmill.runner.inputs.readers.lines import Block
from rowmill.runner.inputs.readers.names import ColumnNames
from rowmill.runner.inputs.shapes import Shape, arrow_type, fit, widen_fields
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Input

Item = TypeVar("Item")


@dataclass(frozen=True)
class RecordBatch:
    records: list[Values]
    size: int = 0
    entry: Any = None

    def __len__(self) -> int:
        return len(self.records)

    def slice(self, start: int, stop: int) -> "RecordBatch":
        records = self.records[start:stop]
        return RecordBatch(records, self.size * len(records) // max(1, len(self)), None if start else self.entry)

    def only(self, columns: Collection[str]) -> "RecordBatch":
        return replace(self, records=self.values(columns))

    def content(self) -> bytes:
        return "".join(map(repr, self.records)).encode(errors="surrogatepass")

    def with_constants(self, constants: dict[str, Any]) -> "RecordBatch":
        filled = [row if isinstance(row, RowError) else row | (constants | row) for row in self.records]
        return replace(self, records=filled)

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row if isinstance(row, RowError) else {name: row.get(name) for name in columns} for row in self.records]

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        rows = [{} if isinstance(row, RowError) else row for row in self.records]
        return [_column([row.get(field.name) for row in rows], field.type) for field in schema]


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    fits = pa.types.is_primitive(kind) or set(map(type, values)) <= {str, type(None)}
    return pa.array(values if fits else [fit(value, kind) for value in values], kind)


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


def in_batches(
    sized: Iterable[tuple[Item, int]], most: int = BATCH_ROWS, most_bytes: int = BATCH_BYTES
) -> Iterator[tuple[list[Item], int]]:
    """From items with their sizes to lists with theirs. It takes no item before the list that holds it is wanted."""
    items, total = [], 0
    for item, size in sized:
        items.append(item)
        total += size
        if len(items) == most or total >= most_bytes:
            yield items, total
            items, total = [], 0
    if items:
        yield items, total


def line_batches(blocks: Iterable[Block], parse: Callable[[str, int], Values]) -> Iterator[RecordBatch]:
    """A row for each line that is not blank. `parse` is given a line and its number."""
    for block in blocks:
        for at in range(0, len(block.lines), BATCH_ROWS):
            lines = block.lines[at : at + BATCH_ROWS]
            numbered = enumerate(lines, block.number + at)
            if rows := [parse(line, number) for number, line in numbered if not line.isspace()]:
                yield RecordBatch(rows, sum(map(len, lines)), block.entry(block.number + at))


def unless_all_bad(batches: Iterator[RecordBatch], refusal: Callable[[Values], JobError]) -> Iterator[RecordBatch]:
    """A file whose first rows are all errors is in another format. `refusal` is given the first of them."""
    held: list[RecordBatch] = []
    for batch in batches:
        held.append(batch)
        if not all(isinstance(record, RowError) for record in batch.records):
            yield from held
            yield from batches
            return
        if sum(map(len, held)) >= BATCH_ROWS:
            break
    if held:
        raise refusal(held[0].records[0])


def bad_encoding(line: int) -> RowError:
    return RowError("bad_encoding", f"line {line} has bytes that its encoding lacks. Mend it, or set input.encoding.")
