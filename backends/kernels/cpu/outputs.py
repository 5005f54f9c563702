"""Samples and scores on the host: for the CPU kernels, and for every model whose logits come as NumPy arrays."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from rowmill.backends.kernels.cpu.sampler import draw_tokens, score_tokens
from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.outputs import DrawSettings, Pending, SampledTokens, SamplingBatch, Scored, chunks_of

# Logits are as wide as the vocabulary, so only this many rows of them exist at a time.
LOGIT_ROWS = 128


class HostOutputs:
    def __init__(self, states: Any, logits: Callable[[Any], np.ndarray]) -> None:
        """`logits` turns a slice of `states` into float32 [rows, vocabulary]."""
        self._states, self._logits = states, logits

    def logits(self, rows: slice) -> np.ndarray:
        return self._logits(self._states[rows])

    def draw(self, draws: SamplingBatch) -> Pending[SampledTokens]:
        found = [draw_tokens(logits, first, draws[some]) for logits, first, some in self._chunks(draws.outputs)]
        return lambda: SampledTokens(*_joined(found))

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[Scored]:
        found = [
            score_tokens(logits, outputs[some] - at, tokens[some], top) for logits, at, some in self._chunks(outputs)
        ]
        return lambda: Scored(*_joined(found))

    def states(self) -> Pending[np.ndarray]:
        states = self._states
        return lambda: states if isinstance(states, np.ndarray) else states.float().cpu().numpy()

    def _chunks(self, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, int, slice]]:
        return ((self.logits(rows), rows.start, some) for rows, some in chunks_of(outputs, LOGIT_ROWS))


def _joined(chunks: list[Any]) -> list[Any]:
    return [None if parts[0] is None else np.concatenate(parts) for parts in zip(*chunks, strict=True)]


class LogitModel(Protocol):
    def forward(self, batch: ScheduledBatch) -> Any:
        """One state for each output of each span, in order, left on the device."""

    def logits(self, states: Any) -> np.ndarray:
        """A slice of those states as float32 [rows, vocabulary] on the host."""


class HostSampling:
    """Makes a stepper of a model that has no sampler of its own."""

    def __init__(self, model: LogitModel) -> None:
        self._model = model

    def forward(self, batch: ScheduledBatch) -> HostOutputs:
        return HostOutputs(self._model.forward(batch), self._model.logits)


def compile_sampler(task: str, samples: bool) -> None:
    """Now, as part of loading."""
    outputs, zero = HostOutputs(np.zeros((1, 1), np.float32), np.asarray), np.zeros(1, np.int64)
    if task == "generate":
        outputs.draw(SamplingBatch.of([DrawSettings(temperature=float(samples))], vocabulary=1))
    elif task != "embed":
        outputs.score(zero, zero)
