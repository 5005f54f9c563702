"""The input of a job: its files, the scan that counts their rows and infers their types, and the splits."""

import hashlib
import posixpath
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice, repeat
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.backends.devices import usable_cores
from rowmill.backends.filesystems import is_object_store
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.chunking import Chunker, PromptBudget
from rowmill.runner.inputs.columns import ColumnNames, fold
from rowmill.runner.inputs.hub import at_known_commit, at_known_commits, is_in_repository, known_commits
from rowmill.runner.inputs.identity import IdCheck
from rowmill.runner.inputs.listing import InputFile, format_of, list_files, partitions_of, relative_paths, table_schemas
from rowmill.runner.inputs.readers import READERS
from rowmill.runner.inputs.readers.base import Batch, Reader, Values
from rowmill.runner.inputs.selection import SelectedBatch, Selection, positions_of
from rowmill.runner.inputs.snapshots import listing_key, snapshots_of
from rowmill.runner.inputs.splits import (
    BatchCursor,
    FileRange,
    FileScan,
    InputScan,
    InputSplit,
    SeekPoint,
    changed,
    read_file,
)
from rowmill.runner.inputs.streams import is_web
from rowmill.runner.notices import counted
from rowmill.schemas.encodings import WESTERN
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.stored import FileContent, ModelPin, Snapshot

_READER_SETTINGS = ("encoding", "delimiter", "quoting", "header_row", "column_names", "sheet")
_MAX_GUESSES_LOGGED = 3
_FILES_AHEAD_PER_CORE = 8


