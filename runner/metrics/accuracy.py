"""Accuracy and macro F1 for `choose` and `classify`, which pick one of several options: a choice or a label.

A target can name an option in several formats, such as by its text or its index. Every format is tried on every row,
and the job stops if no format fits all rows, or if several do and disagree.
"""

import re
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.columns import is_text
from rowmill.runner.metrics.base import FinishedTable, Grader, Samples, Term
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.metrics.targets import Answer, as_text, number_of, truth_of
from rowmill.runner.tasks.choose import ChooseTask, labelled_choices
from rowmill.schemas.metrics import Metric

# Every format of targets: what a message calls it, and the setting that selects it.
_FORMATS = {
    "label": ("labels", "target_is: text"),
    "text": ("texts", "target_is: text"),
    "index 0": ("positions from 0", "first_index: 0"),
    "index 1": ("positions from 1", "first_index: 1"),
    "letter": ("letters", "target_is: letter"),
}
# In place of an option's index: the row has no target, or its target names no option.
_NONE, _UNKNOWN = -1, -2
_PLACEHOLDER_LABEL = re.compile(r"LABEL_\d+")
_MIN_ABBREVIATION = 3


class OptionGrader(Grader):
    """Compares the option that the model picked with the one that the target names."""

    # Whether the options are called LABEL_0, LABEL_1 and so on, and mean nothing but their index.
    has_placeholder_labels = False

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        # [rows, 1 + formats], flat: the index that was picked or -1, then the right index in every format.
        self._indexes = array("q")
        self._has_numbers = False
        # By format, the first target that names no option.
        self._misfits: dict[str, str] = {}

    def record(self, samples: Samples, picked: int | None, options: tuple[str, ...], by_label: set[int]) -> Term:
        """Store a row for `terms`, which alone can tell the format. `picked` is None if the row failed."""
        targets = self.targets(samples)
        numbers = [index for index in map(self._index_of, targets) if index is not None]
        self._has_numbers |= bool(numbers) and (self.is_untyped or not all(isinstance(t, str) for t in targets))
        texts = [self.class_name(target) or target for target in targets]
        bare = (text.strip(" ().") for text in texts if isinstance(text, str))
        named = {
            "label": by_label,
            "text": set().union(*(self._by_text(text, options) for text in texts)),
            "index 0": set(numbers),
            "index 1": {number - 1 for number in numbers},
            "letter": {ascii_uppercase.find(letter.upper()) for letter in bare if len(letter) == 1},
        }
        # Datasets mark an unlabelled row with -1.
        is_unlabelled = len(numbers) == len(targets) and max(numbers, default=-1) < 0
        self.reasons["no_target"] += is_unlabelled and not named["text"] and not by_label and picked is not None
        missing = _NONE if is_unlabelled or picked is None else _UNKNOWN
        self._indexes.append(-1 if picked is None else picked)
        for form, indexes in named.items():
            right = {index for index in indexes if 0 <= index < len(options)}
            self._indexes.append(picked if picked in right else min(right, default=missing))
            if self._indexes[-1] == _UNKNOWN:
                self._misfits.setdefault(form, f"{targets[0]!r:.60} of row {self.cell(samples[0], 'row')}")
        return 0.0, 0.0

    def _by_text(self, target: Answer, options: tuple[str, ...]) -> set[int]:
        indexes = _matching(target, options)
        if not indexes and (self.is_untyped or not isinstance(target, str)) and _as_integer(target) in (0, 1):
            return _matching(bool(_as_integer(target)), options)  # Tables often hold a boolean as a number.
        return indexes or (_abbreviated(target, options) if self.class_names and isinstance(target, str) else set())

    def _index_of(self, target: Answer) -> int | None:
        """A boolean counts as an index only if the job says so, or the labels are placeholders."""
        truth = truth_of(target) if isinstance(target, bool) or self.is_untyped else None
        if truth is not None and (self.metric.target_is == "index" or self.has_placeholder_labels):
            return int(truth)
        return _as_integer(target)

    def terms(self) -> Terms:
        rows = super().terms()
        picked, *columns = np.array(self._indexes).reshape(-1, 1 + len(_FORMATS)).T
        by_format = dict(zip(_FORMATS, columns, strict=True))
        right, failed = by_format[self._choose_format(by_format)], rows.failed
        self.reasons["unknown_target"] = int(((right < 0) & (failed == 0)).sum()) - self.reasons["no_target"]
        amounts = ((right == picked) & (right >= 0)).astype(float)
        self._accuracy = replace(rows, amounts=amounts, weights=((right >= 0) | (failed > 0)).astype(float))
        if self.metric.kind != "f1":
            return self._accuracy
        return replace(self._accuracy, weights=(right >= 0).astype(float), labels=np.stack([right, picked], axis=1))

    def _choose_format(self, right: dict[str, np.ndarray]) -> str:
        """The format that the job selects, or the only one that fits all rows. `right` has each format's indexes."""
        kind, first = self.metric.target_is, self.metric.first_index
        allowed = [form for form in right if kind in ("auto", form.split()[0]) or (kind, form) == ("text", "label")]
        if first != "auto" or self.class_names:
            allowed = [form for form in allowed if form != f"index {0 if first == 1 else 1}"]
        best = max(allowed, key=lambda form: (right[form] >= 0).sum())
        fitting = [form for form in allowed if form not in self._misfits]
        # A target that spells out an option is not also read as a position.
        if "label" in fitting:
            return "label"
        if self._has_numbers and f"index {first}" in fitting and not self.class_names:
            return f"index {first}"
        if "text" in fitting and (self.class_names or not self._has_numbers):
            return "text"
        if self.class_names and kind == "auto" and fitting == ["index 0"] and not self._trusts_order(right["text"]):
            self.refuse(
                f"its classes are called {', '.join(self.class_names)[:200]}, and the model's have other names. Set "
                "target_is: index if they have the same order, or else store the model's labels in a column"
            )
        if len({right[form].tobytes() for form in fitting}) > 1:
            ways = " and as ".join(_FORMATS[form][0] for form in fitting)
            settings = " or ".join(dict.fromkeys(_FORMATS[form][1] for form in fitting))
            self.refuse(f"it can be read as {ways}, which give different results. Set {settings}")
        elif not fitting and kind == "auto" and f"index {first}" != best:
            self.refuse(
                f"{self._misfits[best]} names no choice or label. Correct it, or leave such rows out by saying how "
                "targets are read, with target_is (text, index or letter) or first_index"
            )
        return fitting[0] if fitting else best

    def _trusts_order(self, by_text: np.ndarray) -> bool:
        """Whether a dataset's classes may be matched to the options by number, although their names differ."""
        return self.has_placeholder_labels or all(name.isdecimal() for name in self.class_names)

    def verdict(self, sample: dict[str, Any], position: int) -> bool | None:
        return bool(self._accuracy.amounts[position]) if self._accuracy.weights[position] else None


