"""`rowmill show`: some results, as a table."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rowmill.runner.output.folder import PLAN, OutputFolder
from rowmill.runner.output.head import as_texts, finished_tables, some_rows, telling_columns
from rowmill.runner.output.rows import GradedTable, finished, matrix_results, narrowed, rows_where
from rowmill.runner.terminal import printable, say, write_line
from rowmill.schemas.errors import JobError


@dataclass(frozen=True)
class Choice:
    rows: int
    offset: int = 0
    columns: Sequence[str] = ()
    only: Literal["errors", "wrong"] | None = None


def show(uri: str, choice: Choice) -> None:
    """Of steps, the last that has begun. Failed and wrong rows are looked for in each step and combination."""
    folder = OutputFolder(uri)
    if not choice.only and (results := matrix_results(folder)) is not None:
        shown = next(narrowed([results], choice.columns, None, "--"))
        return draw(as_texts(shown.slice(choice.offset), shown.column_names))
    folders = _tables_in(folder)
    if choice.only == "wrong":
        folders = [each for each in folders if each.require_plan().job["metrics"]]
    if not folders:
        lacks = "metrics. Add them to its job, and run that again" if choice.only == "wrong" else "rows yet"
        raise JobError(f"{folder.name} has no {lacks}.")
    for each in folders if choice.only else folders[-1:]:
        _show_table(each, choice, "" if each is folder else f"{each.name[len(folder.name) :].strip('/')}: ")
    return None


def _tables_in(folder: OutputFolder) -> list[OutputFolder]:
    if (overview := folder.overview()) is None:
        return [folder]
    inner = (each for member in overview.members for each in _tables_in(folder.member(member.name)))
    return [each for each in inner if each.exists(PLAN)]


def _show_table(folder: OutputFolder, choice: Choice, label: str) -> None:
    plan, more = folder.require_plan(), []
    tables: Iterable[pa.Table] = finished_tables(folder, plan)
    error = plan.job["output"]["prefix"] + "error"
    is_graded = any(name.endswith(("_answer", "_verdict")) for name in choice.columns) and plan.job["metrics"]
    if choice.only == "wrong" or is_graded:
        graded = GradedTable(finished(folder))
        tables = graded.wrong() if choice.only == "wrong" else graded.tables()
        more = [*(metric["target"] for metric in plan.job["metrics"]), *graded.added.names]
    if choice.only == "errors":
        tables = (rows_where(each, each[error].is_valid().to_numpy()) for each in tables if error in each.column_names)
    table = some_rows(narrowed(tables, choice.columns, None, "--"), choice.rows, choice.offset)
    if table:
        more = [name for name in more if name in table.column_names and table[name].null_count < len(table)]
        names = table.column_names if choice.columns else dict.fromkeys([*telling_columns(table, plan), *more])
        draw(as_texts(table, list(names)))
    kind = {"errors": " failed rows", "wrong": " wrong rows", None: ""}[choice.only]
    after = f", after the first {choice.offset:,}" if choice.offset else ""
    state = "" if folder.manifest() else "; the job is unfinished"
    say(f"{label}{len(table or ()):,}{kind} of {plan.rows:,} rows{after}{state}")


def draw(rows: list[dict[str, str]]) -> None:
    table, console = Table(show_lines=True), Console()
    for name in rows[0] if rows else ():
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    with console.capture() as drawn:
        console.print(table)
    write_line(drawn.get().removesuffix("\n"), sys.stdout)
