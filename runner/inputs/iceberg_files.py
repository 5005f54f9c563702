"""The data files of an Iceberg table's snapshot, each with its deleted rows and its way to the table's columns."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowmill.backends.filesystems import protocols_of, storage_error
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.field_ids import Column, Projection
from rowmill.runner.inputs.tables import TableFile
from rowmill.schemas.errors import JobError, RowmillError, describe
from rowmill.schemas.retries import retried

THREADS = 16
_REWRITE = "Rewrite the table's files, as Spark's rewrite_data_files does"
_SCHEMES = {"s3n": "s3", "abfss": "abfs"}
_SMALL_TYPES = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


class _Bytes:
    """A file that has been read, with as much of pyiceberg's InputFile as its readers use."""

    def __init__(self, location: str, data: bytes) -> None:
        self.location, self._data = location, data

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self._data)


class TableStorage:
    """Reads a table's files through the job's own file system, of which pyiceberg's clients know nothing.

    `folder` is where the table lies, if that is known. It may be a copy, whose files still name the original.
    """

    def __init__(self, filesystem: Any, name: str, folder: str | None) -> None:
        self.filesystem, self.name, self._folder, self._original = filesystem, name, folder, ""

    def metadata(self, path: str) -> Any:
        from pyiceberg.serializers import FromInputFile

        # pyiceberg knows only one of the two spellings of a compressed file.
        location = path.replace(".metadata.json.gz", ".gz.metadata.json")
        with self.reading():
            metadata = FromInputFile.table_metadata(_Bytes(location, self._read(path)))  # type: ignore[arg-type]
        original, snapshot = _without_scheme(metadata.location).rstrip("/"), metadata.current_snapshot()
        # A table may keep its metadata apart from its data. The folder around that says nothing of the data, then.
        is_together = snapshot and _without_scheme(snapshot.manifest_list).startswith(f"{original}/metadata/")
        self._original = f"{original}/" if is_together else ""
        return metadata

    def new_input(self, location: str) -> _Bytes:
        """As in pyiceberg's FileIO."""
        return _Bytes(location, self._read(self.path_of(location)))

    def path_of(self, location: str) -> str:
        """The path of a file that the table's metadata names."""
        if self._folder and self._original and (path := _without_scheme(location)).startswith(self._original):
            return f"{self._folder}/{path.removeprefix(self._original)}"
        scheme = match[1] if (match := re.match(r"(\w+):/", location)) else "file"
        if _SCHEMES.get(scheme, scheme) not in protocols_of(self.filesystem):
            raise JobError(
                f"input.uri: {self.name} has files on other storage ({scheme}://), which rowmill does not follow. "
                f"{_REWRITE}."
            )
        return self.filesystem._strip_protocol(re.sub(r"^s3n:", "s3:", location))

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except RowmillError:
            raise
        except Exception as error:
            raise JobError(
                f"input.uri: the Iceberg metadata of {self.name} cannot be read: {describe(error)}. "
                "Check that the table is complete, or write it to a folder of plain Parquet."
            ) from None

    def missing(self, path: str) -> JobError:
        return JobError(
            f"input.uri: the Iceberg table {self.name} lists {path.rpartition('/')[2]}, which is missing. "
            "Check that the table is complete, and that its snapshot has not expired."
        )

    def _read(self, path: str) -> bytes:
        try:
            return retried(lambda: self.filesystem.cat_file(path))
        except FileNotFoundError:
            raise self.missing(path) from None
        except Exception as error:
            raise storage_error("input.uri", f"read {self.name}", error) from None


def _without_scheme(location: str) -> str:
    """Writers spell one place as file:/a, file:///a and /a, or as s3://a and s3a://a."""
    return re.sub(r"^\w+:(?=/)", "", location).lstrip("/")


def data_files(storage: TableStorage, metadata: Any) -> dict[str, TableFile]:
    """The files of the current snapshot by their paths, in the order of writing, so that an append adds to the end."""
    from pyiceberg.manifest import DataFileContent, read_manifest_list

    if not (snapshot := metadata.current_snapshot()):
        return {}
    with storage.reading():
        manifests: list[Any] = list(read_manifest_list(storage.new_input(snapshot.manifest_list)))  # type: ignore[arg-type]
        by_content = defaultdict(list)
        for entries in in_parallel(lambda manifest: manifest.fetch_manifest_entry(storage), manifests, THREADS):
            for entry in entries:
                by_content[entry.data_file.content].append(entry)
        # Version 1 of the format has no sequence numbers.
        times = {old.snapshot_id: old.timestamp_ms for old in metadata.snapshots if metadata.format_version == 1}
        data = sorted(
            by_content[DataFileContent.DATA],
            key=lambda entry: (entry.sequence_number, times.get(entry.snapshot_id, 0), entry.data_file.file_path),
        )
        _check_readable(storage.name, data, by_content[DataFileContent.EQUALITY_DELETES], metadata.specs())
        deleted = _deleted_rows(storage, data, by_content[DataFileContent.POSITION_DELETES])
        aliases = dict(_aliases(metadata.name_mapping() or ()))
        columns = tuple(_column(field, aliases) for field in metadata.schema().fields)
        schema, types = pa.schema([column.field for column in columns]), dict(_types(columns))
        specs, files = metadata.specs(), {}
        for order, file in enumerate(entry.data_file for entry in data):
            projection = Projection(columns, _partition(file, specs[file.spec_id], types))
            rows = np.packbits(deleted[file.file_path]).tobytes() if file.file_path in deleted else b""
            files[storage.path_of(file.file_path)] = TableFile(order, {}, schema, deleted=rows, projection=projection)
    if len(files) < len(data):
        raise JobError(f"input.uri: {storage.name} lists one data file twice, and so repeats its rows. {_REWRITE}.")
    return files


