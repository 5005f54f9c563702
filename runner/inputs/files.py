"""Counts the rows of the input files, and streams them as shards."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.backends.filesystems import storage_error
from rowmill.runner.inputs.identity import IdCheck
from rowmill.runner.inputs.listing import InputFile, format_of, list_files
from rowmill.runner.inputs.partitions import partitions_of
from rowmill.runner.inputs.readers import READERS
from rowmill.runner.inputs.readers.base import Batch, Reader, Values
from rowmill.runner.inputs.readers.compression import open_plain
from rowmill.runner.inputs.readers.names import ColumnNames, fold
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.job import Job

_READER_SETTINGS = ("encoding", "delimiter", "quoting", "header_row", "sheet")
_CHECK_SECONDS = 5.0
_NOTES_SHOWN = 3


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
    def __init__(self, job: Job, output_uri: str, named: Collection[str]) -> None:
        """The columns of `named` are found in any letter case."""
        self._job, self._settings, self._output_uri = job, job.input, output_uri
        self._named = named
        self._files = list_files(job, output_uri)
        self.stamps = tuple(file.stamp for file in self._files)
        self._reader = self._choose_reader()

    def survey(self) -> tuple[int, pa.Schema]:
        """The counting pass: the number of rows, and columns with types that hold all of them."""
        names, ids = self._names(self._named), IdCheck(self._settings.id_column)
        reader, count = self._reader(self._settings, names), 0
        for batch in self._batches(reader, names, ids.columns):
            reader.observe(batch)
            ids.add(batch)
            count += len(batch)
        for note in reader.notes[:_NOTES_SHOWN]:
            logger.info("{}", note)
        if len(reader.notes) > _NOTES_SHOWN:
            logger.info("{:,} more such notes are left out", len(reader.notes) - _NOTES_SHOWN)
        schema = reader.schema()
        for name, kind in names.rename(self._partitions[1], "input.uri").items():
            schema = schema if name in schema.names else schema.append(pa.field(name, kind))
        if count:
            ids.finish(schema, self.batches(ids.columns))
        return count, schema

    def respells(self, schema: pa.Schema) -> bool:
        """Whether the job now names a column of an earlier survey in another way."""
        return not set(map(fold, schema.names)).isdisjoint(
            fold(name) for name in self._named if name not in schema.names
        )

    def batches(self, columns: Collection[str]) -> Iterator[Batch]:
        names = self._names(columns)
        return self._batches(self._reader(self._settings, names), names, columns)

    def shards(self, rows_per_part: int, rows: int, columns: Collection[str]) -> Iterator[Shard]:
        index = filled = 0
        batches: list[Batch] = []
        for batch in self.batches(columns):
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

    def _names(self, preferred: Collection[str]) -> ColumnNames:
        return ColumnNames(preferred, [*self._named, "prompt", "messages"])

    @cached_property
    def _partitions(self) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
        # A folder of images has one column.
        return partitions_of(self._files) if self._reader is not READERS["images"] else ([{}] * len(self._files), {})

    def _batches(self, reader: Reader, names: ColumnNames, columns: Collection[str]) -> Iterator[Batch]:
        left = self._settings.limit
        for file, constants in zip(self._files, self._partitions[0], strict=True):
            for batch in self._read(file, reader, columns):
                if constants:
                    batch = batch.with_constants(names.rename(constants, file.stamp.path))
                if left is not None and len(batch) >= left:
                    yield batch.slice(0, left)
                    return
                left = None if left is None else left - len(batch)
                yield batch

    def _read(self, file: InputFile, reader: Reader, columns: Collection[str]) -> Iterator[Batch]:
        name, is_image = file.stamp.path, self._reader is READERS["images"]
        try:
            with (
                file.open()
                if is_image
                else open_plain(file.open, name, file.plain_path.endswith(".zip"), reader.seeks) as stream
            ):
                checked = time.monotonic() if is_image else -math.inf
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
