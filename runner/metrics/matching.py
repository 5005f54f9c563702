"""Graders that hold generated text against the right answers."""

import math
import string
from collections import Counter
from typing import Any

import pyarrow as pa
import regex

from rowmill.backends.model.thought_markers import split_thought
from rowmill.runner.inputs.columns import json_or_text
from rowmill.runner.metrics.base import Grader, Term
from rowmill.runner.metrics.targets import Answer, as_text, marked_answer, number_of, same_value, truth_of
from rowmill.runner.output.results import Samples
from rowmill.runner.prompts.messages import without_padding
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.patterns import MAX_SECONDS, Pattern

_ARTICLES = ("a", "an", "the")
# A decimal point and a minus sign belong to their number.
_PUNCTUATION = regex.compile(rf"(?!(?<=\d)\.\d|(?<!\S)-\d)[\p{{P}}{regex.escape(string.punctuation)}]")
# In scripts that are written without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
# A column of float32 holds 0.1 as 0.10000000149.
_FLOAT_TOLERANCE = 2**-23


class TextGrader(Grader):
    """Extracts answers from generated text and from targets."""

    tasks = ("generate",)

    def __init__(self, metric: Metric, job: Job) -> None:
        super().__init__(metric, job)
        patterns = (metric.regex, metric.target_regex or metric.regex, metric.ignore)
        self._answer_pattern, self.target_pattern, self._ignored = (each and Pattern(each) for each in patterns)

    def results(self) -> tuple[str, ...]:
        return ("text",)

    def answer(self, sample: dict[str, Any]) -> str | None:
        if self.has_failed(sample) or (text := sample[f"{self.prefix}text"]) is None:
            return None
        # Some models think though their template does not say so. The thought then has no column of its own.
        answer = split_thought(text).answer if self.job.sampling.reasoning == "auto" else text
        return self.extract(answer, self._answer_pattern)

    def term(self, samples: Samples) -> Term:
        try:
            return self.matched(samples)
        except TimeoutError:
            raise JobError(
                f"metrics: a pattern of {self.metric.label} took over {MAX_SECONDS:g} seconds on row "
                f"{samples[0][f'{self.prefix}row']}. Avoid a repeat inside a repeat, as in (a+)+, and run the job "
                "again: no row is computed twice."
            ) from None

    def matched(self, samples: Samples) -> Term:
        raise NotImplementedError

    def without_target(self, samples: Samples, is_unmatched: bool) -> Term:
        reason = "unmatched_target" if is_unmatched else "no_target"
        return (0.0, 1.0) if self.has_failed(samples[0]) else self.leave_out(reason)

    def extract(self, text: str, pattern: Any) -> str | None:
        found = pattern.find(text, self.metric.match == "last") if pattern else text
        return found and self.clean(found)

    def clean(self, answer: str) -> str:
        answer = self._ignored.remove_from(answer) if self._ignored else answer
        return answer.strip().casefold() if self.metric.ignore_case else answer.strip()


class ExactMatch(TextGrader):
    def matched(self, samples: Samples) -> Term:
        answers = list(map(self.answer, samples))
        if self.job.sampling.json_schema is not None and isinstance(cell := self.target_cell(samples), dict):
            # An object is what such a reply is, and holds no answers.
            objects = (each and without_padding(json_or_text(each)) for each in answers)
            same = (same_value(without_padding(cell), value) for value in objects)
            return self.credit([" " if own else each for own, each in zip(same, answers, strict=True)], {" "}), 1.0
        targets = self.targets(samples)
        targets += [name for name in map(self.class_name, targets) if name]
        targets += [] if self.target_pattern else [each for each in map(marked_answer, targets) if each is not None]
        written = [(target, text) for target in targets if (text := self._written(target)) is not None]
        if not written:
            return self.without_target(samples, bool(targets))
        values = [(value, text) for target, text in written if (value := self._value_of(target, text)) is not None]
        answers = [each and _by_value(each, values) for each in answers] if values else answers
        return self.credit(answers, {text for _, text in written}), 1.0

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        return sum(answer in right for answer in answers) / len(answers)

    def _written(self, target: Answer) -> str | None:
        """The text of a right answer. None if `target_regex` finds none."""
        found = self.extract(text := as_text(target), self.target_pattern)
        if isinstance(target, str) or self.metric.target_regex:
            return self.clean(text) if found is None and not self.metric.target_regex else found
        return self.clean(text)

    def _value_of(self, target: Answer, text: str) -> Answer | None:
        """The number or boolean that other texts may spell too."""
        if self.metric.target_is == "text" or (isinstance(target, str) and not self.is_untyped):
            return None
        if isinstance(target, str):
            return truth_of(text) if text.casefold() in ("true", "false") else number_of(text)
        return target


def _by_value(answer: str, values: list[tuple[Answer, str]]) -> str:
    """The text of the target that the answer equals. Other equal answers get one text too, so their votes add up."""
    number, truth = number_of(answer), truth_of(answer)
    for value, text in values:
        if isinstance(value, bool):
            if truth is not None:
                return text if truth == value else str(truth)
        elif number is not None and (
            math.isclose(number, value, rel_tol=_FLOAT_TOLERANCE) if isinstance(value, float) else number == value
        ):
            return text
    return answer if number is None or any(answer == text for _, text in values) else f"{number.normalize():f}"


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
    """SQuAD's and MLQA's: against the closest target, without letter case, punctuation and English articles."""

    verdict_type = pa.float64()

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        targets = [_words(each or "") for each in right]
        given = (_words(answer) for answer in answers if answer is not None)
        return math.fsum(max(_overlap(own, target) for target in targets) for own in given) / len(answers)


def _words(text: str) -> Counter[str]:
    """A lone `A` is an answer, and no article."""
    words = _WORD.findall(_PUNCTUATION.sub("", text.lower()))
    return Counter([word for word in words if word not in _ARTICLES] or words)


def _overlap(answer: Counter[str], target: Counter[str]) -> float:
    words = answer.total() + target.total()
    return 2 * (answer & target).total() / words if words else 1.0
