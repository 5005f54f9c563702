"""Parquet and Arrow files. Columns that pass through never become Python values."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.inputs import pandas_types
from rowmill.runner.inputs.column_types import common_type, needs_text, python_values
from rowmill.runner.inputs.columns import CLASS_NAMES, MIXED, ORDER, ColumnNames, class_names, json_or_text
from rowmill.runner.inputs.field_ids import Projection
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Reader, TypedRow, Values
from rowmill.runner.inputs.readers.compression import is_damage
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.inputs import Input

# Parquet stores repeated cells once, so only a first small batch tells how wide the rows are.
_FIRST_BATCH_ROWS = 8


@dataclass(frozen=True)
class ArrowBatch:
    """A `Batch` of Arrow columns."""

    rows: pa.RecordBatch
    size: int = 0
    entry: int | None = None

    def __len__(self) -> int:
        return self.rows.num_rows

    def slice(self, start: int, stop: int) -> "ArrowBatch":
        rows = self.rows.slice(start, min(stop, len(self)) - start)
        return ArrowBatch(rows, self.size * len(rows) // max(1, len(self)), None if start else self.entry)

    def take(self, rows: Sequence[int], columns: dict[str, list[Any]]) -> "ArrowBatch":
        others = self.rows.select([name for name in self.rows.schema.names if name not in columns])
        taken = take_rows(others, rows)
        for name, cells in columns.items():
            taken = taken.append_column(name, pa.array(cells))
        return ArrowBatch(taken, max(taken.nbytes, self.size * min(len(rows), len(self)) // max(1, len(self))))

    def only(self, columns: Collection[str]) -> "ArrowBatch":
        return self  # Only the wanted columns were read.

    def content(self) -> None:
        return None

    def in_file(self, name: str, constants: dict[str, Any]) -> "ArrowBatch":
        if not constants:
            return self
        filled = {name: pa.repeat(value, len(self)) for name, value in constants.items()}
        return replace(
            self, rows=pa.record_batch(filled | dict(zip(self.rows.schema.names, self.rows.columns, strict=True)))
        )

    def values(self, columns: Collection[str]) -> list[Values]:
        present, nulls = set(self.rows.schema.names), [None] * len(self)
        try:
            lists = {name: python_values(self.rows[name]) if name in present else nulls for name in columns}
        except (OverflowError, ValueError) as error:
            if len(self) == 1:
                return [RowError("bad_value", f"a value cannot be used in a prompt: {describe(error)}.")]
            return [self.slice(row, row + 1).values(columns)[0] for row in range(len(self))]
        return [TypedRow({name: values[row] for name, values in lists.items()}) for row in range(len(self))]

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        arrays = []
        for field in schema:
            array = self.rows[field.name] if field.name in self.rows.schema.names else pa.nulls(len(self), field.type)
            try:
                arrays.append(array if array.type == field.type else array.cast(field.type))
            except pa.ArrowException as error:
                raise JobError(
                    f"input: the files give column {field.name!r} different types, and {describe(error)}. "
                    "Store it as one type, or leave it out of input.keep_columns."
                ) from None
        return arrays


def take_rows(batch: pa.RecordBatch, rows: Any) -> pa.RecordBatch:
    """`batch.take(rows)`, also for a batch without columns and for types that Arrow cannot take from."""
    if not batch.num_columns:
        return pa.record_batch({"": pa.nulls(len(rows))}).select([])
    try:
        return batch.take(pa.array(rows, pa.int64()))
    except pa.ArrowNotImplementedError:
        return pa.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in rows)])


class _OpenFile(NamedTuple):
    """A Parquet or Arrow file. Its groups are row groups or record batches, and a batch's `entry` is a group."""

    schema: pa.Schema
    # Reads the named columns, from a group on.
    batches: Callable[[list[str], int], Iterator[ArrowBatch]]
    # The number of rows in each group. None for an Arrow stream, which has no groups.
    group_rows: Callable[[], Iterator[int]] | None


