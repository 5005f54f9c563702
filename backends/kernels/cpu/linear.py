"""Matrix products whose rows have the same bits in any batch and on any number of threads."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import kernel, parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.rowwise import NO_ACTIVATION, activate
from rowmill.backends.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    add_vector,
    address_of,
    aligned_empty,
    aligned_zeros,
    copy_vector,
    fetch,
    multiply_vector,
    round_up,
)
from rowmill.backends.kernels.cpu.threads import next_task, on_threads
from rowmill.backends.kernels.cpu.tiles import PANEL, STEPS_PER_PREFETCH, TILE_ROWS, panel_tile, widening_tile

# Each output is the sum, in order, of one chain per DEPTH inputs. Changing DEPTH changes bits.
DEPTH = 768
# Logits can be large sums of small terms, whose rounding adds up over a document. Shorter chains round less.
LOGIT_DEPTH = 64
# These change speed only. A slab of weights stays in the first cache while all tiles of a block of rows pass over it.
ROW_BLOCK = 16 * TILE_ROWS
# Narrow tiles do better without slabs: they take their weights from the second cache as fast as they use them.
_SLAB = 4096 // PANEL if PANEL > LANES else DEPTH
_SLABS_AHEAD = 2
_ROW_BYTES = PANEL * FLOAT_BYTES
# What a product does to the values that are where it goes.
STORE, ADD, MULTIPLY = range(3)
# The scale, the activation, its slope and its limit where it has them, and one of the above.
Epilogue = tuple[np.float32, int, np.float32, np.float32, int]
# A PackedMatrix, or an Int8Matrix.
CpuMatrix = Any


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix cut into panels of PANEL outputs, each contiguous, so that it streams from memory.

    Most checkpoints are in bfloat16, so that the lower half of each float32 is zero. Then only the upper halves are
    kept, two to a word: the same values, at half the memory traffic.
    """

    # [ceil(outputs / PANEL), 1, inputs, PANEL or half as many words]. If gated, 2 for the 1: a panel of the gate, and
    # the one that it multiplies. Experts follow one another along the first axis.
    panels: np.ndarray
    bias: np.ndarray  # [as many panels or none, 1 or 2, PANEL]
    outputs: int
    experts: int = 1
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def pack(cls, weight: np.ndarray, bias: np.ndarray | None, gated: bool = False) -> "PackedMatrix":
        """`weight` is [outputs, inputs] or [experts, outputs, inputs] in float32."""
        experts = len(weight) if weight.ndim == 3 else 1
        words = np.ascontiguousarray(weight).view(np.uint32).reshape(experts, 1 + gated, -1, weight.shape[-1])
        _, count, outputs, inputs = words.shape
        width = PANEL if np.bitwise_or.reduce(words, axis=None) & 0xFFFF else PANEL // 2
        panels = aligned_zeros(experts * round_up(outputs, PANEL) // PANEL, count, inputs, width).view(np.uint32)
        for own_words, own_panels in zip(words, np.split(panels, experts), strict=True):
            _fill_panels(own_words, own_panels)
        return cls(panels, by_panel(bias, experts, count), outputs, experts)

    @property
    def inputs(self) -> int:
        return self.panels.shape[2]

    def multiply(self, x: np.ndarray, starts: np.ndarray, out: np.ndarray, chain: int, epilogue: Epilogue) -> None:
        _multiply(x, starts, self.panels, self.bias, out, chain, epilogue, numba.get_num_threads())

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of the original matrix: an embedding tied to the output head needs no second copy."""
        found, width = aligned_empty(len(indices), self.panels.shape[2]), self.panels.shape[3]
        words = self.panels[indices // PANEL, 0, :, indices % width]
        if width < PANEL:
            words = np.where(indices[:, None] % PANEL < width, words << 16, words & 0xFFFF0000)
        found[:] = words.view(np.float32)
        if self.scale != 1:
            found *= np.float32(self.scale)
        return found


def by_panel(values: np.ndarray | None, experts: int, halves: int) -> np.ndarray:
    """One value for each output, as [panels or none, halves, PANEL]."""
    if values is None:
        return np.zeros((0, halves, PANEL), np.float32)
    padded = _padded(values.reshape(experts * halves, -1)).reshape(experts, halves, -1, PANEL)
    return padded.swapaxes(1, 2).reshape(-1, halves, PANEL).copy()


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


def linear(
    x: np.ndarray,
    matrix: CpuMatrix,
    chain: int = DEPTH,
    activation: int = NO_ACTIVATION,
    onto: np.ndarray | None = None,
    combine: int = STORE,
    shape: tuple[float, float] = (0, 0),
    starts: np.ndarray | None = None,
) -> np.ndarray:
    """[rows, inputs] -> [rows, outputs], combined with `onto`, which it may overwrite.

    `shape` is the activation's slope and limit. Expert i takes the rows from starts[i] to starts[i + 1].
    """
    out = aligned_empty(len(x), len(matrix.panels) // matrix.experts * PANEL) if onto is None else _padded(onto)
    epilogue = np.float32(matrix.scale), activation, np.float32(shape[0]), np.float32(shape[1]), combine
    starts = np.array([0, len(x)]) if starts is None else starts
    matrix.multiply(np.ascontiguousarray(x), starts, out, chain, epilogue)
    return np.ascontiguousarray(out[:, : matrix.outputs])


def _padded(rows: np.ndarray) -> np.ndarray:
    missing = -rows.shape[1] % PANEL
    return np.pad(rows, [(0, 0), (0, missing)]) if missing else np.ascontiguousarray(rows)


@subroutine
def _lay_out(x: np.ndarray, offsets: np.ndarray, strips: np.ndarray) -> None:
    """Copy rows into the form that tiles read. `strips` is [rows, inputs rounded up], and a tile fills its own rows."""
    inputs, whole = x.shape[1], x.shape[1] // LANES * LANES
    for tile in range(len(offsets) - 1):
        height = offsets[tile + 1] - offsets[tile]
        own = strips[offsets[tile] :].reshape(-1)
        for row in range(height):
            source = x[offsets[tile] + row]
            for start in range(0, whole, LANES):
                target = address_of(own) + (start * height + row * LANES) * FLOAT_BYTES
                copy_vector(target, address_of(source) + start * FLOAT_BYTES)
            for index in range(whole, inputs):
                own[whole * height + row * LANES + index - whole] = source[index]


@subroutine
def _multiply_panel(
    strips: np.ndarray,
    offsets: np.ndarray,
    panel: np.ndarray,
    following: int,  # the address of the panel that this thread takes next
    chain: int,
    sums: int,  # of [rows, PANEL], for the result
    scratch: np.ndarray,  # rows of PANEL: a tile of zeros, a widened slab, and the unfinished chains
    out: int,  # of where the result will go, to prefetch it
    out_stride: int,
) -> None:
    (inputs, width), tiles = panel.shape, len(offsets) - 1
    widened = address_of(scratch) + TILE_ROWS * _ROW_BYTES
    chains, row_bytes = widened + _SLAB * _ROW_BYTES, width * FLOAT_BYTES
    step, start, slab = -(-row_bytes * STEPS_PER_PREFETCH // tiles), 0, 0
    while start < inputs:
        stop = min(start + _SLAB, start - start % chain + chain, inputs)
        right, ends = address_of(panel) + start * row_bytes, stop == inputs or stop % chain == 0
        # While the tiles reuse this slab, each fetches its share of a later one.
        later = start + min(_SLABS_AHEAD * _SLAB, inputs)
        ahead = address_of(panel) + later * row_bytes if later < inputs else following + (later - inputs) * row_bytes
        depth, adds, begins = stop - start, ends and start >= chain, start % chain == 0
        for tile in range(tiles):
            row, height = offsets[tile], offsets[tile + 1] - offsets[tile]
            if slab < height:
                fetch(out + (row + slab) * out_stride, _ROW_BYTES // CACHE_LINE)
            target = (sums if ends else chains) + row * _ROW_BYTES
            begun = address_of(scratch) if begins else chains + row * _ROW_BYTES
            left = address_of(strips) + (row * strips.shape[1] + start * height) * FLOAT_BYTES
            if tile == 0 and width < PANEL:
                widening_tile(height, target, adds, begun, left, height * LANES, right, depth, widened, ahead, step)
                right = widened
            else:
                panel_tile(height, target, adds, begun, left, height * LANES, right, depth, 0, ahead, step)
            ahead += depth // STEPS_PER_PREFETCH * step
        start, slab = stop, slab + 1


@subroutine
def row_blocks(starts: np.ndarray) -> np.ndarray:
    """[blocks, 3]: first row, last row + 1, and expert. An expert's rows are cut into even blocks."""
    blocks, count = np.empty((starts[-1] // ROW_BLOCK + len(starts), 3), np.int64), 0
    for expert in range(len(starts) - 1):
        first, rows = starts[expert], starts[expert + 1] - starts[expert]
        pieces = -(-rows // ROW_BLOCK)
        for piece in range(pieces):
            blocks[count, 0], blocks[count, 1] = first + piece * rows // pieces, first + (piece + 1) * rows // pieces
            blocks[count, 2] = expert
            count += 1
    return blocks[:count]


@subroutine
def finish(sums: np.ndarray, rows: int, halves: int, epilogue: Epilogue, target: int, stride: int) -> None:
    """`sums` is [2, ROW_BLOCK, PANEL], and `target` the address of the first row's place."""
    values, (scale, activation, slope, limit, combine) = sums[0, :rows].reshape(-1), epilogue
    for index in range(len(values) if scale != 1 else 0):
        values[index] *= scale
    if activation != NO_ACTIVATION:
        factors = sums[1, : rows * (halves - 1)].reshape(-1)
        activate(values, factors, activation, slope, limit)
    for row in range(rows):
        for column in range(0, _ROW_BYTES, CACHE_LINE):
            place, own = target + row * stride + column, address_of(sums) + row * _ROW_BYTES + column
            if combine == ADD:
                add_vector(place, own)
            elif combine == MULTIPLY:
                multiply_vector(place, own)
            else:
                copy_vector(place, own)


@subroutine
def _work(
    x: np.ndarray,
    blocks: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    chain: int,
    epilogue: Epilogue,
    counter: np.ndarray,
) -> None:
    """One thread's share. A task is one block of rows against one panel, or against a gated pair."""
    (_, halves, inputs, _), count, stride = panels.shape, out.shape[1] // PANEL, out.shape[1] * FLOAT_BYTES
    strips = aligned_empty(min(len(x), ROW_BLOCK), -(-inputs // LANES) * LANES)
    sums = aligned_empty(2 * ROW_BLOCK, PANEL).reshape(2, ROW_BLOCK, PANEL)
    scratch = aligned_empty(TILE_ROWS + _SLAB + ROW_BLOCK, PANEL)
    scratch[:TILE_ROWS] = 0
    task = next_task(counter)
    while task < len(blocks) * count:
        block = task // count
        first, stop = blocks[block, 0], blocks[block, 1]
        rows, tiles = stop - first, -(-(stop - first) // TILE_ROWS)
        # Even tiles: 32 rows are 5+5+6+5+5+6, since a last tile of 2 would leave the multipliers idle.
        offsets = np.arange(tiles + 1) * rows // tiles
        _lay_out(x[first:stop], offsets, strips)
        while task // count == block:
            target = address_of(out) + first * stride + task % count * _ROW_BYTES
            index, task = blocks[block, 2] * count + task % count, next_task(counter)
            later = blocks[min(task // count, len(blocks) - 1), 2] * count + task % count
            for half in range(halves):
                following = address_of(panels[index, 1] if half + 1 < halves else panels[later, 0])
                own = address_of(sums[half])
                _multiply_panel(strips, offsets, panels[index, half], following, chain, own, scratch, target, stride)
                for row in range(rows if len(bias) else 0):
                    for column in range(0, _ROW_BYTES, CACHE_LINE):
                        add_vector(own + row * _ROW_BYTES + column, address_of(bias[index, half]) + column)
            finish(sums, rows, halves, epilogue, target, stride)


@kernel
def _multiply(
    x: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    chain: int,
    epilogue: Epilogue,
    threads: int,
) -> None:
    counter, blocks = np.zeros(1, np.int64), row_blocks(starts)
    on_threads(threads, _work, (x, blocks, panels, bias, out, chain, epilogue, counter))
