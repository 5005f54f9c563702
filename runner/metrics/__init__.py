"""Checks a job's `metrics`, computes them from its finished table, and formats them."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.backends.model.audio import require_audio_extra
from rowmill.runner.inputs.columns import require_column, require_path
from rowmill.runner.metrics.base import FinishedTable, Grader
from rowmill.runner.metrics.estimates import Terms, estimate
from rowmill.runner.metrics.graders import grader_class, unsupported_reason
from rowmill.runner.metrics.python import function_of, grades_file
from rowmill.runner.notices import Notices, notice
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.stored import MetricResult


class Graded(NamedTuple):
    """One figure of a metric, before its terms are summed. `groups` has the row positions for each value of `by`."""

    name: str
    grader: Grader
    terms: Terms
    groups: dict[str, list[int]]


class Evaluation(NamedTuple):
    """A job's metrics, notices about the rows that they leave out, and files to store, by their names in the folder."""

    metrics: tuple[MetricResult, ...]
    notices: Notices
    files: dict[str, bytes]


def check_metrics(job: Job, inputs: pa.Schema | None, results: pa.Schema) -> None:
    """Refuse metrics that fit neither the job nor its columns. `inputs` is None for an input without rows."""
    labels = [metric.label for metric in job.metrics]
    if job.errors.fallback and "attempt" not in results.names:
        inputs = None  # These are one attempt's columns. The table's are checked when all attempts are known.
    for index, metric in enumerate(job.metrics):
        key = f"metrics.{index}"
        if metric.label in labels[:index]:
            raise JobError(f"{key}: two metrics are called {metric.label}. Give one a name.")
        if reason := unsupported_reason(metric, job):
            raise JobError(f"{key}: {reason}")
        if metric.kind == "wer":
            require_audio_extra(key, "jiwer")
        if metric.length_normalize and job.hardware.server:
            raise JobError(f"{key}.length_normalize: a server gives no probabilities of choices. Remove the key.")
        if inputs is None:
            continue
        if metric.kind == "tool_accuracy" and "tool_calls" not in results.names:
            raise JobError(f"{key}: tool_accuracy needs tools. Give prompt.tools, or prompt.tools_column.")
        columns = pa.schema({f.name: f.type for f in inputs} | {job.output.prefix + f.name: f.type for f in results})
        for setting, require in (("target", require_path), ("by", require_column), ("column", require_path)):
            if column := getattr(metric, setting):
                require(f"{key}.{setting}", column, columns)


def load_graders(job: Job) -> None:
    """Run the files of the job's Python metrics, so that a mistake in one shows before any row is computed."""
    for metric in job.metrics:
        if metric.function:
            function_of(job, metric).load()


def grade(table: FinishedTable, metrics: tuple[Metric, ...]) -> list[Graded]:
    """Grade every row for all `metrics`, in one pass over the table."""
    graders = [grader_class(metric, table.job)(metric, table) for metric in metrics]
    groups: dict[Grader, dict[str, list[int]]] = {grader: defaultdict(list) for grader in graders}
    columns = {column for grader in graders for column in grader.columns()}
    for position, samples in enumerate(table.rows(columns) if metrics else ()):
        for grader in graders:
            grader.add(samples)
            if grader.metric.by:
                groups[grader][str(samples[0][grader.metric.by])].append(position)
    return [
        Graded(name, grader, terms, groups[grader]) for grader in graders for name, terms in grader.measures().items()
    ]


def evaluate(table: FinishedTable) -> Evaluation:
    figures = grade(table, table.job.metrics)
    graders = list(dict.fromkeys(graded.grader for graded in figures))
    notices: Notices = {}
    for code in dict.fromkeys(code for grader in graders for code in +grader.reasons):
        affected = [grader for grader in graders if grader.reasons[code]]
        detail = ", ".join(grader.metric.label for grader in affected)
        detail += f" failed; {affected[0].detail}" if code == "grader_failed" else ""
        # Several metrics often leave out the same rows, so their counts are not added up.
        notices |= notice(code, max(grader.reasons[code] for grader in affected), detail)
    return Evaluation(tuple(map(_result_of, figures)), notices, grades_file(graders))


def _result_of(graded: Graded) -> MetricResult:
    metric, overall = graded.grader.metric, estimate(graded.terms).model_dump()
    groups = {name: estimate(graded.terms.take(np.array(rows))) for name, rows in sorted(graded.groups.items())}
    return MetricResult(name=graded.name, kind=metric.kind, by=metric.by, groups=groups, **overall)


def figure(value: float | None) -> str:
    """A metric's value as it is printed."""
    return "n/a" if value is None else f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"


def interval_text(result: dict[str, Any]) -> str:
    return "n/a" if result["low"] is None else f"{figure(result['low'])} to {figure(result['high'])}"


def metric_lines(metrics: list[dict[str, Any]]) -> list[str]:
    """One aligned line for every metric, and below it one for every group."""
    named = []
    for metric in metrics:
        named.append((metric["name"], metric))
        named += [(f"  {metric['by']} = {value}", group) for value, group in metric["groups"].items()]
    width = max((len(name) for name, _ in named), default=0)
    return [f"{name:<{width}}  {_describe(result)}" for name, result in named]


def _describe(result: dict[str, Any]) -> str:
    # Equal rows have a standard error of 0, which says nothing. The interval still does.
    error = f" +/- {figure(result['standard_error'])}" if result["standard_error"] else ""
    interval = "" if result["low"] is None else f", 95% interval {interval_text(result)}"
    kinds = {"rows_failed": "failed", "rows_left_out": "left out", "rows_cut": "cut at a token limit"}
    counts = "".join(f", {result[key]:,} {kind}" for key, kind in kinds.items() if result[key])
    return f"{figure(result['value'])}{error}{interval}  ({result['rows']:,} rows{counts})"