def _check_readable(name: str, data: list[Any], equality_deletes: list[Any], specs: dict[int, Any]) -> None:
    # By partition, and under None for the whole table: the sequence number of the oldest file.
    oldest: dict[Any, int] = {}
    for entry in data:
        file = entry.data_file
        if file.file_format.name != "PARQUET" or file.key_metadata:
            kind = "encrypted" if file.key_metadata else file.file_format.name
            raise JobError(f"input.uri: {name} has {kind} data files, and rowmill reads plain Parquet. {_REWRITE}.")
        for partition in (None, (file.spec_id, file.partition)):
            oldest.setdefault(partition, entry.sequence_number)
    # Such a delete applies only to older files, and may stay in the table long after those were rewritten.
    for entry in equality_deletes:
        file = entry.data_file
        partition = None if specs[file.spec_id].is_unpartitioned() else (file.spec_id, file.partition)
        if oldest.get(partition, entry.sequence_number) < entry.sequence_number:
            raise JobError(f"input.uri: {name} has equality deletes, which rowmill does not apply. {_REWRITE}.")


def _deleted_rows(storage: TableStorage, data: list[Any], deletes: list[Any]) -> dict[str, np.ndarray]:
    """By the location of a data file, a mask of the rows that position deletes or a deletion vector remove."""
    entries, masks = {entry.data_file.file_path: entry for entry in data}, {}
    # One Puffin file holds the vectors of many entries. A vector in it that was replaced is within its successor.
    for delete in {entry.data_file.file_path: entry for entry in deletes}.values():
        for location, positions in _positions(storage, delete.data_file):
            if (entry := entries.get(location)) and entry.sequence_number <= delete.sequence_number:
                if location not in masks:
                    masks[location] = np.zeros(entry.data_file.record_count, bool)
                masks[location][positions.to_numpy()] = True
    return masks


def _positions(storage: TableStorage, file: Any) -> Iterator[tuple[str, pa.ChunkedArray]]:
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    if file.file_format.name not in ("PUFFIN", "PARQUET"):
        raise JobError(f"input.uri: {storage.name} has delete files in {file.file_format.name}. {_REWRITE}.")
    stream = storage.new_input(file.file_path).open()
    if file.file_format.name == "PUFFIN":
        vectors = deletion_vectors_from_puffin_file(PuffinFile(stream.read()))
        yield from ((vector.referenced_data_file, vector.to_vector()) for vector in vectors)
        return
    rows = pq.ParquetFile(stream, read_dictionary=["file_path"]).read(["file_path", "pos"]).unify_dictionaries()
    for location in pc.unique(rows["file_path"]).to_pylist():
        yield location, rows["pos"].filter(pc.equal(rows["file_path"], location))


def _aliases(mapping: Any) -> Iterator[tuple[int, tuple[str, ...]]]:
    for field in mapping:
        yield field.field_id, tuple(field.names)
        yield from _aliases(field.fields)


def _column(field: Any, aliases: dict[int, tuple[str, ...]]) -> Column:
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.types import ListType, MapType, StructType

    children: tuple[Column, ...] = ()
    match field.field_type:
        case StructType() as struct:
            children = tuple(_column(inner, aliases) for inner in struct.fields)
            kind = pa.struct([child.field for child in children])
        case ListType() as items:
            children = (_column(items.element_field, aliases),)
            kind = pa.list_(children[0].field.type)
        case MapType() as pairs:
            children = (_column(pairs.key_field, aliases), _column(pairs.value_field, aliases))
            kind = pa.map_(children[0].field.type, children[1].field.type)
        case primitive:
            kind = schema_to_pyarrow(primitive)
            kind = next((small for large, small in _SMALL_TYPES.items() if kind == large), kind)
    default = None if field.initial_default is None else _scalar(field.initial_default, kind)
    return Column(field.field_id, pa.field(field.name, kind), children, aliases.get(field.field_id, ()), default)


def _types(columns: tuple[Column, ...]) -> Iterator[tuple[int, pa.DataType]]:
    for column in columns:
        yield column.id, column.field.type
        yield from _types(column.children)


def _partition(file: Any, spec: Any, types: dict[int, pa.DataType]) -> dict[int, pa.Scalar]:
    """The values of the columns that the file is partitioned by as they are, and not by their day or hash."""
    return {
        field.source_id: _scalar(file.partition[at], types[field.source_id])
        for at, field in enumerate(spec.fields)
        if str(field.transform) == "identity" and field.source_id in types
    }


def _scalar(value: Any, kind: pa.DataType) -> pa.Scalar:
    return pa.scalar(value.bytes if isinstance(value, UUID) else value, kind)
