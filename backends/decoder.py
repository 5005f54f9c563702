"""The packed decoder: one transformer over a flat batch of tokens, written against a small set of kernels."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from rowmill.backends.blocks import BLOCK
from rowmill.backends.conditions import FIRST_STAND_IN
from rowmill.backends.sequence import Span, Step

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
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


class PackedDecoder:
    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self._weights, self._kernels = weights, kernels

    def forward(self, step: Step) -> Array:
        weights, kernels = self._weights, self._kernels
        batch = FlatBatch.of(step.spans)
        kernels.begin(weights, step, batch)
        given = batch.tokens >= FIRST_STAND_IN
        x = kernels.lookup(weights.embedding, np.where(given, 0, batch.tokens))
        if given.any():
            x[np.flatnonzero(given)] = kernels.like(step.embeddings(batch.tokens[given]), x)
        if weights.learned_positions is not None:
            x += kernels.lookup(weights.learned_positions, batch.positions)
        for index, layer in enumerate(weights.layers):
            qkv = kernels.linear(kernels.norm(x, layer.attention_norm), layer.qkv)
            attended = kernels.attend(qkv, index, layer.attention)
            if layer is weights.layers[-1]:
                # The other tokens have left their keys and values, and nothing else of them is needed.
                x, attended = x[batch.outputs], attended[batch.outputs]
            if weights.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, attended, layer.attention_out)
            if not weights.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, kernels.activated(normed, layer.mlp_in, weights.activation), layer.mlp_out)
        return kernels.norm(x, weights.final_norm)

    def logits(self, states: Array) -> np.ndarray:
        return self._kernels.logits(states, self._weights.head)
