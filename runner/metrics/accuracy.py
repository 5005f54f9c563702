"""Graders for a task that picks one of several choices or labels.

A column of targets may name them in several ways. Each way is tried on every row, and exactly one must fit.
"""

import re
from array import array
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import is_text
from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.metrics.targets import Answer, as_text, number_of, truth_of
from rowmill.runner.output.results import Results, Samples, input_schema
from rowmill.runner.tasks.choices import labelled_choices
from rowmill.runner.tasks.choose import ChooseTask
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric

# The ways to read a target, each with the setting that asks for it.
_READINGS = {
    "label": "target_is: text",
    "text": "target_is: text",
    "index 0": "first_index: 0",
    "index 1": "first_index: 1",
    "letter": "target_is: letter",
}
# Under a reading, a row has no target, or one that names nothing.
_NONE, _UNKNOWN = -1, -2
_NUMBERED_LABEL = re.compile(r"LABEL_\d+")
_SHORTEST_ABBREVIATION = 3


@lru_cache(256)
def _by_meaning(options: tuple[str, ...]) -> dict[Any, set[int]]:
    """The places of the options under each of their spellings, of which `_keys` gives the closest first."""
    places: dict[Any, set[int]] = {}
    for at, option in enumerate(options):
        for key in _keys(option):
            places.setdefault(key, set()).add(at)
    return places


def _keys(answer: Answer) -> list[Any]:
    text = None if isinstance(answer, bool) else as_text(answer).strip()
    keys = (
        ("text", text),
        ("folded", text and text.casefold()),
        ("number", number_of(answer)),
        ("truth", truth_of(answer)),
    )
    return [key for key in keys if key[1] is not None]


def _named(answer: Answer, options: tuple[str, ...]) -> set[int]:
    places = _by_meaning(options)
    return next((places[key] for key in _keys(answer) if key in places), set())


def _abbreviated(name: str, options: tuple[str, ...]) -> set[int]:
    """The one option that a class's name is short or long for, as `neg` is for NEGATIVE."""
    pairs = (sorted((name.casefold(), option.strip().casefold()), key=len) for option in options)
    found = {
        at for at, (short, long) in enumerate(pairs) if len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short)
    }
    return found if len(found) == 1 else set()


def _index(answer: Answer) -> int | None:
    number = number_of(answer)
    return int(number) if number is not None and abs(number) < 2**62 and number == int(number) else None


class _Picking(Grader):
    """Accuracy, or with kind f1 the macro F1 over the places of the choices or labels."""

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        # For each row the place that was chosen or -1, then that of the right one under each reading.
        self._places = array("q")
        self._has_numbers = False
        # By reading: the first target that names nothing under it.
        self._strays: dict[str, str] = {}

    def unfit(self) -> str | None:
        if self.metric.regex or self.metric.target_regex or self.metric.ignore or self.metric.ignore_case:
            return f"{self.job.task.kind} picks an answer, so there is no text to match. Remove the patterns."
        return super().unfit()

    def note(self, samples: Samples, chosen: int | None, options: tuple[str, ...], by_label: set[int]) -> Term:
        """`chosen` is None for a row that failed. Which reading counts is known only at the end."""
        targets = self.targets(samples)
        indexes = [index for index in map(self._index_of, targets) if index is not None]
        self._has_numbers |= any(self.is_untyped or not isinstance(each, str) for each in targets) and bool(indexes)
        texts = [self.class_name(each) or each for each in targets]
        letters = (ascii_uppercase.find(str(each).strip(" ().").upper()) for each in texts if _is_letter(each))
        found = {
            "label": by_label,
            "text": set().union(*(self._text_names(each, options) for each in texts)),
            "index 0": set(indexes),
            "index 1": {index - 1 for index in indexes},
            "letter": set(letters),
        }
        # Datasets mark an unlabelled row with -1.
        is_unlabelled = len(indexes) == len(targets) and max(indexes, default=-1) < 0
        self.reasons["no_target"] += is_unlabelled and not found["text"] and not by_label and chosen is not None
        self._places.append(-1 if chosen is None else chosen)
        for reading, named in found.items():
            right = {at for at in named if 0 <= at < len(options)}
            missing = _NONE if is_unlabelled or chosen is None else _UNKNOWN
            self._places.append(chosen if chosen in right else min(right, default=missing))
            if self._places[-1] == _UNKNOWN:
                self._strays.setdefault(reading, f"{targets[0]!r:.60} of row {samples[0][f'{self.prefix}row']}")
        return 0.0, 0.0

    def _text_names(self, answer: Answer, options: tuple[str, ...]) -> set[int]:
        found = _named(answer, options)
        if not found and (self.is_untyped or not isinstance(answer, str)) and _index(answer) in (0, 1):
            return _named(bool(_index(answer)), options)  # Tables often hold a boolean as a number.
        return found or (_abbreviated(answer, options) if self.class_names and isinstance(answer, str) else set())

    def _index_of(self, answer: Answer) -> int | None:
        """A boolean is an index only where the job says so, or the labels are mere numbers."""
        truth = truth_of(answer) if isinstance(answer, bool) or self.is_untyped else None
        if truth is not None and (self.metric.target_is == "index" or self.numbers_its_labels):
            return int(truth)
        return _index(answer)

    @property
    def numbers_its_labels(self) -> bool:
        """Whether the options have no meaning but their places."""
        return False

    def terms(self) -> Terms:
        rows = super().terms()
        chosen, *others = np.array(self._places).reshape(-1, 1 + len(_READINGS)).T
        readings = dict(zip(_READINGS, others, strict=True))
        right, failed = readings[self._reading(readings)], rows.failed
        self.reasons["unknown_target"] = int(((right < 0) & (failed == 0)).sum()) - self.reasons["no_target"]
        amounts = ((right == chosen) & (right >= 0)).astype(float)
        self._judged = Terms(amounts, ((right >= 0) | (failed > 0)).astype(float), failed, rows.cut, is_share=True)
        if self.metric.kind != "f1":
            return self._judged
        labels = np.stack([right, chosen], axis=1)
        return Terms(amounts, (right >= 0).astype(float), failed, rows.cut, is_share=True, labels=labels)

    def _reading(self, readings: dict[str, np.ndarray]) -> str:
        """The one that the job asks for, or that alone fits all rows."""
        kind, first = self.metric.target_is, self.metric.first_index
        allowed = [name for name in readings if kind in ("auto", name.split()[0]) or (kind, name) == ("text", "label")]
        if first != "auto" or self.class_names:
            allowed = [name for name in allowed if name != f"index {0 if first == 1 else 1}"]
        best = max(allowed, key=lambda name: (readings[name] >= 0).sum())
        fitting = [name for name in allowed if name not in self._strays]
        if first != "auto" and self._has_numbers and f"index {first}" in fitting and not self.class_names:
            return "label" if "label" in fitting else f"index {first}"
        # What names a choice outright is not also read as a position.
        if fitting and (
            fitting[0] == "label" or (fitting[0] == "text" and (self.class_names or not self._has_numbers))
        ):
            return fitting[0]
        if self.class_names and kind == "auto" and fitting == ["index 0"] and not self._trusts_order(readings["text"]):
            self.refuse(
                f"its classes are called {', '.join(self.class_names)[:200]}, and the model's otherwise. Set "
                "target_is: index if they have the same order, or else store the model's labels in a column"
            )
        if len({readings[name].tobytes() for name in fitting}) > 1:
            ways = " and as ".join(_described(name) for name in fitting)
            settings = " or ".join(dict.fromkeys(_READINGS[name] for name in fitting))
            self.refuse(f"it can be read as {ways}, which give other figures. Set {settings}")
        elif not fitting and kind == "auto" and f"index {first}" != best:
            self.refuse(
                f"{self._strays[best]} names no choice or label. Mend it, or say how targets are read, with target_is "
                "(text, index or letter) or first_index, to leave such rows out"
            )
        return fitting[0] if fitting else best

    def _trusts_order(self, by_name: np.ndarray) -> bool:
        """Whether a dataset's classes may be taken by their numbers, though their names are not the options."""
        raise NotImplementedError

    def verdict(self, sample: dict[str, Any], position: int) -> bool | None:
        return bool(self._judged.amounts[position]) if self._judged.weights[position] else None