@dataclass(frozen=True)
class Shard:
    """The input rows of one output part, in memory."""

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
    """A job's input files, listed once.

    `named` are the columns that the job refers to, which match in any letter case. `model` pins the tokenizer that
    input.chunk uses, and `budget` limits its pieces.
    """

    def __init__(
        self,
        job: Job,
        output_uri: str,
        named: Collection[str],
        model: ModelPin | None = None,
        budget: PromptBudget | None = None,
    ) -> None:
        self._job, self._settings, self._output_uri, self._named = job, job.input, output_uri, named
        self._snapshots = snapshots_of(job)
        at_commits = at_known_commits(self._snapshots, job.input.uri)
        # The hub is asked for the files of a commit only when they are read.
        if stored := at_commits and self._snapshots.listings.get(listing_key(at_commits, job.input.format)):
            self.stamps, self.notices = stored
        else:
            skipped = self._listing[1]
            counts = {(code, posixpath.basename(min(paths))): len(paths) for code, paths in skipped.items() if paths}
            self.notices, self.stamps = counted(counts), tuple(file.stamp for file in self._files)
            self._format = self._choose_format()
        self.chunker = Chunker(job, model, budget) if job.input.chunk else None

    @cached_property
    def _listing(self) -> tuple[list[InputFile], dict[str, list[str]]]:
        return list_files(self._job, self._output_uri, self._snapshots)

    @property
    def _files(self) -> list[InputFile]:
        return self._listing[0]

    @property
    def first_file(self) -> InputFile | None:
        return next(iter(self._files), None)

    @property
    def snapshots(self) -> tuple[Snapshot, ...]:
        """The commits and the Iceberg snapshots that the files, and the job's few-shot examples, are read from."""
        examples = self._job.prompt.examples
        commits = known_commits(self._snapshots, [*self._settings.uri, *(examples.uri if examples else ())])
        tables = (self._snapshots.get(at_known_commit(self._snapshots, uri)) for uri in self._settings.uri)
        return tuple(dict.fromkeys([*commits, *filter(None, tables)]))

    @property
    def version(self) -> list[str]:
        """What can change the rows of unchanged files: the chunker, managed tables' schemas, the reader's own."""
        # A commit on the hub is in every stamp, and decides the schemas too.
        schemas = [] if all(map(is_in_repository, self._settings.uri)) else table_schemas(self._files)
        # A format that has a version must be named in the job. Finding out any other would list the files.
        of_reader = READERS.get(self._settings.format, Reader).version(self._job)
        return [*(self.chunker.version if self.chunker else ()), *map(str, schemas), *of_reader]

    @property
    def is_downloaded(self) -> bool:
        """Whether a file comes from the web, so that only this process has it."""
        return any(is_web(file.filesystem) for file in self._files)

    @property
    def is_shared(self) -> bool:
        """Whether other machines see the same files under the same URIs."""
        return all(is_object_store(file.filesystem) for file in self._files)

    def scan(self, earlier: Sequence[FileContent] = ()) -> InputScan:
        """Count the rows and infer the types. `earlier` is what an earlier plan found, to tell which files grew."""
        scan = self._scan_files(earlier)
        return self._scan_selected(scan) if self._settings.selects and scan.schema.names else scan

    def splits(self, scan: InputScan, rows_per_part: int, indexes: Iterable[int]) -> Iterator[InputSplit]:
        starts = [0, *accumulate(file.rows for file in scan.files)]
        for index in indexes:
            first, last = index * rows_per_part, min(scan.rows, (index + 1) * rows_per_part)
            ranges = []
            for at in range(bisect_right(starts, first) - 1, bisect_left(starts, last)):
                start, stop = max(0, first - starts[at]), min(last, starts[at + 1]) - starts[at]
                points = scan.files[at].seek_points
                point = points[bisect_right(points, start, key=lambda point: point.row) - 1]
                ranges += [FileRange(self._files[at], self._constants[0][at], start, stop, point)] if stop else []
            yield InputSplit(index, first, tuple(ranges))

    def reader(self, preferred: Collection[str] = ()) -> Reader:
        """A new reader. A column is spelt as in the job, or else as in `preferred`, usually the scan's columns."""
        names = ColumnNames([*sorted(self._named, reverse=True), *preferred], [*self._named, "prompt", "messages"])
        return READERS[self._format].for_job(self._job, names)

    def respells(self, schema: pa.Schema) -> bool:
        """Whether the job spells a column differently from the `schema` of an earlier scan."""
        return any(name not in schema.names and fold(name) in map(fold, schema.names) for name in self._named)

    def batches(self, columns: Collection[str]) -> Iterator[Batch]:
        """All rows in order, without needing a scan."""
        if not (self._settings.selects and (schema := self._scan_files(()).schema).names):
            return (batch.only(columns) for _, batch in self._read(self.reader(columns), columns))
        selection = Selection(self._settings, schema, self.chunker)
        return (rows.only(columns) for *_, kept in self._filter(selection, columns) for rows in selection.cut(kept))

    def shards(self, rows_per_part: int, rows: int, columns: Collection[str]) -> Iterator[Shard]:
        """All rows in order, a part at a time. Raises RunError unless the input has exactly `rows` rows."""
        cursor = BatchCursor(self.batches(columns), "The input")
        for index, first in enumerate(range(0, max(1, rows), rows_per_part)):
            batches = list(cursor.up_to(min(rows, first + rows_per_part)))
            if cursor.row == rows and cursor.has_rows():
                raise changed("The input")
            yield Shard(index, first, batches)

    def check_unchanged(self) -> None:
        """Raises RunError if a listed file has changed or gone. New files are left to the next run."""
        try:
            stamps = {file.stamp for file in list_files(self._job, self._output_uri, self._snapshots)[0]}
        except JobError:
            stamps = set()
        if lost := [stamp.path for stamp in self.stamps if stamp not in stamps]:
            raise changed(lost[0])
        if added := len(stamps) - len(set(self.stamps)):
            logger.warning("{} input files arrived during the run. Run it again to add them.", added)

    def _scan_files(self, earlier: Sequence[FileContent]) -> InputScan:
        reader, ids, size = self.reader(), IdCheck(self._settings.id_column), 0
        scanners: list[_FileScanner] = []
        # The scan sees no picture, so a digest would miss a change of one.
        with_digest = not (reader.lists_files or self._settings.page_images)
        for index, batch in self._read(reader, ids.columns, is_scan=True):
            scanners += [
                _FileScanner(earlier[i] if i < len(earlier) else None, reader.replays_scan)
                for i in range(len(scanners), index + 1)
            ]
            scanners[index].add(batch, with_digest)
            reader.observe(batch)
            ids.add(batch, self._files[index].is_part)
            size += batch.size
        for guess in reader.guesses[:_MAX_GUESSES_LOGGED]:
            logger.info("{}", guess)
        if len(reader.guesses) > _MAX_GUESSES_LOGGED:
            logger.info("{:,} more such notes are left out", len(reader.guesses) - _MAX_GUESSES_LOGGED)
        schema, files = reader.schema(), [scanner.scan for scanner in scanners]
        for name, kind in reader.names.rename(self._constants[1], "input.uri").items():
            schema = schema if name in schema.names else schema.append(pa.field(name, kind))
        if rows := sum(file.rows for file in files):
            ids.finish(schema, (batch for _, batch in self._read(self.reader(ids.columns), ids.columns)))
        if (kept := self._settings.keep_columns) != "all":
            for name in set(schema.names).difference(kept):
                del reader.notices["mixed_columns", repr(name)]
        guessed = reader.guessed_encodings
        notices = counted(reader.notices) | counted({("guessed_encoding", _examples_of(guessed)): len(guessed)})
        encodings = tuple(sorted(set(guessed.values()) - {WESTERN}))
        return InputScan(rows, schema, size, files, notices, reader.lists_as_text(), encodings, reader.may_vary)

    def _scan_selected(self, scan: InputScan) -> InputScan:
        """A second pass for input.where and input.chunk, which need the types from the first."""
        # A step that gave no rows may lack the columns that the condition names.
        settings = self._settings if scan.rows else self._settings.model_copy(update={"where": None})
        selection, size, left_out = Selection(settings, scan.schema, self.chunker), 0, 0
        files: list[FileScan] = []
        entries = [file.seek_points[0].entry for file in scan.files]
        for index, position, batch, kept in self._filter(selection, (), entries):
            files += [
                FileScan(seek_points=[SeekPoint(0, entry, position)]) for entry in entries[len(files) : index + 1]
            ]
            file = files[index]
            if position > file.seek_points[0].position and batch.entry is not None:
                file.seek_points.append(SeekPoint(file.rows, batch.entry, position))
            for pieces in selection.cut(kept):
                file.rows += len(pieces)
                size += pieces.size
            left_out += len(batch) - len(kept)
        rows, notices = sum(file.rows for file in files), scan.notices | counted({("filtered_rows", ""): left_out})
        return InputScan(
            rows, selection.schema, size, files, notices, scan.lists_as_text, scan.encodings, scan.may_vary, selection
        )

    def _filter(
        self, selection: Selection, columns: Collection[str], entries: Sequence[Any] = ()
    ) -> Iterator[tuple[int, int, Batch, SelectedBatch]]:
        """Yield (file index, position, batch, the batch's rows that meet input.where)."""
        columns, position, left = {*columns, *selection.columns}, 0, self._settings.limit
        for index, batch in self._read(self.reader(selection.schema.names), columns, entries):
            kept = selection.filter(batch, position)
            if left is not None and len(kept) >= left:
                needed = kept.positions[left - 1] + 1 - position if left else 0
                yield index, position, batch.slice(0, needed), kept.slice(0, left)
                return
            yield index, position, batch, kept
            position, left = position + len(batch), left and left - len(kept)

    def _read(
        self, reader: Reader, columns: Collection[str], entries: Sequence[Any] = (), is_scan: bool = False
    ) -> Iterator[tuple[int, Batch]]:
        """The batches of all files, each with its file's index. `entries` are the scan's, for each file's first row."""
        left = None if self._settings.where else self._settings.limit
        files: Iterable[Iterable[Batch]] = (
            read_file(file, constants, reader, columns, entry, verify=is_scan)
            for file, constants, entry in zip(
                self._files, self._constants[0], chain(entries, repeat(None)), strict=False
            )
        )
        if is_scan and left is None and any(reader.reads_ahead(file.name) for file in self._files):
            files = self._read_ahead(files, reader)
        for index, batches in enumerate(files):
            for batch in batches:
                if left is not None and len(batch) >= left:
                    yield index, batch.slice(0, left)
                    return
                left = left and left - len(batch)
                yield index, batch

    def _read_ahead(self, files: Iterable[Iterable[Batch]], reader: Reader) -> Iterator[Iterable[Batch]]:
        """The batches of each file, read on all cores where the reader asks for that. Others wait for their turn."""

        def read(pair: tuple[InputFile, Iterable[Batch]]) -> Iterable[Batch]:
            return list(pair[1]) if reader.reads_ahead(pair[0].name) else pair[1]

        pairs, cores = zip(self._files, files, strict=True), usable_cores()
        while group := list(islice(pairs, _FILES_AHEAD_PER_CORE * cores)):
            yield from in_parallel(read, group, cores)

    @cached_property
    def _constants(self) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
        """The columns that come from each file's path, and the types of those that no reader declares."""
        reader = READERS[self._format]
        if reader.has_path_column:
            return [{"path": path} for path in relative_paths(self._files)], {}
        return ([{}] * len(self._files), {}) if reader.lists_files else partitions_of(self._files)

    @cached_property
    def _format(self) -> str:
        return self._choose_format()

    def _choose_format(self) -> str:
        name: str = self._settings.format
        if name == "auto":
            # The data files of an Iceberg table need no extension.
            formats = {
                "parquet" if file.table_file.projection else format_of(file.plain_path): file.stamp.path
                for file in self._files
            }
            if formats.get("", "").lower().endswith(".pdf"):
                raise JobError(f"{formats['']}: to read a row from each of its pages, set input.format: documents.")
            if "" in formats:
                raise JobError(f"{formats['']}: unknown extension. Set input.format to one of {', '.join(READERS)}.")
            if len(formats) > 1:
                raise JobError(f"input.uri: it matches {' and '.join(formats.values())}. Narrow it to one format.")
            (name,) = formats
        for key in _READER_SETTINGS:
            if getattr(self._settings, key) not in ("auto", ()) and key not in READERS[name].settings:
                raise JobError(f"input.{key}: it does not apply to {name} files. Remove it.")
        return name


