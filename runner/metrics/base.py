"""What every grader provides: from the results of an input row to its terms."""

import math
from array import array
from collections import Counter
from typing import Any, ClassVar

import numpy as np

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

    def __init__(self, metric: Metric, job: Job) -> None:
        self.metric, self.job, self.prefix = metric, job, job.output.prefix
        self._entries = array("d")
        self._lists_as_text = False
        # How many rows were left out or are doubtful, by the code of the notice.
        self.reasons: Counter[str] = Counter()

    def open(self, results: Results) -> None:
        """Take what it needs to know of the table. `columns` is final after this."""
        self._lists_as_text = bool(self.metric.target) and results.holds_lists_as_text(self.metric.target or "")

    def unfit(self) -> str | None:
        """Why this job cannot have the metric."""
        if self.tasks and self.job.task.kind not in self.tasks:
            return f"{self.metric.kind} needs task.kind {' or '.join(self.tasks)}. Choose another metric."
        if self.metric.first_index and self.job.task.kind not in ("choose", "classify"):
            return "first_index numbers the choices of choose, or the labels of classify. Remove it."
        return None

    def results(self) -> tuple[str, ...]:
        """The result columns that it reads, without the prefix."""
        return ()

    def columns(self) -> set[str]:
        named = {self.metric.target, self.metric.by, self.metric.column}
        return {self.prefix + name for name in ("error", *self.results())} | {name for name in named if name}

    def term(self, samples: Samples) -> Term:
        raise NotImplementedError

    def add(self, samples: Samples) -> None:
        self._entries.extend((*self.term(samples), any(map(self.has_failed, samples))))

    def terms(self) -> Terms:
        amounts, weights, failed = np.array(self._entries).reshape(-1, 3).T
        return Terms(amounts, weights, failed, self.exponential)

    def has_failed(self, sample: dict[str, Any]) -> bool:
        return sample[f"{self.prefix}error"] is not None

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
