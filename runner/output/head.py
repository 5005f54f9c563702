"""The first rows of a table as text, for `show` and the report."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.columns import is_text
from rowmill.runner.output.chats import Turn, turns_of
from rowmill.runner.output.folder import OutputFolder, part_name
from rowmill.runner.output.results import tables_of
from rowmill.runner.output.rows import rows_where_any
from rowmill.runner.prompts.messages import holds_chats
from rowmill.runner.tasks import TASKS
from rowmill.runner.tasks.episode import EpisodeTask
from rowmill.runner.terminal import shorten
from rowmill.schemas.stored import Plan

_CELL_LENGTH, _SHORT_CELL = 300, 16
_INPUT_COLUMNS, _TABLE_COLUMNS = 2, 6
# Tool calls, entities and a transcript's segments get a line each. They are known by their keys, in this order.
_LISTED = {
    ("name", "arguments"): "{name}({arguments})",
    ("start", "text", "label"): "{text} ({label})",
    ("start", "end", "text"): "{start} {text}",
}

# A text, or a conversation.
Cell = str | list[Turn]
Row = dict[str, Cell]


def finished_tables(folder: OutputFolder, plan: Plan) -> Iterator[pa.Table]:
    """The rows of the plan's finished parts, whether or not the table is complete."""
    present = {stamp.path for stamp in folder.listing("data")}
    for index in range(plan.parts):
        if part_name(index) in present and (footer := folder.footer(part_name(index))) and plan.owns(footer, index):
            yield from tables_of(folder, plan, index)


def some_rows(tables: Iterable[pa.Table], count: int, offset: int = 0) -> pa.Table | None:
    """Up to `count` rows from `offset` on, or None if there is none."""
    taken: list[pa.Table] = []
    for table in tables:
        taken.append(table.slice(min(offset, len(table)), count - sum(map(len, taken))))
        offset = max(0, offset - len(table))
        taken = taken if sum(map(len, taken)) else []
        if sum(map(len, taken)) >= count:
            break
    return pa.concat_tables(taken) if taken else None


def first_rows(folder: OutputFolder, plan: Plan, count: int) -> list[Row]:
    """Up to `count` finished rows as text."""
    table = some_rows(finished_tables(folder, plan), count)
    return as_texts(table, main_columns(table, plan)) if table else []


def as_texts(table: pa.Table, names: Sequence[str]) -> list[Row]:
    return [{name: _cell(table[name][row]) for name in names} for row in range(len(table))]


def _cell(cell: pa.Scalar) -> Cell:
    value = _python_value(cell)
    return turns_of(value) if holds_chats(cell.type) and isinstance(value, list) else cell_text(value)


def _python_value(cell: pa.Scalar) -> Any:
    try:
        return cell.as_py()
    except (OverflowError, ValueError):  # Python's dates end with the year 9999, and SQL has 'infinity'.
        return "(out of range)"


def main_columns(table: pa.Table, plan: Plan) -> list[str]:
    """The input columns that say most, and the main results."""
    prefix = plan.job["output"]["prefix"]
    if not plan.runs_model:
        errors = _error_columns(table, plan)
        others = [name for name in table.column_names if name not in errors]
        if "nearest" in plan.job:
            others = _search_columns(table, prefix)
        if chat := next((name for name in reversed(others) if holds_chats(table[name].type)), None):
            # A conversation needs most of a terminal's width.
            short = [name for name in others if all(len(_cell(cell)) <= _SHORT_CELL for cell in table[name])]
            others = [*[name for name in short if not holds_chats(table[name].type)][:_INPUT_COLUMNS], chat]
        return others[:_TABLE_COLUMNS] + [name for name in errors if table[name].null_count < len(table)]
    kept = list(table.schema)[: table.column_names.index(f"{prefix}row")]
    # Earlier steps' keys are digests, which say nothing to a reader.
    keys = {f"{name.removesuffix('row')}key" for name in table.column_names if name.endswith("row")}
    texts = [field.name for field in kept if is_text(field.type) and field.name not in keys]
    chats = [field.name for field in kept if holds_chats(field.type)]
    # The last chat and the longest texts are most likely what the prompt was made of.
    longest = sorted(texts, key=lambda name: -sum(len(text or "") for text in table[name].to_pylist()))
    inputs = [*chats[-1:], *longest][:_INPUT_COLUMNS]
    results = [
        name for name in main_results(plan) if name in table.column_names and table[name].null_count < len(table)
    ]
    if any(holds_chats(table[name].type) for name in results):
        inputs = []  # An episode begins with its prompt.
    attempt = [f"{prefix}attempt"] if plan.attempts else []
    return [f"{prefix}row", *(field.name for field in kept if field.name in inputs), *attempt, *results]


def _search_columns(table: pa.Table, prefix: str) -> list[str]:
    """For the table of `nearest`: the query's longest text, the rank and the score, and the hit's longest texts."""
    names = table.column_names
    texts = [
        field.name for field in table.schema if is_text(field.type) and not field.name.endswith(("_key", "_error"))
    ]
    texts.sort(key=lambda name: -sum(len(text or "") for text in table[name].to_pylist()))
    of_hit = [name for name in texts if name.startswith(prefix)][:_INPUT_COLUMNS]
    of_query = [name for name in texts if not name.startswith(prefix)][:1]
    return [*of_query, f"{prefix}rank", f"{prefix}score", *(sorted(of_hit, key=names.index) or [f"{prefix}corpus_row"])]


def main_results(plan: Plan) -> list[str]:
    """The result columns of a model's table that say most, as far as it has them."""
    task = EpisodeTask if "episode" in plan.job else TASKS[plan.job["task"]["kind"]]
    return [plan.job["output"]["prefix"] + name for name in (*task.headline, "error")]


def failed_rows(table: pa.Table, plan: Plan) -> pa.Table:
    errors = [table[name].is_valid().to_numpy() for name in _error_columns(table, plan)]
    return rows_where_any(table, errors)


def _error_columns(table: pa.Table, plan: Plan) -> list[str]:
    """A query has no column of errors, but may keep those of earlier steps."""
    if plan.job.get("sql"):
        return [field.name for field in table.schema if field.name.endswith("_error") and is_text(field.type)]
    return [name for name in table.column_names if name == f"{plan.job['output']['prefix']}error"]


def cell_text(value: Any) -> str:
    for keys, line in _LISTED.items():
        if isinstance(value, list) and all(isinstance(item, dict) and item.keys() >= set(keys) for item in value):
            value = "\n".join(line.format(**item) for item in value)
    return "" if value is None else shorten(f"{value:.4g}" if isinstance(value, float) else str(value), _CELL_LENGTH)
