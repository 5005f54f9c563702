"""Parquet files, one row group at a time. Columns that pass through never become Python values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.readers.base import BATCH_ROWS, Values, check_unique
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Input


@dataclass(frozen=True)
class ArrowBatch:
    rows: pa.RecordBatch

    def __len__(self) -> int:
        return self.rows.num_rows

    def slice(self, start: int, stop: int) -> "ArrowBatch":
        return ArrowBatch(self.rows.slice(start, min(stop, len(self)) - start))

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


class ParquetReader:
    extensions: ClassVar[tuple[str, ...]] = (".parquet", ".pq")
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Input) -> None:
        self._schema: pa.Schema | None = None

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[ArrowBatch]:
        try:
            file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
            self._unify(file.schema_arrow, name)
            wanted = [column for column in file.schema_arrow.names if column in columns]
            for group in range(file.num_row_groups):
                for rows in file.iter_batches(BATCH_ROWS, row_groups=[group], columns=wanted, use_threads=False):
                    yield ArrowBatch(rows)
        except (pa.ArrowException, OSError) as error:
            # Arrow reports damage as a bare OSError; the system's own errors have a number or a subclass.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise JobError(f"{name}: not a whole Parquet file: {describe(error)}. Check it and input.format.") from None

    def observe(self, batch: Any) -> None:
        """A file's footer has already said all."""

    def schema(self) -> pa.Schema:
        return pa.schema([field.with_nullable(True) for field in self._schema or ()])

    def _unify(self, schema: pa.Schema, name: str) -> None:
        check_unique(schema.names, name)
        try:
            self._schema = pa.unify_schemas([self._schema or schema, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise JobError(
                f"{name}: its columns do not fit those of the files before it: {describe(error)}. "
                "Store that column as one type, or run the files as separate jobs."
            ) from None
