"""Tables that a library manages. Their folders also hold removed and cached files, so only their index counts."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rowmill.backends.filesystems import info_of
from rowmill.runner.inputs.delta import TableFile, delta_members
from rowmill.schemas.errors import JobError
from rowmill.schemas.retries import retried

# What `datasets` writes beside its Arrow files.
DATASET_RECORDS = ("state.json", "dataset_info.json", "dataset_dict.json")


@dataclass(frozen=True)
class Table:
    folder: str
    kind: str
    # By their paths.
    members: dict[str, TableFile]


class TableFinder:
    def __init__(self, filesystem: Any, root: str, name: str) -> None:
        """`root` is the folder that input.uri names, or its part before the first wildcard."""
        self._filesystem, self._root, self._name = filesystem, root, name
        self._has, self._table_at = cache(partial(info_of, filesystem)), cache(self._read_table)
        self._lake_around, self._dataset_in = cache(self._find_lake), cache(self._read_dataset)

    def table_of(self, path: str) -> Table | None:
        folder, name = posixpath.split(path)
        if name.endswith(".arrow"):
            return self._dataset_in(folder)
        return self._lake_around(folder) if name.endswith((".parquet", ".orc", ".avro")) else None

    def is_cache(self, path: str) -> bool:
        """What `map`, `filter` and `sort` leave behind, also in a folder without an index."""
        folder, name = posixpath.split(path)
        return name.startswith("cache-") and name.endswith(".arrow") and bool(self._has(f"{folder}/dataset_info.json"))

    def _find_lake(self, folder: str) -> Table | None:
        return next(filter(None, map(self._table_at, self._possible_roots(folder))), None)

    def _possible_roots(self, folder: str) -> Iterator[str]:
        """input.uri may also name one partition of a table."""
        while True:
            parent, name = posixpath.split(folder)
            if "=" not in name:
                yield folder
            if parent in ("", "/") or (len(folder) <= len(self._root) and "=" not in name and name != "data"):
                return
            folder = parent

    def _read_table(self, folder: str) -> Table | None:
        if self._has(f"{folder}/_delta_log"):
            return Table(folder, "delta", delta_members(self._filesystem, folder, self._name))
        if self._has(f"{folder}/.hoodie"):
            raise self._refusal("a Hudi")
        records = (
            retried(lambda: self._filesystem.find(f"{folder}/metadata")) if self._has(f"{folder}/metadata") else ()
        )
        if any(".metadata.json" in path for path in records):
            raise self._refusal("an Iceberg")
        return None

    def _read_dataset(self, folder: str) -> Table | None:
        if not (self._has(f"{folder}/state.json") and self._has(f"{folder}/dataset_info.json")):
            return None
        try:
            state = json.loads(retried(lambda: self._filesystem.cat_file(f"{folder}/state.json")))
            names = [each["filename"] for each in state["_data_files"]]
        except (ValueError, LookupError, TypeError):
            raise JobError(f"input.uri: a state.json in {self._name} is damaged. Save the dataset again.") from None
        return Table(folder, "dataset", {f"{folder}/{name}": TableFile(order) for order, name in enumerate(names)})

    def _refusal(self, kind: str) -> JobError:
        return JobError(
            f"input.uri: {self._name} holds {kind} table, whose files include deleted rows, and rowmill cannot read "
            "its index. Write the table to a folder of plain Parquet or Delta, and name that."
        )
