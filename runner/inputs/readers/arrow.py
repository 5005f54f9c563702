"""Parquet and Arrow files. Columns that pass through never become Python values."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import IO, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.inputs.features import MIXED, class_names, named_range_index, with_class_names
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_BYTES, BATCH_ROWS, Reader, TypedRow, Values
from rowmill.runner.inputs.readers.compression import is_damage
from rowmill.runner.inputs.readers.names import ColumnNames
from rowmill.runner.inputs.readers.unifying import common_type, needs_text
from rowmill.runner.inputs.readers.views import OpenFile, Rows, TableView, seen_through, take_rows, with_range_index
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.inputs import Input

# Cells that repeat are stored once, so only reading some tells how wide the rows are.
_FIRST_BATCH_ROWS = 8


@dataclass(frozen=True)
class ArrowBatch:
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
        return self  # No others were read.

    def content(self) -> None:
        return None

    def in_file(self, name: str, constants: dict[str, Any]) -> "ArrowBatch":
        if not constants:
            return self
        own = dict(zip(self.rows.schema.names, self.rows.columns, strict=True))
        filled = {name: pa.repeat(value, len(self)) for name, value in constants.items()} | own
        return replace(self, rows=pa.record_batch(filled))

    def values(self, columns: Collection[str]) -> list[Values]:
        present = set(self.rows.schema.names)
        try:
            lists = {name: self.rows[name].to_pylist() if name in present else [None] * len(self) for name in columns}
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


class _TypedReader(Reader):
    seeks = True
    _format: ClassVar[str]

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        # Each column as it will be, and the types that the files have given it.
        self._fields: dict[str, pa.Field] = {}
        self._types: dict[str, list[pa.DataType]] = {}

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[ArrowBatch]:
        return self.read_member(stream, name, columns, entry, None)

    def read_member(
        self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any, view: TableView | None
    ) -> Iterator[ArrowBatch]:
        """As `read`, for a file of a managed table."""
        try:
            file = seen_through(with_range_index(self._open(stream, name)), view)
            schema = with_class_names(file.schema)
            names = self.names.settle(schema.names, name)
            self._unify(pa.schema([field.with_name(new) for field, new in zip(schema, names, strict=True)]), name)
            wanted = {old: new for old, new in zip(schema.names, names, strict=True) if new in columns}
            for batch in starmap(ArrowBatch, file.batches(list(wanted), entry or 0)):
                named = batch.rows.select(list(wanted)).rename_columns(list(wanted.values())) if wanted else batch.rows
                yield replace(batch, rows=named)
        except Exception as error:
            if not is_damage(error):
                raise
            raise JobError(
                f"{name}: not a whole {self._format} file: {describe(error)}. Check it and input.format."
            ) from None

    def schema(self) -> pa.Schema:
        return pa.schema([field.with_nullable(True) for field in self._fields.values()])

    def _open(self, stream: IO[bytes], name: str) -> OpenFile:
        raise NotImplementedError

    def _unify(self, schema: pa.Schema, name: str) -> None:
        for field in schema:
            if field.metadata == MIXED:
                self.noted["mixed_columns", repr(field.name)] = 1
            known, own = (class_names(each) for each in (self._fields.get(field.name, field), field))
            if known and own and known != own:
                raise JobError(
                    f"{name}: it numbers the classes of {field.name!r} otherwise than the files before it. "
                    "Run the files as separate jobs."
                )
            if field.type in (kinds := self._types.setdefault(field.name, [])):
                continue
            kinds.append(field.type)
            try:
                self._fields[field.name] = self._fields.get(field.name, field).with_type(common_type(kinds))
            except pa.ArrowException:
                raise JobError(
                    f"{name}: its columns do not fit those of the files before it: {field.name!r} is {field.type} "
                    f"here, and {kinds[0]} there. Store that column as one type, or run the files as separate jobs."
                ) from None
            if needs_text(kinds):
                self.noted["mixed_columns", repr(field.name)] = 1


class ParquetReader(_TypedReader):
    extensions = (".parquet", ".pq")
    _format = "Parquet"

    def _open(self, stream: IO[bytes], name: str) -> OpenFile:
        # Spark's timestamps have microseconds, and as nanoseconds would wrap around outside 1677 to 2262.
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit="us")

        def batches(columns: list[str], first: int) -> Iterator[Rows]:
            count = _FIRST_BATCH_ROWS if columns else BATCH_ROWS
            for index in range(first, file.num_row_groups):
                group = file.metadata.row_group(index)
                row_bytes = group.total_byte_size // max(1, group.num_rows)
                if row_bytes > limits.ROW_BYTES:
                    raise limits.row_too_large(name, f"a row of row group {index}")
                count = min(count, _rows_that_fit(row_bytes))
                for number, rows in enumerate(file.iter_batches(count, [index], columns, use_threads=False)):
                    yield rows, max(rows.nbytes, row_bytes * len(rows)), None if number else index
                    count = min(4 * count, _rows_that_fit(max(row_bytes, rows.nbytes // max(1, len(rows)))))
                    file.reader.set_batch_size(count)

        def rows_before(index: int) -> int:
            return sum(file.metadata.row_group(each).num_rows for each in range(index))

        return OpenFile(file.schema_arrow, batches, rows_before, file.metadata.num_rows)


class ArrowReader(_TypedReader):
    extensions = (".arrow", ".arrows", ".feather", ".ipc")
    _format = "Arrow"

    def _open(self, stream: IO[bytes], name: str) -> OpenFile:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        file = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

        def batches(columns: list[str], first: int) -> Iterator[Rows]:
            stored = map(file.get_batch, range(first, file.num_record_batches)) if is_file else file
            for index, rows in enumerate(stored, first):
                rows.validate(full=True)  # Unlike Parquet's, its offsets are used as they are stored.
                if (row_bytes := rows.nbytes // max(1, rows.num_rows)) > limits.ROW_BYTES:
                    raise limits.row_too_large(name, "a row")
                whole = ArrowBatch(rows.select(columns), rows.nbytes, index if is_file else None)
                count = _rows_that_fit(row_bytes)
                pieces = (whole.slice(at, at + count) for at in range(0, len(rows), count))
                yield from ((piece.rows, piece.size, piece.entry) for piece in pieces)

        def rows_before(index: int) -> int:
            return sum(file.get_batch(each).num_rows for each in range(index))

        # Counting takes reading it, which is worth it only to check an index.
        counts = is_file and named_range_index(file.schema)
        return OpenFile(file.schema, batches, rows_before, rows_before(file.num_record_batches) if counts else None)


def _rows_that_fit(row_bytes: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))
