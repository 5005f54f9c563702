"""Input splits: the scan results that locate them in the files, and the reader that fetches their rows."""

import math
import posixpath
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.filesystems import storage_error
from rowmill.runner.inputs.listing import InputFile
from rowmill.runner.inputs.outputs import check_part
from rowmill.runner.inputs.readers.base import Batch, Reader
from rowmill.runner.inputs.readers.compression import open_plain
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.notices import Notices
from rowmill.schemas.errors import RunError
from rowmill.schemas.stored import FileContent

_CHECK_SECONDS = 5.0


class SeekPoint(NamedTuple):
    """A row of a file at which reading can begin, with the `entry` of the batch that starts there."""

    row: int
    entry: Any
    # With input.where or input.chunk: the position among the rows of all files, before either is applied.
    position: int = 0


@dataclass
class FileScan:
    """What the scan learnt about one file."""

    rows: int = 0
    # The digest of the rows. None if the scan reads only some of their columns.
    digest: str | None = None
    seek_points: list[SeekPoint] = field(default_factory=lambda: [SeekPoint(0, None)])
    # Whether the file begins with all the rows that it had in the earlier plan.
    continues: bool = False


@dataclass(frozen=True)
class InputScan:
    """The result of one pass over the input, after input.where and input.chunk. Small enough to send to a worker."""

    rows: int
    schema: pa.Schema
    # Roughly the bytes of all rows.
    size: int
    # Ends with the file in which input.limit is reached.
    files: Sequence[FileScan]
    notices: Notices
    # See `Reader.lists_as_text`.
    lists_as_text: dict[str, bool]
    # The code pages other than Windows-1252 that were guessed for files, sorted.
    encodings: tuple[str, ...]
    # See `Reader.may_vary`.
    may_vary: bool
    selection: Selection | None = None

    @property
    def page_bytes(self) -> int:
        """Roughly the most bytes that a reader holds at once. Parquet writers put up to 1,024 rows into a page."""
        bounds = ([*(point.row for point in file.seek_points), file.rows] for file in self.files)
        longest = max((stop - start for rows in bounds for start, stop in pairwise(rows)), default=0)
        return min(longest, 1024) * self.size // max(1, self.rows)

    @property
    def contents(self) -> tuple[FileContent, ...]:
        return tuple(FileContent(rows=file.rows, digest=file.digest) for file in self.files)


class FileRange(NamedTuple):
    """The rows of one file from `start` up to `stop`, with the last seek point at or before `start`."""

    file: InputFile
    constants: dict[str, Any]
    start: int
    stop: int
    seek_point: SeekPoint


@dataclass(frozen=True)
class InputSplit:
    """Where the input rows of one output part lie. A worker needs nothing else to read them."""

    index: int
    first_row: int
    ranges: tuple[FileRange, ...]

    @property
    def rows(self) -> int:
        return sum(file_range.stop - file_range.start for file_range in self.ranges)


class BatchCursor:
    """Takes exact numbers of rows from a stream of batches. `name` is what an error calls the source."""

    def __init__(self, batches: Iterator[Batch], name: str, row: int = 0) -> None:
        self._batches, self._name, self.row = filter(None, batches), name, row
        self._rest: Batch | None = None

    def has_rows(self) -> bool:
        self._rest = self._rest or next(self._batches, None)
        return bool(self._rest)

    def up_to(self, stop: int) -> Iterator[Batch]:
        while self.row < stop:
            if (batch := self._rest or next(self._batches, None)) is None:
                raise changed(self._name)
            count = min(len(batch), stop - self.row)
            self._rest, self.row = batch.slice(count, len(batch)), self.row + count
            yield batch.slice(0, count)


class SplitReader:
    """Reads splits. The last file stays open, so one without seek points is read once if its splits come in order."""

    def __init__(self, reader: Reader, columns: Collection[str], selection: Selection | None = None) -> None:
        self._reader, self._selection = reader, selection
        self._columns = {*columns, *selection.columns} if selection else columns
        self._uri, self._cursor = "", BatchCursor(iter(()), "")
        self._open_file: Generator[Batch, None, None] | None = None

    def batches(self, split: InputSplit) -> Iterator[Batch]:
        for file, constants, start, stop, point in split.ranges:
            if self._uri != file.uri or not point.row <= self._cursor.row <= start:
                self.close()
                self._open_file = batches = read_file(file, constants, self._reader, self._columns, point.entry)
                selected = self._selection.apply(batches, point.position) if self._selection else batches
                self._uri, self._cursor = file.uri, BatchCursor(selected, file.name, point.row)
            for _ in self._cursor.up_to(start):
                pass
            yield from self._cursor.up_to(stop)

    def close(self) -> None:
        if self._open_file:
            self._open_file.close()
        self._uri, self._cursor = "", BatchCursor(iter(()), "")


def read_file(
    file: InputFile,
    constants: dict[str, Any],
    reader: Reader,
    columns: Collection[str],
    entry: Any = None,
    verify: bool = False,
) -> Generator[Batch, None, None]:
    """The rows of one file, with `constants` as further columns. Raises RunError if the file changes meanwhile.

    With `verify`, a part of another job's output is first checked against its checksums.
    """
    name = file.name
    # Row errors quote this name and are part of the row's key, so it must not change when the input is moved.
    short_name = posixpath.join(*file.folders, posixpath.basename(name).partition("?")[0])
    try:
        if verify and file.is_part:
            with file.open() as stream:
                check_part(stream, name)
        is_zip = file.plain_path.endswith(".zip")
        with file.open() if reader.lists_files else open_plain(file.open, name, is_zip, reader.seeks) as stream:
            checked = time.monotonic() if reader.lists_files else -math.inf
            reader.table_file = file.table_file
            for batch in reader.read(stream, name, columns, entry):
                # Stop early, so that no model runs on the rows of a file that is being rewritten.
                if time.monotonic() - checked > _CHECK_SECONDS:
                    checked = time.monotonic()
                    if file.has_changed():
                        raise changed(name)
                yield batch.in_file(short_name, reader.names.rename(constants, name))
    except RunError:
        raise
    except Exception as error:
        if not isinstance(error, PermissionError) and file.has_changed():
            raise changed(name) from None
        raise storage_error("input.uri", f"read {name}", error) from None


class InputChanged(RunError):
    """The input no longer has the rows that were counted."""


def changed(name: str) -> InputChanged:
    return InputChanged(
        f"{name} changed while the job was reading it. Run the command again; finished rows are reused."
    )
