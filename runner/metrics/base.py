"""What every grader provides: from the results of an input row to its terms."""

from array import array
from collections import Counter
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import follow_path, split_path
from rowmill.runner.inputs.features import class_names
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.metrics.targets import Answer, UnclearTarget, answers_in, collection_in
from rowmill.runner.output.results import Results, Samples, input_schema
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import RULES_VERSION

# (amount, weight)
Term = tuple[float, float]


class Grader:
    tasks: ClassVar[tuple[str, ...]] = ()  # Empty: any.
    exponential: ClassVar[bool] = False
    is_share: ClassVar[bool] = True
    # Of a row's verdict. None: rows get none.
    verdict_type: ClassVar[pa.DataType | None] = pa.bool_()

    def __init__(self, metric: Metric, job: Job) -> None:
        self.metric, self.job, self.prefix = metric, job, job.output.prefix
        self._entries = array("d")
        self._target, self._path = metric.target or "", list[str]()
        self._lists_as_text = self._is_lenient = False
        # Whether the target's column has only text for numbers and booleans too, as in a CSV file.
        self.is_untyped = False
        # What a dataset calls the numbers in that column.
        self.class_names: list[str] = []
        # How many rows were left out or are doubtful, by the code of the notice.
        self.reasons: Counter[str] = Counter()
        # What the notice `grader_failed` says.
        self.detail = ""

    def open(self, results: Results) -> None:
        """Take what it needs to know of the table. `columns` is final after this."""
        # A table of earlier rules must open as it is. Running its job again grades it strictly.
        self._is_lenient = results.plan.rules_version < RULES_VERSION
        if not self._target:
            return
        self._target, self._path = split_path(self._target, results.column_names)
        if self.metric.target_is != "text" or self.job.task.kind != "generate":
            self._lists_as_text = results.holds_lists_as_text(self._target)
            self.is_untyped = results.holds_numbers_as_text
        if self._target in (inputs := input_schema(results.plan)).names and not self._path:
            self.class_names = class_names(inputs.field(self._target))

    def unfit(self) -> str | None:
        """Why this job cannot have the metric."""
        if self.tasks and self.job.task.kind not in self.tasks:
            return f"{self.metric.kind} needs task.kind {' or '.join(self.tasks)}. Choose another metric."
        if self.metric.target_is in ("index", "letter") and self.job.task.kind not in ("choose", "classify"):
            return f"target_is {self.metric.target_is} names a choice of choose, or a label of classify. Remove it."
        if self.metric.first_index == 1 and self.job.task.kind not in ("choose", "classify"):
            return "first_index numbers the choices of choose, or the labels of classify. Remove it."
        if self.metric.length_normalize and self.job.task.kind != "choose":
            return "length_normalize compares the choices of choose. Remove it."
        return None

    def results(self) -> tuple[str, ...]:
        """The result columns that it reads, without the prefix."""
        return ()

    def columns(self) -> set[str]:
        generates = self.job.task.kind == "generate" and not isinstance(self.job, TableJob)
        results = ("row", "error", *["finish_reason"] * generates, *self.results())
        return {self.prefix + name for name in results} | {name for name in (self._target, self.metric.by) if name}

    def term(self, samples: Samples) -> Term:
        raise NotImplementedError

    def add(self, samples: Samples) -> None:
        is_cut = any(sample.get(f"{self.prefix}finish_reason") == "length" for sample in samples)
        self._entries.extend((*self.term(samples), any(map(self.has_failed, samples)), is_cut))

    def terms(self) -> Terms:
        amounts, weights, failed, cut = np.array(self._entries).reshape(-1, 4).T
        return Terms(amounts, weights, failed, cut, self.exponential, self.is_share)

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

    def refuse(self, problem: str) -> None:
        """Stops the job over its targets. It returns only for a table of earlier rules."""
        if not self._is_lenient:
            key = f"metrics.{self.job.metrics.index(self.metric)}" if self.metric in self.job.metrics else "metrics"
            raise JobError(f"{key}.target: {problem}. Then run the job again: no row is computed twice.")

    def refuse_row(self, samples: Samples, error: UnclearTarget) -> None:
        self.refuse(f"that of row {samples[0][f'{self.prefix}row']} is {error}".replace("COLUMN", self._target))

    def target_cell(self, samples: Samples) -> Any:
        return follow_path(samples[0][self._target], self._path)

    def targets(self, samples: Samples) -> list[Answer]:
        """The row's right answers."""
        cell = self.target_cell(samples)
        try:
            found = answers_in(cell)
        except UnclearTarget as error:
            self.refuse_row(samples, error)
            return []
        if isinstance(cell, str) and (spelt := collection_in(cell)) is not None:
            self.reasons["list_like_target"] += isinstance(spelt, list) and not self._lists_as_text
            # The answer may as well be that very text.
            with suppress(UnclearTarget):
                found += answers_in(spelt) if self._lists_as_text else []
        return found

    def class_name(self, answer: Answer) -> str | None:
        return self.class_names[answer] if type(answer) is int and 0 <= answer < len(self.class_names) else None
