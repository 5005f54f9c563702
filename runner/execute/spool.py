"""Temporary storage: Arrow tables, in memory up to a limit and then in files; and scratch folders."""

import fcntl
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import IO

import pyarrow as pa

from rowmill.schemas.retries import temporary_space

MEMORY_BYTES = 32 << 20
# A file is given back when no table in it is held any more.
_FILE_BYTES = 256 << 20

# Gives the table back, any number of times. Dropping it frees the space.
Spooled = Callable[[], pa.Table]


class Spool:
    """Storage for tables that is freed as their `Spooled` getters are dropped."""

    def __init__(self) -> None:
        self._lock, self._in_memory = RLock(), 0
        self._file: IO[bytes] | None = None

    def put(self, table: pa.Table) -> Spooled:
        """Store a copy of `table`, since a slice would hold on to all that it was cut from."""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        with self._lock:
            if self._in_memory + data.size > MEMORY_BYTES:
                return self._put_on_disk(data)
            self._in_memory += data.size

        def read() -> pa.Table:
            return pa.ipc.open_stream(data).read_all()

        weakref.finalize(read, self._release, data.size)
        return read

    def _release(self, size: int) -> None:
        with self._lock:
            self._in_memory -= size

    def _put_on_disk(self, data: pa.Buffer) -> Spooled:
        with temporary_space():
            if self._file is None or self._file.tell() > _FILE_BYTES:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the tables in it.
            file, size = self._file, data.size
            offset = file.seek(-(-file.tell() // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY)
            file.write(data)
            file.flush()

        def read() -> pa.Table:
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
            return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()

        return read


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, locked while in use. The unlocked ones that killed runs have left are removed first."""
    for left in Path(tempfile.gettempdir()).glob("rowmill-scratch-*/locked"):
        with suppress(OSError), left.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left.parent)
    with (
        temporary_space(),
        tempfile.TemporaryDirectory(prefix="rowmill-scratch-") as folder,
        Path(folder, "new").open("w") as lock,
    ):
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(folder, "new").rename(Path(folder, "locked"))
        yield Path(folder)
