"""Graders that match generated text against the targets."""

import math
import string
from collections import Counter
from typing import Any

import pyarrow as pa
import regex

from rowmill.backends.model.thought_markers import split_thought
from rowmill.runner.inputs.columns import json_or_text
from rowmill.runner.metrics.base import FinishedTable, Grader, Samples, Term
from rowmill.runner.metrics.targets import Answer, as_text, marked_answer, number_of, same_value, truth_of
from rowmill.runner.prompts.messages import without_padding
from rowmill.schemas.errors import JobError
from rowmill.schemas.metrics import Metric
from rowmill.schemas.patterns import MAX_SECONDS, Pattern

_ARTICLES = ("a", "an", "the")
# A decimal point and a minus sign belong to their number.
_PUNCTUATION = regex.compile(rf"(?!(?<=\d)\.\d|(?<!\S)-\d)[\p{{P}}{regex.escape(string.punctuation)}]")
# In scripts that are written without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
# A column of float32 holds 0.1 as 0.10000000149.
_FLOAT_TOLERANCE = 2**-23


class ExactMatch(Grader):
    """The share of samples whose extracted answer equals a target. The base of all graders of generated text."""

    task, result_columns = "generate", ("text",)

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        sources = (metric.regex, metric.target_regex or metric.regex, metric.ignore)
        self._answer_pattern, self.target_pattern, self._ignored = (source and Pattern(source) for source in sources)

    def answer(self, sample: dict[str, Any]) -> str | None:
        if self.has_failed(sample) or (text := self.cell(sample, "text")) is None:
            return None
        # Some models think although their template does not say so. The thought is then still in the text.
        answer = split_thought(text).answer if self.job.sampling.reasoning == "auto" else text
        return self.extract(answer, self._answer_pattern)

    def term(self, samples: Samples) -> Term:
        try:
            return self.match(samples)
        except TimeoutError:
            raise JobError(
                f"metrics: a pattern of {self.metric.label} took over {MAX_SECONDS:g} seconds on row "
                f"{self.cell(samples[0], 'row')}. Avoid a repeat inside a repeat, as in (a+)+, and run the job "
                "again: no row is computed twice."
            ) from None

    def match(self, samples: Samples) -> Term:
        """The row's term. Raises TimeoutError if a pattern takes too long."""
        answers = list(map(self.answer, samples))
        if self.job.sampling.json_schema is not None and isinstance(cell := self.target_cell(samples), dict):
            # The whole object is the target. Replies that equal it become " ", which no stripped answer is.
            objects = (answer and without_padding(json_or_text(answer)) for answer in answers)
            equal = (same_value(without_padding(cell), value) for value in objects)
            return self.credit([" " if same else text for same, text in zip(equal, answers, strict=True)], {" "}), 1.0
        targets = self.targets(samples)
        targets += [name for name in map(self.class_name, targets) if name]
        targets += [] if self.target_pattern else [final for final in map(marked_answer, targets) if final is not None]
        texts = [(target, text) for target in targets if (text := self._text_of(target)) is not None]
        if not texts:
            return self.without_target(samples, bool(targets))
        values = [(value, text) for target, text in texts if (value := self._value_of(target, text)) is not None]
        answers = [answer and _canonical(answer, values) for answer in answers] if values else answers
        return self.credit(answers, {text for _, text in texts}), 1.0

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        """The row's score from 0 to 1, given its samples' answers and the right ones."""
        return sum(answer in right for answer in answers) / len(answers)

    def without_target(self, samples: Samples, is_unmatched: bool) -> Term:
        reason = "unmatched_target" if is_unmatched else "no_target"
        return (0.0, 1.0) if self.has_failed(samples[0]) else self.leave_out(reason)

    def extract(self, text: str, pattern: Any) -> str | None:
        matched = pattern.find(text, self.metric.match == "last") if pattern else text
        return matched and self._clean(matched)

    def _clean(self, answer: str) -> str:
        answer = self._ignored.remove_from(answer) if self._ignored else answer
        return answer.strip().casefold() if self.metric.ignore_case else answer.strip()

    def _text_of(self, target: Answer) -> str | None:
        """The text that a right answer has. None if `target_regex` does not match."""
        extracted = self.extract(text := as_text(target), self.target_pattern)
        is_usable = self.metric.target_regex or (isinstance(target, str) and extracted is not None)
        return extracted if is_usable else self._clean(text)

    def _value_of(self, target: Answer, text: str) -> Answer | None:
        """The target as a number or a boolean, which a reply may spell in other ways. None if it is mere text."""
        if self.metric.target_is == "text" or (isinstance(target, str) and not self.is_untyped):
            return None
        if isinstance(target, str):
            return truth_of(text) if text.casefold() in ("true", "false") else number_of(text)
        return target


def _canonical(answer: str, values: list[tuple[Answer, str]]) -> str:
    """One spelling for all answers of equal value, so that their votes add up. For a target's value, its text."""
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
    """The chance that k of a row's samples, drawn without replacement, include a right one."""

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        tries = min(self.metric.k or len(answers), len(answers))
        return 1 - math.comb(sum(answer not in right for answer in answers), tries) / math.comb(len(answers), tries)


class MajorityVote(ExactMatch):
    """The share of rows whose most common answer is right."""

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        return float((winner := _winner(answers)) is not None and winner in right)

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        amount, weight = self.term(samples)
        return [(_winner(list(map(self.answer, samples))), bool(amount) if weight else None)] * len(samples)


def _winner(answers: list[str | None]) -> str | None:
    """The most common answer, and in a tie the earliest. A sample without an answer has no vote."""
    votes = Counter(filter(None, answers)).most_common(1)
    return votes[0][0] if votes else None


class WordF1(ExactMatch):
    """The word F1 of SQuAD and MLQA, against the closest target. Case, punctuation and English articles are ignored."""

    verdict_type = pa.float64()

    def credit(self, answers: list[str | None], right: set[str | None]) -> float:
        targets = [_words(text or "") for text in right]
        replies = (_words(answer) for answer in answers if answer is not None)
        return math.fsum(max(_f1(reply, target) for target in targets) for reply in replies) / len(answers)


def _words(text: str) -> Counter[str]:
    words = WORD.findall(_PUNCTUATION.sub("", text.lower()))
    return Counter([word for word in words if word not in _ARTICLES] or words)  # A lone `A` is an answer.


def _f1(answer: Counter[str], target: Counter[str]) -> float:
    words = answer.total() + target.total()
    return 2 * (answer & target).total() / words if words else 1.0
