"""The first rows of a table as text, for `show` and the report."""

from itertools import chain
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.columns import is_text
from rowmill.runner.output.folder import OutputFolder, part_name
from rowmill.runner.output.results import tables_of
from rowmill.runner.tasks import TASKS
from rowmill.runner.terminal import shorten
from rowmill.schemas.stored import Plan

_CELL_LENGTH = 300
_INPUT_COLUMNS = 2
# Calls and entities get a line each. They go by a key that only they have.
_LISTED = {"arguments": "{name}({arguments})", "start": "{text} ({label})"}


def first_rows(folder: OutputFolder, plan: Plan, count: int) -> list[dict[str, str]]:
    """Up to `count` finished rows as text: the input columns that say most, and the main results."""
    present = {stamp.path for stamp in folder.listing("data")}
    footers = (folder.footer(name) if name in present else None for name in map(part_name, range(plan.parts)))
    finished = (index for index, footer in enumerate(footers) if footer and plan.owns(footer, index))
    tables: list[pa.Table] = []
    for table in chain.from_iterable(tables_of(folder, index) for index in finished):
        tables.append(table.slice(0, count - sum(map(len, tables))))
        if sum(map(len, tables)) >= count:
            break
    if not tables:
        return []
    table, prefix = pa.concat_tables(tables), plan.job["output"]["prefix"]
    inputs = [
        field.name for field in list(table.schema)[: table.column_names.index(f"{prefix}row")] if is_text(field.type)
    ]
    # The longest texts are most likely what the prompt was made of.
    longest = sorted(inputs, key=lambda name: -sum(len(text or "") for text in table[name].to_pylist()))
    results = [prefix + name for name in (*TASKS[plan.job["task"]["kind"]].headline, "error")]
    names = [f"{prefix}row", *(name for name in inputs if name in longest[:_INPUT_COLUMNS])]
    names += [name for name in results if name in table.column_names and table[name].null_count < len(table)]
    return [{name: _as_text(value) for name, value in row.items()} for row in table.select(names).to_pylist()]


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, dict) and each.keys() & _LISTED for each in value):
        value = "\n".join(_LISTED[min(each.keys() & _LISTED)].format(**each) for each in value)
    return "" if value is None else shorten(f"{value:.4g}" if isinstance(value, float) else str(value), _CELL_LENGTH)
