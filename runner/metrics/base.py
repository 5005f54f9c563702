"""The base class of the graders, and the interface of the table that they read."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import class_names, follow_path, split_path
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.metrics.targets import Answer, UnclearTarget, answers_in, collection_in
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import Plan

# The output rows of one input row.
Samples = list[dict[str, Any]]
# What one input row adds to a metric's numerator and denominator: (amount, weight).
Term = tuple[float, float]


class FinishedTable(Protocol):
    """A job's finished output, as far as the metrics read it. `Results` implements and documents the members."""

    name: str
    job: Job
    plan: Plan

    @property
    def input_schema(self) -> pa.Schema: ...
    @property
    def column_names(self) -> list[str]: ...
    @property
    def labels(self) -> tuple[str, ...]: ...
    @property
    def holds_numbers_as_text(self) -> bool: ...
    @property
    def is_graded_leniently(self) -> bool: ...
    def holds_lists_as_text(self, column: str) -> bool: ...
    def is_dropped(self, column: str) -> bool: ...
    def rows(self, columns: Collection[str]) -> Iterator[Samples]: ...
    def read(self, name: str) -> bytes | None: ...


class Grader:
    """Computes one metric of one table. Call `add` for every input row in order, then `measures`, then `grades`."""

    # The `task.kind` that the grader needs, if any.
    task: ClassVar[str | None] = None
    # See `Terms`.
    exponential: ClassVar[bool] = False
    is_share: ClassVar[bool] = True
    # None if rows get no verdict.
    verdict_type: ClassVar[pa.DataType | None] = pa.bool_()
    # The result columns that the grader reads, without the prefix.
    result_columns: tuple[str, ...] = ()

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        self.metric, self.job, self.prefix = metric, table.job, table.job.output.prefix
        self._entries = array("d")
        # How many rows were left out or are doubtful, by notice code.
        self.reasons: Counter[str] = Counter()
        # The text of the notice `grader_failed`.
        self.detail = ""
        self._is_lenient = table.is_graded_leniently
        self._target, self._path = split_path(metric.target, table.column_names) if metric.target else ("", [])
        parses_text = bool(self._target) and (metric.target_is != "text" or self.job.task.kind != "generate")
        self._lists_as_text = parses_text and table.holds_lists_as_text(self._target)
        # Whether the target column holds numbers and booleans as text, as a CSV file does.
        self.is_untyped = parses_text and table.holds_numbers_as_text
        is_input = self._target in table.input_schema.names and not self._path
        # The names behind the target's numbers, if it is a `ClassLabel` of `datasets`.
        self.class_names = class_names(table.input_schema.field(self._target)) if is_input else []

    def columns(self) -> set[str]:
        """The columns that `add` and `grades` need."""
        generates = self.job.task.kind == "generate" and not isinstance(self.job, TableJob)
        results = ("row", "error", *["finish_reason"] * generates, *self.result_columns)
        return {self.prefix + name for name in results} | {name for name in (self._target, self.metric.by) if name}

    def term(self, samples: Samples) -> Term:
        raise NotImplementedError

    def add(self, samples: Samples) -> None:
        is_cut = any(self.cell(sample, "finish_reason") == "length" for sample in samples)
        self._entries.extend((*self.term(samples), any(map(self.has_failed, samples)), is_cut))

    def terms(self) -> Terms:
        amounts, weights, failed, cut = np.array(self._entries).reshape(-1, 4).T
        return Terms(amounts, weights, failed, cut, self.exponential, self.is_share)

    def measures(self) -> dict[str, Terms]:
        """The terms of every figure that the metric reports, by name. Most metrics report one."""
        return {self.metric.label: self.terms()}

    def grade_fields(self) -> dict[str, pa.DataType]:
        """The columns that the metric adds to a graded table."""
        fields = {f"{self.metric.label}_answer": pa.string(), f"{self.metric.label}_verdict": self.verdict_type}
        return {} if self.verdict_type is None else fields

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        """The values of `grade_fields` for every sample of the input row at `position`."""
        return [(None if self.has_failed(row) else self.answer(row), self.verdict(row, position)) for row in samples]

    def answer(self, sample: dict[str, Any]) -> str | None:
        """The answer that was extracted from the model's output."""
        return None

    def verdict(self, sample: dict[str, Any], position: int) -> Any:
        """One sample's grade, or None if its row is left out of the metric."""
        amount, weight = self.term([sample])
        return None if not weight else bool(amount) if self.verdict_type == pa.bool_() else amount

    def cell(self, sample: dict[str, Any], result_column: str) -> Any:
        return sample.get(self.prefix + result_column)

    def has_failed(self, sample: dict[str, Any]) -> bool:
        return self.cell(sample, "error") is not None

    def leave_out(self, reason: str) -> Term:
        self.reasons[reason] += 1
        return 0.0, 0.0

    def refuse(self, problem: str) -> None:
        """Raise a JobError about the targets, unless the table is graded leniently."""
        if not self._is_lenient:
            key = f"metrics.{self.job.metrics.index(self.metric)}" if self.metric in self.job.metrics else "metrics"
            raise JobError(f"{key}.target: {problem}. Then run the job again: no row is computed twice.")

    def refuse_row(self, samples: Samples, error: UnclearTarget) -> None:
        self.refuse(f"the target of row {self.cell(samples[0], 'row')} is {error}".replace("COLUMN", self._target))

    def target_cell(self, samples: Samples) -> Any:
        return follow_path(samples[0][self._target], self._path)

    def targets(self, samples: Samples) -> list[Answer]:
        """The row's right answers."""
        cell = self.target_cell(samples)
        try:
            answers = answers_in(cell)
        except UnclearTarget as error:
            self.refuse_row(samples, error)
            return []
        if isinstance(cell, str) and (parsed := collection_in(cell)) is not None:
            self.reasons["list_like_target"] += isinstance(parsed, list) and not self._lists_as_text
            # The unparsed text stays among the answers: it may be the very answer.
            with suppress(UnclearTarget):
                answers += answers_in(parsed) if self._lists_as_text else []
        return answers

    def class_name(self, answer: Answer) -> str | None:
        return self.class_names[answer] if type(answer) is int and 0 <= answer < len(self.class_names) else None
