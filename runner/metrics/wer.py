"""The word error rate, counted by jiwer."""

import unicodedata
from dataclasses import replace
from typing import Any

import pyarrow as pa
import regex

from rowmill.backends.model.speech import english_normalizer
from rowmill.runner.metrics.base import FinishedTable, Grader, Samples, Term
from rowmill.runner.metrics.estimates import Terms
from rowmill.runner.metrics.matching import WORD
from rowmill.runner.metrics.targets import as_text
from rowmill.schemas.metrics import Metric

# An apostrophe inside a word stays.
_PUNCTUATION = regex.compile(r"(?!(?<=\w)'\w)[\p{P}\p{S}]")
# The weight of a row whose target has no words. The row counts, as its insertions must, and adds nothing to the words.
_NO_WORDS = 1e-30


class WordErrorRate(Grader):
    """All substitutions, deletions and insertions, over all words of the targets. A failed row has no words."""

    is_share, result_columns = False, ("text",)

    def __init__(self, metric: Metric, table: FinishedTable) -> None:
        super().__init__(metric, table)
        self._english = english_normalizer() if metric.normalize == "english" else str

    def answer(self, sample: dict[str, Any]) -> str:
        return "" if self.has_failed(sample) else self._normalized(self.cell(sample, "text") or "")

    def term(self, samples: Samples) -> Term:
        import jiwer

        if (target := self.target_cell(samples)) is None or target != target:
            return self.leave_out("no_target")
        if isinstance(target, list | dict | bytes):
            self.refuse(f"the target of row {self.cell(samples[0], 'row')} is no text. Name a column of transcripts")
        reference = self._normalized(as_text(target))
        counts = jiwer.process_words([reference] * len(samples), list(map(self.answer, samples)))
        errors = counts.substitutions + counts.deletions + counts.insertions
        return errors / len(samples), len(reference.split()) or _NO_WORDS

    def terms(self) -> Terms:
        return replace(super().terms(), is_rate=True)

    def grade_fields(self) -> dict[str, pa.DataType]:
        return super().grade_fields() | {f"{self.metric.label}_rate": pa.float64()}

    def grades(self, samples: Samples, position: int) -> list[tuple[Any, ...]]:
        return list(map(self._grade, samples))

    def _grade(self, sample: dict[str, Any]) -> tuple[str | None, bool | None, float | None]:
        """The answer, whether it is right, and its rate. For a target without words, that counts the insertions."""
        (errors, words), has_failed = self.term([sample]), self.has_failed(sample)
        answer = None if has_failed else self.answer(sample)
        return (answer, not (errors or has_failed), errors / max(1, words)) if words else (answer, None, None)

    def _normalized(self, text: str) -> str:
        if self.metric.normalize == "none":
            return " ".join(text.split())
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        if self.metric.normalize == "english":
            return " ".join(self._english(text).split())
        return " ".join(WORD.findall(_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).lower())))
