"""Pairs the rows of two finished tables, and computes how their metrics differ over those pairs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.metrics import Graded, check_metrics, grade
from rowmill.runner.metrics.estimates import paired_difference
from rowmill.runner.output.results import Results
from rowmill.schemas.errors import JobError
from rowmill.schemas.metrics import Metric
from rowmill.schemas.steps import TableJob


class NoRowInCommon(JobError):
    """Two tables cannot be paired."""


def pair_rows(first: Results, second: Results) -> tuple[np.ndarray, str]:
    """The positions of the input rows that both tables have, as [pairs, 2], and what they were paired by."""
    sides = first, second
    shared = [name for name in first.input_schema.names if name in second.input_schema.names]
    for ids in (first.job.input.id_column, second.job.input.id_column):
        if ids and set(ids) <= set(shared):
            return _join(first.row_digests(ids), second.row_digests(ids)), ", ".join(ids)
    # Rows pair by position only where something shows that they are the same rows.
    count = min(first.plan.input_rows, second.plan.input_rows)
    by_position = _by_position(first, second)
    if (first.plan.inputs, first.plan.layout) == (second.plan.inputs, second.plan.layout) or not count:
        return by_position
    if not (kept := [name for name in shared if not (first.is_dropped(name) or second.is_dropped(name))]):
        old, new = (side.row_digests([f"{side.job.output.prefix}prompt_tokens"]) for side in sides)
        old_files, new_files = ([(stamp.path, stamp.size) for stamp in side.plan.inputs] for side in sides)
        if np.array_equal(old[:count], new[:count]) or old_files == new_files:
            return by_position
    for columns in [kept, *([name] for name in kept if len(kept) > 1)] if kept else ():
        old, new = (side.row_digests(columns) for side in sides)
        # One column may have been edited, but another can stand for the row only if its values are unique.
        if columns is not kept and not (_is_unique(old) and _is_unique(new)):
            continue
        if np.array_equal(old[:count], new[:count]):
            return by_position
        if len(pairs := _join(old, new)):
            return pairs, f"equal {', '.join(columns)}"
    raise NoRowInCommon(
        f"{first.name} and {second.name} have no input row in common, so none can be paired. "
        "If they are the same rows, keep a column that names each, such as an input.id_column."
    )


def pair_step_rows(first: Results, second: Results) -> tuple[np.ndarray, str]:
    """`pair_rows` for one step of two combinations, whose rows hold what earlier steps or a query have made.

    Such cells differ for the same row, and may agree for different ones, so only an identity pairs rows.
    """
    job, others = first.job, second.input_schema.names
    shared = [field for field in first.input_schema if field.name in others]
    positions = [[field.name] for field in shared if field.name.endswith("_row") and pa.types.is_integer(field.type)]
    for ids in (job.id_column if isinstance(job, TableJob) else (), job.input.id_column, *positions):
        if ids and set(ids) <= {field.name for field in shared}:
            return _join(first.row_digests(ids), second.row_digests(ids)), ", ".join(ids)
    for name in (field.name for field in shared if not pa.types.is_floating(field.type)):
        old, new = (side.row_digests([name]) for side in (first, second))
        # Results that happen to be unique in both tables have few values in common.
        if _is_unique(old) and _is_unique(new) and 2 * len(pairs := _join(old, new)) > min(len(old), len(new)):
            return pairs, f"equal {name}"
    return _by_position(first, second)


class RowNumbers:
    """Numbers the input rows of several tables, so that the rows which `pair` pairs get the same number."""

    def __init__(self, pair: Callable[[Results, Results], tuple[np.ndarray, str]]) -> None:
        self._pair, self._count = pair, 0
        # The tables that brought new rows, with their numbers.
        self._known: list[tuple[Results, np.ndarray]] = []

    def of(self, table: Results) -> np.ndarray:
        numbers = np.full(table.plan.input_rows, -1)
        for known, known_numbers in self._known:
            with suppress(NoRowInCommon):
                old, new = self._pair(known, table)[0].T
                is_free = (numbers[new] < 0) & ~np.isin(known_numbers[old], numbers)
                numbers[new[is_free]] = known_numbers[old[is_free]]
            if (numbers >= 0).all():
                return numbers
        count = int((numbers < 0).sum())
        numbers[numbers < 0] = np.arange(self._count, self._count + count)
        self._count += count
        self._known.append((table, numbers))
        return numbers


def _by_position(first: Results, second: Results) -> tuple[np.ndarray, str]:
    return np.arange(min(first.plan.input_rows, second.plan.input_rows)).repeat(2).reshape(-1, 2), "position"


def _is_unique(digests: np.ndarray) -> bool:
    return len(np.unique(digests)) == len(digests)


def _join(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The positions of equal keys, as [pairs, 2]. Repeated keys pair in order."""
    unpaired: dict[int, list[int]] = defaultdict(list)
    for position, key in reversed(list(enumerate(new.tolist()))):
        unpaired[key].append(position)
    pairs = [(at, unpaired[key].pop()) for at, key in enumerate(old.tolist()) if unpaired.get(key)]
    return np.array(pairs, int).reshape(-1, 2)


def paired_metrics(first: Results, second: Results, pairs: np.ndarray) -> Iterator[dict[str, Any]]:
    """Every metric's difference over `pairs`. A metric of only one job is computed for the other too, if it fits."""
    by_label = [{metric.label: metric for metric in side.job.metrics} for side in (first, second)]
    for label, fallback in (by_label[1] | by_label[0]).items():
        a, b = (metrics.get(label, fallback) for metrics in by_label)
        if _supports(first, a) and _supports(second, b):
            new = {graded.name: graded for graded in grade(second, (b,))}
            yield from (_difference(old, new[old.name], pairs) for old in grade(first, (a,)) if old.name in new)


def _difference(old: Graded, new: Graded, pairs: np.ndarray) -> dict[str, Any]:
    def over(rows: np.ndarray) -> dict[str, Any]:
        return paired_difference(old.terms.take(rows[:, 0]), new.terms.take(rows[:, 1]))

    pair_of = np.full(len(old.terms.weights), -1)
    pair_of[pairs[:, 0]] = np.arange(len(pairs))
    members = ((name, pair_of[rows]) for name, rows in sorted(old.groups.items()))
    groups = {name: over(pairs[indexes[indexes >= 0]]) for name, indexes in members}
    return {"name": old.name, **over(pairs), "by": old.grader.metric.by, "groups": groups}


def _supports(results: Results, metric: Metric) -> bool:
    if metric in results.job.metrics:
        return True
    job = results.job.model_copy(update={"metrics": (metric,)})
    try:
        columns = results.result_schema if results.plan.runs_model else pa.schema([])
        check_metrics(job, results.input_schema, columns)
    except JobError:
        return False
    return not metric.function  # Python that only a folder names is never run.
