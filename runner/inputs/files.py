"""The input of a job: its files, the pass that counts their rows, and the place of each shard."""

import posixpath
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.backends.filesystems import is_object_store
from rowmill.runner.inputs.chunking import Chunker, Room
from rowmill.runner.inputs.identity import IdCheck
from rowmill.runner.inputs.listing import format_of, list_files
from rowmill.runner.inputs.partitions import partitions_of, paths_of
from rowmill.runner.inputs.readers import READERS
from rowmill.runner.inputs.readers.base import Batch, Reader, Values
from rowmill.runner.inputs.readers.names import ColumnNames, fold
from rowmill.runner.inputs.reading import changed, check_file, read_file
from rowmill.runner.inputs.scan import FileCounter, FileScan, InputScan
from rowmill.runner.inputs.selection import SelectedBatch, Selection, positions_of
from rowmill.runner.inputs.splits import FileRange, InputSplit, Mark
from rowmill.runner.inputs.streams import is_web
from rowmill.runner.notices import counted
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.stored import FileContent, ModelPin

_READER_SETTINGS = ("encoding", "delimiter", "quoting", "header_row", "column_names", "sheet")
_NOTES_SHOWN = 3


@dataclass(frozen=True)
class Shard:
    """The input rows of one part."""

    index: int
    first_row: int
    batches: list[Batch]

    @property
    def positions(self) -> list[int]:
        firsts = accumulate(map(len, self.batches), initial=self.first_row)
        return [at for batch, first in zip(self.batches, firsts, strict=False) for at in positions_of(batch, first)]

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row for batch in self.batches for row in batch.values(columns)]

    def arrays(self, schema: pa.Schema) -> list[pa.ChunkedArray]:
        pieces = [batch.arrays(schema) for batch in self.batches]
        return [pa.chunked_array([piece[i] for piece in pieces], field.type) for i, field in enumerate(schema)]


