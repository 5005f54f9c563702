"""A Delta table, through deltalake and its own storage client."""

import json
import time
import uuid
from collections.abc import Collection, Iterator
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector, FileType

from rowmill.runner.publish.target import KEY, MARK, READ_ROWS, ConflictError, Target
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.retries import fault_of

if TYPE_CHECKING:
    from deltalake import CommitProperties, DeltaTable

# Tells the files of a first publication that was killed from those of a stranger's folder.
_FILE_PREFIX = "rowmill-"
_LONGEST_BOUND = 64


class DeltaTarget(Target):
    """A Delta table in a folder."""

    title, has_times_of_day = "Delta", False

    def _open(self) -> None:
        if find_spec("deltalake") is None:
            raise JobError(
                f"{KEY}: a Delta table needs a package that is not installed. Install rowmill with its `delta` extra."
            )
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        self._uri = str(self.settings.uri).removeprefix("file://")
        self._folder = None if "://" in self._uri else Path(self._uri)
        options = self.settings.storage_options.items()
        self._options = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options}
        self._table: DeltaTable | None = None
        if self._folder and not self._folder.is_dir():
            if self._folder.exists():
                raise self.foreign()
            return
        try:
            self._table = table = DeltaTable(self._uri, storage_options=self._options)
        except TableNotFoundError:
            for info in self._storage.get_file_info_selector(FileSelector("", allow_not_found=True, recursive=True)):
                if info.type == FileType.File and not info.path.startswith((_FILE_PREFIX, "_delta_log/", ".")):
                    raise self.foreign() from None
            return
        metadata = table.metadata()
        features = {
            "partitions": metadata.partition_columns,
            "constraints": any(name.startswith("delta.constraints.") for name in metadata.configuration),
            "column mapping": metadata.configuration.get("delta.columnMapping.mode", "none") != "none",
            "deletion vectors": "deletionVectors" in (table.protocol().reader_features or ()),
        }
        self.unsupported = next((name for name, is_used in features.items() if is_used), None)
        self.schema, mark = pa.schema(table.schema().to_arrow()), table.transaction_version(MARK)
        self.is_marked, self.has_identity = mark is not None, mark == self._mark
        self._set_version(metadata.id, table.version())
        actions = pa.table(table.get_add_actions())
        paths = map(unquote, actions["path"].to_pylist())
        self._sizes = dict(zip(paths, actions["size_bytes"].to_pylist(), strict=True))
        self.files = list(self._sizes)

    def _set_version(self, table_id: object, version: int) -> None:
        self.version, self.state = version, f"{table_id} {version}"

    @property
    def _mark(self) -> int:
        """The identity as the version of an application's transaction. deltalake refuses a table property of ours."""
        return int(digest(self.identity)[:12], 16)

    @cached_property
    def _storage(self) -> Any:
        from deltalake.fs import DeltaStorageHandler

        return DeltaStorageHandler(self._uri, self._options)

    def _read(self, path: str, columns: list[str]) -> Iterator[pa.Table]:
        with self._storage.open_input_file(path) as stream:
            file = pq.ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit="us")
            for batch in file.iter_batches(READ_ROWS, columns=columns, use_threads=False):
                yield pa.table(batch)

    def _begin(self, schema: pa.Schema | None) -> None:
        self._new_schema = schema
        self._added: list[Any] = []
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)

    def _write(self, table: pa.Table) -> None:
        from deltalake.transaction import AddAction

        self.written.append(path := f"{_FILE_PREFIX}{uuid.uuid4()}.parquet")
        with self._storage.open_output_stream(path) as stream:
            # Snappy is what every reader of Delta has.
            pq.write_table(table, stream, compression="snappy", store_schema=False)
            size = stream.tell()
        self._added.append(AddAction(path, size, {}, _milliseconds(), True, _statistics(table)))

    def _commit(self, removed: Collection[str]) -> None:
        from deltalake import CommitProperties, Transaction
        from deltalake.exceptions import CommitFailedError

        # Delta would lay our changes over another's commit if the two share no file, which mixes two outputs.
        once = CommitProperties(max_commit_retries=0, app_transactions=[Transaction(MARK, self._mark, _milliseconds())])
        try:
            self._create(once) if self._table is None else self._update(self._table, removed, once)
        except CommitFailedError:
            raise ConflictError from None

    def _create(self, once: "CommitProperties") -> None:
        from deltalake import DeltaTable, Schema
        from deltalake.exceptions import DeltaError
        from deltalake.transaction import create_table_with_add_actions

        assert self._new_schema is not None
        schema, options = Schema.from_arrow(self._new_schema), self._options
        try:
            create_table_with_add_actions(
                self._uri, schema, self._added, storage_options=options, commit_properties=once
            )
        except DeltaError:
            if DeltaTable.is_deltatable(self._uri, options):
                raise ConflictError from None
            raise
        self._set_version(DeltaTable(self._uri, version=0, storage_options=options).metadata().id, 0)

    def _update(self, table: "DeltaTable", removed: Collection[str], once: "CommitProperties") -> None:
        from deltalake import TableFeatures
        from deltalake.transaction import RemoveAction

        schema, version = self._new_schema, table.version() + 1
        if schema is None:
            gone = [RemoveAction(path, True, _milliseconds(), self._sizes[path], {}) for path in removed]
            table.create_write_transaction([*gone, *self._added], "append", table.schema(), commit_properties=once)
        else:
            # deltalake would commit such a column without its feature, after which nothing can open the table.
            if _has_naive_times(pa.struct(schema)) and "timestampNtz" not in (table.protocol().reader_features or ()):
                table.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True, commit_properties=once)
                version += 1
            table.create_write_transaction(self._added, "overwrite", schema, commit_properties=once)
        self._set_version(table.metadata().id, version)

    def _delete(self, path: str) -> None:
        self._storage.delete_file(path)

    def _error(self, action: str, error: Exception) -> RowmillError:
        problem = f"{KEY}: cannot {action}: {describe(error)}."
        if isinstance(error, OSError) and fault_of(error) == "passing":
            return RunError(f"{problem} Finished work is kept; run the command again.")
        return JobError(f"{problem} Check its uri, permissions and {KEY}.storage_options.")


def _milliseconds() -> int:
    return time.time_ns() // 1_000_000


def _has_naive_times(kind: pa.DataType) -> bool:
    if pa.types.is_timestamp(kind):
        return kind.tz is None
    return any(_has_naive_times(kind.field(index).type) for index in range(kind.num_fields))


def _statistics(table: pa.Table) -> str:
    """What lets a reader skip a file, as Delta's JSON. Bounds are given only where JSON holds them exactly."""
    lows, highs, nulls = {}, {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = column.type
        if not pa.types.is_nested(kind):
            nulls[name] = column.null_count
        if pa.types.is_integer(kind) or pa.types.is_string(kind):
            low, high = (bound.as_py() for bound in pc.min_max(column).values())
            if low is not None and max(len(str(low)), len(str(high))) <= _LONGEST_BOUND:
                lows[name], highs[name] = low, high
    return json.dumps({"numRecords": len(table), "minValues": lows, "maxValues": highs, "nullCount": nulls})
