"""One grader per `kind` of metric: the results of an input row to its terms."""

import math
import re
from array import array
from collections import Counter
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np

from rowmill.runner.inputs.columns import nested
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.output.results import Samples
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric

# (amount, weight)
Term = tuple[float, float]
_LEFT_OUT: Term = (0.0, 0.0)


class Grader:
    tasks: ClassVar[tuple[str, ...]] = ()  # Empty: any.
    exponential: ClassVar[bool] = False

    def __init__(self, metric: Metric, job: Job) -> None:
        self.metric, self.job, self.prefix = metric, job, job.output.prefix
        self._entries = array("d")

    def unfit(self) -> str | None:
        """Why this job cannot have the metric."""
        if self.tasks and self.job.task.kind not in self.tasks:
            return f"{self.metric.kind} needs task.kind {' or '.join(self.tasks)}. Choose another metric."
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

    def targets(self, samples: Samples) -> list[Any]:
        """The row's right answers."""
        target = samples[0][self.metric.target or ""]
        # CSV can only hold a list as JSON text, but the answer may as well be that very text.
        listed = nested(target)
        found = [*listed, *([target] if isinstance(target, str) else [])] if isinstance(listed, list) else [target]
        whole = [int(each) if isinstance(each, float) and each.is_integer() else each for each in found]
        return [each for each in whole if each not in (None, "")]


class ExactMatch(Grader):
    tasks = ("generate",)

    def results(self) -> tuple[str, ...]:
        return ("text",)

    def term(self, samples: Samples) -> Term:
        metric = self.metric
        texts = [str(target) for target in self.targets(samples)]
        found = (self._extract(text, metric.target_regex or metric.regex) for text in texts)
        if not metric.target_regex:
            found = (self._clean(text) if part is None else part for part, text in zip(found, texts, strict=True))
        if not (right := set(found) - {None}):
            return (0.0, 1.0) if self.has_failed(samples[0]) else _LEFT_OUT
        written = [None if self.has_failed(sample) else sample[f"{self.prefix}text"] for sample in samples]
        return self.credit([self._extract(text, metric.regex) for text in written], right), 1.0

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        return sum(answer in right for answer in answers) / len(answers)

    def _extract(self, text: str | None, pattern: str | None) -> str | None:
        if text is None or pattern is None:
            return text and self._clean(text)
        if not (matches := list(re.finditer(pattern, text))):
            return None
        match = matches[0 if self.metric.match == "first" else -1]
        return self._clean(next((group for group in match.groups() if group is not None), match[0]))

    def _clean(self, answer: str) -> str:
        answer = re.sub(self.metric.ignore, "", answer) if self.metric.ignore else answer
        return answer.strip().casefold() if self.metric.ignore_case else answer.strip()


class PassAtK(ExactMatch):
    def unfit(self) -> str | None:
        if (self.metric.k or 1) > self.job.sampling.n:
            return f"k is {self.metric.k}, and sampling.n only {self.job.sampling.n}. Raise sampling.n."
        return super().unfit()

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        """The chance that k of the samples, drawn without replacement, include a right one."""
        tries = self.metric.k or len(answers)
        return 1 - math.comb(sum(answer not in right for answer in answers), tries) / math.comb(len(answers), tries)


class MajorityVote(ExactMatch):
    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        """Of equally common answers, the earliest wins. A sample without an answer has no vote."""
        votes = Counter(answer for answer in answers if answer).most_common(1)
        return float(bool(votes) and votes[0][0] in right)


class GreedyAccuracy(Grader):
    def unfit(self) -> str | None:
        return "with task.kind score, the continuation is the target. Remove `target`." if self.metric.target else None

    def results(self) -> tuple[str, ...]:
        return ("is_greedy",)

    def term(self, samples: Samples) -> Term:
        return float(bool(samples[0][f"{self.prefix}is_greedy"])), 1.0


