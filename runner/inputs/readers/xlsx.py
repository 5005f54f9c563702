"""Excel workbooks. Cells keep their types, and a formula gives the value that was last saved for it."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, time, timedelta
from itertools import chain, islice
from typing import IO, Any

from rowmill.runner.inputs.columns import fold
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.compression import is_damage
from rowmill.runner.inputs.readers.grid import GridReader, Header, Line, first_rows, without_gaps
from rowmill.runner.inputs.readers.records import RecordBatch
from rowmill.schemas.errors import JobError, describe, suggest

# Programs that write a workbook without calculating it leave such formulas.
_FORMULA_WITHOUT_VALUE = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")
_LAST_ROW = 1 << 20


class XlsxReader(GridReader):
    """Reads one sheet of each workbook."""

    extensions = (".xlsx", ".xlsm")
    settings = ("sheet", "header_row", "column_names")
    seeks = True

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        try:
            yield from self._read(stream, name)
        except JobError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and not is_damage(error):
                raise
            raise JobError(
                f"{name}: not a whole xlsx workbook: {describe(error)}. Save it again as .xlsx, without a password."
            ) from None

    def _read(self, stream: IO[bytes], name: str) -> Iterator[RecordBatch]:
        from openpyxl import load_workbook

        archive = zipfile.ZipFile(stream)
        members = archive.infolist()
        limits.check_expansion(name, sum(m.compress_size for m in members), sum(m.file_size for m in members))
        for member in members:
            if member.filename.startswith("xl/") and member.filename.endswith(".xml"):
                _check_text_sizes(archive, member.filename, name)
        # openpyxl warns of each style and extension that it skips.
        with warnings.catch_warnings(action="ignore"):
            book = load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            sheet = self._choose_sheet(book.worksheets, name)
            _check_formulas(archive, sheet, name)
            lines = self._lines(sheet)
            if not (top := first_rows(lines)):
                if self._settings.header_row != "auto":
                    raise JobError(f"input.header_row: {name} has nothing from row {self._settings.header_row} on.")
                return
            header, rows = self._header_and_rows(top, name)
            yield from (replace(batch, entry=None) for batch in self._batches(header, chain(rows, lines), name))

    def _header_and_rows(self, top: list[Line], name: str) -> tuple[Header, list[Line]]:
        if self._settings.column_names:
            return self._named_header(top, name), top
        if (index := self._header_index(top)) is None:
            raise self._no_header(top, name)
        if index:
            self._log_header(name, top[index])
        return self._header(top[index:], name), top[index + 1 :]

    def _choose_sheet(self, sheets: list[Any], name: str) -> Any:
        wanted, titles = self._settings.sheet, [sheet.title for sheet in sheets]
        if wanted != "auto":
            if named := [sheet for sheet in sheets if fold(sheet.title) == fold(wanted)]:
                return named[0]
            if wanted.isdecimal() and 1 <= int(wanted) <= len(sheets):
                return sheets[int(wanted) - 1]
            raise JobError(f"input.sheet: {name} has no sheet {wanted!r}. {suggest(wanted, titles)}")
        tops = [(s, first_rows(self._lines(s))) for s in sheets if s.sheet_state == "visible"]
        filled = [sheet for sheet, top in tops if top]
        if len(filled) < 2:
            return next(chain(filled, sheets))
        fitting = [sheet for sheet, top in tops if any(line.matches(self.names.hints) for line in top)]
        if len(fitting) != 1:
            raise JobError(
                f"{name}: it has several sheets: {', '.join(repr(s.title) for s in filled)}. Set input.sheet."
            )
        self.guesses.append(f"{name}: only sheet {fitting[0].title!r} has the job's columns; input.sheet names another")
        return fitting[0]

    def _lines(self, sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # Some programs state them wrongly, which would hide rows.
        first = 1 if self._settings.header_row == "auto" else self._settings.header_row
        rows = enumerate(islice(sheet.iter_rows(min_row=first), _LAST_ROW), first)
        return without_gaps((number, tuple(map(_value, cells))) for number, cells in rows)


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    return str(value) if isinstance(value, time | timedelta) else value


def _pieces(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    with archive.open(member) as stream:
        yield from iter(lambda: stream.read(1 << 20), b"")


def _check_text_sizes(archive: zipfile.ZipFile, member: str, name: str) -> None:
    """Refuse an oversized cell before the XML parser loads it."""
    since_tag = 0
    for piece in _pieces(archive, member):
        since_tag = 0 if b"<" in piece else since_tag + len(piece)
        if since_tag > limits.ROW_BYTES:
            raise limits.row_too_large(name, "a cell")


def _check_formulas(archive: zipfile.ZipFile, sheet: Any, name: str) -> None:
    tail = b""
    for piece in _pieces(archive, sheet._worksheet_path):
        if b"</f>" in (text := tail + piece) and (match := _FORMULA_WITHOUT_VALUE.search(text)):
            raise JobError(
                f"{name}: the formula in cell {match[1].decode()} has no saved value. "
                "Open the workbook in a spreadsheet program and save it."
            )
        tail = piece[-(1 << 14) :]
