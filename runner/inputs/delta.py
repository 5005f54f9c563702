"""The files of a Delta table's latest version, as `deltalake` reads its log."""

import json
import posixpath
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.readers.views import TableView
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.retries import retried


@dataclass(frozen=True)
class TableFile:
    """A file of a table."""

    order: int
    # The columns that the index holds in the file's place. None: its folders' names give them.
    partition: dict[str, pa.Scalar] | None = field(default=None, compare=False)
    view: TableView | None = field(default=None, compare=False)
    # The table's. A file that is older than a column lacks it.
    schema: pa.Schema | None = field(default=None, compare=False)


def delta_members(filesystem: Any, folder: str, name: str) -> dict[str, TableFile]:
    if find_spec("deltalake") is None:
        raise JobError(
            f"input.uri: {name} holds a Delta table. Install rowmill with its `delta` extra, or: pip install deltalake"
        )
    from deltalake import DeltaTable

    # deltalake has a storage client of its own, which knows nothing of the job's options. So it is given a copy.
    with tempfile.TemporaryDirectory(prefix="rowmill-") as copy:
        _copy_log(filesystem, f"{folder}/_delta_log", Path(copy, "_delta_log"))
        try:
            table = DeltaTable(copy)
            actions, schema = pa.table(table.get_add_actions(flatten=True)), pa.schema(table.schema().to_arrow())
            deleted = _deleted_rows(table, filesystem, folder, Path(copy))
        except Exception as error:
            raise JobError(
                f"input.uri: the Delta log of {name} cannot be read: {describe(error).replace(copy, name)}. "
                "Check that the table is whole, or write it to a folder of plain Parquet."
            ) from None
    # In the order of writing, so that an append adds rows at the end.
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    partitions = {
        each.removeprefix("partition."): actions[each] for each in actions.column_names if _is_partition(each)
    }
    is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    mapping = json.loads(table.schema().to_json()) if is_mapped else None
    members = {}
    for order, path in enumerate(map(unquote, actions["path"].to_pylist())):
        view = TableView(mapping, deleted.get(posixpath.basename(path), b""))
        values = {column: own[order] for column, own in partitions.items()}
        members[f"{folder}/{path}"] = TableFile(order, values, view if view != TableView() else None, schema)
    return members


def _is_partition(column: str) -> bool:
    return column.startswith("partition.")


def _copy_log(filesystem: Any, log: str, copy: Path) -> None:
    """From its last checkpoint on."""
    first = 0
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        first = int(json.loads(retried(lambda: filesystem.cat_file(f"{log}/_last_checkpoint")))["version"])
    for path in retried(lambda: filesystem.find(log)):
        version = posixpath.basename(path).partition(".")[0]
        if not (path.endswith(("/", ".crc")) or (version.isdecimal() and int(version) < first)):
            target = copy / path[len(log) + 1 :]
            target.parent.mkdir(parents=True, exist_ok=True)
            retried(partial(filesystem.get_file, path, str(target)))


def _deleted_rows(table: Any, filesystem: Any, folder: str, copy: Path) -> dict[str, bytes]:
    """By the name of a data file, a bit for each row that a deletion vector removes."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    for path in retried(lambda: filesystem.find(folder, maxdepth=2)):
        if posixpath.basename(path).startswith("deletion_vector_"):
            (target := copy / path[len(folder) + 1 :]).parent.mkdir(exist_ok=True)
            retried(partial(filesystem.get_file, path, str(target)))
    vectors = (row for batch in table.deletion_vectors() for row in zip(*pa.record_batch(batch).columns, strict=True))
    return {
        posixpath.basename(unquote(path.as_py())): np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
        for path, kept in vectors
    }