class ChoiceAccuracy(Grader):
    """An integer is an index and a string a text. Every cell of a CSV file is a string, so a column in which all
    are indexes and some are no choice's text is read as indexes."""

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        self._as_indexes = array("d")
        self._all_texts = self._all_indexes = True

    def results(self) -> tuple[str, ...]:
        return ("choice_index", "choices")

    def term(self, samples: Samples) -> Term:
        if self.has_failed(samples[0]):
            self._as_indexes.extend((0.0, 1.0))
            return 0.0, 1.0
        (chosen, choices), targets = (samples[0][self.prefix + name] for name in self.results()), self.targets(samples)
        numbers = {int(each) for each in targets if str(each).strip().isdecimal() or isinstance(each, bool)}
        indexes = numbers & set(range(len(choices)))
        texts = {each.strip() for each in targets if isinstance(each, str)}
        right = {index for index, choice in enumerate(choices) if choice.strip() in texts} if texts else indexes
        self._all_texts &= bool(right) or not targets
        self._all_indexes &= bool(indexes) or not targets
        self._as_indexes.extend((chosen in indexes, bool(indexes)))
        return float(chosen in right), float(bool(right))

    def terms(self) -> Terms:
        found = super().terms()
        if self._all_texts or not self._all_indexes:
            return found
        amounts, weights = np.array(self._as_indexes).reshape(-1, 2).T
        return Terms(amounts, weights, found.failed)


class LabelAccuracy(Grader):
    """An integer is an index and a string a label, in any letter case. Digits are an index unless labels are digits."""

    def results(self) -> tuple[str, ...]:
        return ("label", "label_index")

    def term(self, samples: Samples) -> Term:
        if self.has_failed(samples[0]):
            return 0.0, 1.0
        label, index = (samples[0][self.prefix + name] for name in self.results())

        def names_it(target: Any) -> bool:
            if not isinstance(target, str):
                return target == index
            return target.strip().casefold() in (label.casefold(), None if label.isdecimal() else str(index))

        return (float(any(map(names_it, targets))), 1.0) if (targets := self.targets(samples)) else _LEFT_OUT


class Perplexity(Grader):
    tasks = ("score",)
    exponential = True

    def results(self) -> tuple[str, ...]:
        return ("logprob",) if self.metric.per == "row" else ("logprob", f"scored_{self.metric.per}s")

    def term(self, samples: Samples) -> Term:
        weight = samples[0].get(f"{self.prefix}scored_{self.metric.per}s", 1)
        return (
            _LEFT_OUT if self.has_failed(samples[0]) or not weight else (-samples[0][f"{self.prefix}logprob"], weight)
        )


class Mean(Grader):
    def term(self, samples: Samples) -> Term:
        cells = (sample[self.metric.column or ""] for sample in samples if not self.has_failed(sample))
        numbers = [number for cell in cells if math.isfinite(number := _as_number(cell))]
        return math.fsum(numbers), len(numbers)


def _as_number(cell: Any) -> float:
    try:
        return float(cell) if isinstance(cell, int | float | str | Decimal) else math.nan
    except ValueError:
        return math.nan


class _NoTarget(Grader):
    def unfit(self) -> str | None:
        return "accuracy needs `target`. Name the column with the right answers."


def _accuracy(metric: Metric, job: Job) -> Grader:
    if job.task.kind == "score":
        return GreedyAccuracy(metric, job)
    by_task: dict[str, type[Grader]] = {"choose": ChoiceAccuracy, "classify": LabelAccuracy}
    return (by_task.get(job.task.kind, ExactMatch) if metric.target else _NoTarget)(metric, job)


GRADERS: dict[str, Any] = {
    "accuracy": _accuracy,
    "exact_match": ExactMatch,
    "pass_at_k": PassAtK,
    "majority_vote": MajorityVote,
    "perplexity": Perplexity,
    "mean": Mean,
}
