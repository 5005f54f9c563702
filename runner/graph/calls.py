"""What a step's function has returned, by the key of its row. With it a step resumes, and redoes only changed rows."""

import sqlite3
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.output.folder import OutputFolder

CALLS = "_rowmill/calls"
SAVE_SECONDS = 60.0
_FILE_BYTES = 16 << 20


class CallLog:
    def __init__(self, folder: OutputFolder, scratch: Path) -> None:
        self._folder, self._earlier = folder, [stamp.path for stamp in folder.listing(CALLS)]
        self._index = sqlite3.connect(scratch / "calls.sqlite")
        self._index.executescript("pragma journal_mode = off; create table calls (key primary key, result)")
        self._unsaved: dict[str, bytes] = {}
        self._bytes, self._saved_at = 0, time.monotonic()
        for name in self._earlier:
            with suppress(pa.ArrowException, OSError, KeyError):  # The rows of a damaged file are computed again.
                table = pq.read_table(pa.BufferReader(folder.read(name) or b""), page_checksum_verification=True)
                rows = zip(table["key"].to_pylist(), table["result"].to_pylist(), strict=True)
                self._index.executemany("insert or ignore into calls values (?, ?)", rows)

    def find(self, key: str) -> bytes | None:
        found = self._earlier and self._index.execute("select result from calls where key = ?", [key]).fetchone()
        return found[0] if found else None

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
        """Once all that is still of use has been added again."""
        self.save()
        for name in self._earlier:
            self._folder.remove(name)

    def close(self) -> None:
        self._index.close()
        self.save()
