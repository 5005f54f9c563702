"""Weights in float32. Each output is the in-order sum of chains of fused multiply-adds.

Most checkpoints are in bfloat16, so the lower half of each float32 is zero. Then only the upper halves are stored, two
to a word: the same values, at half the memory traffic.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange

from rowmill.backends.kernels.cpu.compiling import parallel_kernel
from rowmill.backends.kernels.cpu.instructions import FLOAT32
from rowmill.backends.kernels.cpu.ir import F32, FLOAT_BYTES, I32, I64, inlined, joined, load, offset, pieces, store
from rowmill.backends.kernels.cpu.simd import LANES, address_of, aligned_zeros, copy_vector, round_up, set_float
from rowmill.backends.kernels.cpu.tiles import PANEL, VECTORS, TileWriter, streaming


def pack(weight: np.ndarray) -> tuple[np.ndarray, None]:
    """[experts, halves, outputs, inputs] -> panels of [inputs, PANEL or half as many words] in uint32."""
    words = np.ascontiguousarray(weight, np.float32).view(np.uint32)
    experts, halves, outputs, inputs = words.shape
    width = PANEL if np.bitwise_or.reduce(words, axis=None) & 0xFFFF else PANEL // 2
    panels = aligned_zeros(experts * round_up(outputs, PANEL) // PANEL, halves, inputs, width).view(np.uint32)
    for expert_words, expert_panels in zip(words, np.split(panels, experts), strict=True):
        _fill_panels(expert_words, expert_panels)
    return panels, None


@parallel_kernel
def _fill_panels(words: np.ndarray, panels: np.ndarray) -> None:
    width = panels.shape[3]
    for index in prange(len(panels)):
        for half in range(len(words)):
            rows, panel = words[half, index * PANEL : (index + 1) * PANEL], panels[index, half]
            for start in range(0, len(panel), LANES):
                for row in range(len(rows)):
                    shift, column = 16 if width < PANEL and row < width else 0, row % width
                    for step in range(start, min(start + LANES, len(panel))):
                        panel[step, column] |= rows[row, step] >> shift


def unpack(panels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    width = panels.shape[3]
    words = panels[outputs // PANEL, 0, :, outputs % width]
    if width < PANEL:
        words = np.where(outputs[:, None] % PANEL < width, words << 16, words & 0xFFFF0000)
    return words.view(np.float32)


def lay_out(panels: np.ndarray, x: np.ndarray, left: int) -> None:
    height, inputs = x.shape
    vectorized = inputs // LANES * LANES
    for row in range(height):
        source = x[row]
        for start in range(0, vectorized, LANES):
            target = left + (start * height + row * LANES) * FLOAT_BYTES
            copy_vector(target, address_of(source) + start * FLOAT_BYTES)
        for index in range(vectorized, inputs):
            set_float(left + (vectorized * height + row * LANES + index - vectorized) * FLOAT_BYTES, source[index])


def _widened(builder: Any, address: Any) -> list[Any]:
    """Widen PANEL bfloat16 values to float32. Word i holds value i in its low half, and i + PANEL / 2 above it."""
    kind = ir.VectorType(I32, PANEL // 2)
    words = load(builder, address, kind)
    row = joined(builder, [builder.shl(words, kind(16)), builder.and_(words, kind(-(2**16)))])
    return pieces(builder, builder.bitcast(row, ir.VectorType(F32, PANEL)), LANES)


def _panel_tile(widens: bool) -> Any:
    """Make a tile that continues the sums at `begun`, and stores or adds them at `out`. Both are [rows, PANEL].

    If `widens`, `right` is in bfloat16, and the tile leaves a float32 copy at `copy` for later tiles.
    """

    @inlined()
    def product(
        builder: Any, height: Any, out: Any, adds: Any, begun: Any, left: Any, right: Any, depth: Any, copy: Any,
        ahead: Any, ahead_step: Any,
    ) -> None:  # fmt: skip
        def weights_at(tile: TileWriter, index: Any) -> list[Any]:
            if not widens:
                return tile.vectors_at(offset(builder, right, builder.mul(index, I64(PANEL))))
            vectors = _widened(builder, offset(builder, right, builder.mul(index, I64(PANEL // 2))))
            target = offset(builder, copy, builder.mul(index, I64(PANEL)))
            for column, vector in enumerate(vectors):
                store(builder, vector, offset(builder, target, column * LANES))
            return vectors

        for tile in TileWriter.of_each_height(builder, height, VECTORS, FLOAT32):

            def right_of(strip: Any, tile: TileWriter = tile) -> Any:
                return lambda step: weights_at(tile, builder.add(builder.mul(strip, I64(LANES)), step))

            tile.resume(begun, I64(PANEL))
            tile.multiply_steps(left, I64(tile.rows * LANES), right_of, depth, streaming(builder, ahead, ahead_step))
            with builder.if_then(builder.icmp_signed("!=", adds, I64(0))):
                tile.add(out, I64(PANEL))
            tile.save(out, I64(PANEL))

    return product


_plain_tile, _widening_tile = _panel_tile(widens=False), _panel_tile(widens=True)


def multiply_slab(
    panel: np.ndarray, height: int, out: int, adds: bool, begun: int, left: int, start: int, depth: int,
    is_first: bool, copy: int, ahead: int, ahead_step: int,
) -> None:  # fmt: skip
    strips, right = left + start * height * FLOAT_BYTES, address_of(panel) + start * panel.strides[0]
    is_narrow = panel.shape[1] < PANEL
    if is_narrow and is_first:
        _widening_tile(height, out, adds, begun, strips, right, depth, copy, ahead, ahead_step)
    else:
        _plain_tile(height, out, adds, begun, strips, copy if is_narrow else right, depth, 0, ahead, ahead_step)
