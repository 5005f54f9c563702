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

import pyarrow as pa

from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.retries import retried


@dataclass(frozen=True)
class Member:
    """A file of a table."""

    order: int
    # The columns that the index holds in the file's place. None: its folders' names give them.
    partition: dict[str, pa.Scalar] | None = field(default=None, compare=False)


def delta_members(filesystem: Any, folder: str, name: str) -> dict[str, Member]:
    if find_spec("deltalake") is None:
        raise JobError(
            f"input.uri: {name} holds a Delta table. Install rowmill with its `delta` extra, or: pip install deltalake"
        )
    # deltalake has a storage client of its own, which knows nothing of the job's options. So it is given a copy.
    with tempfile.TemporaryDirectory(prefix="rowmill-") as copy:
        _copy_log(filesystem, f"{folder}/_delta_log", Path(copy, "_delta_log"))
        try:
            actions = _live_files(copy, name)
        except JobError:
            raise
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
    return {
        f"{folder}/{unquote(path)}": Member(order, {column: values[order] for column, values in partitions.items()})
        for order, path in enumerate(actions["path"].to_pylist())
    }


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


def _live_files(folder: str, name: str) -> pa.Table:
    from deltalake import DeltaTable

    table = DeltaTable(folder)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise JobError(
            f"input.uri: the Delta table {name} maps its columns to other names in its files, which rowmill cannot "
            "follow. Write it to a table without delta.columnMapping.mode, or to plain Parquet."
        )
    if "deletionVectors" in (table.protocol().reader_features or ()) and _has_deletion_vectors(table):
        raise JobError(
            f"input.uri: the Delta table {name} marks deleted rows with deletion vectors, which rowmill cannot follow. "
            "Run REORG TABLE ... APPLY (PURGE) on it, or write it to a new table."
        )
    return pa.table(table.get_add_actions(flatten=True))


def _has_deletion_vectors(table: Any) -> bool:
    try:
        return any(batch.num_rows for batch in table.deletion_vectors())
    except Exception:  # One lies in a file of its own, which the copy of the log lacks.
        return True
