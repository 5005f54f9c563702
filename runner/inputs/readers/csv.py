"""CSV and TSV. Every cell is text, exactly as typed: no `NA` becomes a null and no `007` a number."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from typing import IO, Any, ClassVar

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.grid import TOP_ROWS, GridReader, Header, Line, first_rows, without_gaps
from rowmill.runner.inputs.readers.records import RecordBatch, in_batches
from rowmill.runner.inputs.readers.text import Block, LineEntry, TextFile, has_bad_bytes
from rowmill.schemas.errors import JobError

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r"sep=(.)\s*")
_TOP_LINES = 1000


@dataclass(frozen=True)
class _CsvLayout:
    delimiter: str
    # Whether a space follows each delimiter.
    spaced: bool
    header: Header


@dataclass(frozen=True)
class _CsvEntry:
    line: LineEntry
    layout: _CsvLayout


class CsvReader(GridReader):
    """Finds the delimiter and the header, unless the job names them."""

    extensions: ClassVar[tuple[str, ...]] = (".csv", ".tsv")
    settings = ("encoding", "delimiter", "quoting", "header_row", "column_names")
    _unit, _misfit_code = "line", "bad_csv"
    _expects_tabs = False

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        csv.field_size_limit(limits.ROW_BYTES)
        file = TextFile(stream, name, self._settings.encoding, self.guessed_encodings, entry and entry.line)
        file.drop_code_fence()
        # The blocks that the parser has begun, to find the seek point of each batch.
        blocks: deque[Block] = deque()

        def lines() -> Iterator[str]:
            for block in file.blocks(_DELIMITERS):
                blocks.append(replace(block, lines=[]))
                yield from block.lines

        if entry:
            layout = entry.layout
            rows = self._split(lines(), entry.line.wanted, layout.delimiter, name, layout.spaced)
        elif table := self._find_table(lines(), name):
            layout, rows = table
        else:
            return
        for batch in self._batches(layout.header, rows, name):
            while len(blocks) > 1 and blocks[1].number <= batch.entry:
                blocks.popleft()
            line = blocks[0].entry(batch.entry)
            yield replace(batch, entry=line and _CsvEntry(line, layout))

    def observe(self, batch: Any) -> None:
        """Every column is text, so there is nothing to infer."""

    def _is_undecodable(self, line: Line) -> bool:
        return has_bad_bytes("".join(line.cells))

    def _find_table(self, lines: Iterator[str], name: str) -> tuple[_CsvLayout, Iterator[Line]] | None:
        """The file's layout and the rows below its header. None for an empty file."""
        header_row = self._settings.header_row
        first = 1 if header_row == "auto" else header_row
        sized = ((line, len(line)) for line in islice(lines, first - 1, None))
        start, _ = next(in_batches(sized, _TOP_LINES, limits.ROW_BYTES), ([], 0))
        if not start and first > 1:
            raise JobError(f"input.header_row: {name} has no line {first}. Lower it.")
        delimiters = _DELIMITERS if self._settings.delimiter == "auto" else self._settings.delimiter
        if start and (declared := _EXCEL_DELIMITER.fullmatch(start[0])):
            delimiters, start, first = declared[1], start[1:], first + 1
        if not "".join(start).strip(delimiters + ' \r\n"'):
            return None
        if self._settings.column_names:
            delimiter = self._delimiter_for_names(start, first, delimiters, name)
            seen = first_rows(rows := self._split(chain(start, lines), first, delimiter, name))
            return (_CsvLayout(delimiter, False, self._named_header(seen, name)), chain(seen, rows)) if seen else None
        delimiter, header = self._delimiter_and_header(start, first, delimiters, name)
        if header_row == "auto" and "".join(start[: header.number - first]).strip(delimiters + " \r\n"):
            self._log_header(name, header)
        # If even the column names start with a space, the space is part of the delimiter.
        spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        rows = self._split(chain(start[header.number - first :], lines), header.number, delimiter, name, spaced)
        seen = first_rows(rows)
        if not (top := list(takewhile(lambda line: not self._is_undecodable(line), seen))):
            raise JobError(f"{name}: its header has bytes that its encoding lacks. Set input.encoding.")
        return _CsvLayout(delimiter, spaced, self._header(top, name)), chain(seen[1:], rows)

    def _default_delimiter(self, delimiters: str, name: str) -> str:
        return "\t" if "\t" in delimiters and (self._expects_tabs or ".tsv" in name.lower()) else delimiters[0]

    def _delimiter_for_names(self, start: list[str], first: int, delimiters: str, name: str) -> str:
        """The delimiter under which the most rows have a cell for each of input.column_names."""
        width, default = len(self._settings.column_names), self._default_delimiter(delimiters, name)

        def fit(delimiter: str) -> tuple[int, bool]:
            top = self._top(start, first, delimiter, name)
            return sum(len(line.cells) == width for line in top), delimiter == default

        # Any delimiter that a file lacks would fit one name, and hide that it has more columns.
        return max(delimiters, key=fit) if width > 1 else default

    def _delimiter_and_header(self, start: list[str], first: int, delimiters: str, name: str) -> tuple[str, Line]:
        """The delimiter under which the header names the job's columns, and the rows are most alike."""
        default = self._default_delimiter(delimiters, name)
        tops = {delimiter: self._top(start, first, delimiter, name) for delimiter in delimiters}
        headers, scores = {}, {}
        for delimiter, top in tops.items():
            if top and (index := self._header_index(top)) is not None:
                header = headers[delimiter] = top[index]
                alike = [len(line.cells) == len(header.cells) for line in top[index:]]
                if len(header.cells) > 1:
                    scores[delimiter] = (header.matches(self.names.hints), sum(alike) / len(alike))
        best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
        if len(best) > 1 and default == "\t" and default in best:
            best = [default]
        if len(best) > 1:
            raise JobError(
                f"{name}: both {best[0]!r} and {best[1]!r} would split it into columns. Set input.delimiter."
            )
        if (delimiter := best[0] if best else default) not in headers:
            if not (top := tops[delimiter] or list(self._split(start, first, delimiter, name))):
                raise JobError(f"{name}: it is blank from line {first} on. Check it and input.header_row.")
            raise self._no_header(top, name, "; else check input.delimiter, and put quotes around cells that hold it")
        return delimiter, headers[delimiter]

    def _top(self, start: list[str], first: int, delimiter: str, name: str) -> list[Line]:
        top: list[Line] = []
        with suppress(JobError):
            top.extend(islice(self._split(start, first, delimiter, name, strict=False), TOP_ROWS))
        return top

    def _split(
        self, lines: Iterable[str], first: int, delimiter: str, name: str, spaced: bool = False, strict: bool = True
    ) -> Iterator[Line]:
        quoting: Any = csv.QUOTE_NONE if self._settings.quoting is False else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=strict)

        def numbered() -> Iterator[tuple[int, list[str]]]:
            number = first
            try:
                for cells in reader:
                    yield number, cells
                    number = first + reader.line_num
            except csv.Error as error:
                if "field limit" in str(error):
                    raise limits.row_too_large(
                        name, f"the row at line {number:,}, which may have an open quote,"
                    ) from None
                # An open quote swallows the rows after it, so going on would lose them.
                raise JobError(
                    f"{name}: the row at line {number} has a stray quote ({error}). Put quotes around the whole cell, "
                    'and write a quote inside it as "". If quotes mean nothing in this file, set input.quoting: false.'
                ) from None

        return without_gaps(numbered())


class TsvReader(CsvReader):
    """`input.format: tsv`, which prefers tabs whatever the extension."""

    extensions = ()
    _expects_tabs = True
