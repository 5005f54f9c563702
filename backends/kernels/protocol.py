"""What a set of kernels must do to run the packed decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import Activation, AttentionShape, ExpertShape, RecurrentShape
from rowmill.backends.types.outputs import Outputs
from rowmill.backends.types.step import ForwardBatch

# A set's own forms of [tokens, width] values, of a vector of weights, and of a weight matrix with its bias.
Rows = Any
Vector = Any
# A frozen dataclass with the fields `scale`, which multiplies its products or rows, and `cap`, which bounds logits.
Matrix = Any


@dataclass(frozen=True)
class Norm:
    weight: Vector
    bias: Vector | None  # None for RMSNorm
    epsilon: float
    # Multiplies the result, with any residual.
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    """One layer's."""

    shape: AttentionShape
    rotary: Rotary
    # RMSNorm of each query head and key head; its weight is [2, head_size].
    head_norm: Norm | None = None
    # For each head, the score of a further key whose value is zero.
    sinks: Vector | None = None


@dataclass(frozen=True)
class Recurrence:
    """One layer's. A head's state fades by exp(decay_scale * softplus(rate + decay_bias)) at each token."""

    shape: RecurrentShape
    convolution: Vector  # [taps, channels], the oldest token's first
    decay_scale: Vector
    decay_bias: Vector


@dataclass(frozen=True)
class Experts:
    shape: ExpertShape
    activation: Activation
    router: Matrix
    up: Matrix  # gated
    down: Matrix
    # Multiplies each expert's weight.
    scales: Vector


class Kernels(Protocol):
    """The arithmetic of the decoder, and its cache."""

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
        """Take over an [outputs, inputs] array, or one for each expert, with the `scales` of a quantised `Module`.

        If gated, its activated first half multiplies the second. If `wide`, it keeps at least 16 bits.
        """

    def vector(self, values: np.ndarray) -> Vector:
        """In float32."""

    def open_cache(self, layers: Sequence[Attention | Recurrence], layout: CacheLayout, given_width: int) -> None:
        """An empty one. `given_width` is that of a virtual token's embeddings."""

    def reserve(self, blocks: int, states: int = 0) -> None:
        """Make the cache hold at least so many blocks and recurrent states. If memory runs out, it stays as it was.

        States are reserved before the first step: more of them lose what the others held.
        """

    def run(self, step: ForwardBatch, layers: Callable[[], Rows]) -> Any:
        """Make the step's moves and copies, and do what `layers` does with the methods below.

        `layers` makes the same calls for any step, so a set may record them once and replay that. Returns the
        states of the step's outputs.
        """

    def embed(self, tokens: Matrix, positions: Matrix | None, given: bool = True) -> Rows:
        """A virtual token has the first part of its embeddings, or unless `given` the row 0."""

    def add_given(self, x: Rows, part: int) -> None:
        """Add that part of the virtual tokens' embeddings to their rows."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """With `residual` added afterwards. It overwrites nothing."""

    def norm_runs(self, x: Rows, norm: Norm, start: int, runs: int) -> None:
        """RMSNorm in place, of so many runs of columns from `start` on, each as long as the weight."""

    def activated(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows: ...

    def added(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """The product plus `residual`, which it may overwrite."""

    def multiplied(self, factors: Rows, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """The activated product times `factors`, which it may overwrite."""

    def attend(self, qkv: Rows, layer: int, only_outputs: bool = False) -> Rows:
        """Rotate, write keys and values to the cache, then attend. A span may read what another has just written.

        `qkv` has all query heads, then all key heads, then all value heads. With `only_outputs`, no other rows of
        the result are read.
        """

    def recur(self, x: Rows, rates: Rows, layer: int) -> Rows:
        """Convolve, then take each span's state through its tokens one by one, however long the span is.

        `rates` has each value head's write rate, then each one's decay rate. Gives what the queries read.
        """

    def mix_experts(self, x: Rows, scored: Rows, experts: Experts, residual: Rows | None) -> Rows:
        """The weighted sum of the experts that the router chooses from `scored`, best first, plus any `residual`.

        Of experts with equal scores, the first is chosen. It may overwrite `residual`.
        """

    def in_place(self, x: Rows, change: Callable[[Any], None]) -> None:
        """Call `change` on the rows as a torch tensor, which may have spare ones."""

    def select_outputs(self, x: Rows) -> Rows: ...

    def outputs(self, states: Any, head: Matrix) -> Outputs:
        """What the step that has just run can be asked. If `head` is None, only its states."""


def by_kind(layers: Sequence[Attention | Recurrence]) -> tuple[dict[int, Attention], dict[int, Recurrence]]:
    """Each by the layer's index."""
    attentions = {index: layer for index, layer in enumerate(layers) if isinstance(layer, Attention)}
    return attentions, {index: layer for index, layer in enumerate(layers) if isinstance(layer, Recurrence)}