class _TypedReader(Reader):
    seeks = True
    _format: ClassVar[str]

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        # By column: the unified field, and the types that the files have given it.
        self._fields: dict[str, pa.Field] = {}
        self._types: dict[str, list[pa.DataType]] = {}

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[ArrowBatch]:
        try:
            yield from self._read(self._open(stream, name), name, columns, entry or 0)
        except Exception as error:
            if not is_damage(error):
                raise
            raise JobError(
                f"{name}: not a whole {self._format} file: {describe(error)}. Check it and input.format."
            ) from None

    def _read(self, file: _OpenFile, name: str, columns: Collection[str], first_group: int) -> Iterator[ArrowBatch]:
        """Adds a pandas index, turns Periods into text, and applies a managed table's columns and deletions."""
        file = _projected(file, projection, name) if (projection := self.table_file.projection) else file
        index_name, index = _range_index(file)
        stored = fields = [*file.schema, *([pa.field(index_name, pa.int64())] if index_name is not None else [])]
        if mapping := self.table_file.mapping:
            stored, fields = (list(_mapped(pa.struct(fields), mapping, rename)) for rename in (False, True))
        else:
            fields = _with_class_names(list(map(pandas_types.text_field, fields)), file.schema)
        fields = list(map(pa.Field.with_name, fields, self.names.settle([field.name for field in fields], name)))
        self._unify(fields, name)
        wanted = [(old, new) for old, new in zip(stored, fields, strict=True) if new.name in columns]
        deleted = np.flatnonzero(np.unpackbits(np.frombuffer(self.table_file.deleted, np.uint8)))
        stop = sum(islice(file.group_rows(), first_group)) if file.group_rows and (index or len(deleted)) else 0
        for batch in file.batches([old.name for old, _ in wanted if old.name != index_name], first_group):
            start, stop, arrays = stop, stop + len(batch), {}
            for old, new in wanted:
                array = pa.array(index[start:stop], pa.int64()) if old.name == index_name else batch.rows[old.name]
                if frequency := pandas_types.period_frequency(old):
                    array = pandas_types.periods_as_text(array, frequency, new.name)
                arrays[new.name] = array.cast(old.type).view(new.type) if mapping else array
            rows = pa.record_batch(arrays) if arrays else batch.rows
            if len(gone := deleted[slice(*np.searchsorted(deleted, [start, stop]))]):
                rows = take_rows(rows, np.setdiff1d(np.arange(start, stop), gone) - start)
            if len(rows) or not len(gone):
                yield replace(batch, rows=rows)

    def schema(self) -> pa.Schema:
        return pa.schema([field.with_nullable(True) for field in self._fields.values()])

    def _open(self, stream: IO[bytes], name: str) -> _OpenFile:
        raise NotImplementedError

    def _unify(self, fields: list[pa.Field], name: str) -> None:
        for field in fields:
            if field.metadata == MIXED:
                self.notices["mixed_columns", repr(field.name)] = 1
            known = self._fields.get(field.name, field)
            if ORDER in (field.metadata or {}):
                known = self._fields[field.name] = known.with_metadata(field.metadata)
            if class_names(known) and class_names(field) not in ([], class_names(known)):
                raise JobError(
                    f"{name}: it numbers the classes of {field.name!r} differently from the files before it. "
                    "Run the files as separate jobs."
                )
            if field.type in (kinds := self._types.setdefault(field.name, [])):
                continue
            kinds.append(field.type)
            try:
                self._fields[field.name] = known.with_type(common_type(kinds))
            except pa.ArrowException:
                raise JobError(
                    f"{name}: its columns do not fit those of the files before it: {field.name!r} is {field.type} "
                    f"here, and {kinds[0]} there. Store that column as one type, or run the files as separate jobs."
                ) from None
            if needs_text(kinds):
                self.notices["mixed_columns", repr(field.name)] = 1