class ChoiceAccuracy(OptionGrader):
    """Grades `choose`."""

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        self.result_columns = ("choice_index", "choices", *["choice_logprobs"] * metric.length_normalize)
        column, templates = self.job.task.choices_column, ChooseTask(self.job).templates
        self._choice_columns = {column} if column else set().union(*(template.variables() for template in templates))
        # The columns whose choices may come with labels, as ARC's {text, label} do.
        self._labelled: list[str] = []
        for field in table.input_schema:
            is_nested = pa.types.is_struct(getattr(field.type, "value_type", field.type))
            is_json = field.name == column and is_text(field.type) and not table.is_dropped(field.name)
            self._labelled += [field.name] if field.name in self._choice_columns and (is_nested or is_json) else []

    def _trusts_order(self, by_text: np.ndarray) -> bool:
        return not (by_text >= 0).any() and (bool(self._choice_columns) or super()._trusts_order(by_text))

    def columns(self) -> set[str]:
        return super().columns() | set(self._labelled)

    def answer(self, sample: dict[str, Any]) -> str:
        return self.cell(sample, "choices")[self._picked(sample)]

    def _picked(self, sample: dict[str, Any]) -> int:
        if not self.metric.length_normalize:
            return self.cell(sample, "choice_index")
        pairs = zip(self.cell(sample, "choice_logprobs"), self.cell(sample, "choices"), strict=True)
        scores = [logprob / len(choice) for logprob, choice in pairs]
        return scores.index(max(scores))

    def term(self, samples: Samples) -> Term:
        choices = tuple(self.cell(samples[0], "choices") or self.job.task.choices)
        by_label = self._by_label(samples, choices) if self._labelled else set()
        return self.record(
            samples, None if self.has_failed(samples[0]) else self._picked(samples[0]), choices, by_label
        )

    def _by_label(self, samples: Samples, choices: Sequence[str]) -> set[int]:
        targets = {as_text(target).strip() for target in self.targets(samples)}
        for texts, labels in (labelled_choices(samples[0][column]) for column in self._labelled):
            if labels and (named := [at for at, label in enumerate(labels) if label in targets]):
                # Templates may list the texts in another order, or write something around them.
                same = {at for at, choice in enumerate(choices) if choice in (str(texts[index]) for index in named)}
                return same or (set(named) if len(labels) == len(choices) else set())
        return set()


class LabelAccuracy(OptionGrader):
    """Grades `classify`."""

    result_columns = ("label", "label_index")

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        self._labels = table.labels
        self.has_placeholder_labels = all(map(_PLACEHOLDER_LABEL.fullmatch, self._labels))

    def answer(self, sample: dict[str, Any]) -> str:
        return self.cell(sample, "label")

    def term(self, samples: Samples) -> Term:
        return self.record(samples, self.cell(samples[0], "label_index"), self._labels, set())


def _spellings(answer: Answer) -> list[tuple[str, Any]]:
    """The forms in which an answer can equal an option, the strictest first."""
    text = None if isinstance(answer, bool) else as_text(answer).strip()
    forms = {"text": text, "folded": text and text.casefold(), "number": number_of(answer), "truth": truth_of(answer)}
    return [(form, value) for form, value in forms.items() if value is not None]


@lru_cache(256)
def _indexes_by_spelling(options: tuple[str, ...]) -> dict[tuple[str, Any], set[int]]:
    indexes: dict[tuple[str, Any], set[int]] = {}
    for index, option in enumerate(options):
        for spelling in _spellings(option):
            indexes.setdefault(spelling, set()).add(index)
    return indexes


def _matching(answer: Answer, options: tuple[str, ...]) -> set[int]:
    indexes = _indexes_by_spelling(options)
    return next((indexes[spelling] for spelling in _spellings(answer) if spelling in indexes), set())


def _abbreviated(name: str, options: tuple[str, ...]) -> set[int]:
    """The only option that a class's name is short or long for, as `neg` is for NEGATIVE."""
    pairs = (sorted((name.casefold(), option.strip().casefold()), key=len) for option in options)
    fits = {at for at, (short, long) in enumerate(pairs) if len(short) >= _MIN_ABBREVIATION and long.startswith(short)}
    return fits if len(fits) == 1 else set()


def _as_integer(answer: Answer) -> int | None:
    number = number_of(answer)
    return int(number) if number is not None and abs(number) < 2**62 and number == int(number) else None
