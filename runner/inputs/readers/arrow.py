"""Parquet and Arrow files. Columns that pass through never become Python values."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Reader, Values
from rowmill.runner.inputs.readers.compression import is_damage
from rowmill.schemas.errors import JobError, RowError, describe

# Gives a file's rows, with the named columns.
_Batches = Callable[[list[str]], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class ArrowBatch:
    rows: pa.RecordBatch

    def __len__(self) -> int:
        return self.rows.num_rows

    def slice(self, start: int, stop: int) -> "ArrowBatch":
        return ArrowBatch(self.rows.slice(start, min(stop, len(self)) - start))

    def with_constants(self, constants: dict[str, Any]) -> "ArrowBatch":
        own = dict(zip(self.rows.schema.names, self.rows.columns, strict=True))
        return ArrowBatch(
            pa.record_batch({name: pa.repeat(value, len(self)) for name, value in constants.items()} | own)
        )

    def values(self, columns: Collection[str]) -> list[Values]:
        present = set(self.rows.schema.names)
        try:
            lists = {name: self.rows[name].to_pylist() if name in present else [None] * len(self) for name in columns}
        except (OverflowError, ValueError) as error:
            if len(self) == 1:
                return [RowError("bad_value", f"a value cannot be used in a prompt: {describe(error)}.")]
            return [self.slice(row, row + 1).values(columns)[0] for row in range(len(self))]
        return [{name: values[row] for name, values in lists.items()} for row in range(len(self))]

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
    _schema: pa.Schema | None = None

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[ArrowBatch]:
        try:
            schema, batches = self._open(stream, name)
            names = self._names.settle(schema.names, name)
            self._unify(pa.schema([field.with_name(new) for field, new in zip(schema, names, strict=True)]), name)
            wanted = {old: new for old, new in zip(schema.names, names, strict=True) if new in columns}
            for rows in batches(list(wanted)):
                yield ArrowBatch(rows.select(list(wanted)).rename_columns(list(wanted.values())) if wanted else rows)
        except Exception as error:
            if not is_damage(error):
                raise
            raise JobError(
                f"{name}: not a whole {self._format} file: {describe(error)}. Check it and input.format."
            ) from None

    def schema(self) -> pa.Schema:
        return pa.schema([field.with_nullable(True) for field in self._schema or ()])

    def _open(self, stream: IO[bytes], name: str) -> tuple[pa.Schema, _Batches]:
        raise NotImplementedError

    def _unify(self, schema: pa.Schema, name: str) -> None:
        try:
            self._schema = pa.unify_schemas([self._schema or schema, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise JobError(
                f"{name}: its columns do not fit those of the files before it: {describe(error)}. "
                "Store that column as one type, or run the files as separate jobs."
            ) from None


class ParquetReader(_TypedReader):
    extensions = (".parquet", ".pq")
    _format = "Parquet"

    def _open(self, stream: IO[bytes], name: str) -> tuple[pa.Schema, _Batches]:
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)

        def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                row_bytes = group.total_byte_size // max(1, group.num_rows)
                if row_bytes > limits.ROW_BYTES:
                    raise limits.row_too_large(name, f"a row of row group {index}")
                size = min(BATCH_ROWS, limits.ROW_BYTES // max(1, row_bytes))
                yield from file.iter_batches(size, row_groups=[index], columns=columns, use_threads=False)

        return file.schema_arrow, batches


class ArrowReader(_TypedReader):
    extensions = (".arrow", ".arrows", ".feather", ".ipc")
    _format = "Arrow"

    def _open(self, stream: IO[bytes], name: str) -> tuple[pa.Schema, _Batches]:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        file = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

        def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
            for rows in map(file.get_batch, range(file.num_record_batches)) if is_file else file:
                rows.validate(full=True)  # Unlike Parquet's, its offsets are used as they are stored.
                if rows.nbytes > limits.ROW_BYTES * max(1, rows.num_rows):
                    raise limits.row_too_large(name, "a row")
                yield from (rows.slice(at, BATCH_ROWS).select(columns) for at in range(0, len(rows), BATCH_ROWS))

        return file.schema, batches
