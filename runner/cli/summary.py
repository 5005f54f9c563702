"""What `rowmill run` and `rowmill try` print at their end."""

from rowmill.runner.audit.tryout import Tryout
from rowmill.runner.graph.result import RunResult
from rowmill.runner.metrics import figure, interval_text, metric_lines
from rowmill.runner.output.status import as_text, label_of
from rowmill.runner.terminal import shorten
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Steps


def describe_result(work: Work, result: RunResult) -> str:
    if isinstance(work, Matrix):
        return "\n".join([*_counts(result), *_matrix_lines(work, result)])
    if isinstance(work, Steps):
        lines = (f"{name}: {line}" for name, step in result.steps.items() for line in _counts(step))
        return "\n".join([*lines, *metric_lines(result.metrics)])
    return "\n".join([*_counts(result), *metric_lines(result.metrics)])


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
    rows, failures = [[*matrix.combinations[0].values, "metric", "value", "95% interval", "rows_cut", "output"]], []
    for combination in matrix.combinations:
        if combination.name in result.failures:
            failures.append(
                f"FAILED {label_of(combination.name, combination.values)}: {result.failures[combination.name]['error']}"
            )
            continue
        values = [shorten(" ".join(as_text(value).split()), 60) for value in combination.values.values()]
        metrics = result.combinations[combination.name].metrics
        figures = [[one["name"], figure(one["value"]), interval_text(one), str(one["rows_cut"])] for one in metrics]
        rows += [[*values, *cells, combination.name] for cells in figures or [[""] * 4]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + failures
