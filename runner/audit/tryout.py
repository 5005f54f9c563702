"""`rowmill try`: runs a few rows, and sets each new result beside the stored one. The output is left as it is."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.runner.audit.sampling import run_sample
from rowmill.runner.graph import check_step_names, prepared
from rowmill.runner.graph.graph import JobGraph, folder_of
from rowmill.runner.graph.matrix import combination_graphs, matrix_overview
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions
from rowmill.runner.graph.wiring import identity_after
from rowmill.runner.output.chats import Turn
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.head import Cell, Row, as_texts, finished_tables, main_columns, main_results, some_rows
from rowmill.runner.output.status import label_of
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Step, is_sql


class Tryout(NamedTuple):
    """What one step gave for a few rows."""

    # The combination and the step, as far as the job has them.
    label: str
    result: RunResult
    # As text: the columns that identify each row, then its `old` and its `new` results.
    rows: list[Row]
    rows_changed: int


def try_rows(work: Work, step_name: str | None, rows: int) -> Iterator[Tryout]:
    """Try the step of that name, or else every step that a run would change, or the last step if none would."""
    names = [step_name] if step_name else []
    check_step_names(work, names, "--step")
    with prepared(work, RunOptions(overwrite=True)) as options:
        if isinstance(work, Matrix):
            graphs = combination_graphs(work, matrix_overview(work, options).folder, options)
            labelled = [(label_of(one.name, one.values), graphs[one.name]) for one in work.combinations]
        else:
            labelled = [("", JobGraph.of(work, options))]
        for label, graph in labelled:
            if step_name and step_name not in graph.steps:
                continue
            last = graph.steps[step_name] if step_name else None
            for step, result, _ in run_sample(graph, rows, last):
                if step_name in (None, step.name):
                    shown, changed = _beside_stored(step, folder_of(graph.steps[step.name]), rows)
                    yield Tryout(
                        ", ".join(filter(None, [label, step.name and f"step {step.name}"])), result, shown, changed
                    )


def _beside_stored(step: Step, stored: OutputFolder, count: int) -> tuple[list[Row], int]:
    """The sample's rows as text, and how many of them differ from the `stored` ones. A query gives `count` at most."""
    plan = (folder := folder_of(step)).require_plan()
    table = some_rows(finished_tables(folder, plan), count if is_sql(step.job) else plan.rows)
    if table is None:
        return [], 0
    ids, main, prefix = list(identity_after(step.job)), main_columns(table, plan), step.job.output.prefix
    if plan.runs_model:
        results = [name for name in table.column_names if name in main_results(plan)]
    else:
        results = [name for name in table.column_names if name not in (*ids, f"{prefix}row")]
    context = list(dict.fromkeys([*ids, *(name for name in main if name not in (*results, f"{prefix}row"))]))
    new = {key: table.slice(at, 1) for key, _, at in _keyed([table], ids)}
    old: dict[Any, pa.Table] = {}
    stored_plan = stored.plan()
    for key, part, at in _keyed(finished_tables(stored, stored_plan), ids) if stored_plan else ():
        if key in new:
            old[key] = part.slice(at, 1)
        if len(old) == len(new):
            break
    shown, changed = [], 0
    for key, row in new.items():
        before, after = _cells(old.get(key), results), _cells(row, results)
        changed += before != after
        stored_cell = "(not stored)" if before is None else _in_one_cell(old[key], list(before))
        new_cell = "(same)" if before == after else _in_one_cell(row, list(after or ()))
        shown.append(as_texts(row, context)[0] | {"old": stored_cell, "new": new_cell})
    return shown, changed


def _keyed(tables: Iterable[pa.Table], ids: list[str]) -> Iterator[tuple[Any, pa.Table, int]]:
    """For each row: its ids or else its position, the table that holds it, and its index there."""
    positions = itertools.count()
    for table in tables:
        if set(ids) <= set(table.column_names):
            keys = map(repr, table.select(ids).to_pylist()) if ids else itertools.islice(positions, len(table))
            yield from ((key, table, at) for at, key in enumerate(keys))


def _cells(row: pa.Table | None, names: list[str]) -> dict[str, Any] | None:
    """The values that a row has in these columns, without nulls."""
    if row is None:
        return None
    cells = row.select([name for name in names if name in row.column_names]).to_pylist()
    return {name: value for name, value in (cells[0] if cells else {}).items() if value is not None}


def _in_one_cell(row: pa.Table, names: list[str]) -> Cell:
    """These columns of one row: its conversations, if it has any, and then a line for each other column."""
    (cells,) = as_texts(row, names)
    lines = [cell if len(cells) == 1 else f"{name}: {cell}" for name, cell in cells.items() if isinstance(cell, str)]
    turns = [turn for cell in cells.values() if not isinstance(cell, str) for turn in cell]
    return [*turns, *(Turn("note", "", line) for line in lines)] if turns else "\n".join(lines)
