"""The metrics of two outputs, with the differences between their paired rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.metrics import Graded, check_metrics, grade
from rowmill.runner.metrics.estimates import paired_difference
from rowmill.runner.output.parts import result_schema
from rowmill.runner.output.results import Results, input_schema
from rowmill.runner.tasks import task_of
from rowmill.schemas.errors import JobError
from rowmill.schemas.metrics import Metric


def paired_metrics(first: Results, second: Results, pairs: np.ndarray) -> Iterator[dict[str, Any]]:
    """A metric that only one job names is also computed for the other, where it fits."""
    own = [{metric.label: metric for metric in side.job.metrics} for side in (first, second)]
    for label, fallback in (own[1] | own[0]).items():
        a, b = (named.get(label, fallback) for named in own)
        if _fits(first, a) and _fits(second, b):
            others = {graded.name: graded for graded in grade(second, (b,))}
            yield from (_paired(old, others[old.name], pairs) for old in grade(first, (a,)) if old.name in others)


def _paired(old: Graded, new: Graded, pairs: np.ndarray) -> dict[str, Any]:
    def over(rows: np.ndarray) -> dict[str, Any]:
        return paired_difference(old.terms.take(rows[:, 0]), new.terms.take(rows[:, 1]))

    pair_of = np.full(len(old.terms.weights), -1)
    pair_of[pairs[:, 0]] = np.arange(len(pairs))
    places = ((name, pair_of[rows]) for name, rows in sorted(old.groups.items()))
    groups = {name: over(pairs[found[found >= 0]]) for name, found in places}
    return {"name": old.name, **over(pairs), "by": old.grader.metric.by, "groups": groups}


def _fits(results: Results, metric: Metric) -> bool:
    if metric in results.job.metrics:
        return True
    job = results.job.model_copy(update={"metrics": (metric,)})
    try:
        check_metrics(
            job, input_schema(results.plan), result_schema(task_of(job)) if results.plan.runs_model else pa.schema([])
        )
    except JobError:
        return False
    return not metric.function  # Another folder names that Python.