def _examples_of(guessed: dict[str, str]) -> str:
    """Each guessed encoding, with the first file that has it."""
    first_files = {encoding: name for name, encoding in reversed(guessed.items())}
    return ", ".join(f"{encoding} for {posixpath.basename(name)}" for encoding, name in sorted(first_files.items()))


class _FileScanner:
    """Builds a `FileScan` from a file's batches. `earlier` is what the file held in the earlier plan."""

    def __init__(self, earlier: FileContent | None, keeps_first_entry: bool) -> None:
        self._earlier, self._keeps_first_entry = earlier, keeps_first_entry
        self._hash, self.scan = hashlib.sha256(), FileScan()

    def add(self, batch: Batch, with_digest: bool) -> None:
        scan = self.scan
        if scan.rows and batch.entry is not None:
            scan.seek_points.append(SeekPoint(scan.rows, batch.entry))
        elif self._keeps_first_entry and not scan.rows:
            scan.seek_points = [SeekPoint(0, batch.entry)]
        cut = self._earlier.rows - scan.rows if self._earlier else 0
        for piece in (batch.slice(0, cut), batch.slice(cut, len(batch))) if 0 < cut < len(batch) else (batch,):
            scan.rows += len(piece)
            if with_digest and (content := piece.content()) is not None:
                self._hash.update(content)
                scan.digest = self._hash.hexdigest()[:32]
                if self._earlier and scan.rows == self._earlier.rows:
                    scan.continues = scan.digest == self._earlier.digest
