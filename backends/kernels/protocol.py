"""What a set of kernels must do."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rowmill.backends.model.facts import Activation
from rowmill.backends.types.paging import BLOCK
from rowmill.backends.types.sequence import Span, Step

# Whatever the kernels in use compute on, and their own form of a weight matrix with its bias.
Array = Any
Matrix = Any


@dataclass(frozen=True)
class Norm:
    weight: Array
    bias: Array | None  # None for RMSNorm
    epsilon: float


@dataclass(frozen=True)
class Attention:
    scale: float
    # A token sees this many positions, itself included. None: all before it.
    window: int | None = None
    # RMSNorm of each query head and key head; its weight is [2, head_size].
    head_norm: Norm | None = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix  # all query heads, then all key heads, then all value heads
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    kv_heads: int
    head_size: int
    activation: Activation
    parallel_residual: bool = False
    learned_positions: Matrix | None = None
    # [rotated size / 2], on the host. Empty without rotary positions.
    frequencies: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    rotary_scale: float = 1.0


@dataclass(frozen=True)
class FlatBatch:
    """The tokens of all spans, end to end."""

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens]: where each goes in the cache, block * BLOCK + offset
    borders: np.ndarray  # [spans + 1]: span i is tokens borders[i] to borders[i + 1]
    spans: np.ndarray  # [tokens]: the span that each belongs to
    tables: np.ndarray  # [spans, most blocks]
    outputs: np.ndarray  # the tokens whose states are wanted

    @classmethod
    def of(cls, spans: list[Span]) -> "FlatBatch":
        lengths = [span.stop - span.start for span in spans]
        borders = np.cumsum([0, *lengths])
        tables = np.zeros((len(spans), max(len(span.sequence.blocks) for span in spans)), np.int64)
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.sequence.blocks)] = span.sequence.blocks
        positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        owners = np.repeat(np.arange(len(spans)), lengths)
        slots = tables[owners, positions // BLOCK] * BLOCK + positions % BLOCK
        tokens = np.array([token for span in spans for token in span.sequence.view[span.start : span.stop]])
        outputs = [np.arange(end - span.outputs, end) for span, end in zip(spans, borders[1:], strict=True)]
        return cls(tokens, positions, slots, borders, owners, tables, np.concatenate(outputs))

    def visible(self, window: int | None) -> np.ndarray:
        """[tokens, 2]: each token sees the positions from the first up to the second."""
        stop = self.positions + 1
        return np.stack([np.maximum(stop - window, 0) if window else np.zeros_like(stop), stop], axis=1)


class Kernels(Protocol):
    """The arithmetic of the decoder, and the cache. Arrays are [tokens, width]."""

    def matrix(self, weight: Any, bias: Any = None, gated: bool = False) -> Matrix:
        """Take over an [outputs, inputs] tensor. If gated, its activated first half multiplies the second."""

    def vector(self, tensor: Any) -> Array: ...

    def lookup(self, matrix: Matrix, indices: np.ndarray) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def activated(self, x: Array, matrix: Matrix, activation: Activation) -> Array: ...

    def added(self, residual: Array, x: Array, matrix: Matrix) -> Array:
        """The product plus `residual`, which it may overwrite."""

    def begin(self, weights: Weights, step: Step, batch: FlatBatch) -> None:
        """Size the cache, make the step's moves and copies, and prepare what all layers share."""

    def attend(self, qkv: Array, layer: int, attention: Attention) -> Array:
        """Rotate, write keys and values to the cache, then attend. A span may read what another has just written.

        In the last layer, only the rows of the batch's outputs are read.
        """

    def like(self, values: np.ndarray, x: Array) -> Array:
        """Host values on the device and in the type of `x`."""

    def logits(self, x: Array, head: Matrix) -> np.ndarray:
        """In float32, on the host."""
