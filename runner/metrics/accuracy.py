"""Graders for a task that picks one of several choices or labels."""

from array import array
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


class _Picking(Grader):
    """Accuracy, or with kind f1 the macro F1 over the labels' numbers."""

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        # For each row the number that was chosen, then that of the right one under each reading. -1: none.
        self._numbers = array("q")

    def unfit(self) -> str | None:
        if self.metric.regex or self.metric.target_regex or self.metric.ignore or self.metric.ignore_case:
            return f"{self.job.task.kind} picks an answer, so there is no text to match. Remove the patterns."
        return super().unfit()

    def note(self, chosen: int | None, *readings: set[int]) -> None:
        rights = (chosen if chosen in right else min(right, default=-1) for right in readings)
        self._numbers.extend([-1 if chosen is None else chosen, *rights])

    def terms(self) -> Terms:
        failed = super().terms().failed
        chosen, *readings = np.array(self._numbers).reshape(len(failed), -1).T if len(failed) else np.zeros((2, 0), int)
        right = max(readings, key=lambda reading: ((reading >= 0) & (failed == 0)).sum())
        self.reasons["unknown_target"] = int(((right < 0) & (failed == 0)).sum()) - self.reasons["no_target"]
        amounts = ((right == chosen) & (right >= 0)).astype(float)
        self._judged = Terms(amounts, ((right >= 0) | (failed > 0)).astype(float), failed)
        if self.metric.kind != "f1":
            return self._judged
        return Terms(amounts, (right >= 0).astype(float), failed, labels=np.stack([right, chosen], axis=1))

    def verdict(self, sample: dict[str, Any], position: int) -> bool | None:
        return bool(self._judged.amounts[position]) if self._judged.weights[position] else None


class ChoiceAccuracy(_Picking):
    """An integer is an index, and a string a choice's text or label.

    Every cell of a CSV file is a string. So a column is also read as indexes, and as the letters A, B, C, and the
    first reading that leaves out the fewest rows counts.
    """

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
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
        return ("choice_index", "choices", *(["choice_logprobs"] if self.metric.length_normalize else []))

    def columns(self) -> set[str]:
        return super().columns() | set(self._labelled)

    def answer(self, sample: dict[str, Any]) -> str:
        return sample[f"{self.prefix}choices"][self._chosen(sample)]

    def _chosen(self, sample: dict[str, Any]) -> int:
        if not self.metric.length_normalize:
            return sample[f"{self.prefix}choice_index"]
        pairs = zip(sample[f"{self.prefix}choice_logprobs"], sample[f"{self.prefix}choices"], strict=True)
        scores = [logprob / len(choice) for logprob, choice in pairs]
        return scores.index(max(scores))

    def term(self, samples: Samples) -> Term:
        has_failed, targets = self.has_failed(samples[0]), self.targets(samples)
        choices = samples[0][f"{self.prefix}choices"] or list(self.job.task.choices)
        self.reasons["no_target"] += not (targets or has_failed)
        places = range(len(choices))
        numbers = {number - self.metric.first_index for number in map(_number, targets) if number is not None}
        texts = {each.strip() for each in targets if isinstance(each, str)}
        indexes, letters = numbers.intersection(places), {at for at in places[:26] if ascii_uppercase[at] in texts}
        right = {at for at in places if choices[at].strip() in texts} if texts else indexes
        right = self._by_label(samples[0], choices, {str(each).strip() for each in targets}) or right
        self.note(None if has_failed else self._chosen(samples[0]), right, indexes, letters)
        return 0.0, 0.0  # Which reading counts is known only at the end.

    def _by_label(self, row: dict[str, Any], choices: list[str], targets: set[str]) -> set[int]:
        for texts, labels in (labelled_choices(row[column]) for column in self._labelled):
            if labels and (named := [at for at, label in enumerate(labels) if label in targets]):
                # Templates may list the texts in another order, or write something around them.
                same = {at for at, choice in enumerate(choices) if choice in (str(texts[each]) for each in named)}
                return same or (set(named) if len(labels) == len(choices) else set())
        return set()


class LabelAccuracy(_Picking):
    """An integer is an index and a string a label, in any letter case. Digits are an index unless labels are digits."""

    def open(self, results: Results) -> None:
        super().open(results)
        # The first release did not store them.
        self._labels = [label.casefold() for label in results.plan.model.labels]

    def results(self) -> tuple[str, ...]:
        return ("label", "label_index")

    def answer(self, sample: dict[str, Any]) -> str:
        return sample[f"{self.prefix}label"]

    def term(self, samples: Samples) -> Term:
        label, index = (samples[0][self.prefix + name] for name in self.results())
        targets = self.targets(samples)
        self.reasons["no_target"] += not (targets or self.has_failed(samples[0]))
        self.note(index, {at for target in targets if (at := self._index_of(target, label or "", index)) is not None})
        return 0.0, 0.0

    def _index_of(self, target: Any, label: str, index: int | None) -> int | None:
        """None if it names no label at all, as the -1 of an unlabelled row."""
        text, number, labels = str(target).strip().casefold(), _number(target), self._labels
        if number is None or (isinstance(target, str) and (label.isdecimal() or text in labels)):
            if text == label.casefold():
                return index
            return labels.index(text) if text in labels else None if labels else (index or 0) + 1
        number -= self.metric.first_index
        return number if number >= 0 and (number < len(labels) or not labels) else None
