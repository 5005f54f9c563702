"""Rows that are parsed into Python values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Reader, Values
from rowmill.runner.inputs.readers.lines import Block
from rowmill.runner.inputs.readers.names import ColumnNames
from rowmill.runner.inputs.shapes import Shape, arrow_type, fit, widen_fields
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import Input

Item = TypeVar("Item")
# Where rows bring ever new keys, a pass over each column would be quadratic.
_MAX_CHECKED = 1024


class _UnreadRow(RowError):
    """The output still shows what its file's folders say of it."""

    constants: dict[str, Any]


def _unread(error: RowError, name: str, constants: dict[str, Any]) -> _UnreadRow:
    row = _UnreadRow(error.args[0], f"in {name}, {error.args[1]}")
    row.constants = constants
    return row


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

    def take(self, rows: Sequence[int], columns: dict[str, list[Any]]) -> "RecordBatch":
        records = [self.records[row] for row in rows]
        for at, cells in enumerate(zip(*columns.values(), strict=True)):
            if not isinstance(record := records[at], RowError):
                records[at] = record | dict(zip(columns, cells, strict=True))
        return RecordBatch(records, self.size * min(len(rows), len(self)) // max(1, len(self)))

    def only(self, columns: Collection[str]) -> "RecordBatch":
        return replace(self, records=self.values(columns))

    def content(self) -> bytes:
        return "".join(map(repr, self.records)).encode(errors="surrogatepass")

    def in_file(self, name: str, constants: dict[str, Any]) -> "RecordBatch":
        if not constants and set(map(type, self.records)) <= {dict}:
            return self
        filled: list[Values] = [
            _unread(row, name, constants) if isinstance(row, RowError) else row | (constants | row)
            for row in self.records
        ]
        return replace(self, records=filled)

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row if isinstance(row, RowError) else {name: row.get(name) for name in columns} for row in self.records]

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        rows = [getattr(row, "constants", {}) if isinstance(row, RowError) else row for row in self.records]
        return [_column([row.get(field.name) for row in rows], field.type) for field in schema]


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    fits = pa.types.is_primitive(kind) or set(map(type, values)) <= {str, type(None)}
    return pa.array(values if fits else [fit(value, kind) for value in values], kind)


class RecordReader(Reader):
    """Its columns take the types that hold all of their values."""

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        self._fields: dict[str, Shape] = {}
        # The Python types in each column, and the columns with a text that begins as a list does.
        self._types: dict[str, set[type]] = {}
        self._bracketed: set[str] = set()

    def observe(self, batch: RecordBatch) -> None:
        records = [record for record in batch.records if not isinstance(record, RowError)]
        for record in records:
            widen_fields(self._fields, record)
        for name in set().union(*records):
            cells = [record[name] for record in records if name in record] if len(self._fields) < _MAX_CHECKED else []
            self._types.setdefault(name, set()).update(map(type, cells))
            if self._fields[name] == "text" and any([cell[:1] == "[" for cell in cells if type(cell) is str]):  # noqa: C419
                self._bracketed.add(name)

    def lists_as_text(self) -> dict[str, bool]:
        return {name: name in self._bracketed for name in self._mixed() if list in self._types[name]}

    def _mixed(self) -> list[str]:
        texts = [name for name, shape in self._fields.items() if shape == "text"]
        return [name for name in texts if len(self._types.get(name, set()) - {type(None)}) > 1]

    def schema(self) -> pa.Schema:
        for name in self._mixed():
            self.noted["mixed_columns", repr(name)] = 1
        return pa.schema({name: arrow_type(shape) for name, shape in self._fields.items()})


def in_batches(
    sized: Iterable[tuple[Item, int]], most: int = BATCH_ROWS, max_bytes: int = BATCH_BYTES
) -> Iterator[tuple[list[Item], int]]:
    """From items with their sizes to lists with theirs. It takes no item before the list that holds it is wanted."""
    items, total = [], 0
    for item, size in sized:
        items.append(item)
        total += size
        if len(items) == most or total >= max_bytes:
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
