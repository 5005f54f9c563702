"""Weight matrices packed for the CPU's product kernels, in each weight format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rowmill.backends.kernels.cpu import float_weights, integer_weights
from rowmill.backends.kernels.cpu.compiling import by_element_type
from rowmill.backends.kernels.cpu.simd import LANES, aligned_empty
from rowmill.backends.kernels.cpu.tiles import PANEL
from rowmill.backends.types.weight_format import WeightFormat

# A slab of this many steps stays in L1 while all tiles of a block of rows pass over it. Narrow tiles can stream their
# weights from L2. This changes speed only.
SLAB = 4096 // PANEL if PANEL > LANES else 768


@dataclass(frozen=True)
class Packing:
    """How a weight format is packed and unpacked."""

    # [experts, halves, outputs, inputs] -> a matrix's `panels`, and its `scales` if it has any
    pack: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]
    # (panels, output indices) -> those outputs' weights, unscaled
    unpack: Callable[[np.ndarray, np.ndarray], np.ndarray]
    # Inputs are padded to a multiple of this.
    multiple: int = 1
    # Must be a multiple of the format's group size.
    slab: int = SLAB


_PACKINGS = {
    WeightFormat.FLOAT: Packing(float_weights.pack, float_weights.unpack),
    WeightFormat.INT16: Packing(
        partial(integer_weights.pack, np.int16),
        integer_weights.unpack_int16,
        2 * LANES,
        max(SLAB, integer_weights.INT16_STEPS),
    ),
    WeightFormat.INT8: Packing(partial(integer_weights.pack, np.int8), integer_weights.unpack_int8, 4 * LANES),
}
# Within the kernels, the element type of the panels tells the format.
# Writes the rows `x` of one tile to the address `left`, in the form that `multiply_slab` reads.
lay_out = by_element_type(
    uint32=float_weights.lay_out, int16=integer_weights.lay_out_int16, int8=integer_weights.lay_out_int8
)
# Multiplies one tile by `depth` steps of a panel, from step `start` on. Continues the sums at `begun`, and stores them
# at `out`, or adds them there if `adds`. The first tile of a slab may leave a widened copy of it at `copy`.
multiply_slab = by_element_type(
    uint32=float_weights.multiply_slab,
    int16=integer_weights.multiply_int16_slab,
    int8=integer_weights.multiply_int8_slab,
)


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix cut into panels of PANEL outputs, each contiguous, so that it streams from memory."""

    packing: Packing
    # [ceil(outputs / PANEL), halves, steps, one word per output]. A gated matrix has two halves: a panel of the gate,
    # and the panel that it multiplies. Experts are stacked along the first axis.
    panels: np.ndarray
    # Each [panels or 0, halves, PANEL].
    scales: np.ndarray
    bias: np.ndarray
    inputs: int
    outputs: int
    experts: int = 1
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def pack(
        cls,
        weight: np.ndarray,
        bias: np.ndarray | None,
        gated: bool = False,
        weights: WeightFormat = WeightFormat.FLOAT,
    ) -> "PackedMatrix":
        """`weight` is [outputs, inputs] or [experts, outputs, inputs]."""
        weight = weight.reshape(len(weight) if weight.ndim == 3 else 1, 1 + gated, -1, weight.shape[-1])
        (experts, halves, outputs, inputs), packing = weight.shape, _PACKINGS[weights]
        (panels, scales), none = packing.pack(weight), np.zeros((0, halves, PANEL), np.float32)
        bias = none if bias is None else _by_panel(bias.astype(np.float32).reshape(experts, halves, outputs))
        return cls(packing, panels, none if scales is None else scales, bias, inputs, outputs, experts)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of the original matrix: an embedding tied to the output head needs no second copy."""
        result = aligned_empty(len(indices), self.inputs)
        result[:] = self.packing.unpack(self.panels, indices)[:, : self.inputs]
        if len(self.scales):
            result *= self.scales[indices // PANEL, 0, indices % PANEL, None]
        if self.scale != 1:
            result *= np.float32(self.scale)
        return result


def _by_panel(values: np.ndarray) -> np.ndarray:
    """[experts, halves, outputs] -> [panels, halves, PANEL]"""
    experts, halves, outputs = values.shape
    padded = np.pad(values, [(0, 0), (0, 0), (0, -outputs % PANEL)]).reshape(experts, halves, -1, PANEL)
    return padded.swapaxes(1, 2).reshape(-1, halves, PANEL).copy()
