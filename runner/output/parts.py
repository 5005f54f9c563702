"""The columns of a part, and what its footer counts."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.tasks.base import Cells, Task
from rowmill.runner.tasks.costs import cost_fields
from rowmill.schemas.stored import ErrorCount, PartFooter

_BEFORE = {"row": pa.int64(), "key": pa.string()}
_AFTER = {"prompt_tokens": pa.int32(), "truncated_tokens": pa.int32(), "error": pa.string()}


def result_schema(task: Task) -> pa.Schema:
    """The result columns, without the prefix. They depend on the job alone, never on what the rows held."""
    return pa.schema([*_BEFORE.items(), *task.fields, *cost_fields(task.job).items(), *_AFTER.items()])


def working_schema(task: Task) -> pa.Schema:
    """The result columns, `notes` and with a price `reply_id`. A file keeps those two in its footer."""
    schema = result_schema(task).append(pa.field("notes", pa.string()))
    return schema.append(pa.field("reply_id", pa.int64())) if cost_fields(task.job) else schema


def noted_positions(notes: pa.ChunkedArray) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, codes in enumerate(notes.to_pylist() if notes.null_count < len(notes) else ()):
        for code in (codes or "").split():
            positions.setdefault(code, []).append(position)
    return positions


def notes_column(footer: PartFooter) -> pa.Array:
    codes: list[list[str]] = [[] for _ in range(footer.rows)]
    for code, positions in footer.noted.items():
        for position in positions:
            codes[position].append(code)
    return pa.array([" ".join(row) or None for row in codes], pa.string())


def result_table(rows: list[Cells], schema: pa.Schema) -> pa.Table:
    columns = zip(schema.names, schema.types, strict=True)
    return pa.table([pa.array([row.get(name) for row in rows], kind) for name, kind in columns], schema=schema)


def repeat_rows(column: pa.ChunkedArray, times: int) -> pa.ChunkedArray:
    if times == 1:
        return column
    try:
        return column.take(np.repeat(np.arange(len(column)), times))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        # Some types have no `take`, and the copies of a string column may pass 2 GB.
        pieces = [chunk.slice(row, 1) for chunk in column.chunks for row in range(len(chunk)) for _ in range(times)]
        return pa.chunked_array(pieces, column.type)


class PartCounts:
    """The counts in a part's footer, from which `status` and the report are made without reading rows."""

    def __init__(self, results_per_row: int) -> None:
        self._step = results_per_row
        self._errors: dict[str, ErrorCount] = {}
        self._prompt_tokens = self._generated_tokens = self._reasoning_tokens = 0
        self._tallies: dict[str, Counter[str]] = {
            name: Counter()
            for name in ("prompt tokens", "new tokens", "thought tokens", "scored tokens", "finish reasons")
        }

    def add(self, results: pa.Table) -> None:
        """Count the result columns of whole input rows, given without the prefix."""
        names, failed = results.column_names, results["error"].is_valid()
        errors = results.select(["row", "error"]).filter(failed).to_pylist()
        self._errors = merge_errors([self._errors, count_errors(errors)])
        self._prompt_tokens += int(results["prompt_tokens"].fill_null(0).to_numpy()[:: self._step].sum())
        lengths = {"prompt tokens": results["prompt_tokens"]}
        if "finish_reason" in names:
            lengths["new tokens"] = generated_lengths(results)
            self._generated_tokens += pc.sum(lengths["new tokens"]).as_py() or 0
        if "reasoning_tokens" in names:
            lengths["thought tokens"] = results["reasoning_tokens"]
            self._reasoning_tokens += pc.sum(results["reasoning_tokens"]).as_py() or 0
        if "scored_tokens" in names:
            lengths["scored tokens"] = results["scored_tokens"]
        for name, column in lengths.items():
            for length, times in _counted(column.filter(pc.invert(failed))):
                if length or name != "new tokens":
                    self._tallies[name][str(length_bucket(length))] += times
        if "finish_reason" in names:
            self._tallies["finish reasons"].update(dict(_counted(results["finish_reason"].fill_null("error"))))

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "errors": self._errors,
            "prompt_tokens": self._prompt_tokens,
            "generated_tokens": self._generated_tokens,
            "reasoning_tokens": self._reasoning_tokens,
            "tallies": {name: dict(counts) for name, counts in self._tallies.items() if counts},
        }


def _counted(column: pa.ChunkedArray) -> list[tuple[Any, int]]:
    return [(entry["values"], entry["counts"]) for entry in column.drop_null().value_counts().to_pylist()]


def generated_lengths(results: pa.Table) -> pa.ChunkedArray:
    """The number of new tokens in each row, or null where that is not known."""
    lengths = pc.list_value_length(results["token_ids"])
    return pc.coalesce(results["new_tokens"], lengths) if "new_tokens" in results.column_names else lengths


def length_bucket(length: int) -> int:
    """A length rounded down to three significant bits."""
    spare = max(0, length.bit_length() - 3)
    return length >> spare << spare


def count_errors(rows: Iterable[Cells]) -> dict[str, ErrorCount]:
    failed = ((row["row"], *row["error"].split(": ", 1)) for row in rows if row.get("error"))
    return merge_errors({code: ErrorCount(rows=1, row=row, example=text)} for row, code, text in failed)


def merge_errors(counts: Iterable[dict[str, ErrorCount]]) -> dict[str, ErrorCount]:
    merged: dict[str, ErrorCount] = {}
    for by_code in counts:
        for code, count in by_code.items():
            first = merged.get(code)
            merged[code] = first.model_copy(update={"rows": first.rows + count.rows}) if first else count
    return merged
