"""Pairs the rows of two finished tables, and computes how their metrics differ over those pairs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.metrics import Graded, check_metrics, grade
from rowmill.runner.metrics.estimates import paired_difference
from rowmill.runner.output.parts import result_schema
from rowmill.runner.output.results import Results
from rowmill.runner.tasks import task_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.metrics import Metric


def pair_rows(first: Results, second: Results) -> tuple[np.ndarray, str]:
    """The positions of the input rows that both tables have, as [pairs, 2], and what they were paired by."""
    sides = first, second
    shared = [name for name in first.input_schema.names if name in second.input_schema.names]
    for ids in (first.job.input.id_column, second.job.input.id_column):
        if ids and set(ids) <= set(shared):
            return _join(_row_digests(first, ids), _row_digests(second, ids)), ", ".join(ids)
    # Rows pair by position only where something shows that they are the same rows.
    count = min(first.plan.input_rows, second.plan.input_rows)
    by_position = np.arange(count).repeat(2).reshape(-1, 2), "position"
    if (first.plan.inputs, first.plan.layout) == (second.plan.inputs, second.plan.layout) or not count:
        return by_position
    if not (kept := [name for name in shared if not (first.is_dropped(name) or second.is_dropped(name))]):
        old, new = (_row_digests(side, [f"{side.job.output.prefix}prompt_tokens"]) for side in sides)
        old_files, new_files = ([(stamp.path, stamp.size) for stamp in side.plan.inputs] for side in sides)
        if old[:count] == new[:count] or old_files == new_files:
            return by_position
    for columns in [kept, *([name] for name in kept if len(kept) > 1)] if kept else ():
        old, new = (_row_digests(side, columns) for side in sides)
        # One column may have been edited, but another can stand for the row only if its values are unique.
        if columns is not kept and (len(set(old)) < len(old) or len(set(new)) < len(new)):
            continue
        if old[:count] == new[:count]:
            return by_position
        if len(pairs := _join(old, new)):
            return pairs, f"equal {', '.join(columns)}"
    raise JobError(
        f"{first.name} and {second.name} have no input row in common, so none can be paired. "
        "If they are the same rows, keep a column that names each, such as an input.id_column."
    )


def _row_digests(results: Results, columns: Sequence[str]) -> list[str]:
    """Values are compared as text, since one table may come from CSV and the other from Parquet."""
    return [digest([str(samples[0][name]) for name in columns]) for samples in results.rows(columns)]


def _join(old: list[str], new: list[str]) -> np.ndarray:
    """The positions of equal keys, as [pairs, 2]. Repeated keys pair in order."""
    unpaired: dict[str, list[int]] = defaultdict(list)
    for position in reversed(range(len(new))):
        unpaired[new[position]].append(position)
    return np.array([(at, unpaired[key].pop()) for at, key in enumerate(old) if unpaired.get(key)], int).reshape(-1, 2)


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
        columns = result_schema(task_of(job)) if results.plan.runs_model else pa.schema([])
        check_metrics(job, results.input_schema, columns)
    except JobError:
        return False
    return not metric.function  # Python that only a folder names is never run.
