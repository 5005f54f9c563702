"""A metric that is the user's function. Grades are stored, so that a table can be read without running Python."""

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.metrics.base import FinishedTable, Grader, Samples, Term
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.user_code import UserFunction, may_run
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric

# One of: numbers by name (a single number has the name ""), the function's error, or None for a failed row.
Grade = dict[str, float | bool | None] | str | None
_MAX_NAMES = 100
GRADES = "_rowmill/grades.jsonl"


def function_of(job: Job, metric: Metric) -> UserFunction:
    return UserFunction(job, f"metrics.{job.metrics.index(metric)}.function", metric.function or "")


def grader_versions(job: Job) -> dict[str, str]:
    """The version of each Python metric's function, by the metric's label."""
    return {metric.label: function_of(job, metric).version for metric in job.metrics if metric.function}


class PythonGrader(Grader):
    """Calls the function for each output row, or reads the stored grades where the function may not be run."""

    def __init__(self, metric: Metric, results: FinishedTable) -> None:
        super().__init__(metric, results)
        self._size = results.plan.results_per_row
        self._names: set[str] = set()
        self._function = function_of(self.job, self.metric) if may_run(self.job, self.metric.function or "") else None
        self._columns = set(results.column_names) if self._function else set()
        self.row_grades: list[Grade] = [] if self._function else _stored_grades(results, self.metric.label)

    def columns(self) -> set[str]:
        return super().columns() | self._columns

    def term(self, samples: Samples) -> Term:
        if self._function:
            with self._function.running():
                self.row_grades += [None if self.has_failed(sample) else self._grade(sample) for sample in samples]
        return 0.0, 0.0

    def _grade(self, sample: dict[str, Any]) -> Grade:
        assert self._function is not None
        try:
            return self._function(dict(sorted(sample.items())), self._checked)
        except RowError as error:
            return error.args[1]

    def _checked(self, returned: Any) -> Grade:
        named = returned if isinstance(returned, dict) else {"": returned}
        grade = {str(name): value.item() if isinstance(value, np.generic) else value for name, value in named.items()}
        for value in grade.values():
            if not (value is None or (isinstance(value, int | float) and math.isfinite(value))):
                raise RowError("python_error", f"it returned {value!r:.60}. Return a number, a bool, None or a dict.")
        if len(self._names | grade.keys()) > _MAX_NAMES:
            raise RowError("python_error", f"it returned over {_MAX_NAMES} names. Use the same ones for each row.")
        self._names |= grade.keys()
        return grade

    def measures(self) -> dict[str, Terms]:
        """A failed row counts as wrong if the function returns bools, and is otherwise left out."""
        kinds: dict[str, set[type]] = {}
        for grade in self.row_grades:
            for name, value in grade.items() if isinstance(grade, dict) else ():
                if value is not None:
                    kinds.setdefault(name, set()).add(type(value))
        self._is_bool = {name: types == {bool} for name, types in kinds.items()} or {"": False}
        errors = [(at // self._size, grade) for at, grade in enumerate(self.row_grades) if isinstance(grade, str)]
        self.reasons["grader_failed"] = len(errors)
        self.detail = "the first is input row {} (from 0): {}".format(*errors[0]) if errors else ""
        is_graded = np.array([isinstance(grade, dict) for grade in self.row_grades], bool)
        failed = ~is_graded.reshape(-1, self._size).all(axis=1)
        measures, cut = {}, self.terms().cut
        for name in self._is_bool:
            values = np.array([self._value(grade, name) for grade in self.row_grades], float).reshape(-1, self._size)
            weights = np.isfinite(values).sum(axis=1).astype(float)
            measures[self._label(name)] = Terms(np.nansum(values, axis=1), weights, failed.astype(float), cut)
            self.reasons["no_grade"] = max(self.reasons["no_grade"], int(((weights == 0) & ~failed).sum()))
        return measures

    def _value(self, grade: Grade, name: str) -> float | bool | None:
        if isinstance(grade, dict):
            return grade.get(name)
        return False if grade is None and self._is_bool[name] else None

    def _label(self, name: str) -> str:
        return f"{self.metric.label}.{name}" if name else self.metric.label

    def grade_fields(self) -> dict[str, pa.DataType]:
        kinds = {name: pa.bool_() if is_bool else pa.float64() for name, is_bool in self._is_bool.items()}
        verdicts = {f"{self._label(name)}_verdict": kind for name, kind in kinds.items()}
        return verdicts | {f"{self.metric.label}_error": pa.string()}

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        rows = []
        for grade in self.row_grades[position * self._size : (position + 1) * self._size]:
            values = ((self._value(grade, name), is_bool) for name, is_bool in self._is_bool.items())
            verdicts = (value if is_bool or value is None else float(value) for value, is_bool in values)
            rows.append((*verdicts, f"python_error: {grade}" if isinstance(grade, str) else None))
        return rows


def grades_file(graders: list[Grader]) -> dict[str, bytes]:
    """The file of stored grades by its name, with a line for each Python metric. Empty if there is none."""
    python_graders = [grader for grader in graders if isinstance(grader, PythonGrader)]
    lines = [json.dumps({"name": grader.metric.label, "grades": grader.row_grades}) + "\n" for grader in python_graders]
    return {GRADES: "".join(lines).encode()} if lines else {}


def _stored_grades(results: FinishedTable, label: str) -> list[Grade]:
    try:
        lines = map(json.loads, (results.read(GRADES) or b"").splitlines())
        (grades,) = (line["grades"] for line in lines if line["name"] == label)
        if len(grades) == results.plan.rows:
            return grades
    except (ValueError, LookupError, TypeError):
        pass
    raise JobError(f"{results.name}/{GRADES} lacks the grades of {label}. Run its job again.")
