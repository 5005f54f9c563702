"""Graders for a task that picks one of several choices or labels."""

from array import array
from collections import Counter
from string import ascii_uppercase
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import is_text
from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.output.results import Results, Samples, input_schema
from rowmill.runner.tasks.choices import labelled_choices
from rowmill.runner.tasks.choose import ChooseTask
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric


def _number(target: Any) -> int | None:
    text = str(int(target) if isinstance(target, bool) else target).strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else None


class ChoiceAccuracy(Grader):
    """An integer is an index, and a string a choice's text or label.

    Every cell of a CSV file is a string. So a column is also read as indexes, and as the letters A, B, C, and the
    first reading that leaves out the fewest rows counts.
    """

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        self._other_readings = array("d")
        self._labelled: list[str] = []

    def open(self, results: Results) -> None:
        super().open(results)
        given = self.job.task.choices_column
        named = {given} if given else set().union(*(each.variables() for each in ChooseTask(self.job).templates))
        for field in input_schema(results.plan):
            is_nested = pa.types.is_struct(getattr(field.type, "value_type", field.type))
            is_json = field.name == given and is_text(field.type) and not results.is_dropped(field.name)
            self._labelled += [field.name] if field.name in named and (is_nested or is_json) else []

    def results(self) -> tuple[str, ...]:
        return ("choice_index", "choices")

    def columns(self) -> set[str]:
        return super().columns() | set(self._labelled)

    def term(self, samples: Samples) -> Term:
        if self.has_failed(samples[0]):
            self._other_readings.extend((0.0, 1.0) * 2)
            return 0.0, 1.0
        (chosen, choices), targets = (samples[0][self.prefix + name] for name in self.results()), self.targets(samples)
        self.reasons["no_target"] += not targets
        places = range(len(choices))
        numbers = {number - self.metric.first_index for number in map(_number, targets) if number is not None}
        texts = {each.strip() for each in targets if isinstance(each, str)}
        indexes, letters = numbers.intersection(places), {at for at in places[:26] if ascii_uppercase[at] in texts}
        right = {at for at in places if choices[at].strip() in texts} if texts else indexes
        self._other_readings.extend((chosen in indexes, bool(indexes), chosen in letters, bool(letters)))
        right = self._by_label(samples[0], choices, {str(each).strip() for each in targets}) or right
        return float(chosen in right), float(bool(right))

    def _by_label(self, row: dict[str, Any], choices: list[str], targets: set[str]) -> set[int]:
        for texts, labels in (labelled_choices(row[column]) for column in self._labelled):
            if labels and (named := [at for at, label in enumerate(labels) if label in targets]):
                # Templates may list the texts in another order, or write something around them.
                same = {at for at, choice in enumerate(choices) if choice in (str(texts[each]) for each in named)}
                return same or (set(named) if len(labels) == len(choices) else set())
        return set()

    def terms(self) -> Terms:
        first, others = super().terms(), np.array(self._other_readings).reshape(-1, 2, 2).transpose(1, 2, 0)
        readings = [first, *(Terms(amounts, weights, first.failed) for amounts, weights in others)]
        best = max(readings, key=lambda reading: reading.weights.sum())
        self.reasons["unknown_target"] = int((best.weights == 0).sum()) - self.reasons["no_target"]
        return best


class LabelAccuracy(Grader):
    """An integer is an index and a string a label, in any letter case. Digits are an index unless labels are digits."""

    def open(self, results: Results) -> None:
        super().open(results)
        # The first release did not store them.
        self._labels = Counter(label.casefold() for label in results.plan.model.labels)

    def results(self) -> tuple[str, ...]:
        return ("label", "label_index")

    def term(self, samples: Samples) -> Term:
        if self.has_failed(samples[0]):
            return 0.0, 1.0
        label, index = (samples[0][self.prefix + name] for name in self.results())
        if not (targets := self.targets(samples)):
            return self.leave_out("no_target")
        verdicts = [verdict for target in targets if (verdict := self._names(target, label, index)) is not None]
        return (float(any(verdicts)), 1.0) if verdicts else self.leave_out("unknown_target")

    def _names(self, target: Any, label: str, index: int) -> bool | None:
        """None if it names no label at all, as the -1 of an unlabelled row."""
        text, number = str(target).strip().casefold(), _number(target)
        if number is None or (isinstance(target, str) and (label.isdecimal() or text in self._labels)):
            return text == label.casefold() if text in self._labels or not self._labels else None
        number -= self.metric.first_index
        return number == index if number >= 0 and (number < self._labels.total() or not self._labels) else None
