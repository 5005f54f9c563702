"""CSV and TSV. Every cell is text, exactly as typed: no `NA` becomes a null and no `007` a number."""

import csv
import re
import sys
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from typing import IO, Any, ClassVar

import pyarrow as pa

from rowmill.runner.readers.base import BATCH_ROWS, Values, check_unique, open_text
from rowmill.runner.readers.records import RecordBatch
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Input

_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"[^"]*"')
_EXCEL_DELIMITER = re.compile(r"sep=(.)\s*")


class CsvReader:
    extensions: ClassVar[tuple[str, ...]] = (".csv", ".tsv")
    settings: ClassVar[tuple[str, ...]] = ("encoding", "delimiter", "header_row")

    def __init__(self, settings: Input) -> None:
        self._settings = settings
        self._columns: dict[str, None] = {}
        csv.field_size_limit(sys.maxsize)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        try:
            rows = self._rows(open_text(stream, self._settings.encoding, errors="strict", newline=""), name)
            while records := list(islice(rows, BATCH_ROWS)):
                yield RecordBatch(records)
        except UnicodeError as error:
            raise JobError(
                f"{name}: it is not {getattr(error, 'encoding', self._settings.encoding)} text. "
                "Set input.encoding; files from Excel on Windows are often cp1252."
            ) from None

    def observe(self, batch: Any) -> None:
        """The header has already said all."""

    def schema(self) -> pa.Schema:
        return pa.schema(dict.fromkeys(self._columns, pa.string()))

    def _rows(self, text: IO[str], name: str) -> Iterator[Values]:
        lines = enumerate(text, 1)
        if self._settings.header_row != "auto":
            header_row = self._settings.header_row
            lines = dropwhile(lambda line: line[0] < header_row, lines)  # type: ignore[assignment]
        number, first = next(((n, line) for n, line in lines if line.strip(_DELIMITERS + " \r\n")), (0, ""))
        if not first:
            return
        if declared := _EXCEL_DELIMITER.fullmatch(first):
            number, first = next(lines, (0, ""))
        delimiter = declared[1] if declared else self._delimiter(first, name)
        cells = _cells(chain([first], (line for _, line in lines)), delimiter, number, name)
        _, names = next(cells, (0, []))
        header = [column.strip() for column in names]
        while header and not header[-1]:
            header.pop()
        # pandas leaves the name of its index column empty.
        header = [column or f"column_{index}" for index, column in enumerate(header, 1)]
        check_unique(header, name)
        self._columns |= dict.fromkeys(header)
        start = list(islice(cells, 20))
        if sum(any(row[len(header) :]) for _, row in start) > len(start) / 2:
            raise JobError(
                f"{name}: line {number} names {len(header)} columns, but most rows below it have more cells. If it is "
                "a title, set input.header_row; else check input.delimiter, and put quotes around cells that hold it."
            )
        for line, row in chain(start, cells):
            if len(header) > 1 and not "".join(row).strip():
                continue
            if any(row[len(header) :]):
                yield RowError("bad_csv", f"line {line} has {len(row)} cells, and the header has {len(header)}.")
            else:
                yield dict(zip(header, row, strict=False))

    def _delimiter(self, header: str, name: str) -> str:
        if self._settings.delimiter != "auto":
            return self._settings.delimiter
        unquoted = _QUOTED.sub("", header)
        found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
        if ".tsv" in name.lower() and ("\t" in found or not found):
            return "\t"
        if len(found) > 1:
            raise JobError(f"{name}: its header holds both {found[0]!r} and {found[1]!r}. Set input.delimiter.")
        return found[0] if found else ","


def _cells(lines: Iterator[str], delimiter: str, first_line: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with its first line's number. Empty lines, and rows of several empty cells, are no rows."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    line = first_line
    try:
        for row in reader:
            if any(row) or len(row) == 1:
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        # An open quote swallows the rows after it, so going on would lose them.
        raise JobError(
            f"{name}: the row at line {line} has a stray quote ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None
