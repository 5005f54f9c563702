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
    mlp_in: Matrix  # if gated: the gate, then what it multiplies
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
    gated: bool = False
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
        blocks = tables[np.repeat(np.arange(len(spans)), lengths), positions // BLOCK]
        tokens = np.array([token for span in spans for token in span.sequence.view[span.start : span.stop]])
        outputs = [np.arange(end - span.outputs, end) for span, end in zip(spans, borders[1:], strict=True)]
        return cls(tokens, positions, blocks * BLOCK + positions % BLOCK, borders, tables, np.concatenate(outputs))

    def visible(self, window: int | None) -> np.ndarray:
        """[tokens, 2]: each token sees the positions from the first up to the second."""
        stop = self.positions + 1
        return np.stack([np.maximum(stop - window, 0) if window else np.zeros_like(stop), stop], axis=1)


class Kernels(Protocol):
    """The arithmetic of the decoder, and the cache. Arrays are [tokens, width]."""

    def matrix(self, weight: Any, bias: Any = None) -> Matrix:
        """Take over a checkpoint's [outputs, inputs] tensor."""

    def vector(self, tensor: Any) -> Array: ...

    def lookup(self, matrix: Matrix, indices: np.ndarray) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def activate(self, x: Array, activation: Activation, gated: bool) -> Array: ...

    def begin(self, weights: Weights, step: Step, batch: FlatBatch) -> None:
        """Size the cache, make the step's moves and copies, and prepare what all layers share."""

    def attend(self, qkv: Array, layer: int, attention: Attention) -> Array:
        """Rotate, write keys and values to the cache, then attend. A span may read what another has just written."""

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
            attended = kernels.linear(attended, layer.attention_out)
            if weights.parallel_residual:
                attended += self._mlp(x, layer)
            x += attended
            if not weights.parallel_residual:
                x += self._mlp(x, layer)
        return kernels.norm(x, weights.final_norm)

    def logits(self, states: Array) -> np.ndarray:
        return self._kernels.logits(states, self._weights.head)

    def _mlp(self, x: Array, layer: Layer) -> Array:
        kernels = self._kernels
        wide = kernels.linear(kernels.norm(x, layer.mlp_norm), layer.mlp_in)
        return kernels.linear(kernels.activate(wide, self._weights.activation, self._weights.gated), layer.mlp_out)
