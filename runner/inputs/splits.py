"""Where a shard's rows lie in the input files, and reading them from there."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rowmill.runner.inputs.listing import InputFile
from rowmill.runner.inputs.readers.base import Batch, Reader
from rowmill.runner.inputs.reading import changed, read_file
from rowmill.runner.inputs.selection import Selection


class Mark(NamedTuple):
    """A row of a file at which its reader can begin, and what it needs for that."""

    row: int
    entry: Any
    # With a selection: the position, among the rows of all files, at which the reader then begins.
    position: int = 0


@dataclass(frozen=True)
class FileRange:
    """The rows of one file from `start` up to `stop`."""

    file: InputFile
    constants: dict[str, Any]
    start: int
    stop: int
    # The last one that is not after `start`.
    mark: Mark


@dataclass(frozen=True)
class InputSplit:
    """One shard. It is all that a worker is told of the rows."""

    index: int
    first_row: int
    spans: tuple[FileRange, ...]

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for span in self.spans)


class SplitReader:
    """Keeps its last file open. So one that cannot be entered in the middle is read once, if places come in order."""

    def __init__(self, reader: Reader, columns: Collection[str], selection: Selection | None = None) -> None:
        self._reader, self._selection = reader, selection
        self._columns = {*columns, *selection.columns} if selection else columns
        self._file: Generator[Batch, None, None] | None = None
        self._batches: Iterator[Batch] | None = None
        # The file, its next row, and the rest of the batch that holds that row.
        self._uri, self._row = "", 0
        self._rest: Batch | None = None

    def batches(self, split: InputSplit) -> Iterator[Batch]:
        for span in split.spans:
            if self._uri != span.file.uri or not span.mark.row <= self._row <= span.start:
                self.close()
                self._file = read_file(span.file, span.constants, self._reader, self._columns, span.mark.entry)
                self._batches = self._selection.apply(self._file, span.mark.position) if self._selection else self._file
                self._uri, self._row = span.file.uri, span.mark.row
            for _ in self._up_to(span.start, span.file):
                pass
            yield from self._up_to(span.stop, span.file)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._batches, self._uri, self._rest = None, None, "", None

    def _up_to(self, stop: int, file: InputFile) -> Iterator[Batch]:
        assert self._batches is not None
        while self._row < stop:
            if (batch := self._rest or next(self._batches, None)) is None:
                raise changed(file.name)
            count = min(len(batch), stop - self._row)
            self._rest, self._row = batch.slice(count, len(batch)), self._row + count
            yield batch.slice(0, count)
