"""What a set of kernels must do to run the packed decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rowmill.backends.model.architectures import Activation, AttentionShape
from rowmill.backends.model.rotary import Rotary
from rowmill.backends.types.outputs import Outputs
from rowmill.backends.types.step import Step

# A set's own forms of [tokens, width] values, of a vector of weights, and of a weight matrix with its bias.
Rows = Any
Vector = Any
Matrix = Any


@dataclass(frozen=True)
class Norm:
    weight: Vector
    bias: Vector | None  # None for RMSNorm
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """One layer's."""

    shape: AttentionShape
    rotary: Rotary
    # RMSNorm of each query head and key head; its weight is [2, head_size].
    head_norm: Norm | None = None


class Kernels(Protocol):
    """The arithmetic of the decoder, and its cache."""

    # The positions in one block of the cache.
    block_size: int

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None = None, gated: bool = False) -> Matrix:
        """Take over an [outputs, inputs] array. If gated, its activated first half multiplies the second."""

    def vector(self, values: np.ndarray) -> Vector: ...

    def open_cache(self, layers: Sequence[Attention], width: int) -> None:
        """An empty one. `width` is that of the model's states."""

    def reserve(self, blocks: int) -> None:
        """Make the cache hold at least so many blocks. If memory runs out, it stays as it was."""

    def run(self, step: Step, layers: Callable[[], Rows]) -> Any:
        """Make the step's moves and copies, and do what `layers` does with the methods below.

        `layers` makes the same calls for any step, so a set may record them once and replay that. Returns the
        states of the step's outputs.
        """

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def activated(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows: ...

    def added(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """The product plus `residual`, which it may overwrite."""

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Rotate, write keys and values to the cache, then attend. A span may read what another has just written.

        `qkv` has all query heads, then all key heads, then all value heads. Of the last layer's result, only the
        step's outputs are read.
        """

    def select_outputs(self, x: Rows) -> Rows: ...

    def outputs(self, states: Any, head: Matrix) -> Outputs:
        """What the step that has just run can be asked. If `head` is None, only its states."""


def cache_pools(layers: Sequence[Attention]) -> dict[tuple[int, int], list[int]]:
    """Layers with the same (KV heads, head size) keep their keys and values in one array."""
    pools: dict[tuple[int, int], list[int]] = {}
    for index, layer in enumerate(layers):
        pools.setdefault((layer.shape.kv_heads, layer.shape.head_size), []).append(index)
    return pools
