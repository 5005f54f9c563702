"""Finds the table in a grid of cells, as CSV files and sheets hold it: below a title, among empty rows."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rowmill.runner.inputs.columns import fold, look_like_data
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, bad_encoding, in_batches
from rowmill.schemas.errors import JobError, RowError

# How many rows are looked at to find the header.
TOP_ROWS = 50
_UNIT = re.compile(r"[-%]|\([^()]{1,12}\)|\[[^][,\"]{1,12}\]")
# As in "# Exported: today". A column's name may also start with #, as in "# of people".
_COMMENT = re.compile(r"#[^:]+: *\S")
_TOTALS = ("total", "totals", "sum", "grand total")


@dataclass(frozen=True)
class Line:
    """A row of the grid that is not empty."""

    number: int
    cells: Sequence[Any]
    after_gap: bool

    @cached_property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if not is_blank(cell)]

    @property
    def size(self) -> int:
        return sum([len(cell) for cell in self.cells if isinstance(cell, str)])

    @property
    def extent(self) -> int:
        """The number of cells up to the last filled one."""
        return self.filled[-1] + 1 if self.filled else 0

    def matches(self, hints: Container[str]) -> int:
        return sum(isinstance(cell, str) and fold(cell) in hints for cell in self.cells)


@dataclass(frozen=True)
class Header:
    """The column names as they are written, and the index of each one's cell in a row."""

    names: list[str]
    cells: list[int]


