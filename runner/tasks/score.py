"""The `score` task."""

import math
import re
from typing import Any, ClassVar

import pyarrow as pa

from rowmill.backends.types.requests import ScoreRequest
from rowmill.backends.types.results import Scores
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.templates import Template
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer
from rowmill.runner.tasks.passages import Scoring, document, pairs
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.stored import digest


def scoring_work(scoring: Scoring, model: ModelView, cells: Cells, *also_deciding: Any) -> RowWork:
    key = digest(model.fingerprint, [(passage.tokens, passage.scored) for passage in scoring.passages], *also_deciding)
    return RowWork([Slot(key, scoring.cells | cells)], ScoreRequest(key, scoring.passages, scoring.conditions))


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
        self.fields = pa.schema(fields | ({"token_logprobs": pa.list_(pa.float32())} if job.sampling.logprobs else {}))

    def check(self, model: ModelView) -> None:
        if self._continuation:
            require_tokenizer("task.continuation", model)
        elif model.prompter.images:
            raise JobError(
                "task.continuation: a prompt with images cannot be scored itself. Give the text that follows it."
            )
        elif model.facts.family == "seq2seq":
            raise JobError("task.continuation: an encoder-decoder model scores an answer to the prompt. Give one.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        if self._continuation:
            continuation = self._continuation.render(values)
            return scoring_work(pairs(model, values, [continuation]), model, _size(continuation, continuation.strip()))
        scoring, text = document(model, values)
        return scoring_work(scoring, model, {} if text is None else _size(text, text))

    def cells(self, result: Scores, slot: Slot) -> Cells:
        logprobs = [logprob for window in result.token_logprobs for logprob in window]
        return {
            "logprob": math.fsum(logprobs),
            "scored_tokens": len(logprobs),
            "is_greedy": all(result.greedy),
            "token_logprobs": logprobs,
        }


def _size(text: str, words: str) -> Cells:
    # As in lm-evaluation-harness, white space at either end of a document counts as a word.
    return {"scored_words": len(re.split(r"\s+", words)), "scored_bytes": len(text.encode())}
