"""The job's `metrics`, from its finished table."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import require_column
from rowmill.runner.metrics.base import Grader
from rowmill.runner.metrics.estimates import Terms, estimate
from rowmill.runner.metrics.graders import GRADERS
from rowmill.runner.notices import Notices, notice
from rowmill.runner.output.results import Results
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.stored import MetricResult


@dataclass(frozen=True)
class Graded:
    metric: Metric
    terms: Terms
    # The positions of each group's rows.
    groups: dict[str, list[int]]
    # Why rows were left out.
    reasons: Counter[str]


def check_metrics(job: Job, inputs: pa.Schema | None, results: pa.Schema) -> None:
    """Before anything is computed. `inputs` is None for an input without rows."""
    labels = [metric.label for metric in job.metrics]
    for index, metric in enumerate(job.metrics):
        key = f"metrics.{index}"
        if metric.label in labels[:index]:
            raise JobError(f"{key}: two metrics are called {metric.label}. Give one a name.")
        if problem := GRADERS[metric.kind](metric, job).unfit():
            raise JobError(f"{key}: {problem}")
        if metric.kind == "tool_accuracy" and inputs is not None and "tool_calls" not in results.names:
            raise JobError(f"{key}: tool_accuracy needs tools. Give prompt.tools, or prompt.tools_column.")
        if inputs is not None:
            available = pa.schema(
                {**{f.name: f.type for f in inputs}, **{job.output.prefix + f.name: f.type for f in results}}
            )
            for setting in ("target", "by", "column"):
                if column := getattr(metric, setting):
                    require_column(f"{key}.{setting}", column, available)


def grade(results: Results, metrics: tuple[Metric, ...]) -> list[Graded]:
    graders: list[Grader] = [GRADERS[metric.kind](metric, results.job) for metric in metrics]
    groups: list[dict[str, list[int]]] = [defaultdict(list) for _ in metrics]
    for grader in graders:
        grader.open(results)
    columns = {column for grader in graders for column in grader.columns()}
    for position, samples in enumerate(results.rows(columns) if metrics else ()):
        for metric, grader, members in zip(metrics, graders, groups, strict=True):
            grader.add(samples)
            if metric.by:
                members[str(samples[0][metric.by])].append(position)
    return [Graded(each.metric, each.terms(), own, each.reasons) for each, own in zip(graders, groups, strict=True)]


def evaluate(results: Results) -> tuple[tuple[MetricResult, ...], Notices]:
    """Several metrics often leave out the same rows, so a notice has the largest of their counts."""
    found = grade(results, results.job.metrics)
    notices: Notices = {}
    for code in dict.fromkeys(code for graded in found for code in +graded.reasons):
        counts = {graded.metric.label: graded.reasons[code] for graded in found if graded.reasons[code]}
        notices |= notice(code, max(counts.values()), ", ".join(counts))
    return tuple(map(_result_of, found)), notices


def _result_of(graded: Graded) -> MetricResult:
    return MetricResult(
        name=graded.metric.label,
        kind=graded.metric.kind,
        by=graded.metric.by,
        groups={name: estimate(graded.terms.take(np.array(rows))) for name, rows in sorted(graded.groups.items())},
        **estimate(graded.terms).model_dump(),
    )


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"


def metric_lines(metrics: list[dict[str, Any]]) -> list[str]:
    named = [
        pair
        for metric in metrics
        for pair in [(metric["name"], metric), *((f"  {metric['by']} = {g}", e) for g, e in metric["groups"].items())]
    ]
    width = max((len(name) for name, _ in named), default=0)
    return [
        f"{name:<{width}}  {figure(found['value'])} +/- {figure(found['standard_error'])}  ({found['rows']:,} rows"
        + (f", {found['rows_failed']:,} failed" if found["rows_failed"] else "")
        + (f", {found['rows_left_out']:,} left out" if found["rows_left_out"] else "")
        + ")"
        for name, found in named
    ]