class ParquetReader(_TypedReader):
    """Parquet files, also those of a Delta or Iceberg table."""

    extensions = (".parquet", ".pq")
    _format = "Parquet"

    def _open(self, stream: IO[bytes], name: str) -> _OpenFile:
        # Spark's timestamps have microseconds, and as nanoseconds would wrap around outside 1677 to 2262.
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit="us")
        groups = range(file.num_row_groups)

        def batches(columns: list[str], first: int) -> Iterator[ArrowBatch]:
            count = _FIRST_BATCH_ROWS if columns else BATCH_ROWS
            for index in groups[first:]:
                group = file.metadata.row_group(index)
                if (row_bytes := group.total_byte_size // max(1, group.num_rows)) > limits.ROW_BYTES:
                    raise limits.row_too_large(name, f"a row of row group {index}")
                count = min(count, _rows_that_fit(row_bytes))
                for number, rows in enumerate(file.iter_batches(count, [index], columns, use_threads=False)):
                    yield ArrowBatch(rows, max(rows.nbytes, row_bytes * len(rows)), None if number else index)
                    count = min(4 * count, _rows_that_fit(max(row_bytes, rows.nbytes // max(1, len(rows)))))
                    file.reader.set_batch_size(count)

        return _OpenFile(file.schema_arrow, batches, lambda: (file.metadata.row_group(i).num_rows for i in groups))


class ArrowReader(_TypedReader):
    """Arrow IPC, in the file or the stream format."""

    extensions = (".arrow", ".arrows", ".feather", ".ipc")
    _format = "Arrow"

    def _open(self, stream: IO[bytes], name: str) -> _OpenFile:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        with pandas_types.unregistered():
            file = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

        def groups(first: int) -> Iterator[pa.RecordBatch]:
            return map(file.get_batch, range(first, file.num_record_batches)) if is_file else file

        def checked(first: int) -> Iterator[pa.RecordBatch]:
            for rows in groups(first):
                rows.validate(full=True)  # Unlike Parquet's, stored offsets are used without a check.
                yield pandas_types.with_storable_categories(rows)

        # The schema does not list the categories, so it is taken from a batch.
        head = list(islice(checked(0), 1)) if any(map(pandas_types.has_other_categories, file.schema)) else []
        schema = head[0].schema if head else file.schema

        def batches(columns: list[str], first: int) -> Iterator[ArrowBatch]:
            for index, rows in enumerate(chain([] if is_file else head, checked(first)), first):
                if (row_bytes := rows.nbytes // max(1, rows.num_rows)) > limits.ROW_BYTES:
                    raise limits.row_too_large(name, "a row")
                group = ArrowBatch(rows.select(columns), rows.nbytes, index if is_file else None)
                count = _rows_that_fit(row_bytes)
                yield from (group.slice(start, start + count) for start in range(0, len(rows), count))

        return _OpenFile(schema, batches, (lambda: map(len, groups(0))) if is_file else None)


def _projected(file: _OpenFile, projection: Projection, name: str) -> _OpenFile:
    """An Iceberg table's data file as if it had been written with the table's present schema."""
    sources = dict(
        zip((column.id for column in projection.columns), projection.sources(file.schema, name), strict=True)
    )

    def batches(names: list[str], first: int) -> Iterator[ArrowBatch]:
        wanted = [(column, sources[column.id]) for column in projection.columns if column.field.name in names]
        for batch in file.batches([old.name for _, old in wanted if old], first):
            arrays = {}
            for column, old in wanted:
                stored, kind = (batch.rows[old.name], old.type) if old else (None, None)
                arrays[column.field.name] = projection.values(column, stored, kind, len(batch))
            yield replace(batch, rows=pa.record_batch(arrays)) if arrays else batch

    return _OpenFile(pa.schema([column.field for column in projection.columns]), batches, file.group_rows)


def _rows_that_fit(row_bytes: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))


def _metadata(schema: pa.Schema, library: bytes) -> Any:
    return json_or_text((schema.metadata or {}).get(library, b"").decode(errors="replace"))


def _range_index(file: _OpenFile) -> tuple[str | None, range]:
    """The name and values of a named pandas RangeIndex, which is stored as metadata and not as a column."""
    match _metadata(file.schema, b"pandas"):
        case {"index_columns": [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]}:
            is_new = step and name not in file.schema.names
            # A table that was filtered or joined since pandas wrote it keeps metadata that no longer fits.
            if is_new and file.group_rows and sum(file.group_rows()) == len(index := range(start, stop, step)):
                return name, index
    return None, range(0)


def _with_class_names(fields: list[pa.Field], schema: pa.Schema) -> list[pa.Field]:
    """Move the names of each ClassLabel of `datasets` onto its field, where they survive from step to step."""
    match _metadata(schema, b"huggingface"):
        case {"info": {"features": dict(features)}}:
            return [_with_feature(field, features.get(field.name)) for field in fields]
    return fields


def _with_feature(field: pa.Field, feature: Any) -> pa.Field:
    match feature:
        case {"_type": "ClassLabel", "names": list(names)} | {"feature": {"_type": "ClassLabel", "names": list(names)}}:
            return field.with_metadata({CLASS_NAMES: json.dumps(list(map(str, names)))})
    return field


def _mapped(kind: pa.DataType, delta_type: Any, rename: bool) -> pa.DataType:
    """A stored type without the fields that the Delta table has dropped. `rename` gives the rest the table's names."""
    if pa.types.is_struct(kind):
        current = {field["metadata"]["delta.columnMapping.physicalName"]: field for field in delta_type["fields"]}
        kept = [(field, current[field.name]) for field in kind if field.name in current]
        return pa.struct(
            {new["name"] if rename else old.name: _mapped(old.type, new["type"], rename) for old, new in kept}
        )
    if pa.types.is_map(kind):
        key = _mapped(kind.key_type, delta_type["keyType"], rename)
        return pa.map_(key, _mapped(kind.item_type, delta_type["valueType"], rename))
    if pa.types.is_list(kind):
        return pa.list_(_mapped(kind.value_type, delta_type["elementType"], rename))
    return kind
