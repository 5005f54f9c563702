"""`rowmill show`: some results, as a table."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rowmill.runner.output.folder import PLAN, STALE, OutputFolder
from rowmill.runner.output.head import Cell, Row, as_texts, failed_rows, finished_tables, main_columns, some_rows
from rowmill.runner.output.rows import (
    GradedTable,
    advice_without_metrics,
    finished,
    matrix_results,
    narrowed,
    unfinished,
)
from rowmill.runner.terminal import printable, say, shorten, write_line
from rowmill.schemas.errors import JobError

# Of a matrix's results. With them, a terminal would break each number over two lines.
_MINOR_FIGURES = ("standard_error", "combinations", "standard_deviation")
_STYLES = {"thought": "dim italic", "note": "dim italic", "call": "cyan", "reply": "dim"}


@dataclass(frozen=True)
class ShowOptions:
    rows: int
    offset: int = 0
    columns: Sequence[str] = ()
    only: Literal["errors", "wrong"] | None = None


def show(uri: str, options: ShowOptions) -> None:
    """Print some rows: for steps, of the last that has current rows. Failed and wrong rows come from every table."""
    folder = OutputFolder(uri)
    if not options.only and (results := matrix_results(folder)) is not None:
        if not results:
            return say(advice_without_metrics(folder))
        shown = next(narrowed([results], options.columns, None, "--"))
        left_out = [name for name in shown.column_names if name in _MINOR_FIGURES and not options.columns]
        draw(as_texts(shown.slice(options.offset), [name for name in shown.column_names if name not in left_out]))
        return _say_left_out(left_out)
    begun = _tables_in(folder)
    tables = [table for table in begun if not table.exists(STALE)]
    if begun and not tables:
        raise unfinished(folder)
    if options.only == "wrong":
        tables = [table for table in tables if table.require_plan().job["metrics"]]
    if not tables:
        lacks = "metrics. Add them to its job, and run that again" if options.only == "wrong" else "rows yet"
        raise JobError(f"{folder.name} has no {lacks}.")
    is_complete = not (overview := folder.overview()) or folder.has_current(overview)
    if options.columns and not options.only and tables[-1] is not begun[-1]:
        raise unfinished(begun[-1])
    for table in tables if options.only else tables[-1:]:
        label = "" if table is folder else f"{table.name[len(folder.name) :].strip('/')}: "
        _show_table(table, options, label, is_complete)
    return None


def _tables_in(folder: OutputFolder) -> list[OutputFolder]:
    if (overview := folder.overview()) is None:
        return [folder]
    tables = (table for member in overview.members for table in _tables_in(folder.member(member.name)))
    return [table for table in tables if table.exists(PLAN)]


def _show_table(folder: OutputFolder, options: ShowOptions, label: str, is_complete: bool) -> None:
    plan = folder.require_plan()
    tables: Iterable[pa.Table] = finished_tables(folder, plan)
    wanted: list[str] = []
    rates = {f"{metric.get('name') or 'wer'}_rate" for metric in plan.job["metrics"] if metric["kind"] == "wer"}
    names_grade = any(name.endswith(("_answer", "_verdict")) or name in rates for name in options.columns)
    if options.only == "wrong" or (names_grade and plan.job["metrics"]):
        graded = GradedTable(finished(folder))
        tables = graded.wrong() if options.only == "wrong" else graded.tables()
        wanted = [*(metric["target"] for metric in plan.job["metrics"]), *graded.added.names]
    if options.only == "errors":
        tables = (failed_rows(part, plan) for part in tables)
    table, left_out = some_rows(narrowed(tables, options.columns, None, "--"), options.rows, options.offset), []
    if table:
        ids = plan.job["input"]["id_column"] if plan.runs_model else plan.job["id_column"]
        filled = {name for name in table.column_names if table[name].null_count < len(table)}
        chosen = options.columns or [
            *(name for name in ids if name in filled),
            *main_columns(table, plan),
            *(name for name in wanted if name in filled),
        ]
        names = list(dict.fromkeys(chosen))
        draw(as_texts(table, names))
        left_out = [name for name in table.column_names if name not in names]
    kind = {"errors": " failed rows", "wrong": " wrong rows", None: ""}[options.only]
    after = f", after the first {options.offset:,}" if options.offset else ""
    state = "" if is_complete and folder.manifest() else "; the job is unfinished"
    say(f"{label}{len(table or ()):,}{kind} of {plan.rows:,} rows{after}{state}")
    _say_left_out(left_out)


def _say_left_out(columns: list[str]) -> None:
    if columns:
        say(f"Not shown: {shorten(', '.join(columns), 400)}. --columns A,B chooses the columns.")


def draw(rows: list[Row]) -> None:
    """Print rows of text as a table."""
    table, console = Table(show_lines=True), Console()
    for name in rows[0] if rows else ():
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*map(_drawable, row.values()))
    with console.capture() as drawn:
        console.print(table)
    write_line(drawn.get().removesuffix("\n"), sys.stdout)


def _drawable(cell: Cell) -> Text | Table:
    if isinstance(cell, str):
        return Text(printable(cell))
    turns = Table.grid(padding=(0, 1))
    turns.add_column(style="bold", justify="right", no_wrap=True)
    turns.add_column(overflow="fold")
    for turn in cell:
        turns.add_row(Text(printable(turn.label)), Text(printable(turn.text), _STYLES.get(turn.kind, "")))
    return turns
