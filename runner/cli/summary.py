"""What `rowmill run` and `rowmill try` print at their end."""

from collections.abc import Iterable
from typing import Any

from rowmill.runner.audit.tryout import Tryout
from rowmill.runner.graph.result import RunResult
from rowmill.runner.metrics import figure, interval_text, metric_lines
from rowmill.runner.output.ledger import describe_spending
from rowmill.runner.output.status import as_text, describe_publication, label_of
from rowmill.runner.terminal import shorten
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Steps


def describe_result(work: Work, result: RunResult) -> str:
    spent = f"\nspent: {describe_spending(result.spending)}" if result.spending else ""
    return _describe_rows(work, result) + spent


def _describe_rows(work: Work, result: RunResult) -> str:
    if isinstance(work, Matrix):
        return "\n".join([*_counts(result), *_matrix_lines(work, result)])
    published = [f"published {describe_publication(result.published)}"] if result.published else []
    if isinstance(work, Steps):
        lines = (f"{name}: {line}" for name, step in result.steps.items() for line in _counts(step))
        return "\n".join([*lines, *published, *metric_lines(result.metrics)])
    return "\n".join([*_counts(result), *published, *metric_lines(result.metrics)])


def describe_tryout(tryout: Tryout) -> str:
    result, label = tryout.result, tryout.label and f"{tryout.label}: "
    counts = f"{result.rows_computed:,} computed, {result.rows_reused:,} reused, {result.rows_failed:,} failed"
    summary = f"{label}{tryout.rows_changed:,} of {len(tryout.rows):,} rows differ from the output; {counts}"
    return "\n".join([summary, *metric_lines(result.metrics)])


def _counts(result: RunResult) -> list[str]:
    state = "" if result.complete or result.failures else "; other shards are unfinished"
    lines = [
        f"{result.rows:,} rows in {result.output}: {result.rows_computed:,} computed, {result.rows_reused:,} reused, "
        f"{result.rows_failed:,} failed; {result.inference_seconds:.1f} s of inference; "
        f"reproducibility `{result.reproducibility}`{state}"
    ]
    lines += [f"thoughts: {result.reasoning_tokens:,} tokens"] if result.reasoning_tokens else []
    counts = ", ".join(
        f"{notice['count']:,} {code.replace('_', ' ')}".removeprefix("0 ") for code, notice in result.notices.items()
    )
    return lines + ([f"notices: {counts}"] if counts else [])


def _matrix_lines(matrix: Matrix, result: RunResult) -> list[str]:
    rows = _average_rows(matrix, result) if result.averages else _combination_rows(matrix, result)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    failures = [
        f"FAILED {label_of(combination.name, combination.values)}: {result.failures[combination.name]['error']}"
        for combination in matrix.combinations
        if combination.name in result.failures
    ]
    if failures and matrix.over:
        failures.append("An average that would include a failed combination is left out.")
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + failures


def _combination_rows(matrix: Matrix, result: RunResult) -> list[list[str]]:
    rows = [[*matrix.combinations[0].values, "metric", "value", "95% interval", "rows_cut", "output"]]
    for combination in (one for one in matrix.combinations if one.name in result.combinations):
        values, metrics = _one_line_each(combination.values.values()), result.combinations[combination.name].metrics
        figures = [[one["name"], *_figures(one)] for one in metrics]
        rows += [[*values, *cells, combination.name] for cells in figures or [[""] * 4]]
    return rows


def _average_rows(matrix: Matrix, result: RunResult) -> list[list[str]]:
    keys = [key for key in matrix.combinations[0].values if key not in matrix.over]
    return [[*keys, "metric", "value", "95% interval", "rows_cut", "averaged over"]] + [
        [
            *_one_line_each(row[key] for key in keys),
            row["metric"],
            *_figures(row),
            f"{row['combinations']:,} of {', '.join(matrix.over)}",
        ]
        for row in result.averages
    ]


def _one_line_each(values: Iterable[Any]) -> list[str]:
    return [shorten(" ".join(as_text(value).split()), 60) for value in values]


def _figures(metric: dict[str, Any]) -> list[str]:
    return [figure(metric["value"]), interval_text(metric), str(metric["rows_cut"])]
