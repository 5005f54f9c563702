"""The `score` task."""

import math
import re
from typing import Any, ClassVar

import pyarrow as pa

from rowmill.backends.types.requests import ScoreRequest
from rowmill.backends.types.results import Scores
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks import alternatives
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer
from rowmill.runner.tasks.passages import Scoring, document, given_tokens, pairs
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job


def scoring_work(scoring: Scoring, model: ModelView, cells: Cells, *also_deciding: Any, top: int = 0) -> RowWork:
    key = digest(model.fingerprint, [(passage.tokens, passage.scored) for passage in scoring.passages], *also_deciding)
    return RowWork([Slot(key, scoring.cells | cells)], ScoreRequest(key, scoring.passages, scoring.conditions, top))


class ScoreTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("logprob", "scored_tokens", "is_greedy")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        source = job.task.continuation
        self._continuation = Template("task.continuation", source, job.params) if source else None
        self.templates = [self._continuation] if self._continuation else []
        fields = {
            "logprob": pa.float64(),
            "scored_tokens": pa.int32(),
            "is_greedy": pa.bool_(),
            "scored_words": pa.int32(),
            "scored_bytes": pa.int64(),
        }
        self._column, self._top = job.task.continuation_tokens_column, job.sampling.top_logprobs
        fields |= {"token_logprobs": pa.list_(pa.float32())} if job.sampling.logprobs else {}
        self._lists_tokens = bool(job.sampling.logprobs or self._top)
        if self._lists_tokens:
            fields["token_ids"], self.added_columns = pa.list_(pa.int32()), ("token_ids",)
        self.fields = pa.schema(fields | (alternatives.FIELDS if self._top else {}))

    def input_columns(self, schema: pa.Schema) -> set[str]:
        if self._column:
            require_column("task.continuation_tokens_column", self._column, schema)
            return {self._column}
        return super().input_columns(schema)

    def check(self, model: ModelView) -> None:
        if problem := alternatives.too_many(self._top, model):
            raise JobError(f"sampling.{problem}")
        if self._column:
            return
        if self._continuation:
            require_tokenizer("task.continuation", model)
        elif model.prompter.images:
            raise JobError(
                "task.continuation: a prompt with images cannot be scored itself. Give the text that follows it."
            )
        elif model.facts.family == "seq2seq":
            raise JobError("task.continuation: an encoder-decoder model scores an answer to the prompt. Give one.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        if self._column:
            tokens, tokenizer = self._given_tokens(values[self._column], model), model.tokenizer
            scoring = given_tokens(model, values, tokens)
            text = tokenizer.decode(tokenizer.visible(tokens)) if tokenizer else None
            cells = {} if text is None else _size(text, text.strip())
        elif self._continuation:
            text = self._continuation.render(values)
            scoring, cells = pairs(model, values, [text]), _size(text, text.strip())
        else:
            scoring, text = document(model, values)
            cells = {} if text is None else _size(text, text)
        if self._lists_tokens:
            cells["token_ids"] = [token for each in scoring.passages for token in each.tokens[-each.scored :]]
        return scoring_work(scoring, model, cells, top=self._top)

    def _given_tokens(self, cell: Any, model: ModelView) -> list[int]:
        tokens, vocabulary = nested(cell), model.facts.vocabulary
        if tokens is None:
            raise RowError("null_value", f"{self._column} is null.")
        if not (isinstance(tokens, list) and all(type(token) is int and 0 <= token < vocabulary for token in tokens)):
            raise RowError("bad_value", f"{self._column} is not a list of ids below the vocabulary's {vocabulary}.")
        if not tokens:
            raise RowError("empty_continuation", f"{self._column} has no tokens.")
        return tokens

    def cells(self, result: Scores, slot: Slot) -> Cells:
        logprobs = [logprob for window in result.token_logprobs for logprob in window]
        return {
            "logprob": math.fsum(logprobs),
            "scored_tokens": len(logprobs),
            "is_greedy": all(result.greedy),
            "token_logprobs": logprobs,
            **alternatives.alternative_cells(result.top),
        }


def _size(text: str, words: str) -> Cells:
    # As in lm-evaluation-harness, white space at either end of a document counts as a word.
    return {"scored_words": len(re.split(r"\s+", words)), "scored_bytes": len(text.encode())}
