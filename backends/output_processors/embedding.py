"""The head that embeds with a decoder: gathers a text's states over its steps, and pools them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch, TokenSpan
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.protocols import Collected, SequenceUpdate
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Encoding, Failure, Result
from rowmill.backends.types.sequence import Sequence, SequenceTable


@dataclass(frozen=True)
class _Work:
    key: str
    states: list[np.ndarray] = field(default_factory=list)


class EmbeddingProcessor:
    def __init__(self, pool: Callable[[np.ndarray], np.ndarray], last_only: bool) -> None:
        """With `last_only`, `pool` reads no other state, so rows can share their prefixes."""
        self._pool, self._last_only = pool, last_only

    def start(self, table: SequenceTable, group: int, request: EncodeRequest) -> list[Sequence]:
        length = len(request.prompt)
        first = length - 1 if self._last_only else 0
        return [table.add(group, request.prompt, length, length, work=_Work(request.key), consumed=first)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(sequence.work.key, error, retryable)]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[Collected]:
        spans, states = batch.with_outputs, outputs.states()
        for sequence, _, stop, _ in spans:
            sequence.consumed, sequence.blocked = stop, stop == sequence.length
        return partial(self._collect, spans, states)

    def _collect(self, spans: list[TokenSpan], states: Pending[np.ndarray]) -> Collected:
        outcomes = []
        for span, own in zip(spans, np.split(states(), np.cumsum([span.outputs for span in spans])[:-1]), strict=True):
            work = span.sequence.work
            work.states.append(own)
            if span.sequence.blocked:
                vector = self._pool(np.concatenate(work.states))
                result = Encoding(work.key, vector.tolist()) if np.isfinite(vector).all() else None
                outcomes.append(SequenceUpdate(span.sequence, [result or Failure(work.key, NOT_A_NUMBER)], []))
        return Collected(outcomes)
