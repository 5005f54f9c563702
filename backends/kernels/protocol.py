"""The protocol that a set of kernels implements to run the packed decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import Activation, AttentionShape, ExpertShape, RecurrentShape
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.outputs import Outputs

# Each kernel set has its own types for [tokens, width] activations, weight vectors, and weight matrices with bias.
Rows = Any
Vector = Any
# A matrix is a frozen dataclass with the fields `scale`, which multiplies its products, and `cap`, the logit soft cap.
Matrix = Any


@dataclass(frozen=True)
class Norm:
    """The weights of a LayerNorm or an RMSNorm."""

    weight: Vector
    bias: Vector | None  # None for RMSNorm
    epsilon: float
    # Multiplies the result, after any residual is added.
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    """The shape and small weights of one attention layer."""

    shape: AttentionShape
    rotary: Rotary
    # RMSNorm of each query head and key head; its weight is [2, head_size].
    head_norm: Norm | None = None
    # Attention sinks: for each head, the score of an extra key whose value is zero.
    sinks: Vector | None = None


@dataclass(frozen=True)
class Recurrence:
    """One gated delta rule layer. At each token a state decays by exp(decay_scale * softplus(rate + decay_bias))."""

    shape: RecurrentShape
    convolution: Vector  # [taps, channels], the oldest token's first
    decay_scale: Vector
    decay_bias: Vector


@dataclass(frozen=True)
class Experts:
    """The router and the stacked weights of a mixture of experts."""

    shape: ExpertShape
    activation: Activation
    router: Matrix
    up: Matrix  # gated
    down: Matrix
    # Multiplies each expert's routing weight.
    scales: Vector


class Kernels(Protocol):
    """The decoder's operations on one kind of device, and its KV cache."""

    # The positions in one block of the cache.
    block_size: int

    def matrix(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        gated: bool = False,
        scales: np.ndarray | None = None,
        wide: bool = False,
    ) -> Matrix:
        """Pack an [outputs, inputs] weight, or a stack of them for experts. `scales` come from a quantised `Module`.

        If `gated`, the activated first half of the outputs multiplies the second. If `wide`, at least 16 bits are kept.
        """

    def vector(self, values: np.ndarray) -> Vector:
        """Upload a vector as float32."""

    def open_cache(self, layers: Sequence[Attention | Recurrence], layout: CacheLayout, virtual_width: int) -> None:
        """Create an empty cache. `virtual_width` is the width of a virtual token's embeddings."""

    def reserve(self, blocks: int, states: int = 0) -> None:
        """Grow the cache to at least that many blocks and recurrent states. If memory runs out, nothing changes.

        Reserve states before the first step: growing them loses their contents.
        """

    def run(self, step: ForwardBatch, layers: Callable[[], Rows]) -> Any:
        """Apply the step's cache moves and copies, call `layers`, and return the hidden states of the step's outputs.

        `layers` makes the same calls to the methods below for every step, so they may be recorded once and replayed.
        """

    def embed(self, tokens: Matrix, positions: Matrix | None, use_virtual: bool = True) -> Rows:
        """Embed the step's tokens. A virtual token gets part 0 of its embeddings, or without `use_virtual` row 0."""

    def add_virtual_embeddings(self, x: Rows, part: int) -> None:
        """Add that part of the virtual tokens' embeddings to their rows."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """Normalise `x` into new rows, then add any `residual`."""

    def norm_runs(self, x: Rows, norm: Norm, start: int, runs: int) -> None:
        """RMSNorm, in place, of `runs` adjacent column ranges from `start` on, each as wide as the weight."""

    def linear_activation(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """activation(linear(x)), times the second half of the outputs if the matrix is gated."""

    def linear_add(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """linear(x) + residual. May overwrite `residual`."""

    def linear_multiply(self, factors: Rows, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """activation(linear(x)) * factors. May overwrite `factors`."""

    def attend(self, qkv: Rows, layer: int, only_outputs: bool = False) -> Rows:
        """Apply RoPE, write keys and values to the cache, then attend. A span may read what another just wrote.

        `qkv` has all query heads, then all key heads, then all value heads. With `only_outputs`, no other rows of
        the result are read.
        """

    def recur(self, x: Rows, rates: Rows, layer: int) -> Rows:
        """Apply the convolution, then the gated delta rule token by token, and return what the queries read.

        `rates` holds each value head's write rate, then each value head's decay rate.
        """

    def mix_experts(self, x: Rows, router_input: Rows, experts: Experts, residual: Rows | None) -> Rows:
        """The weighted sum of the experts that the router picks for `router_input`, best first, plus any `residual`.

        Ties go to the lower expert. May overwrite `residual`.
        """

    def in_place(self, x: Rows, change: Callable[[Any], None]) -> None:
        """Call `change` on `x` as a torch tensor, which may have extra rows."""

    def select_outputs(self, x: Rows) -> Rows:
        """The rows of the step's outputs."""

    def outputs(self, states: Any, lm_head: Matrix) -> Outputs:
        """Wrap the last step's hidden states for sampling and scoring. Without `lm_head`, only `states` works."""


def by_kind(layers: Sequence[Attention | Recurrence]) -> tuple[dict[int, Attention], dict[int, Recurrence]]:
    """Split `layers` into attention and recurrent layers, each by layer index."""
    attentions = {index: layer for index, layer in enumerate(layers) if isinstance(layer, Attention)}
    return attentions, {index: layer for index, layer in enumerate(layers) if isinstance(layer, Recurrence)}
