"""The `score` task, and the columns of `sampling.top_logprobs`, which `generate` has too."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.types.results import Scores
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer
from rowmill.runner.tasks.passages import score_continuations, score_document, score_tokens
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job

TOP_FIELDS = {"top_token_ids": pa.list_(pa.list_(pa.int32())), "top_logprobs": pa.list_(pa.list_(pa.float32()))}


class ScoreTask(Task):
    """Gives the log-probability of a continuation after the prompt, or without one, of the prompt itself."""

    headline = ("logprob", "scored_tokens", "is_greedy")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.task.continuation:
            self.templates = [Template("task.continuation", job.task.continuation, job.params)]
        self._column, self._top = job.task.continuation_tokens_column, job.sampling.top_logprobs
        self._lists_tokens = bool(job.sampling.logprobs or self._top)
        fields = {
            "logprob": pa.float64(),
            "scored_tokens": pa.int32(),
            "is_greedy": pa.bool_(),
            "scored_words": pa.int32(),
            "scored_bytes": pa.int64(),
        }
        fields |= {"token_logprobs": pa.list_(pa.float32())} if job.sampling.logprobs else {}
        if self._lists_tokens:
            fields["token_ids"] = pa.list_(pa.int32())
        self.fields = pa.schema(fields | (TOP_FIELDS if self._top else {}))

    def input_columns(self, schema: pa.Schema) -> set[str]:
        if self._column:
            require_column("task.continuation_tokens_column", self._column, schema)
        return {self._column} if self._column else super().input_columns(schema)

    def check(self, model: ModelView) -> None:
        if reason := top_logprobs_error(self._top, model):
            raise JobError(f"sampling.{reason}")
        if self.templates:
            require_tokenizer("task.continuation", model)
        elif model.prompter.images and not self._column:
            raise JobError("task.continuation: a prompt with images cannot be scored itself. Give the text after it.")
        elif model.facts.family == "seq2seq" and not self._column:
            raise JobError("task.continuation: an encoder-decoder model scores an answer to the prompt. Give one.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        if self._column:
            tokens, tokenizer = self._read_tokens(values[self._column], model), model.tokenizer
            scoring = score_tokens(model, values, tokens)
            text = tokenizer.decode(tokenizer.visible(tokens)) if tokenizer else None
        elif self.templates:
            scoring = score_continuations(model, values, [text := self.templates[0].render(values)])
        else:
            scoring, text = score_document(model, values)
        cells: Cells = {}
        if text is not None:
            # As in lm-evaluation-harness, white space at either end of a document counts as a word.
            words = re.split(r"\s+", text.strip() if self._column or self.templates else text)
            cells = {"scored_words": len(words), "scored_bytes": len(text.encode())}
        if self._lists_tokens:
            cells["token_ids"] = [token for passage in scoring.passages for token in passage.tokens[-passage.scored :]]
        return scoring.work(model, cells, top_logprobs=self._top)

    def _read_tokens(self, cell: Any, model: ModelView) -> list[int]:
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
        totals = {"logprob": math.fsum(logprobs), "scored_tokens": len(logprobs), "is_greedy": all(result.greedy)}
        return totals | {"token_logprobs": logprobs} | top_cells(result.top)


def top_logprobs_error(count: int, model: ModelView) -> str | None:
    vocabulary = model.facts.vocabulary
    return f"top_logprobs: the model has only {vocabulary} tokens. Lower it." if count > vocabulary > 0 else None


def top_cells(top: np.ndarray | None) -> Cells:
    """The cells of `TOP_FIELDS`, as Arrow scalars: Python's numbers would take eight times the memory."""
    if top is None:
        return {}
    offsets = np.arange(len(top) + 1, dtype=np.int32) * top.shape[1]
    steps = (pa.ListArray.from_arrays(offsets, top[field].ravel()) for field in ("token", "logprob"))
    return dict(zip(TOP_FIELDS, (pa.ListArray.from_arrays([0, len(top)], lists)[0] for lists in steps), strict=True))
