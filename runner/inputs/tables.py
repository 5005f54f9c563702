"""Managed tables, such as Delta's. Their folders also hold deleted and cached rows, so an index names the files."""

import json
import posixpath
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from rowmill.backends.filesystems import info_of
from rowmill.runner.inputs.field_ids import Projection
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.retries import retried

# What `datasets` writes beside its Arrow files.
DATASET_RECORDS = ("state.json", "dataset_info.json", "dataset_dict.json")


@dataclass(frozen=True)
class TableFile:
    """What a table's index says about one of its files."""

    order: int = 0
    # The values of the partition columns. None if the folder names give them.
    partition: dict[str, pa.Scalar] | None = None
    # The table's schema, which may have columns that are newer than the file.
    schema: pa.Schema | None = None
    # With Delta's column mapping: the schema as Delta's JSON, which has both the file's names and the table's.
    mapping: dict[str, Any] | None = None
    # A bitmap of the deleted rows.
    deleted: bytes = b""
    # In an Iceberg table: how the file's columns become the table's.
    projection: Projection | None = None

    @property
    def version(self) -> tuple[Any, ...]:
        """What can change the rows of an unchanged file, beside the table's schema. Empty if nothing does."""
        if self.projection:
            return self.projection.version, self.deleted.hex()
        return (self.mapping, self.deleted.hex()) if self.mapping or self.deleted else ()


NOT_IN_TABLE = TableFile()


class ManagedTable(NamedTuple):
    """A table's folder, and its current files by path."""

    folder: str
    files: dict[str, TableFile]


class TableFinder:
    """Finds the managed table that a file belongs to. `root` is input.uri up to its first wildcard."""

    def __init__(self, filesystem: Any, root: str, name: str) -> None:
        self._filesystem, self._root, self._name = filesystem, root, name
        self._has = cache(partial(info_of, filesystem))
        self._lake_around, self._dataset_in = cache(self._find_lake), cache(self._read_dataset)

    def table_of(self, path: str) -> ManagedTable | None:
        folder, name = posixpath.split(path)
        if name.endswith(".arrow"):
            return self._dataset_in(folder)
        return self._lake_around(folder) if name.endswith((".parquet", ".orc", ".avro")) else None

    def is_cache(self, path: str) -> bool:
        """Whether a Dataset's `map`, `filter` or `sort` left this file behind, even in a folder without an index."""
        folder, name = posixpath.split(path)
        return name.startswith("cache-") and name.endswith(".arrow") and bool(self._has(f"{folder}/dataset_info.json"))

    def _find_lake(self, folder: str) -> ManagedTable | None:
        """Looks upwards, even above `root`, since input.uri may name one partition of a table."""
        parent, name = posixpath.split(folder)
        if "=" not in name:
            if self._has(f"{folder}/_delta_log"):
                return ManagedTable(folder, _delta_files(self._filesystem, folder, self._name))
            if self._is_iceberg(folder):
                raise JobError(
                    f"input.uri: {self._name} matches files of an Iceberg table, which include deleted rows. Name the "
                    f"table itself, {posixpath.basename(folder)}, and choose rows with input.where."
                )
            if self._has(f"{folder}/.hoodie"):
                raise JobError(
                    f"input.uri: {self._name} holds a Hudi table, whose files include deleted rows, and rowmill "
                    "cannot read its index. Write the table to a folder of plain Parquet or Delta, and name that."
                )
        is_top = parent in ("", "/") or (len(folder) <= len(self._root) and "=" not in name and name != "data")
        return None if is_top else self._lake_around(parent)

    def _is_iceberg(self, folder: str) -> bool:
        paths = retried(lambda: self._filesystem.find(f"{folder}/metadata")) if self._has(f"{folder}/metadata") else ()
        return any(".metadata.json" in path for path in paths)

    def _read_dataset(self, folder: str) -> ManagedTable | None:
        if not (self._has(f"{folder}/state.json") and self._has(f"{folder}/dataset_info.json")):
            return None
        try:
            state = json.loads(retried(lambda: self._filesystem.cat_file(f"{folder}/state.json")))
            names = [file["filename"] for file in state["_data_files"]]
        except (ValueError, LookupError, TypeError):
            raise JobError(f"input.uri: a state.json in {self._name} is damaged. Save the dataset again.") from None
        return ManagedTable(folder, {f"{folder}/{name}": TableFile(order) for order, name in enumerate(names)})


def _delta_files(filesystem: Any, folder: str, name: str) -> dict[str, TableFile]:
    """The files of a Delta table's latest version."""
    if find_spec("deltalake") is None:
        raise JobError(
            f"input.uri: {name} holds a Delta table. Install rowmill with its `delta` extra, or: pip install deltalake"
        )
    from deltalake import DeltaTable

    # deltalake's storage client knows nothing of the job's storage_options, so it reads a local copy of the log.
    with tempfile.TemporaryDirectory(prefix="rowmill-") as copy:
        _download(filesystem, _log_files(filesystem, f"{folder}/_delta_log"), folder, copy)
        try:
            table = DeltaTable(copy)
            actions, schema = pa.table(table.get_add_actions(flatten=True)), pa.schema(table.schema().to_arrow())
            deleted = _deleted_rows(table, filesystem, folder, copy)
        except Exception as error:
            raise JobError(
                f"input.uri: the Delta log of {name} cannot be read: {describe(error).replace(copy, name)}. "
                "Check that the table is complete, or write it to a folder of plain Parquet."
            ) from None
    # In the order of writing, so that an append adds rows at the end.
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    partitions = [column for column in actions.column_names if column.startswith("partition.")]
    is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    mapping = json.loads(table.schema().to_json()) if is_mapped else None
    files = {}
    for order, path in enumerate(map(unquote, actions["path"].to_pylist())):
        values = {column.removeprefix("partition."): actions[column][order] for column in partitions}
        files[f"{folder}/{path}"] = TableFile(
            order, values, schema, mapping, deleted.get(posixpath.basename(path), b"")
        )
    return files


def _log_files(filesystem: Any, log: str) -> list[str]:
    """The files of a Delta log from its last checkpoint on."""
    first = 0
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        first = int(json.loads(retried(lambda: filesystem.cat_file(f"{log}/_last_checkpoint")))["version"])
    paths = (path for path in retried(lambda: filesystem.find(log)) if not path.endswith(("/", ".crc")))
    versions = {path: posixpath.basename(path).partition(".")[0] for path in paths}
    return [path for path, version in versions.items() if not version.isdecimal() or int(version) >= first]


def _download(filesystem: Any, paths: list[str], folder: str, copy: str) -> None:
    for path in paths:
        (target := Path(copy, path[len(folder) + 1 :])).parent.mkdir(parents=True, exist_ok=True)
        retried(partial(filesystem.get_file, path, str(target)))


def _deleted_rows(table: Any, filesystem: Any, folder: str, copy: str) -> dict[str, bytes]:
    """By the name of a data file, a bitmap of the rows that a deletion vector removes."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    paths = retried(lambda: filesystem.find(folder, maxdepth=2))
    _download(filesystem, [path for path in paths if "/deletion_vector_" in path[len(folder) :]], folder, copy)
    vectors = (row for batch in table.deletion_vectors() for row in zip(*pa.record_batch(batch).columns, strict=True))
    return {
        posixpath.basename(unquote(path.as_py())): np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
        for path, kept in vectors
    }
