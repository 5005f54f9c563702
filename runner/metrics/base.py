"""What every grader provides: from the results of an input row to its terms."""

import math
from array import array
from collections import Counter
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import nested
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.output.results import Results, Samples
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric

# (amount, weight)
Term = tuple[float, float]


class Grader:
    tasks: ClassVar[tuple[str, ...]] = ()  # Empty: any.
    exponential: ClassVar[bool] = False
    # Of a row's verdict. None: rows get none.
    verdict_type: ClassVar[pa.DataType | None] = pa.bool_()

    def __init__(self, metric: Metric, job: Job) -> None:
        self.metric, self.job, self.prefix = metric, job, job.output.prefix
        self._entries = array("d")
        self._lists_as_text = False
        # How many rows were left out or are doubtful, by the code of the notice.
        self.reasons: Counter[str] = Counter()
        # What the notice `grader_failed` says.
        self.detail = ""

    def open(self, results: Results) -> None:
        """Take what it needs to know of the table. `columns` is final after this."""
        self._lists_as_text = bool(self.metric.target) and results.holds_lists_as_text(self.metric.target or "")

    def unfit(self) -> str | None:
        """Why this job cannot have the metric."""
        if self.tasks and self.job.task.kind not in self.tasks:
            return f"{self.metric.kind} needs task.kind {' or '.join(self.tasks)}. Choose another metric."
        if self.metric.first_index and self.job.task.kind not in ("choose", "classify"):
            return "first_index numbers the choices of choose, or the labels of classify. Remove it."
        if self.metric.length_normalize and self.job.task.kind != "choose":
            return "length_normalize compares the choices of choose. Remove it."
        return None

    def results(self) -> tuple[str, ...]:
        """The result columns that it reads, without the prefix."""
        return ()

    def columns(self) -> set[str]:
        named = {self.metric.target, self.metric.by}
        return {self.prefix + name for name in ("error", *self.results())} | {name for name in named if name}

    def term(self, samples: Samples) -> Term:
        raise NotImplementedError

    def add(self, samples: Samples) -> None:
        self._entries.extend((*self.term(samples), any(map(self.has_failed, samples))))

    def terms(self) -> Terms:
        amounts, weights, failed = np.array(self._entries).reshape(-1, 3).T
        return Terms(amounts, weights, failed, self.exponential)

    def measures(self) -> dict[str, Terms]:
        """By name, once all rows have been added. Most metrics are one."""
        return {self.metric.label: self.terms()}

    def grade_fields(self) -> dict[str, pa.DataType]:
        """The columns that a graded table gains. This and `grades` follow `measures`."""
        label = self.metric.label
        return (
            {} if self.verdict_type is None else {f"{label}_answer": pa.string(), f"{label}_verdict": self.verdict_type}
        )

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        """Their values for each sample."""
        return [
            (None if self.has_failed(each) else self.answer(each), self.verdict(each, position)) for each in samples
        ]

    def answer(self, sample: dict[str, Any]) -> str | None:
        return None

    def verdict(self, sample: dict[str, Any], position: int) -> Any:
        """None for a row that is left out."""
        amount, weight = self.term([sample])
        return None if not weight else bool(amount) if self.verdict_type == pa.bool_() else amount

    def has_failed(self, sample: dict[str, Any]) -> bool:
        return sample.get(f"{self.prefix}error") is not None

    def leave_out(self, reason: str) -> Term:
        self.reasons[reason] += 1
        return 0.0, 0.0

    def targets(self, samples: Samples) -> list[Any]:
        """The row's right answers."""
        target = samples[0][self.metric.target or ""]
        found = target if isinstance(target, list) else [target]
        if isinstance(target, str) and isinstance(listed := nested(target), list):
            # The answer may as well be that very text.
            found += listed if self._lists_as_text else []
            self.reasons["list_like_target"] += not self._lists_as_text
        given = [
            each for each in found if each not in (None, "") and not (isinstance(each, float) and math.isnan(each))
        ]
        return [int(each) if isinstance(each, float) and each.is_integer() else each for each in given]
