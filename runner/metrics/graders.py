"""The grader for each `kind` of metric."""

import math
from decimal import Decimal
from typing import Any

from rowmill.runner.inputs.columns import follow_path, split_path
from rowmill.runner.metrics.accuracy import ChoiceAccuracy, LabelAccuracy
from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.metrics.calls import ToolAccuracy
from rowmill.runner.metrics.matching import ExactMatch, MajorityVote, PassAtK, WordF1
from rowmill.runner.metrics.maths import MathMatch
from rowmill.runner.metrics.python import PythonGrader
from rowmill.runner.output.results import Results, Samples
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric


class GreedyAccuracy(Grader):
    def unfit(self) -> str | None:
        return (
            "with task.kind score, the continuation is the target. Remove `target`."
            if self.metric.target
            else super().unfit()
        )

    def results(self) -> tuple[str, ...]:
        return ("is_greedy",)

    def term(self, samples: Samples) -> Term:
        return float(bool(samples[0][f"{self.prefix}is_greedy"])), 1.0


class Perplexity(Grader):
    tasks = ("score",)
    exponential, is_share, verdict_type = True, False, None

    def results(self) -> tuple[str, ...]:
        return ("logprob",) if self.metric.per == "row" else ("logprob", f"scored_{self.metric.per}s")

    def term(self, samples: Samples) -> Term:
        weight = samples[0].get(f"{self.prefix}scored_{self.metric.per}s", 1)
        if self.has_failed(samples[0]):
            return 0.0, 0.0
        return (-samples[0][f"{self.prefix}logprob"], weight) if weight else self.leave_out("no_value")


class Mean(Grader):
    is_share, verdict_type = False, None

    def open(self, results: Results) -> None:
        self._column, self._fields = split_path(self.metric.column or "", results.column_names)

    def columns(self) -> set[str]:
        return super().columns() | {self._column}

    def term(self, samples: Samples) -> Term:
        cells = (follow_path(each[self._column], self._fields) for each in samples if not self.has_failed(each))
        numbers = [number for cell in cells if math.isfinite(number := _as_number(cell))]
        if not (numbers or all(map(self.has_failed, samples))):
            return self.leave_out("no_value")
        return math.fsum(numbers), len(numbers)


def _as_number(cell: Any) -> float:
    if isinstance(cell, str) and cell.strip().casefold() in ("true", "false"):
        return float(cell.strip().casefold() == "true")  # As a CSV file holds a boolean.
    try:
        return float(cell) if isinstance(cell, int | float | str | Decimal) else math.nan
    except ValueError:
        return math.nan


class _NoTarget(Grader):
    def unfit(self) -> str | None:
        return "accuracy needs `target`. Name the column with the right answers."


def _accuracy(metric: Metric, job: Job) -> Grader:
    if job.task.kind == "score":
        return GreedyAccuracy(metric, job)
    by_task: dict[str, type[Grader]] = {"choose": ChoiceAccuracy, "classify": LabelAccuracy}
    return (by_task.get(job.task.kind, ExactMatch) if metric.target else _NoTarget)(metric, job)


def _f1(metric: Metric, job: Job) -> Grader:
    by_task: dict[str, type[Grader]] = {"choose": ChoiceAccuracy, "classify": LabelAccuracy}
    return by_task.get(job.task.kind, WordF1)(metric, job)


GRADERS: dict[str, Any] = {
    "accuracy": _accuracy,
    "f1": _f1,
    "exact_match": ExactMatch,
    "math_match": MathMatch,
    "pass_at_k": PassAtK,
    "majority_vote": MajorityVote,
    "tool_accuracy": ToolAccuracy,
    "perplexity": Perplexity,
    "mean": Mean,
    "python": PythonGrader,
}
