"""Finds the Iceberg table that `input.uri` names, and the one version of it that a run reads."""

import posixpath
import re
from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from loguru import logger

from rowmill.backends.filesystems import info_of, open_filesystem
from rowmill.runner.inputs.iceberg import catalog_error, open_catalog, require_pyiceberg
from rowmill.runner.inputs.iceberg_files import TableStorage
from rowmill.runner.inputs.snapshots import Snapshots
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, restore_environment
from rowmill.schemas.public import hider
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import Snapshot

IN_CATALOG = "iceberg://"
_FORMATS = ("auto", "parquet", "iceberg")
# v3.metadata.json is committed by its very name. 00003-UUID.metadata.json is committed in a catalogue.
_METADATA_NAME = re.compile(r"(?:v(\d+)|(\d+)-[\w-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?")


class IcebergTable(NamedTuple):
    """A table as of one metadata file."""

    storage: TableStorage
    metadata: Any
    snapshot: Snapshot


def find_table(job: Job, snapshots: Snapshots, uri: str) -> IcebergTable | None:
    """The table that `uri` names by a catalogue, its folder or its metadata file. None if it names none."""
    if uri.startswith(IN_CATALOG):
        return _in_catalog(job, snapshots, uri)
    if job.input.format not in _FORMATS or uri.startswith(("http://", "https://")):
        return None
    filesystem, path = open_filesystem("input.uri", uri, job.input.storage_options)
    folder, name = posixpath.split(path := path.rstrip("/"))
    is_metadata = _METADATA_NAME.fullmatch(name) or (job.input.format == "iceberg" and ".metadata.json" in name)
    if is_metadata and info_of(filesystem, path):
        versions, root = {0: [name]}, posixpath.dirname(folder) if folder.endswith("/metadata") else None
    else:
        folder, root = f"{path}/metadata", path
        versions = _versions(filesystem, folder)
    if not versions:
        if job.input.format == "iceberg":
            raise JobError(
                f"input.format: {uri} is no Iceberg table. Name the folder that holds `metadata`, a metadata file, "
                f"or {IN_CATALOG}NAMESPACE.TABLE with input.catalog."
            )
        return None
    require_pyiceberg("input.uri")
    storage, known = TableStorage(filesystem, uri, root), snapshots.get(uri)
    name = known.metadata if known and known.metadata else _newest(storage, folder, versions)
    metadata = _read(storage, f"{folder}/{name}", known)
    return IcebergTable(storage, metadata, known or _record(job, snapshots, uri, metadata, name))


def _in_catalog(job: Job, snapshots: Snapshots, uri: str) -> IcebergTable:
    settings, known = job.input, snapshots.get(uri)
    if settings.format not in _FORMATS:
        raise JobError(f"input.format: {uri} is an Iceberg table, not {settings.format}. Remove the key.")
    require_pyiceberg("input.uri")
    table = None
    # A stored table's job has no catalogue, and needs none to find the snapshot again.
    if settings.catalog is not None:
        table = _load(settings.catalog, uri.removeprefix(IN_CATALOG))
    if known and known.metadata:
        location = restore_environment(job, known.metadata)
    elif table:
        location = table.metadata_location
    else:
        raise JobError(f"input.catalog: {uri} is a table in a catalogue, and the job names none. Add the key.")
    location = re.sub(r"^s3[an]://", "s3://", location)
    filesystem, path = open_filesystem("input.uri", location, settings.storage_options)
    if table and not settings.storage_options and "file" not in filesystem.protocol:
        filesystem = _filesystem_of(table, location) or filesystem
    storage = TableStorage(filesystem, uri, None)
    metadata = _read(storage, path, known) if known or not table else table.metadata
    return IcebergTable(storage, metadata, known or _record(job, snapshots, uri, metadata, location))


def _load(settings: dict[str, Any], name: str) -> Any:
    catalog = open_catalog(settings, "input.catalog", must_exist=True)
    from pyiceberg.exceptions import NoSuchIdentifierError, NoSuchNamespaceError, NoSuchTableError

    try:
        return catalog.load_table(name)
    except (NoSuchIdentifierError, NoSuchNamespaceError, NoSuchTableError):
        raise JobError(
            f"input.uri: the catalogue {catalog.name!r} has no Iceberg table {name!r}. "
            f"Write {IN_CATALOG}NAMESPACE.TABLE, and check input.catalog.name."
        ) from None
    except Exception as error:
        raise catalog_error(settings, "input.catalog", f"load {name}", error) from None
    finally:
        catalog.close()


def _filesystem_of(table: Any, location: str) -> Any:
    """The file system with the catalogue's own storage properties and the credentials that it hands out, if any."""
    from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO

    uri = urlsplit(location)
    has_properties = any(name.startswith(("s3.", "client.", "gcs.", "adls.")) for name in table.io.properties)
    if not has_properties or uri.scheme not in SCHEME_TO_FS:
        return None
    return FsspecFileIO(table.io.properties).get_fs(uri.scheme, uri.hostname)


def _versions(filesystem: Any, folder: str) -> dict[int, list[str]]:
    """The names of the metadata files in a folder, by their number."""
    versions = defaultdict(list)
    if (info := info_of(filesystem, folder)) and info["type"] == "directory":
        for path in sorted(retried(lambda: filesystem.ls(folder, detail=False))):
            if match := _METADATA_NAME.fullmatch(posixpath.basename(path)):
                versions[int(match[1] or match[2])].append(match[0])
    return versions


def _newest(storage: TableStorage, folder: str, versions: dict[int, list[str]]) -> str:
    """The name of the metadata file with the highest number. Refuses a folder that leaves doubt about it."""
    newest, *rivals = versions[max(versions)]
    doubt = f"{newest} and {rivals[0]} have the same number" if rivals else None
    # A dropped table leaves its files, and one of the same name counts from 0 beside them.
    repeated = [number for number, names in versions.items() if len(names) > 1]
    others = {*versions[min(versions)], *versions[max(repeated, default=min(versions))], newest}
    tables = (storage.metadata(f"{folder}/{name}") for name in others)
    # pyiceberg makes up a UUID where the first version of the format has none.
    if len({table.table_uuid for table in tables if "table_uuid" in table.model_fields_set}) > 1:
        doubt = "it holds the metadata of more than one table"
    if doubt:
        raise JobError(
            f"input.uri: only a catalogue knows the current version of {storage.name}, since {doubt}. "
            f"Write {IN_CATALOG}NAMESPACE.TABLE with input.catalog, or name a metadata file."
        )
    return newest


def _read(storage: TableStorage, path: str, known: Snapshot | None) -> Any:
    if known and not info_of(storage.filesystem, path):
        raise JobError(
            f"input.uri: snapshot {known.id} of {storage.name}, which the output is made from, has expired. "
            "Run the job once without --shard, to take the current one."
        )
    return storage.metadata(path)


def _record(job: Job, snapshots: Snapshots, uri: str, metadata: Any, location: str) -> Snapshot:
    hide = hider(job, "input.uri", "input.catalog")
    snapshot = snapshots.add(uri, hide, str(metadata.current_snapshot_id), location)
    logger.info("Reading snapshot {} of {}, from {}", snapshot.id, snapshot.uri, posixpath.basename(location))
    return snapshot
