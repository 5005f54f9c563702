"""What can be asked of a step's outputs while they stay on their device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

Value = TypeVar("Value")
# Work that a device has been given. Calling it waits for the result.
Pending = Callable[[], Value]
# One of the likeliest tokens, under the unmodified logits. Of two that are equally likely, the lower id comes first.
ALTERNATIVE = np.dtype([("token", np.int32), ("logprob", np.float32)])
# What is added to one token's logit, after the repetition penalty.
BIAS = np.dtype([("token", np.int64), ("amount", np.float64)])


class DrawSettings(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    filter_before_temperature: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True)
class LogitBias:
    """The tokens whose logits penalties and biases change. Several draws may name the same range."""

    history: np.ndarray  # in int64
    biases: np.ndarray  # of BIAS; a draw has each token at most once
    # [draws, 5]. In `history`: where a draw's prompt starts, where its output starts, and where that stops. The
    # repetition penalty applies to both, and the other two to the output. Then its start and stop in `biases`.
    ranges: np.ndarray

    @classmethod
    def none(cls, draws: int) -> "LogitBias":
        return cls(np.zeros(0, np.int64), np.zeros(0, BIAS), np.zeros((draws, 5), np.int64))


@dataclass(frozen=True)
class SamplingBatch:
    """Tokens to choose. Each depends on its own output, settings, seed and step alone: there is no generator."""

    outputs: np.ndarray  # [draws], ascending: whose logits each is drawn from
    settings: np.ndarray  # [draws, the fields of DrawSettings] in float64
    counters: np.ndarray  # [draws, 2] in uint64: seed and step
    # [draws, words or none] in int32: bit `token % 32` of word `token // 32` allows the token.
    masks: np.ndarray
    # Ids from here up only pad the model's embedding, and are never drawn.
    vocabulary: int
    adjustments: LogitBias | None = None
    # How many alternatives to list for each.
    top: int = 0

    @classmethod
    def of(cls, settings: Sequence[DrawSettings], vocabulary: int) -> "SamplingBatch":
        """One draw from each of the first outputs, with its index as the seed, and no history or mask."""
        outputs = np.arange(len(settings))
        counters = np.stack([outputs, 0 * outputs], axis=1).astype(np.uint64)
        return cls(outputs, np.array(settings, np.float64), counters, np.zeros((len(outputs), 0), np.int32), vocabulary)

    def __getitem__(self, some: slice) -> "SamplingBatch":
        own = self.outputs[some], self.settings[some], self.counters[some], self.masks[some]
        adjustments = self.adjustments and replace(self.adjustments, ranges=self.adjustments.ranges[some])
        return SamplingBatch(*own, self.vocabulary, adjustments, self.top)

    def setting(self, name: str) -> np.ndarray:
        return self.settings[:, DrawSettings._fields.index(name)]


class SampledTokens(NamedTuple):
    tokens: np.ndarray
    # Under the unmodified logits. Where those are not numbers, neither is this.
    logprobs: np.ndarray
    # [draws, alternatives] of ALTERNATIVE, if any were asked for
    top: np.ndarray | None = None


class Scored(NamedTuple):
    logprobs: np.ndarray
    # Whether greedy decoding would choose the token.
    greedy: np.ndarray
    top: np.ndarray | None = None


class Outputs(Protocol):
    """One final state for each output of each span, in order. They last until the next step."""

    def draw(self, draws: SamplingBatch) -> Pending[SampledTokens]: ...

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[Scored]:
        """Each token under the logits of its output, with so many alternatives. `outputs` ascends."""

    def states(self) -> Pending[np.ndarray]:
        """[outputs, width] in float32."""


def chunks_of(outputs: np.ndarray, rows: int) -> Iterator[tuple[slice, slice]]:
    """Runs of at most `rows` outputs whose logits are wanted, each with the entries of `outputs` that fall in it."""
    end = int(outputs[-1]) + 1
    for start in range(0, end, rows):
        first, stop = np.searchsorted(outputs, [start, start + rows]).tolist()
        if first < stop:
            yield slice(start, min(start + rows, end)), slice(first, stop)
