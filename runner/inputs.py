"""Counts the rows of the input files, and streams them as shards."""

import lzma
import math
import time
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from gzip import BadGzipFile
from zipfile import BadZipFile

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression
from loguru import logger

from rowmill.backends.filesystems import storage_error
from rowmill.runner.identity import IdCheck
from rowmill.runner.listing import InputFile, format_of, list_files
from rowmill.runner.readers import READERS
from rowmill.runner.readers.base import Batch, Reader, Values
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.job import Job

_READER_SETTINGS = ("encoding", "delimiter", "header_row")
_DAMAGE = (EOFError, UnicodeError, BadGzipFile, BadZipFile, zlib.error, lzma.LZMAError)
_CHECK_SECONDS = 5.0


@dataclass(frozen=True)
class Shard:
    """The input rows of one part."""

    index: int
    first_row: int
    batches: list[Batch]

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row for batch in self.batches for row in batch.values(columns)]

    def arrays(self, schema: pa.Schema) -> list[pa.ChunkedArray]:
        pieces = [batch.arrays(schema) for batch in self.batches]
        return [pa.chunked_array([piece[i] for piece in pieces], field.type) for i, field in enumerate(schema)]


class Inputs:
    def __init__(self, job: Job, output_uri: str) -> None:
        self._job, self._settings, self._output_uri = job, job.input, output_uri
        self._files = list_files(job, output_uri)
        self.stamps = tuple(file.stamp for file in self._files)
        self._reader = self._choose_reader()

    def survey(self) -> tuple[int, pa.Schema]:
        """The counting pass: the number of rows, and columns with types that hold all of them."""
        reader, ids = self._reader(self._settings), IdCheck(self._settings.id_column)
        count = 0
        for batch in self._batches(reader, ids.columns):
            reader.observe(batch)
            ids.add(batch)
            count += len(batch)
        schema = reader.schema()
        if count:
            ids.finish(schema, self._batches(self._reader(self._settings), ids.columns))
        return count, schema

    def shards(self, rows_per_part: int, rows: int, columns: Collection[str]) -> Iterator[Shard]:
        index = filled = 0
        batches: list[Batch] = []
        for batch in self._batches(self._reader(self._settings), columns):
            start = 0
            while start < len(batch):
                if filled == rows_per_part:
                    yield Shard(index, index * rows_per_part, batches)
                    index, filled, batches = index + 1, 0, []
                batches.append(batch.slice(start, start + rows_per_part - filled))
                start += len(batches[-1])
                filled += len(batches[-1])
                if index * rows_per_part + filled > rows:
                    raise _changed("The input")
        if index * rows_per_part + filled != rows:
            raise _changed("The input")
        yield Shard(index, index * rows_per_part, batches)

    def check_unchanged(self) -> None:
        """Before the table is declared complete. Files that have only arrived are left to the next run."""
        try:
            now = {file.stamp for file in list_files(self._job, self._output_uri)}
        except JobError:
            now = set()
        if changed := [stamp.path for stamp in self.stamps if stamp not in now]:
            raise _changed(changed[0])
        if len(now) > len(self.stamps):
            logger.warning(
                "{} input files arrived during the run. Run it again to add them.", len(now) - len(self.stamps)
            )

    def _batches(self, reader: Reader, columns: Collection[str]) -> Iterator[Batch]:
        left = self._settings.limit
        for file in self._files:
            for batch in self._read(file, reader, columns):
                if left is not None and len(batch) >= left:
                    yield batch.slice(0, left)
                    return
                left = None if left is None else left - len(batch)
                yield batch

    def _read(self, file: InputFile, reader: Reader, columns: Collection[str]) -> Iterator[Batch]:
        name, codec = file.stamp.path, infer_compression(file.plain_path)
        try:
            with file.open() as raw, compr[codec](raw, mode="rb") as stream:
                checked = time.monotonic() if format_of(file.plain_path) == "images" else -math.inf
                for batch in reader.read(stream, name, columns):
                    # Rows of a file that is being rewritten should not be paid for.
                    if time.monotonic() - checked > _CHECK_SECONDS:
                        checked = time.monotonic()
                        if file.has_changed():
                            raise _changed(name)
                    yield batch
        except RunError:
            raise
        except Exception as error:
            if not isinstance(error, PermissionError) and file.has_changed():
                raise _changed(name) from None
            if isinstance(error, JobError):
                raise
            if isinstance(error, _DAMAGE) or (codec and type(error) is OSError and not error.errno):
                raise JobError(f"{name}: the file is damaged or cut short: {describe(error)}. Copy it again.") from None
            raise storage_error("input.uri", f"read {name}", error) from None

    def _choose_reader(self) -> type[Reader]:
        chosen: str = self._settings.format
        if chosen == "auto":
            formats = {format_of(file.plain_path): file.stamp.path for file in self._files}
            if "" in formats:
                raise JobError(f"{formats['']}: unknown extension. Set input.format to one of {', '.join(READERS)}.")
            if len(formats) > 1:
                raise JobError(f"input.uri: it matches {' and '.join(formats.values())}. Narrow it to one format.")
            (chosen,) = formats
        for key in _READER_SETTINGS:
            if getattr(self._settings, key) != "auto" and key not in READERS[chosen].settings:
                raise JobError(f"input.{key}: it does not apply to {chosen} files. Remove it.")
        return READERS[chosen]


def _changed(what: str) -> RunError:
    return RunError(f"{what} changed while the job was reading it. Run the command again; finished rows are reused.")
