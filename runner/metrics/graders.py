"""Which grader computes each `kind` of metric, and the graders that need no target."""

import math
from decimal import Decimal
from typing import Any

from rowmill.runner.inputs.columns import follow_path, split_path
from rowmill.runner.metrics.accuracy import ChoiceAccuracy, LabelAccuracy
from rowmill.runner.metrics.base import FinishedTable, Grader, Samples, Term
from rowmill.runner.metrics.calls import ToolAccuracy
from rowmill.runner.metrics.matching import ExactMatch, MajorityVote, PassAtK, WordF1
from rowmill.runner.metrics.maths import MathMatch
from rowmill.runner.metrics.python import PythonGrader
from rowmill.runner.metrics.wer import WordErrorRate
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.steps import TableJob


class GreedyAccuracy(Grader):
    """The share of rows whose scored continuation is what greedy decoding would write."""

    result_columns = ("is_greedy",)

    def term(self, samples: Samples) -> Term:
        return float(bool(self.cell(samples[0], "is_greedy"))), 1.0


class Perplexity(Grader):
    """The perplexity of the scored text per token, word, byte or row."""

    task, exponential, is_share, verdict_type = "score", True, False, None

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        self.result_columns = ("logprob",) if metric.per == "row" else ("logprob", f"scored_{metric.per}s")

    def term(self, samples: Samples) -> Term:
        if self.has_failed(samples[0]):
            return 0.0, 0.0
        weight = 1 if self.metric.per == "row" else self.cell(samples[0], f"scored_{self.metric.per}s")
        return (-self.cell(samples[0], "logprob"), weight) if weight else self.leave_out("no_value")


class Mean(Grader):
    """The mean of a column of numbers or booleans."""

    is_share, verdict_type = False, None

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        self._column, self._fields = split_path(metric.column or "", table.column_names)
        # Leaving out the episodes that ran out of room would flatter a model.
        self._counts_failed = self._column == f"{table.job.output.prefix}reward" and table.job.episode.is_set

    def columns(self) -> set[str]:
        return super().columns() | {self._column}

    def term(self, samples: Samples) -> Term:
        cells = [follow_path(sample[self._column], self._fields) for sample in samples if self._counts(sample)]
        numbers = list(filter(math.isfinite, map(_as_number, cells)))
        return self.leave_out("no_value") if cells and not numbers else (math.fsum(numbers), len(numbers))

    def _counts(self, sample: dict[str, Any]) -> bool:
        return not self.has_failed(sample) or (self._counts_failed and sample[self._column] is not None)


def _as_number(cell: Any) -> float:
    if isinstance(cell, str) and cell.strip().casefold() in ("true", "false"):
        return float(cell.strip().casefold() == "true")  # A CSV file holds a boolean as text.
    try:
        return float(cell) if isinstance(cell, int | float | str | Decimal) else math.nan
    except ValueError:
        return math.nan


# By the metric's kind, or by that and the task's.
GRADERS: dict[str | tuple[str, str], type[Grader]] = {
    "accuracy": ExactMatch,
    ("accuracy", "score"): GreedyAccuracy,
    ("accuracy", "choose"): ChoiceAccuracy,
    ("accuracy", "classify"): LabelAccuracy,
    "f1": WordF1,
    ("f1", "choose"): ChoiceAccuracy,
    ("f1", "classify"): LabelAccuracy,
    "exact_match": ExactMatch,
    "math_match": MathMatch,
    "pass_at_k": PassAtK,
    "majority_vote": MajorityVote,
    "tool_accuracy": ToolAccuracy,
    "wer": WordErrorRate,
    "perplexity": Perplexity,
    "mean": Mean,
    "python": PythonGrader,
}


def grader_class(metric: Metric, job: Job) -> type[Grader]:
    return GRADERS.get((metric.kind, job.task.kind)) or GRADERS[metric.kind]


def unsupported_reason(metric: Metric, job: Job) -> str | None:
    """Why the job cannot have the metric, whatever its columns. None if it can."""
    task, grader = job.task.kind, grader_class(metric, job)
    picks = task in ("choose", "classify")
    if isinstance(job, TableJob) and metric.kind not in ("mean", "python"):
        return f"{metric.kind} grades a model's results. Move it to that step, or use mean or python."
    if grader is GreedyAccuracy and metric.target:
        return "with task.kind score, the continuation is the target. Remove `target`."
    if metric.kind == "accuracy" and not (metric.target or grader is GreedyAccuracy):
        return "accuracy needs `target`. Name the column with the right answers."
    if (metric.k or 1) > job.sampling.n:
        return f"k is {metric.k}, and sampling.n only {job.sampling.n}. Raise sampling.n."
    if grader.task not in (None, task):
        return f"{metric.kind} needs task.kind {grader.task}. Choose another metric."
    if grader is WordErrorRate and task not in ("transcribe", "generate"):
        return "wer needs task.kind transcribe or generate. Choose another metric."
    if picks and (metric.regex or metric.target_regex or metric.ignore or metric.ignore_case):
        return f"{task} picks an answer, so there is no text to match. Remove the patterns."
    if metric.target_is in ("index", "letter") and not picks:
        return f"target_is: {metric.target_is} applies only to task.kind choose and classify. Remove it."
    if metric.first_index == 1 and not picks:
        return "first_index applies only to task.kind choose and classify. Remove it."
    if metric.length_normalize and task != "choose":
        return "length_normalize applies only to task.kind choose. Remove it."
    return None
