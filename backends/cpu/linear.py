"""Matrix products whose rows have the same bits in any batch and on any number of threads."""

from dataclasses import dataclass

import numpy as np
from numba import prange

from rowmill.backends.cpu.simd import (
    FLOAT_BYTES,
    PANEL,
    TILE_ROWS,
    address_of,
    aligned_zeros,
    parallel_kernel,
    round_up,
    wide_tile,
)

# Each output is the sum, in order, of one chain per DEPTH inputs. Changing DEPTH changes bits; ROW_BLOCK does not.
DEPTH = 768
# Logits can be large sums of small terms, whose rounding adds up over a document. Shorter chains round less.
LOGIT_DEPTH = 64
ROW_BLOCK = 32 * TILE_ROWS
_CACHE_LINE = 64


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix cut into panels of PANEL outputs, each contiguous, so that it streams from memory."""

    panels: np.ndarray  # [ceil(outputs / PANEL), inputs, PANEL]
    bias: np.ndarray | None  # [outputs]
    outputs: int

    @classmethod
    def pack(cls, weight: np.ndarray, bias: np.ndarray | None) -> "PackedMatrix":
        outputs, inputs = weight.shape
        panels = aligned_zeros(round_up(outputs, PANEL) // PANEL, inputs, PANEL)
        for index, panel in enumerate(panels):
            rows = weight[index * PANEL : (index + 1) * PANEL]
            panel[:, : len(rows)] = rows.T
        return cls(panels, bias, outputs)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of the original matrix: an embedding tied to the output head needs no second copy."""
        return np.ascontiguousarray(self.panels[indices // PANEL, :, indices % PANEL])


def linear(x: np.ndarray, matrix: PackedMatrix, chain: int = DEPTH) -> np.ndarray:
    """[rows, inputs] -> [rows, outputs]"""
    out = _multiply(np.ascontiguousarray(x), matrix.panels, chain)[:, : matrix.outputs]
    return np.ascontiguousarray(out) if matrix.bias is None else out + matrix.bias


@parallel_kernel
def _multiply(x: np.ndarray, panels: np.ndarray, chain: int) -> np.ndarray:
    rows, inputs = x.shape
    width = len(panels) * PANEL
    out = np.empty((rows, width), np.float32)
    for first in range(0, rows, ROW_BLOCK):
        tiles = -(-min(ROW_BLOCK, rows - first) // TILE_ROWS)
        count = min(ROW_BLOCK, rows - first)
        for panel in prange(len(panels)):
            for start in range(0, inputs, chain):
                depth = min(chain, inputs - start)
                weights = address_of(panels) + (np.int64(panel) * inputs + start) * PANEL * FLOAT_BYTES
                # While the tiles reuse this slab of weights from cache, each fetches its share of the next.
                slab = depth * PANEL * FLOAT_BYTES
                step = min(_CACHE_LINE, -(-PANEL * FLOAT_BYTES // tiles))
                for tile in range(tiles):
                    # Even tiles: 32 rows are 5+5+6+5+5+6, since a last tile of 2 would leave the multipliers idle.
                    row = first + tile * count // tiles
                    height = first + (tile + 1) * count // tiles - row
                    target = address_of(out) + (row * width + np.int64(panel) * PANEL) * FLOAT_BYTES
                    source = address_of(x) + (row * inputs + start) * FLOAT_BYTES
                    ahead = weights + slab + tile * step * depth
                    wide_tile(height, target, width, source, inputs, weights, PANEL, depth, start, ahead, step)
    return out
