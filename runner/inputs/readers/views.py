"""An open Parquet or Arrow file, and the ways in which its metadata or its table's index change what it holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.features import named_range_index

# The rows of a batch, their rough size, and the row group or record batch that begins with them, if one does.
Rows = tuple[pa.RecordBatch, int, int | None]


@dataclass(frozen=True)
class OpenFile:
    schema: pa.Schema
    # Gives the named columns, from a row group or record batch on.
    batches: Callable[[list[str], int], Iterator[Rows]]
    # How many rows come before a row group or record batch.
    rows_before: Callable[[int], int]
    # None where only reading it all would tell.
    rows: int | None

    def numbered(self, columns: list[str], first: int) -> Iterator[tuple[int, Rows]]:
        """Each batch after the position of its first row."""
        position = self.rows_before(first)
        for rows in self.batches(columns, first):
            yield position, rows
            position += len(rows[0])


@dataclass(frozen=True)
class TableView:
    """What a table's index says of one of its files."""

    # Where the file has other names than the table: the table's schema in Delta's JSON, which has both.
    mapping: dict[str, Any] | None = None
    # A bit for each of its first rows, which is set if the row is deleted.
    deleted: bytes = b""


def with_range_index(file: OpenFile) -> OpenFile:
    """Rows that were filtered or joined since pandas wrote them keep its note, which is then untrue."""
    if not (found := named_range_index(file.schema)) or file.rows != len(found[1]):
        return file
    name, index = found

    def batches(columns: list[str], first: int) -> Iterator[Rows]:
        for position, (rows, size, entry) in file.numbered([each for each in columns if each != name], first):
            if name in columns:
                numbers = pa.array(index[position : position + len(rows)], pa.int64())
                rows = pa.record_batch([*rows.columns, numbers], [*rows.schema.names, name])
            yield rows, size, entry

    return replace(file, schema=file.schema.append(pa.field(name, pa.int64())), batches=batches)


def seen_through(file: OpenFile, view: TableView | None) -> OpenFile:
    file = _without_deleted(file, view.deleted) if view and view.deleted else file
    return _with_logical_names(file, view.mapping) if view and view.mapping else file


def take_rows(batch: pa.RecordBatch, rows: Any) -> pa.RecordBatch:
    if not batch.num_columns:
        return pa.record_batch({"": pa.nulls(len(rows))}).select([])
    try:
        return batch.take(pa.array(rows, pa.int64()))
    except pa.ArrowNotImplementedError:  # Some types have no `take`.
        return pa.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in rows)])


def _without_deleted(file: OpenFile, bits: bytes) -> OpenFile:
    deleted = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))

    def batches(columns: list[str], first: int) -> Iterator[Rows]:
        for position, (rows, size, entry) in file.numbered(columns, first):
            start, stop = np.searchsorted(deleted, [position, position + len(rows)])
            if len(kept := np.setdiff1d(np.arange(len(rows)), deleted[start:stop] - position)):
                yield take_rows(rows, kept), size, entry

    return replace(file, batches=batches)


def _with_logical_names(file: OpenFile, mapping: dict[str, Any]) -> OpenFile:
    """A column or a field that the table has dropped is still in its older files."""
    stored = pa.struct(list(file.schema))
    logical, physical = _mapped(stored, mapping, renames=True), _mapped(stored, mapping, renames=False)
    fields = {new.name: old for new, old in zip(logical, physical, strict=True)}

    def batches(columns: list[str], first: int) -> Iterator[Rows]:
        for rows, size, entry in file.batches([fields[name].name for name in columns], first):
            arrays = [rows[fields[name].name].cast(fields[name].type).view(logical[name].type) for name in columns]
            yield pa.record_batch(arrays, columns) if columns else rows, size, entry

    return replace(file, schema=pa.schema(list(logical)), batches=batches)


def _mapped(kind: pa.DataType, described: Any, renames: bool) -> pa.DataType:
    """A stored type with only the fields that the table still has, under the table's names if `renames`."""
    if pa.types.is_struct(kind):
        known = {each["metadata"]["delta.columnMapping.physicalName"]: each for each in described["fields"]}
        kept = [(field, known[field.name]) for field in kind if field.name in known]
        return pa.struct(
            [
                pa.field(own["name"] if renames else old.name, _mapped(old.type, own["type"], renames))
                for old, own in kept
            ]
        )
    if pa.types.is_map(kind):
        key, item = _mapped(kind.key_type, described["keyType"], renames), kind.item_type
        return pa.map_(key, _mapped(item, described["valueType"], renames))
    if pa.types.is_list(kind):
        return pa.list_(_mapped(kind.value_type, described["elementType"], renames))
    return kind
