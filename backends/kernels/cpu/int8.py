"""Matrix products in int8: a scale for each output's weights, and one for each group of a row's inputs."""

from dataclasses import dataclass

import numba
import numpy as np

from rowmill.backends.kernels.cpu.compiling import kernel, subroutine
from rowmill.backends.kernels.cpu.integer_tiles import (
    GROUP,
    PACK,
    RECORD,
    STEPS_PER_PREFETCH,
    WEIGHT_BIAS,
    integer_tile,
    quantize_group,
)  # fmt: skip
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.linear import ROW_BLOCK, Epilogue, by_panel, finish, row_blocks
from rowmill.backends.kernels.cpu.simd import (
    CACHE_LINE,
    add_vector,
    address_of,
    aligned_empty,
    aligned_zeros,
    fetch,
    multiply_vector,
    round_up,
)
from rowmill.backends.kernels.cpu.threads import next_task, on_threads
from rowmill.backends.kernels.cpu.tiles import PANEL, TILE_ROWS

# So many groups of a panel stay in the first cache while all tiles of a block of rows pass over them.
_SLAB = max(1, 16384 // (GROUP * PANEL))
_ROW_BYTES = PANEL * FLOAT_BYTES
_LARGEST_WEIGHT = 127
# Quantising takes a few copies of so many panels.
_PANELS_AT_ONCE = 1024 // PANEL


@dataclass(frozen=True)
class Int8Matrix:
    """Cut into panels as a PackedMatrix is."""

    # [panels, 1 or 2, inputs rounded up to GROUP / PACK, PANEL, PACK]
    panels: np.ndarray
    # Each [panels, 1 or 2, PANEL]. There may be no bias.
    scales: np.ndarray
    bias: np.ndarray
    inputs: int
    outputs: int
    experts: int = 1
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def pack(cls, weight: np.ndarray, bias: np.ndarray | None, gated: bool = False) -> "Int8Matrix":
        """`weight` is [outputs, inputs] or [experts, outputs, inputs] in float32."""
        weight = weight.reshape(len(weight) if weight.ndim == 3 else 1, 1 + gated, -1, weight.shape[-1])
        experts, halves, outputs, inputs = weight.shape
        count, steps = -(-outputs // PANEL), round_up(inputs, GROUP) // PACK
        panels = aligned_zeros(experts * count * halves * steps * PANEL * PACK // FLOAT_BYTES).view(np.int8)
        panels, scales = (
            panels.reshape(experts, count, halves, steps, PANEL, PACK),
            np.empty(weight.shape[:3], np.float32),
        )
        for expert, half in np.ndindex(experts, halves):
            for first in range(0, count, _PANELS_AT_ONCE):
                rows = slice(first * PANEL, (first + _PANELS_AT_ONCE) * PANEL)
                whole, scales[expert, half, rows] = _quantized(weight[expert, half, rows])
                panels[expert, first : first + _PANELS_AT_ONCE, half] = whole.reshape(-1, PANEL, steps, PACK).swapaxes(
                    1, 2
                )
        own = by_panel(scales, experts, halves), by_panel(bias, experts, halves)
        return cls(panels.reshape(-1, *panels.shape[2:]), *own, inputs, outputs, experts)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        found, (panel, column) = aligned_empty(len(indices), self.inputs), np.divmod(indices, PANEL)
        whole = self.panels[panel, 0, :, column].reshape(len(indices), -1)[:, : self.inputs] ^ _FLIP
        np.multiply(whole, self.scales[panel, 0, column, None], out=found)
        if self.scale != 1:
            found *= np.float32(self.scale)
        return found

    def multiply(self, x: np.ndarray, starts: np.ndarray, out: np.ndarray, chain: int, epilogue: Epilogue) -> None:
        """Its chains are its groups."""
        x = np.pad(x, [(0, 0), (0, -self.inputs % GROUP)]) if self.inputs % GROUP else x
        _multiply(x, starts, self.panels, self.scales, self.bias, out, epilogue, numba.get_num_threads())


# Turning the sign bit over adds 128.
_FLIP = np.int8(-WEIGHT_BIAS)


def _quantized(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Padded to whole panels and groups, and each row's scale."""
    scales = np.abs(rows).max(axis=1) / np.float32(_LARGEST_WEIGHT)
    whole = np.zeros((round_up(len(rows), PANEL), round_up(rows.shape[1], GROUP)), np.int8)
    with np.errstate(invalid="ignore"):  # A weight that is no number stays so, in its scale.
        steps = np.rint(rows / np.where(scales > 0, scales, 1)[:, None])
        whole[: len(rows), : rows.shape[1]] = np.clip(steps, -_LARGEST_WEIGHT, _LARGEST_WEIGHT, out=steps)
    return whole ^ _FLIP, scales


@subroutine
def _work(
    x: np.ndarray,
    blocks: np.ndarray,
    panels: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    epilogue: Epilogue,
    counter: np.ndarray,
) -> None:
    """One thread's share. A task is one block of rows against one panel, or against a gated pair."""
    halves, groups, count, stride = panels.shape[1], x.shape[1] // GROUP, out.shape[1] // PANEL, out.strides[0]
    records = aligned_empty(min(len(x), ROW_BLOCK), groups * RECORD)
    sums = aligned_empty(2 * ROW_BLOCK, PANEL).reshape(2, ROW_BLOCK, PANEL)
    task = next_task(counter)
    while task < len(blocks) * count:
        block = task // count
        first, rows = blocks[block, 0], blocks[block, 1] - blocks[block, 0]
        tiles = -(-rows // TILE_ROWS)
        ahead_step = -(-PACK * PANEL * STEPS_PER_PREFETCH // tiles)
        for tile in range(tiles):
            top, bottom = tile * rows // tiles, (tile + 1) * rows // tiles
            for row in range(top, bottom):
                for group in range(groups):
                    place = (top * groups + group * (bottom - top) + row - top) * RECORD
                    source = (first + row) * groups + group
                    quantize_group(
                        address_of(records) + place * FLOAT_BYTES, address_of(x) + source * GROUP * FLOAT_BYTES
                    )
        while task // count == block:
            target = address_of(out) + first * stride + task % count * _ROW_BYTES
            index, task = blocks[block, 2] * count + task % count, next_task(counter)
            later = blocks[min(task // count, len(blocks) - 1), 2] * count + task % count
            for half in range(halves):
                # While the tiles reuse this panel, each fetches its share of the next.
                own, right = sums[half], address_of(panels[index, half])
                ahead = address_of(panels[index, 1] if half + 1 < halves else panels[later, 0])
                for row in range(rows):
                    fetch(target + row * stride, _ROW_BYTES // CACHE_LINE)
                    for column in range(PANEL):
                        own[row, column] = 0
                for start in range(0, groups, _SLAB):
                    depth, top = min(_SLAB, groups - start), 0
                    for tile in range(tiles):
                        height = (tile + 1) * rows // tiles - top
                        left = address_of(records) + (top * groups + start * height) * RECORD * FLOAT_BYTES
                        place, weights = address_of(own) + top * _ROW_BYTES, right + start * GROUP * PANEL
                        integer_tile(height, place, left, weights, depth, ahead, ahead_step)
                        ahead, top = ahead + depth * GROUP // PACK // STEPS_PER_PREFETCH * ahead_step, top + height
                for row in range(rows):
                    for column in range(0, _ROW_BYTES, CACHE_LINE):
                        place = address_of(own) + row * _ROW_BYTES + column
                        multiply_vector(place, address_of(scales) + (index * halves + half) * _ROW_BYTES + column)
                        if len(bias):
                            add_vector(place, address_of(bias) + (index * halves + half) * _ROW_BYTES + column)
            finish(sums, rows, halves, epilogue, target, stride)


@kernel
def _multiply(
    x: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    epilogue: Epilogue,
    threads: int,
) -> None:
    counter, blocks = np.zeros(1, np.int64), row_blocks(starts)
    on_threads(threads, _work, (x, blocks, panels, scales, bias, out, epilogue, counter))
