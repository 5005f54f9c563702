"""Graders that hold generated text against the right answers."""

import math
import re
import string
from collections import Counter
from typing import Any

import pyarrow as pa

from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.output.results import Samples
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.patterns import MOST_SECONDS, Pattern

_ARTICLE, _NO_PUNCTUATION = re.compile(r"\b(a|an|the)\b"), str.maketrans("", "", string.punctuation)


class ExactMatch(Grader):
    tasks = ("generate",)

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        patterns = (metric.regex, metric.target_regex or metric.regex, metric.ignore)
        self._answer, self._target, self._ignored = (Pattern(each) if each else None for each in patterns)

    def results(self) -> tuple[str, ...]:
        return ("text",)

    def answer(self, sample: dict[str, Any]) -> str | None:
        return self._extract(sample[f"{self.prefix}text"], self._answer)

    def term(self, samples: Samples) -> Term:
        try:
            return self._term(samples)
        except TimeoutError:
            raise JobError(
                f"metrics: a pattern of {self.metric.label} took over {MOST_SECONDS:g} seconds on row "
                f"{samples[0][f'{self.prefix}row']}. Avoid a repeat inside a repeat, as in (a+)+, and run the job "
                "again: no row is computed twice."
            ) from None

    def _term(self, samples: Samples) -> Term:
        texts = [str(target) for target in self.targets(samples)]
        found = (self._extract(text, self._target) for text in texts)
        if not self.metric.target_regex:
            found = (self._clean(text) if part is None else part for part, text in zip(found, texts, strict=True))
        if not (right := set(found) - {None}):
            reason = "unmatched_target" if texts else "no_target"
            return (0.0, 1.0) if self.has_failed(samples[0]) else self.leave_out(reason)
        written = [None if self.has_failed(sample) else sample[f"{self.prefix}text"] for sample in samples]
        return self.credit([self._extract(text, self._answer) for text in written], right), 1.0

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        return sum(answer in right for answer in answers) / len(answers)

    def _extract(self, text: str | None, pattern: Pattern | None) -> str | None:
        found = pattern.find(text, self.metric.match == "last") if pattern and text is not None else text
        return found and self._clean(found)

    def _clean(self, answer: str) -> str:
        answer = self._ignored.remove_from(answer) if self._ignored else answer
        return answer.strip().casefold() if self.metric.ignore_case else answer.strip()


class PassAtK(ExactMatch):
    def unfit(self) -> str | None:
        if (self.metric.k or 1) > self.job.sampling.n:
            return f"k is {self.metric.k}, and sampling.n only {self.job.sampling.n}. Raise sampling.n."
        return super().unfit()

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        """The chance that k of the samples, drawn without replacement, include a right one."""
        tries = min(self.metric.k or len(answers), len(answers))
        return 1 - math.comb(sum(answer not in right for answer in answers), tries) / math.comb(len(answers), tries)


class MajorityVote(ExactMatch):
    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        return float((winner := _winner(answers)) is not None and winner in right)

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        winner, (amount, weight) = _winner([own for own, _ in super().grades(samples, position)]), self.term(samples)
        return [(winner, bool(amount) if weight else None)] * len(samples)


def _winner(answers: list[str | None]) -> str | None:
    """Of equally common answers, the earliest. A sample without an answer has no vote."""
    votes = Counter(answer for answer in answers if answer).most_common(1)
    return votes[0][0] if votes else None


class WordF1(ExactMatch):
    """SQuAD's: against the closest target, without letter case, punctuation and English articles."""

    verdict_type = pa.float64()

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        targets = [_words(each or "") for each in right]
        given = (_words(answer) for answer in answers if answer is not None)
        return math.fsum(max(_overlap(own, target) for target in targets) for own in given) / len(answers)


def _words(text: str) -> Counter[str]:
    return Counter(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _overlap(answer: Counter[str], target: Counter[str]) -> float:
    words = answer.total() + target.total()
    return 2 * (answer & target).total() / words if words else 1.0
