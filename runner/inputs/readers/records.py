"""Rows that are parsed into Python values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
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
_MAX_CHECKED_COLUMNS = 1024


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
    """A reader of a format without a schema. Each column takes the type that holds all of its values."""

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        self._fields: dict[str, Shape] = {}
        # By column: the Python types of its cells, and how many items of each type its lists have.
        self._types: defaultdict[str, set[type]] = defaultdict(set)
        self._item_types: defaultdict[str, Counter[type]] = defaultdict(Counter)
        # The columns that have a text which begins as a list does.
        self._bracketed: set[str] = set()

    def observe(self, batch: RecordBatch) -> None:
        records = [record for record in batch.records if not isinstance(record, RowError)]
        for record in records:
            widen_fields(self._fields, record)
        for name in set().union(*records) if len(self._fields) < _MAX_CHECKED_COLUMNS else ():
            cells = [cell for record in records if (cell := record.get(name)) is not None]
            self._types[name].update(map(type, cells))
            if isinstance(self._fields[name], list):
                self._item_types[name].update(map(type, chain.from_iterable(cells)))
            elif self._fields[name] == "text" and any([cell[:1] == "[" for cell in cells if type(cell) is str]):  # noqa: C419
                self._bracketed.add(name)

    def lists_as_text(self) -> dict[str, bool]:
        return {
            name: name in self._bracketed for name in self._fields if list in self._types[name] and self._is_mixed(name)
        }

    def schema(self) -> pa.Schema:
        mixed = dict.fromkeys(filter(self._is_mixed, self._fields), "text")
        for name, shape in self._fields.items():
            if name in mixed:
                self.noted["mixed_columns", repr(name)] = 1
            elif shape == ["float"] and self._item_types[name][int] > self._item_types[name][float]:
                self.noted["widened_lists", repr(name)] = 1
        return pa.schema({name: arrow_type(shape) for name, shape in (self._fields | mixed).items()})

    def _is_mixed(self, name: str) -> bool:
        """Whether the cells are stored as JSON text. A list of strings would turn each number beside a boolean to text."""
        if self._fields[name] == ["text"]:
            return bool in self._item_types[name] and not self._item_types[name].keys() & {str, list, dict}
        return self._fields[name] == "text" and len(self._types[name]) > 1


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