def _is_letter(answer: Any) -> bool:
    return isinstance(answer, str) and len(answer.strip(" ().")) == 1


def _described(reading: str) -> str:
    return f"positions from {reading[-1]}" if reading.startswith("index") else f"{reading}s"


class ChoiceAccuracy(_Picking):
    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        # The columns whose choices may bring their own labels.
        self._labelled: list[str] = []

    def open(self, results: Results) -> None:
        super().open(results)
        given = self.job.task.choices_column
        named = {given} if given else set().union(*(each.variables() for each in ChooseTask(self.job).templates))
        for field in input_schema(results.plan):
            is_nested = pa.types.is_struct(getattr(field.type, "value_type", field.type))
            is_json = field.name == given and is_text(field.type) and not results.is_dropped(field.name)
            self._labelled += [field.name] if field.name in named and (is_nested or is_json) else []

    def _trusts_order(self, by_name: np.ndarray) -> bool:
        are_own = self.job.task.choices_column or any(each.variables() for each in ChooseTask(self.job).templates)
        return not (by_name >= 0).any() and bool(are_own or all(name.isdecimal() for name in self.class_names))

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
        row = samples[0]
        choices = tuple(row[f"{self.prefix}choices"] or self.job.task.choices)
        by_label = self._by_label(row, choices, samples) if self._labelled else set()
        return self.note(samples, None if self.has_failed(row) else self._chosen(row), choices, by_label)

    def _by_label(self, row: dict[str, Any], choices: Sequence[str], samples: Samples) -> set[int]:
        targets = {as_text(each).strip() for each in self.targets(samples)}
        for texts, labels in (labelled_choices(row[column]) for column in self._labelled):
            if labels and (named := [at for at, label in enumerate(labels) if label in targets]):
                # Templates may list the texts in another order, or write something around them.
                same = {at for at, choice in enumerate(choices) if choice in (str(texts[each]) for each in named)}
                return same or (set(named) if len(labels) == len(choices) else set())
        return set()


class LabelAccuracy(_Picking):
    def open(self, results: Results) -> None:
        super().open(results)
        self._labels = results.plan.model.labels or _chosen_labels(results)
        self._are_numbered = all(map(_NUMBERED_LABEL.fullmatch, self._labels))

    @property
    def numbers_its_labels(self) -> bool:
        return self._are_numbered

    def _trusts_order(self, by_name: np.ndarray) -> bool:
        return self._are_numbered or all(name.isdecimal() for name in self.class_names)

    def results(self) -> tuple[str, ...]:
        return ("label", "label_index")

    def answer(self, sample: dict[str, Any]) -> str:
        return sample[f"{self.prefix}label"]

    def term(self, samples: Samples) -> Term:
        return self.note(samples, samples[0][f"{self.prefix}label_index"], self._labels, set())


def _chosen_labels(results: Results) -> tuple[str, ...]:
    """The first release did not store a model's labels, so those among its rows' likeliest stand in."""
    column = f"{results.job.output.prefix}top"
    found = {each["index"]: each["label"] for (row,) in results.rows([column]) for each in row[column] or ()}
    return tuple(found.get(at, f"LABEL_{at}") for at in range(max(found, default=0) + 1))
