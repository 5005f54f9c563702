"""The job's `metrics`, from its finished table."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import require_column, require_path
from rowmill.runner.metrics.base import Grader
from rowmill.runner.metrics.estimates import Terms, estimate
from rowmill.runner.metrics.graders import GRADERS
from rowmill.runner.metrics.python import function_of, grades_file
from rowmill.runner.notices import Notices, notice
from rowmill.runner.output.results import Results
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import MetricResult


@dataclass(frozen=True)
class Graded:
    name: str
    grader: Grader
    terms: Terms
    # The positions of each group's rows.
    groups: dict[str, list[int]]


class Evaluation(NamedTuple):
    metrics: tuple[MetricResult, ...]
    notices: Notices
    # By their names in the folder.
    files: dict[str, bytes]


def unfit(metric: Metric, job: Job) -> str | None:
    """Why this job cannot have the metric, whatever its columns."""
    if isinstance(job, TableJob) and metric.kind not in ("mean", "python"):
        return f"{metric.kind} grades a model's results. Move it to that step, or use mean or python."
    return GRADERS[metric.kind](metric, job).unfit()


def check_metrics(job: Job, inputs: pa.Schema | None, results: pa.Schema) -> None:
    """Before anything is computed. `inputs` is None for an input without rows."""
    labels = [metric.label for metric in job.metrics]
    for index, metric in enumerate(job.metrics):
        key = f"metrics.{index}"
        if metric.label in labels[:index]:
            raise JobError(f"{key}: two metrics are called {metric.label}. Give one a name.")
        if problem := unfit(metric, job):
            raise JobError(f"{key}: {problem}")
        if metric.kind == "tool_accuracy" and inputs is not None and "tool_calls" not in results.names:
            raise JobError(f"{key}: tool_accuracy needs tools. Give prompt.tools, or prompt.tools_column.")
        if inputs is not None:
            available = pa.schema(
                {**{f.name: f.type for f in inputs}, **{job.output.prefix + f.name: f.type for f in results}}
            )
            for setting, require in (("target", require_path), ("by", require_column), ("column", require_path)):
                if column := getattr(metric, setting):
                    require(f"{key}.{setting}", column, available)


def load_graders(job: Job) -> None:
    """Runs the files of its Python metrics, so that a mistake in one shows before any row is computed."""
    for metric in job.metrics:
        if metric.function:
            function_of(job, metric).function  # noqa: B018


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
    return [
        Graded(name, grader, terms, own)
        for grader, own in zip(graders, groups, strict=True)
        for name, terms in grader.measures().items()
    ]


def evaluate(results: Results) -> Evaluation:
    """Several metrics often leave out the same rows, so a notice has the largest of their counts."""
    found = grade(results, results.job.metrics)
    graders = list(dict.fromkeys(graded.grader for graded in found))
    notices: Notices = {}
    for code in dict.fromkeys(code for grader in graders for code in +grader.reasons):
        own = [grader for grader in graders if grader.reasons[code]]
        detail = ", ".join(grader.metric.label for grader in own)
        detail += f" failed; {own[0].detail}" if code == "grader_failed" else ""
        notices |= notice(code, max(grader.reasons[code] for grader in own), detail)
    return Evaluation(tuple(map(_result_of, found)), notices, grades_file(graders))


def _result_of(graded: Graded) -> MetricResult:
    return MetricResult(
        name=graded.name,
        kind=graded.grader.metric.kind,
        by=graded.grader.metric.by,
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
    return [f"{name:<{width}}  {_spread(found)}  ({_rows(found)})" for name, found in named]


def interval_text(found: dict[str, Any]) -> str:
    return "n/a" if found["low"] is None else f"{figure(found['low'])} to {figure(found['high'])}"


def _spread(found: dict[str, Any]) -> str:
    """Rows that are all alike have a standard error of 0, which says nothing. The interval does."""
    error = f" +/- {figure(found['standard_error'])}" if found["standard_error"] else ""
    return figure(found["value"]) + error + ("" if found["low"] is None else f", 95% interval {interval_text(found)}")


def _rows(found: dict[str, Any]) -> str:
    kinds = {"rows_failed": "failed", "rows_left_out": "left out", "rows_cut": "cut at a token limit"}
    return ", ".join(
        [f"{found['rows']:,} rows", *(f"{found[key]:,} {kind}" for key, kind in kinds.items() if found[key])]
    )
