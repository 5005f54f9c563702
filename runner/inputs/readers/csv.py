"""CSV and TSV. Every cell is text, exactly as typed: no `NA` becomes a null and no `007` a number."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import IO, Any, ClassVar

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.decoding import has_bad_bytes, refuse_code_fence, split_lines, text_chunks
from rowmill.runner.inputs.readers.grid import TOP_ROWS, GridReader, Line, without_gaps
from rowmill.runner.inputs.readers.records import RecordBatch, bad_encoding, in_batches
from rowmill.schemas.errors import JobError

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r"sep=(.)\s*")
_TOP_LINES = 1000


class CsvReader(GridReader):
    extensions: ClassVar[tuple[str, ...]] = (".csv", ".tsv")
    settings = ("encoding", "delimiter", "quoting", "header_row")
    _unit, _misfit = "line", "bad_csv"
    _expects_tabs = False

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        csv.field_size_limit(limits.ROW_BYTES)
        chunks = text_chunks(stream, name, self._settings.encoding, self.notes)
        lines = chain.from_iterable(split_lines(chunks, name, _DELIMITERS))
        return map(RecordBatch, in_batches(self._rows(lines, name)))

    def observe(self, batch: Any) -> None:
        """The header has already said all."""

    def _rows(self, lines: Iterator[str], name: str) -> Iterator[Values]:
        asked = self._settings.header_row
        first = 1 if asked == "auto" else asked
        start = list(islice(lines, first - 1, first - 1 + _TOP_LINES))
        if not start and first > 1:
            raise JobError(f"input.header_row: {name} has no line {first}. Lower it.")
        refuse_code_fence("".join(start[:3]), name)
        delimiters = _DELIMITERS if self._settings.delimiter == "auto" else self._settings.delimiter
        if start and (declared := _EXCEL_DELIMITER.fullmatch(start[0])):
            delimiters, start, first = declared[1], start[1:], first + 1
        if not "".join(start).strip(delimiters + ' \r\n"'):
            return
        delimiter, header = self._layout(start, first, delimiters, name)
        if asked == "auto" and "".join(start[: header.number - first]).strip(delimiters + " \r\n"):
            self.notes.append(f"{name}: the header is taken to be line {header.number}; input.header_row names another")
        # Where even the names follow a space, that belongs to the delimiter.
        spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        rows = self._split(chain(start[header.number - first :], lines), header.number, delimiter, name, spaced)
        found = (bad_encoding(line.number) if has_bad_bytes("".join(line.cells)) else line for line in rows)
        seen = list(islice(found, TOP_ROWS))
        top: list[Any] = list(takewhile(lambda line: isinstance(line, Line), seen))
        if not top:
            raise JobError(f"{name}: its header has bytes that its encoding lacks. Set input.encoding.")
        yield from self._records(top, chain(seen[len(top) :], found), name)

    def _layout(self, start: list[str], first: int, delimiters: str, name: str) -> tuple[str, Line]:
        """The delimiter under which the header names the job's columns, and the rows are most alike."""
        plain = "\t" if "\t" in delimiters and (self._expects_tabs or ".tsv" in name.lower()) else delimiters[0]
        tops = {delimiter: self._top(start, first, delimiter, name) for delimiter in delimiters}
        headers, scores = {}, {}
        for delimiter, top in tops.items():
            if top and (index := self._header_index(top)) is not None:
                header = headers[delimiter] = top[index]
                alike = [len(line.cells) == len(header.cells) for line in top[index:]]
                if len(header.cells) > 1:
                    scores[delimiter] = (header.matches(self._names.hints), sum(alike) / len(alike))
        best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
        if len(best) > 1 and plain == "\t" and plain in best:
            best = [plain]
        if len(best) > 1:
            raise JobError(
                f"{name}: both {best[0]!r} and {best[1]!r} would split it into columns. Set input.delimiter."
            )
        if (delimiter := best[0] if best else plain) not in headers:
            top = tops[delimiter] or list(self._split(start, first, delimiter, name))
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
    extensions = ()
    _expects_tabs = True
