"""Batches and type inference for formats whose rows are parsed into Python dicts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, TypeVar

import pyarrow as pa

from rowmill.runner.inputs.column_types import Shape, arrow_type, fit, widen_fields
from rowmill.runner.inputs.columns import ColumnNames
from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Reader, Values
from rowmill.schemas.errors import RowError
from rowmill.schemas.inputs import Input

Item = TypeVar("Item")
# Where rows bring ever new keys, a pass over each column would be quadratic.
_MAX_CHECKED_COLUMNS = 1024


class _UnreadRow(RowError):
    """A row that could not be read. The output still shows its `constants`, the columns from its file's path."""

    constants: dict[str, Any]
    # Whether the cells that it lacks are known to be null.
    is_blank_row = False

    @classmethod
    def of(cls, error: RowError, file: str, constants: dict[str, Any]) -> Self:
        row = cls(error.args[0], f"in {file}, {error.args[1]}", error.note)
        row.constants, row.is_blank_row = constants | getattr(error, "constants", {}), is_blank_row(error)
        return row


def blank_row(error: RowError, cells: dict[str, Any]) -> RowError:
    """A row that was read, and fails since it has nothing but these `cells`. The output still shows them."""
    row = _UnreadRow(error.args[0], error.args[1], error.note)
    row.constants, row.is_blank_row = cells, True
    return row


def is_blank_row(error: RowError) -> bool:
    """Whether a failed row is a `blank_row`, which a condition can judge like any other."""
    return isinstance(error, _UnreadRow) and error.is_blank_row


@dataclass(frozen=True)
class RecordBatch:
    """A `Batch` of dicts."""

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
            _UnreadRow.of(row, name, constants) if isinstance(row, RowError) else row | (constants | row)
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
        self._shapes: dict[str, Shape] = {}
        # By column: the Python types of its cells, and of the items of its lists.
        self._types: defaultdict[str, set[type]] = defaultdict(set)
        self._item_types: defaultdict[str, set[type]] = defaultdict(set)
        # The columns that have a text which begins as a list does.
        self._bracketed: set[str] = set()

    def observe(self, batch: RecordBatch) -> None:
        records = [record for record in batch.records if not isinstance(record, RowError)]
        for record in records:
            widen_fields(self._shapes, record)
        for name in set().union(*records) if len(self._shapes) < _MAX_CHECKED_COLUMNS else ():
            cells = [cell for record in records if (cell := record.get(name)) is not None]
            self._types[name].update(map(type, cells))
            if isinstance(self._shapes[name], list):
                self._item_types[name].update(map(type, chain.from_iterable(cells)))
            elif self._shapes[name] == "text" and any([cell[:1] == "[" for cell in cells if type(cell) is str]):  # noqa: C419
                self._bracketed.add(name)

    def lists_as_text(self) -> dict[str, bool]:
        return {
            name: name in self._bracketed for name in self._shapes if list in self._types[name] and self._is_mixed(name)
        }

    def schema(self) -> pa.Schema:
        mixed = dict.fromkeys(filter(self._is_mixed, self._shapes), "text")
        for name in mixed:
            self.notices["mixed_columns", repr(name)] = 1
        return pa.schema({name: arrow_type(shape) for name, shape in (self._shapes | mixed).items()})

    def _is_mixed(self, name: str) -> bool:
        """Whether the cells have several types, or are lists of numbers that share no type, and so become JSON text."""
        if self._shapes[name] == ["text"]:
            return len(items := self._item_types[name] - {type(None)}) > 1 and not items & {str, list, dict}
        return self._shapes[name] == "text" and len(self._types[name]) > 1


def in_batches(
    sized: Iterable[tuple[Item, int]], max_items: int = BATCH_ROWS, max_bytes: int = BATCH_BYTES
) -> Iterator[tuple[list[Item], int]]:
    """Group (item, size) pairs into (list, total size) pairs, without reading ahead."""
    items, total = [], 0
    for item, size in sized:
        items.append(item)
        total += size
        if len(items) == max_items or total >= max_bytes:
            yield items, total
            items, total = [], 0
    if items:
        yield items, total


def bad_encoding(line: int) -> RowError:
    return RowError("bad_encoding", f"line {line} has bytes that its encoding lacks. Mend it, or set input.encoding.")
