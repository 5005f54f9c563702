"""Samples and scores on the host: for the CPU kernels, and for every model whose logits come as NumPy arrays."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from rowmill.backends.kernels.cpu.sampler import draw_tokens, score_tokens
from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.outputs import DrawSettings, Pending, SampledTokens, SamplingBatch, ScoredTokens, chunks_of

# Logits are as wide as the vocabulary, so only this many rows of them exist at a time.
LOGIT_ROWS = 128


class HostOutputs:
    """`Outputs` whose logits are computed on demand, a chunk of rows at a time, and sampled on the host."""

    def __init__(self, states: Any, logits: Callable[[Any], np.ndarray]) -> None:
        """`logits` turns a slice of `states` into float32 [rows, vocabulary]."""
        self._states, self._logits = states, logits

    def logits(self, rows: slice) -> np.ndarray:
        return self._logits(self._states[rows])

    def draw(self, sampling: SamplingBatch) -> Pending[SampledTokens]:
        results = [
            draw_tokens(logits, first, sampling[entries]) for logits, first, entries in self._chunks(sampling.outputs)
        ]
        return lambda: SampledTokens(*_joined(results))

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[ScoredTokens]:
        results = [
            score_tokens(logits, outputs[entries] - at, tokens[entries], top)
            for logits, at, entries in self._chunks(outputs)
        ]
        return lambda: ScoredTokens(*_joined(results))

    def states(self) -> Pending[np.ndarray]:
        states = self._states
        return lambda: states if isinstance(states, np.ndarray) else states.float().cpu().numpy()

    def _chunks(self, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, int, slice]]:
        return ((self.logits(rows), rows.start, entries) for rows, entries in chunks_of(outputs, LOGIT_ROWS))


def _joined(chunks: list[Any]) -> list[Any]:
    return [None if parts[0] is None else np.concatenate(parts) for parts in zip(*chunks, strict=True)]


class LogitModel(Protocol):
    """A model that computes logits but cannot sample."""

    def forward(self, batch: ScheduledBatch) -> Any:
        """One state for each output of each span, in order, left on the device."""

    def logits(self, states: Any) -> np.ndarray:
        """A slice of those states as float32 [rows, vocabulary] on the host."""


class HostSamplingRunner:
    """A `ModelRunner` that adds host-side sampling to a `LogitModel`."""

    def __init__(self, model: LogitModel) -> None:
        self._model = model

    def forward(self, batch: ScheduledBatch) -> HostOutputs:
        return HostOutputs(self._model.forward(batch), self._model.logits)


def compile_sampler(task: str, samples: bool) -> None:
    """Compile the sampling or scoring kernels that `task` needs, ahead of their first use."""
    outputs, zero = HostOutputs(np.zeros((1, 1), np.float32), np.asarray), np.zeros(1, np.int64)
    if task == "generate":
        outputs.draw(SamplingBatch.of([DrawSettings(temperature=float(samples))], vocabulary=1))
    elif task != "embed":
        outputs.score(zero, zero)