class Inputs:
    def __init__(
        self, job: Job, output_uri: str, named: Collection[str], model: ModelPin | None = None, room: Room | None = None
    ) -> None:
        """The columns of `named` are found in any letter case. The tokenizer that `model` pins stays pinned."""
        self._job, self._settings, self._output_uri = job, job.input, output_uri
        self._named = named
        listing = list_files(job, output_uri)
        self._files, skipped = listing.files, listing.skipped.items()
        self.notices = counted({(code, posixpath.basename(min(paths))): len(paths) for code, paths in skipped if paths})
        self.stamps = tuple(file.stamp for file in self._files)
        self._reader, self.first_file = self._choose_reader(), self._files[0]
        self.chunker = Chunker(job, model, room) if job.input.chunk else None

    @property
    def version(self) -> list[str]:
        """Changes with what decides the rows beside the files and the settings: a chunker, or a table's columns."""
        tables = dict.fromkeys(file.member.schema for file in self._files if file.member and file.member.schema)
        return [*(self.chunker.version if self.chunker else ()), *map(str, tables)]

    @property
    def is_downloaded(self) -> bool:
        """Whether only this process can read it."""
        return any(is_web(file.filesystem) for file in self._files)

    @property
    def is_shared(self) -> bool:
        """Whether other machines see the same files under these addresses."""
        return all(is_object_store(file.filesystem) for file in self._files)

    def scan(self, earlier: Sequence[FileContent] = ()) -> InputScan:
        """The counting pass. It also tells which files begin with the rows that `earlier` found."""
        found = self._survey_files(earlier)
        return self._survey_selected(found) if self._settings.selects and found.schema.names else found

    def _survey_selected(self, found: InputScan) -> InputScan:
        """A second pass, since a condition needs the types that the first has settled."""
        selection, size, left_out = Selection(self._settings, found.schema, self.chunker), 0, 0
        files: list[FileScan] = []
        for index, position, batch, chosen in self._filtered(selection, ()):
            files += [FileScan(marks=[Mark(0, None, position)]) for _ in range(len(files), index + 1)]
            if position > files[index].marks[0].position and batch.entry is not None:
                files[index].marks.append(Mark(files[index].rows, batch.entry, position))
            for pieces in selection.cut(chosen):
                files[index].rows += len(pieces)
                size += pieces.size
            left_out += len(batch) - len(chosen)
        notices = found.notices | counted({("filtered_rows", ""): left_out})
        rows = sum(file.rows for file in files)
        return InputScan(rows, selection.schema, size, files, notices, found.lists_as_text, selection)

    def _filtered(
        self, selection: Selection, columns: Collection[str]
    ) -> Iterator[tuple[int, int, Batch, SelectedBatch]]:
        """A file's index, a position, the rows from there on, and those of them that meet the condition."""
        columns, position, left = {*columns, *selection.columns}, 0, self._settings.limit
        for index, batch in self._batches(self.reader(selection.schema.names), columns):
            chosen = selection.filter(batch, position)
            if left is not None and len(chosen) >= left:
                needed = chosen.positions[left - 1] + 1 - position if left else 0
                yield index, position, batch.slice(0, needed), chosen.slice(0, left)
                return
            yield index, position, batch, chosen
            position, left = position + len(batch), left and left - len(chosen)

    def _survey_files(self, earlier: Sequence[FileContent]) -> InputScan:
        reader, ids = self.reader(), IdCheck(self._settings.id_column)
        counters: list[FileCounter] = []
        size = 0
        for index, batch in self._batches(reader, ids.columns, checked=True):
            counters += [FileCounter(earlier[i] if i < len(earlier) else None) for i in range(len(counters), index + 1)]
            # The row of an image names its file, and says nothing of what that holds.
            counters[index].add(batch, with_digest=self._reader is not READERS["images"])
            reader.observe(batch)
            ids.add(batch, self._files[index].is_part)
            size += batch.size
        for note in reader.notes[:_NOTES_SHOWN]:
            logger.info("{}", note)
        if len(reader.notes) > _NOTES_SHOWN:
            logger.info("{:,} more such notes are left out", len(reader.notes) - _NOTES_SHOWN)
        schema = reader.schema()
        for name, kind in reader.names.rename(self._partitions[1], "input.uri").items():
            schema = schema if name in schema.names else schema.append(pa.field(name, kind))
        if count := sum(counter.found.rows for counter in counters):
            ids.finish(schema, (batch for _, batch in self._batches(self.reader(ids.columns), ids.columns)))
        files = [counter.found for counter in counters]
        if (kept := self._settings.keep_columns) != "all":
            for name in set(schema.names).difference(kept):
                del reader.noted["mixed_columns", repr(name)], reader.noted["widened_lists", repr(name)]
        return InputScan(count, schema, size, files, counted(reader.noted), reader.lists_as_text())

    def splits(self, scan: InputScan, rows_per_part: int, indexes: Iterable[int]) -> Iterator[InputSplit]:
        starts = [0, *accumulate(file.rows for file in scan.files)]
        for index in indexes:
            first, stop = index * rows_per_part, min(scan.rows, (index + 1) * rows_per_part)
            spans = []
            for at in range(bisect_right(starts, first) - 1, bisect_left(starts, stop)):
                start, found = max(0, first - starts[at]), scan.files[at]
                mark = found.marks[bisect_right(found.marks, start, key=lambda each: each.row) - 1]
                end = min(found.rows, stop - starts[at])
                spans += [FileRange(self._files[at], self._partitions[0][at], start, end, mark)] if end else []
            yield InputSplit(index, first, tuple(spans))

    def reader(self, preferred: Collection[str] = ()) -> Reader:
        """A column takes the job's spelling, else its first in `preferred`, just as in the counting pass."""
        spellings = [*sorted(self._named, reverse=True), *preferred]
        return self._reader(self._settings, ColumnNames(spellings, [*self._named, "prompt", "messages"]))

    def respells(self, schema: pa.Schema) -> bool:
        """Whether the job now names a column of an earlier survey in another way."""
        return not set(map(fold, schema.names)).isdisjoint(
            fold(name) for name in self._named if name not in schema.names
        )

    def batches(self, columns: Collection[str]) -> Iterator[Batch]:
        if not (self._settings.selects and (schema := self._survey_files(()).schema).names):
            return (batch.only(columns) for _, batch in self._batches(self.reader(columns), columns))
        selection = Selection(self._settings, schema, self.chunker)
        return (
            rows.only(columns) for *_, chosen in self._filtered(selection, columns) for rows in selection.cut(chosen)
        )

    def shards(self, rows_per_part: int, rows: int, columns: Collection[str]) -> Iterator[Shard]:
        """From the first row on, each whole in memory. It needs no survey."""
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
                    raise changed("The input")
        if index * rows_per_part + filled != rows:
            raise changed("The input")
        yield Shard(index, index * rows_per_part, batches)

    def check_unchanged(self) -> None:
        """Before the table is declared complete. Files that have only arrived are left to the next run."""
        try:
            now = {file.stamp for file in list_files(self._job, self._output_uri).files}
        except JobError:
            now = set()
        if lost := [stamp.path for stamp in self.stamps if stamp not in now]:
            raise changed(lost[0])
        if len(now) > len(self.stamps):
            logger.warning(
                "{} input files arrived during the run. Run it again to add them.", len(now) - len(self.stamps)
            )

    @cached_property
    def _partitions(self) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
        if self._reader is READERS["documents"]:
            return [{"path": path} for path in paths_of(self._files)], {}
        # A folder of images has one column.
        return partitions_of(self._files) if self._reader is not READERS["images"] else ([{}] * len(self._files), {})

    def _batches(self, reader: Reader, columns: Collection[str], checked: bool = False) -> Iterator[tuple[int, Batch]]:
        """Each with the index of its file."""
        left = None if self._settings.where else self._settings.limit
        for index, (file, constants) in enumerate(zip(self._files, self._partitions[0], strict=True)):
            if checked and file.is_part:
                check_file(file)
            for batch in read_file(file, constants, reader, columns):
                if left is not None and len(batch) >= left:
                    yield index, batch.slice(0, left)
                    return
                left = None if left is None else left - len(batch)
                yield index, batch

    def _choose_reader(self) -> type[Reader]:
        chosen: str = self._settings.format
        if chosen == "auto":
            formats = {format_of(file.plain_path): file.stamp.path for file in self._files}
            if formats.get("", "").lower().endswith(".pdf"):
                raise JobError(f"{formats['']}: to read a row from each of its pages, set input.format: documents.")
            if "" in formats:
                raise JobError(f"{formats['']}: unknown extension. Set input.format to one of {', '.join(READERS)}.")
            if len(formats) > 1:
                raise JobError(f"input.uri: it matches {' and '.join(formats.values())}. Narrow it to one format.")
            (chosen,) = formats
        for key in _READER_SETTINGS:
            if getattr(self._settings, key) not in ("auto", ()) and key not in READERS[chosen].settings:
                raise JobError(f"input.{key}: it does not apply to {chosen} files. Remove it.")
        return READERS[chosen]
