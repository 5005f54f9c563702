"""The output processor for embedding with a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch, SequenceUpdate, StepUpdates, TokenSpan
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Encoding, Failure, Result
from rowmill.backends.types.sequence import Sequence, SequenceTable


@dataclass(frozen=True)
class _TextStates:
    key: str
    states: list[np.ndarray] = field(default_factory=list)


class EmbeddingProcessor:
    """Gathers a text's hidden states over its steps, and pools them."""

    def __init__(self, pool: Callable[[np.ndarray], np.ndarray], last_only: bool) -> None:
        """`last_only` says that `pool` reads only the last state, so that rows can share their prefixes."""
        self._pool, self._last_only = pool, last_only

    def start(self, table: SequenceTable, group: int, request: EncodeRequest) -> list[Sequence]:
        length = len(request.prompt)
        first = length - 1 if self._last_only else 0
        return [table.add(group, request.prompt, length, length, work=_TextStates(request.key), num_consumed=first)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(sequence.work.key, error, retryable)]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        spans, states = batch.with_outputs, outputs.states()
        for sequence, _, stop, _ in spans:
            sequence.num_consumed, sequence.blocked = stop, stop == sequence.length
        return partial(self._collect, spans, states)

    def _collect(self, spans: list[TokenSpan], states: Pending[np.ndarray]) -> StepUpdates:
        updates = []
        for span, span_states in zip(
            spans, np.split(states(), np.cumsum([span.num_outputs for span in spans])[:-1]), strict=True
        ):
            work = span.sequence.work
            work.states.append(span_states)
            if span.sequence.blocked:
                vector = self._pool(np.concatenate(work.states))
                result = Encoding(work.key, vector.tolist()) if np.isfinite(vector).all() else None
                updates.append(SequenceUpdate(span.sequence, [result or Failure(work.key, NOT_A_NUMBER)], []))
        return StepUpdates(updates)
