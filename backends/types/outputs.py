"""Sampling and scoring on a step's outputs, which stay on their device. A draw is one sampled token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

Value = TypeVar("Value")
# The result of work queued on a device. Calling it waits for the result.
Pending = Callable[[], Value]
# One entry of `top_logprobs`, under the raw logits. Ties go to the lower id.
ALTERNATIVE = np.dtype([("token", np.int32), ("logprob", np.float32)])
# An amount to add to one token's logit, after the repetition penalty.
BIAS = np.dtype([("token", np.int64), ("amount", np.float64)])


class DrawSettings(NamedTuple):
    """The sampling settings of one draw, in the order of the columns of `SamplingBatch.settings`."""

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
    """The tokens whose logits are changed by penalties and biases. Several draws may share a range."""

    history: np.ndarray  # in int64
    biases: np.ndarray  # of BIAS; a draw has each token at most once
    # [draws, 5]: a draw's prompt start, output start and output stop in `history`, then its start and stop in `biases`.
    # The repetition penalty covers prompt and output; the presence and frequency penalties only the output.
    ranges: np.ndarray

    @classmethod
    def none(cls, num_draws: int) -> "LogitBias":
        return cls(np.zeros(0, np.int64), np.zeros(0, BIAS), np.zeros((num_draws, 5), np.int64))


@dataclass(frozen=True)
class SamplingBatch:
    """The draws of one step. A draw depends only on its logits, settings, seed and step: there is no RNG state."""

    outputs: np.ndarray  # [draws], ascending: the index of the output whose logits each draw uses
    settings: np.ndarray  # [draws, the fields of DrawSettings] in float64
    counters: np.ndarray  # [draws, 2] in uint64: seed and step
    # [draws, words or none] in int32: bit `token % 32` of word `token // 32` allows the token.
    masks: np.ndarray
    # Ids from here up only pad the model's embedding, and are never sampled.
    vocabulary: int
    logit_bias: LogitBias | None = None
    # How many top log-probabilities to return for each draw.
    top: int = 0

    @classmethod
    def of(cls, settings: Sequence[DrawSettings], vocabulary: int) -> "SamplingBatch":
        """One draw for each of the first outputs, seeded by its index, with no history or mask."""
        outputs = np.arange(len(settings))
        counters = np.stack([outputs, 0 * outputs], axis=1).astype(np.uint64)
        return cls(outputs, np.array(settings, np.float64), counters, np.zeros((len(outputs), 0), np.int32), vocabulary)

    def __getitem__(self, part: slice) -> "SamplingBatch":
        arrays = self.outputs[part], self.settings[part], self.counters[part], self.masks[part]
        logit_bias = self.logit_bias and replace(self.logit_bias, ranges=self.logit_bias.ranges[part])
        return SamplingBatch(*arrays, self.vocabulary, logit_bias, self.top)

    def setting(self, name: str) -> np.ndarray:
        return self.settings[:, DrawSettings._fields.index(name)]


class SampledTokens(NamedTuple):
    """The result of a `SamplingBatch`, by draw."""

    tokens: np.ndarray
    # Under the raw logits; not finite if those are not.
    logprobs: np.ndarray
    # [draws, alternatives] of ALTERNATIVE, if any were asked for
    top: np.ndarray | None = None


class ScoredTokens(NamedTuple):
    """The log-probabilities of supplied tokens."""

    logprobs: np.ndarray
    # Whether greedy decoding would choose the token.
    greedy: np.ndarray
    top: np.ndarray | None = None


class Outputs(Protocol):
    """The final hidden states of a step, one per wanted position, in span order. Valid until the next step."""

    def draw(self, sampling: SamplingBatch) -> Pending[SampledTokens]: ...

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[ScoredTokens]:
        """Score `tokens[i]` under the logits of `outputs[i]`, which ascends, with `top` top log-probabilities."""

    def states(self) -> Pending[np.ndarray]:
        """The hidden states as float32 [outputs, width]."""


def chunks_of(outputs: np.ndarray, max_rows: int) -> Iterator[tuple[slice, slice]]:
    """Yield (a slice of at most `max_rows` outputs, the entries of the ascending `outputs` that fall in it)."""
    end = int(outputs[-1]) + 1
    for start in range(0, end, max_rows):
        first, stop = np.searchsorted(outputs, [start, start + max_rows]).tolist()
        if first < stop:
            yield slice(start, min(start + max_rows, end)), slice(first, stop)
