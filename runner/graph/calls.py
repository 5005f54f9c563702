"""Stores what a Python step's function has returned, so that a later run calls it only for new rows."""

import base64
import json
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.graph.values import PassedOn, Row, scalar_type
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.key_index import KeyIndex, key_hashes
from rowmill.runner.output.migrations import old_call_value
from rowmill.runner.part_format import read_parquet

CALLS = "_rowmill/calls"
SAVE_SECONDS = 60.0
_FILE_BYTES = 16 << 20


class CallLog:
    """Encoded results by the key of their row, in Parquet files under the step's folder."""

    def __init__(self, folder: OutputFolder, shared: Sequence[OutputFolder] = ()) -> None:
        """The results in the `shared` folders are found too."""
        self._folder, self._earlier_files = folder, [stamp.path for stamp in folder.listing(CALLS)]
        self._index, spool = KeyIndex(), Spool()
        self._tables: dict[int, Spooled] = {}
        files = [(source, stamp.path) for source in (*shared, folder) for stamp in source.listing(CALLS)]
        for number, (source, name) in enumerate(files):
            # A damaged file's rows are computed again.
            with suppress(pa.ArrowException, OSError, KeyError, ValueError):
                table = read_parquet(source.read(name) or b"")
                self._tables[number] = spool.put(table.select(["key", "result"]))
                self._index.add(number, key_hashes(table["key"].to_pylist()))
        self._unsaved: dict[str, bytes] = {}
        self._bytes, self._saved_at = 0, time.monotonic()

    def find(self, keys: list[str]) -> dict[str, bytes]:
        """The results that earlier runs stored for these keys."""
        tables = (self._tables[file]().take(rows) for file, rows in self._index.find(key_hashes(keys)).items())
        return {row["key"]: row["result"] for table in tables for row in table.to_pylist()}

    def add(self, key: str, result: bytes) -> None:
        self._unsaved[key], self._bytes = result, self._bytes + len(key) + len(result)
        if self._bytes > _FILE_BYTES or time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            table = pa.table({"key": list(self._unsaved), "result": list(self._unsaved.values())})
            pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd", write_page_checksum=True)
            self._folder.write(f"{CALLS}/{uuid.uuid4().hex}.parquet", sink.getvalue().to_pybytes())
        self._unsaved, self._bytes, self._saved_at = {}, 0, time.monotonic()

    def drop_earlier(self) -> None:
        """Remove the files of earlier runs. Every result that is still needed must have been added again."""
        self.save()
        for name in self._earlier_files:
            self._folder.remove(name)


# Results are JSON, since a stranger's pickle could run code. A value that JSON lacks is {_TAG: name, "value": ...}.
_TAG = "\0type"


def _write_moment(value: datetime | timedelta) -> tuple[int, str, str | None]:
    kind = scalar_type([value])
    return pa.scalar(value, kind).value, kind.unit, getattr(kind, "tz", None)


_WRITERS: list[tuple[type, str, Callable[[Any], Any]]] = [
    (PassedOn, "input", lambda cell: cell.column),
    (datetime, "timestamp", _write_moment),  # Before date, of which it is a subclass.
    (timedelta, "timedelta", _write_moment),
    (date, "date", date.isoformat),
    (time_of_day, "time", time_of_day.isoformat),
    (Decimal, "decimal", str),
    (uuid.UUID, "uuid", str),
    (bytes, "bytes", lambda data: base64.b64encode(data).decode()),
]
_READERS: dict[str, Callable[[Any], Any]] = {
    "timestamp": lambda parts: pa.scalar(parts[0], pa.timestamp(*parts[1:])).as_py(),
    "timedelta": lambda parts: pa.scalar(parts[0], pa.duration(parts[1])).as_py(),
    "date": date.fromisoformat,
    "time": time_of_day.fromisoformat,
    "decimal": Decimal,
    "uuid": uuid.UUID,
    "bytes": base64.b64decode,
}


def encode_rows(rows: list[Row]) -> bytes:
    """Raises TypeError or ValueError for a value that no table can hold."""
    return _to_json(rows).encode()


def _tagged(value: Any) -> Any:
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' nulls
        return None
    for kind, name, write in _WRITERS:
        if isinstance(value, kind):
            return {_TAG: name, "value": write(value)}
    if isinstance(value, np.datetime64 | np.timedelta64):  # `tolist` would turn nanoseconds into an int.
        return pa.array(np.array([value]))[0].as_py()
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return list(value) if getattr(value, "dtype", np.dtype(int)).kind in "mM" else value.tolist()
    raise TypeError(f"it returned a {type(value).__name__}, which a table cannot hold")


_to_json = json.JSONEncoder(default=_tagged, ensure_ascii=False).encode


def decode_rows(result: bytes, input_row: Row) -> list[Row]:
    def untagged(fields: dict[str, Any]) -> Any:
        name, value = fields.get(_TAG), fields.get("value", "")
        if name == "input":
            return PassedOn(value, input_row[value])
        if name in _READERS:
            return _READERS[name](value)
        return old_call_value(name, value, input_row) if name else fields

    return json.loads(result, object_hook=untagged)