def first_rows(lines: Iterator[Line]) -> list[Line]:
    """Take the rows among which the header is looked for."""
    return next(in_batches(((line, line.size) for line in lines), TOP_ROWS, limits.ROW_BYTES), ([], 0))[0]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def without_gaps(rows: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[Line]:
    after_gap = False
    for number, cells in rows:
        # In a table of one column, "" is a row with an empty text.
        if all(map(is_blank, cells)) and cells != [""]:
            after_gap = True
        else:
            yield Line(number, cells, after_gap)
            after_gap = False


def find_header(top: list[Line], hints: Container[str]) -> int | None:
    """The index of the header among the first rows. None if that is ambiguous."""
    fitting = [index for index in range(len(top)) if _covers_rows_below(top, index)]
    for index in fitting:
        line = top[index]
        # A cell of the data may also spell a column's name, so the rows above must not look like the table's.
        narrower = all(len(above.filled) < len(line.filled) for above in top[:index])
        if line.matches(hints) and (narrower or line.after_gap or (index, line.extent) == (1, 1)):
            return index
    if top[0].matches(hints):
        return None
    if fitting[0] == 0:
        # One cell above a gap and a single column may be a title or the column's name.
        titled = len(top) > 2 and len(top[0].filled) == 1 and top[1].after_gap and not top[2].after_gap
        return None if titled else 0
    line, preamble = top[fitting[0]], top[: fitting[0]]
    padded = all(len(above.cells) >= line.extent for above in preamble)
    commented = all(_COMMENT.match(str(above.cells[0])) for above in preamble)
    is_text = all(isinstance(line.cells[i], str) for i in line.filled)
    return fitting[0] if (line.after_gap or padded or commented) and is_text else None


def _covers_rows_below(top: list[Line], index: int) -> bool:
    extent, below = top[index].extent, top[index + 1 :]
    return sum(line.extent > extent for line in below) <= len(below) / 2


def _begins_with_data(top: list[Line]) -> bool:
    """Whether the first row has a sentence or a number, or a value that comes again in its column, as labels do."""
    cells = {index: str(top[0].cells[index]).strip() for index in top[0].filled}
    others = (line for line in top[1:] if line.cells != top[0].cells)
    recurs = any(str(line.cells[at]).strip() == cells[at] for line in others for at in line.filled if at in cells)
    return recurs or look_like_data(list(cells.values()))


class GridReader(RecordReader):
    """What the CSV and xlsx readers share: finding the header, and turning the rows below it into records."""

    # What a row is called in messages, and the code of a row that does not fit the header.
    _unit, _misfit_code = "row", "bad_row"

    def _header_index(self, top: list[Line]) -> int | None:
        if self._settings.header_row == "auto":
            return find_header(top, self.names.hints)
        return 0 if _covers_rows_below(top, 0) else None

    def _no_header(self, top: list[Line], name: str, other_fix: str = "") -> JobError:
        where = f"{self._unit} {top[0].number}"
        if _covers_rows_below(top, 0):
            return JobError(
                f"{name}: {where} may be a title or the header. Set input.header_row, or input.column_names."
            )
        return JobError(
            f"{name}: {where} names {top[0].extent} columns, but most rows below it have more cells. "
            f"If it is a title, set input.header_row{other_fix}."
        )

    def _header(self, top: list[Line], name: str) -> Header:
        """The header in the first row of `top`."""
        line = top[0]
        # pandas leaves the name of its index column empty. A column with neither name nor values is a margin.
        used = sorted({index for row in top for index in row.filled if index < line.extent})
        if len(used) > 1 and top[1:] and all(_UNIT.fullmatch(str(top[1].cells[i]).strip()) for i in top[1].filled):
            self._log_odd_row(name, top[1], "units")
        if self._settings.header_row == "auto" and not line.matches(self.names.hints) and _begins_with_data(top):
            raise JobError(
                f"{name}: {self._unit} {line.number} looks like data, and not like a header. If the table has none, "
                f"set input.column_names; if that is its header, set input.header_row: {line.number}."
            )
        names = [f"column_{i + 1}" if is_blank(line.cells[i]) else str(line.cells[i]).strip() for i in used]
        return Header(names, used)

    def _named_header(self, top: list[Line], name: str) -> Header:
        """The header from input.column_names, checked against the first rows."""
        names = list(self._settings.column_names)
        margin = min((line.filled[0] for line in top if line.filled), default=0)
        margin = margin if max(line.extent for line in top) > len(names) else 0
        too_wide = sum(line.extent - margin > len(names) for line in top) > len(top) / 2
        if too_wide or max(len(line.cells) for line in top) < len(names):
            width = max(line.extent for line in top) - margin
            raise JobError(
                f"input.column_names: it has {len(names)} names, and the rows of {name} have {width} cells. "
                "Give a name for each."
            )
        return Header(names, list(range(margin, margin + len(names))))

    def _batches(self, header: Header, lines: Iterable[Line], name: str) -> Iterator[RecordBatch]:
        """The rows below the header. The `entry` of each batch is the number of its first line."""
        names = self.names.settle(header.names, name)
        self._shapes |= {column: self._shapes.get(column) for column in names}
        last = None
        for batch, size in in_batches((line, line.size) for line in lines):
            last = batch[-1]
            if records := list(self._records(batch, names, header.cells)):
                yield RecordBatch(records, size, batch[0].number)
        if last and 0 < len(last.filled) < len(names) and fold(str(last.cells[last.filled[0]])).rstrip(":") in _TOTALS:
            self._log_odd_row(name, last, "totals")

    def _log_odd_row(self, name: str, line: Line, kind: str) -> None:
        self.guesses.append(f"{name}: {self._unit} {line.number} looks like a row of {kind}; it is run like any other")

    def _log_header(self, name: str, line: Line) -> None:
        self.guesses.append(
            f"{name}: the header is taken to be {self._unit} {line.number}; input.header_row names another"
        )

    def _is_undecodable(self, line: Line) -> bool:
        return False

    def _records(self, lines: list[Line], names: list[str], used: list[int]) -> Iterator[Values]:
        is_dense = used == list(range(len(used)))
        for line in lines:
            cells = line.cells
            if self._is_undecodable(line):
                yield bad_encoding(line.number)
            elif len(names) > 1 and cells == [""]:
                continue
            elif is_dense and len(cells) <= len(names):
                yield dict(zip(names, cells, strict=False))
            elif stray := set(line.filled).difference(used):
                where = f"{self._unit} {line.number} has a value in cell {min(stray) + 1}"
                yield RowError(self._misfit_code, f"{where}, and the header names no column there.")
            else:
                yield {column: cells[i] for column, i in zip(names, used, strict=True) if i < len(cells)}
