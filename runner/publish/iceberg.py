"""An Iceberg table, through pyiceberg.

pyarrow writes and reads the data files, since pyiceberg would turn a null list of structs into an empty one.
"""

import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.inputs.iceberg import catalog_error, open_catalog, require_pyiceberg
from rowmill.runner.publish.columns import table_schema
from rowmill.runner.publish.target import KEY, MARK, READ_ROWS, ConflictError, Target
from rowmill.schemas.catalogs import sqlite_file
from rowmill.schemas.errors import JobError, RowmillError

if TYPE_CHECKING:
    from pyiceberg.manifest import DataFile
    from pyiceberg.table import Table, Transaction

_CATALOG, _FIELD_ID = f"{KEY}.catalog", b"PARQUET:field_id"


class IcebergTarget(Target):
    """The main branch of an Iceberg table in a catalogue."""

    title, has_times_of_day = "Iceberg", True

    def _open(self) -> None:
        require_pyiceberg(KEY)
        from pyiceberg.catalog import MetastoreCatalog
        from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

        self._properties, self._identifier = self.settings.catalog or {}, str(self.settings.table)
        self._table: Table | None = None
        # Opening the catalogue would create its file.
        if (file := sqlite_file(self._properties.get("uri"))) and not Path(file).exists():
            return self._require_location(self._properties)
        catalog = open_catalog(self._properties, _CATALOG)
        try:
            self._table = table = catalog.load_table(self._identifier)
        except (NoSuchTableError, NoSuchNamespaceError):
            namespace = self._identifier.rpartition(".")[0]
            properties = catalog.load_namespace_properties(namespace) if catalog.namespace_exists(namespace) else {}
            # A REST catalogue chooses the place itself.
            is_metastore = isinstance(catalog, MetastoreCatalog)
            return self._require_location(catalog.properties | properties) if is_metastore else None
        self.schema, mark = table.schema().as_arrow(), table.properties.get(MARK)
        self.is_marked, self.has_identity = mark is not None, mark == self.identity
        self.unsupported = None if table.spec().is_unpartitioned() else "partitions"
        self._set_version(table)
        self._tasks = {task.file.file_path: task for task in table.scan().plan_files()} if self.is_marked else {}
        self.files = list(self._tasks)
        return None

    def _require_location(self, properties: Mapping[str, Any]) -> None:
        if not (properties.get("warehouse") or properties.get("location")):
            raise JobError(f"{_CATALOG}: it does not say where a new table's files go. Add warehouse: FOLDER.")

    def _set_version(self, table: "Table") -> None:
        self.version, self.state = table.metadata.current_snapshot_id, table.metadata_location

    def _read(self, path: str, columns: list[str]) -> Iterator[pa.Table]:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan
        from pyiceberg.schema import Schema

        assert self._table is not None
        table, task = self._table, self._tasks[path]
        fields = [field for field in table.schema().fields if field.name in columns]
        if task.file.file_format == "PARQUET" and not task.delete_files:
            with table.io.new_input(path).open() as stream:
                file = pq.ParquetFile(stream, pre_buffer=False)
                stored = {(field.metadata or {}).get(_FIELD_ID): field.name for field in file.schema_arrow}
                names = {stored.get(str(field.field_id).encode()): field.name for field in fields}
                if None not in names:
                    for batch in file.iter_batches(READ_ROWS, columns=list(names), use_threads=False):
                        yield pa.table(batch.select(list(names))).rename_columns(list(names.values()))
                    return
        scan = ArrowScan(table.metadata, table.io, Schema(*fields), AlwaysTrue())
        yield from map(pa.table, scan.to_record_batches([task]))

    def _begin(self, schema: pa.Schema | None) -> None:
        from pyiceberg.exceptions import NamespaceAlreadyExistsError, TableAlreadyExistsError

        self._added: list[DataFile] = []
        self._transaction: Transaction
        if self._table is None:
            catalog = open_catalog(self._properties, _CATALOG)
            if not catalog.namespace_exists(namespace := self._identifier.rpartition(".")[0]):
                with suppress(NamespaceAlreadyExistsError):
                    catalog.create_namespace(namespace)
            try:
                self._transaction = catalog.create_table_transaction(
                    self._identifier, schema, properties={MARK: self.identity}
                )
            except TableAlreadyExistsError:
                raise ConflictError from None
            # Only the staged table has the credentials that a REST catalogue lends, and pyiceberg has no getter for it.
            self._io = self._transaction._table.io
            return
        self._transaction, self._io = self._table.transaction(), self._table.io
        if schema is not None:
            assert self.schema is not None
            old = table_schema(self.schema, self)
            with self._transaction.update_schema() as update:
                for field in (field for field in old if field not in list(schema)):
                    update.delete_column((field.name,))
            with self._transaction.update_schema() as update:
                update.union_by_name(schema)

    def _write(self, table: pa.Table) -> None:
        from pyiceberg.io.pyarrow import parquet_file_to_data_file
        from pyiceberg.table.locations import load_location_provider

        metadata = self._transaction.table_metadata
        schema, locations = metadata.schema().as_arrow(), load_location_provider(metadata.location, metadata.properties)
        self.written.append(path := locations.new_data_location(f"{uuid.uuid4()}.parquet"))
        with self._io.new_output(path).create() as stream:
            rows = table.select(schema.names).cast(schema)
            pq.write_table(rows, stream, compression="zstd", store_decimal_as_integer=True, store_schema=False)
        self._added.append(parquet_file_to_data_file(self._io, metadata, path))

    def _commit(self, removed: Collection[str]) -> None:
        from pyiceberg.exceptions import CommitFailedException, TableAlreadyExistsError, ValidationException
        from pyiceberg.expressions import AlwaysTrue

        with self._transaction.update_snapshot().overwrite() as snapshot:
            # An overwrite deletes only the files that it names. This makes any other commit of rows a conflict.
            snapshot.delete_by_predicate(AlwaysTrue())
            for path in removed:
                snapshot.delete_data_file(self._tasks[path].file)
            for file in self._added:
                snapshot.append_data_file(file)
        try:
            self._set_version(self._transaction.commit_transaction())
        except (CommitFailedException, TableAlreadyExistsError, ValidationException):
            raise ConflictError from None

    def _delete(self, path: str) -> None:
        self._io.delete(path)

    def _error(self, action: str, error: Exception) -> RowmillError:
        return catalog_error(self.settings.catalog or {}, KEY, action, error)
