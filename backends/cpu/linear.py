"""Matrix products whose rows have the same bits in any batch and on any number of threads."""

from dataclasses import dataclass

import numba
import numpy as np
from numba import prange

from rowmill.backends.cpu.compiling import kernel, next_task, parallel_kernel
from rowmill.backends.cpu.ir import FLOAT_BYTES
from rowmill.backends.cpu.rowwise import NO_ACTIVATION, activate
from rowmill.backends.cpu.simd import CACHE_LINE, LANES, address_of, aligned_empty, aligned_zeros, copy_vector, round_up
from rowmill.backends.cpu.tiles import PANEL, PREFETCHES, TILE_ROWS, panel_tile

# Each output is the sum, in order, of one chain per DEPTH inputs. Changing DEPTH changes bits; _ROW_BLOCK does not.
DEPTH = 768
# Logits can be large sums of small terms, whose rounding adds up over a document. Shorter chains round less.
LOGIT_DEPTH = 64
_ROW_BLOCK = 16 * TILE_ROWS


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix cut into panels of PANEL outputs, each contiguous, so that it streams from memory."""

    # [ceil(outputs / PANEL), 1, inputs, PANEL]. If gated, 2 for the 1: a panel of the gate, and what it multiplies.
    panels: np.ndarray
    bias: np.ndarray  # [as many panels or none, 1 or 2, PANEL]
    outputs: int

    @classmethod
    def pack(cls, weight: np.ndarray, bias: np.ndarray | None, gated: bool = False) -> "PackedMatrix":
        halves = weight.reshape(2, -1, weight.shape[1]) if gated else weight[None]
        count, outputs, inputs = halves.shape
        panels = aligned_zeros(round_up(outputs, PANEL) // PANEL, count, inputs, PANEL)
        for index, panel in enumerate(panels):
            rows = halves[:, index * PANEL : (index + 1) * PANEL]
            panel[:, :, : rows.shape[1]] = rows.transpose(0, 2, 1)
        if bias is None:
            return cls(panels, np.zeros((0, count, PANEL), np.float32), outputs)
        by_panel = _padded(bias.reshape(count, outputs)).reshape(count, -1, PANEL).transpose(1, 0, 2)
        return cls(panels, by_panel.copy(), outputs)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Rows of the original matrix: an embedding tied to the output head needs no second copy."""
        found = aligned_empty(len(indices), self.panels.shape[2])
        found[:] = self.panels[indices // PANEL, 0, :, indices % PANEL]
        return found


def linear(
    x: np.ndarray,
    matrix: PackedMatrix,
    chain: int = DEPTH,
    activation: int = NO_ACTIVATION,
    residual: np.ndarray | None = None,
) -> np.ndarray:
    """[rows, inputs] -> [rows, outputs], either activated or added to `residual`, which it may overwrite."""
    out = aligned_empty(len(x), len(matrix.panels) * PANEL) if residual is None else _padded(residual)
    arguments = matrix.panels, matrix.bias, out, chain, activation, residual is not None
    _multiply(np.ascontiguousarray(x), *arguments, numba.get_num_threads())
    return np.ascontiguousarray(out[:, : matrix.outputs])


def _padded(rows: np.ndarray) -> np.ndarray:
    missing = -rows.shape[1] % PANEL
    return np.pad(rows, [(0, 0), (0, missing)]) if missing else np.ascontiguousarray(rows)


@kernel
def _lay_out(x: np.ndarray, borders: np.ndarray, strips: np.ndarray) -> None:
    """Copy rows into the form that tiles read. `strips` is [rows, inputs rounded up], and a tile fills its own rows."""
    inputs, whole = x.shape[1], x.shape[1] // LANES * LANES
    for tile in range(len(borders) - 1):
        height = borders[tile + 1] - borders[tile]
        own = strips[borders[tile] :].reshape(-1)
        for row in range(height):
            source = x[borders[tile] + row]
            for start in range(0, whole, LANES):
                target = address_of(own) + (start * height + row * LANES) * FLOAT_BYTES
                copy_vector(target, address_of(source) + start * FLOAT_BYTES)
            for index in range(whole, inputs):
                own[whole * height + row * LANES + index - whole] = source[index]


@kernel
def _multiply_panel(
    strips: np.ndarray,
    borders: np.ndarray,
    panel: int,  # the address of [inputs, PANEL]
    following: int,  # of the panel that this thread takes next
    inputs: int,
    chain: int,
    out: int,
    stride: int,
    add: bool,
) -> None:
    tiles, row_bytes = len(borders) - 1, PANEL * FLOAT_BYTES
    step = min(CACHE_LINE, -(-LANES * row_bytes // (PREFETCHES * tiles)))
    for first in range(0, inputs, DEPTH):
        stop = min(first + DEPTH, inputs)
        # While the tiles reuse this slab of weights from cache, each fetches its share of the next.
        ahead = panel + stop * row_bytes if stop < inputs else following
        for tile in range(tiles):
            row, height = borders[tile], borders[tile + 1] - borders[tile]
            target, start = out + row * stride * FLOAT_BYTES, first
            while start < stop:
                depth = min(chain, stop - start)
                left = address_of(strips) + (row * strips.shape[1] + start * height) * FLOAT_BYTES
                right, adds = panel + start * row_bytes, add or start > 0
                panel_tile(height, target, stride, left, height * LANES, right, depth, adds, ahead, step)
                ahead += depth // LANES * PREFETCHES * step
                start += chain


@kernel
def _add_bias(rows: np.ndarray, column: int, bias: np.ndarray) -> None:
    for row in range(len(rows)):
        values = rows[row, column:]
        for index in range(PANEL):
            values[index] += bias[index]


@kernel
def _work(
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    chain: int,
    activation: int,
    add: bool,
    counter: np.ndarray,
) -> None:
    """One thread's share. A task is one block of rows against one panel, or against a gated pair."""
    (count, halves, inputs, _), width = panels.shape, out.shape[1]
    blocks, panel_bytes = -(-len(x) // _ROW_BLOCK), inputs * PANEL * FLOAT_BYTES
    strips = aligned_empty(min(len(x), _ROW_BLOCK), -(-inputs // LANES) * LANES)
    sums = aligned_empty(2 * _ROW_BLOCK, PANEL).reshape(2, _ROW_BLOCK, PANEL)
    task = next_task(counter)
    while task < blocks * count:
        block = task // count
        first, stop = block * len(x) // blocks, (block + 1) * len(x) // blocks
        rows, tiles = stop - first, -(-(stop - first) // TILE_ROWS)
        # Even tiles: 32 rows are 5+5+6+5+5+6, since a last tile of 2 would leave the multipliers idle.
        borders = np.arange(tiles + 1) * rows // tiles
        _lay_out(x[first:stop], borders, strips)
        while task // count == block:
            index, task = task % count, next_task(counter)
            panel = address_of(panels) + index * halves * panel_bytes
            following = address_of(panels) + task % count * halves * panel_bytes
            target = address_of(out) + (first * width + index * PANEL) * FLOAT_BYTES
            if activation == NO_ACTIVATION:
                _multiply_panel(strips, borders, panel, following, inputs, chain, target, width, add)
                if len(bias):
                    _add_bias(out[first:stop], index * PANEL, bias[index, 0])
                continue
            for half in range(halves):
                own = panel + half * panel_bytes
                after = own + panel_bytes if half + 1 < halves else following
                _multiply_panel(strips, borders, own, after, inputs, chain, address_of(sums[half]), PANEL, False)
                if len(bias):
                    _add_bias(sums[half, :rows], 0, bias[index, half])
            activate(sums[0, :rows].reshape(-1), sums[1, : rows * (halves - 1)].reshape(-1), activation)
            for row in range(rows):
                for column in range(0, PANEL, LANES):
                    source = address_of(sums) + (row * PANEL + column) * FLOAT_BYTES
                    copy_vector(target + (row * width + column) * FLOAT_BYTES, source)


@parallel_kernel
def _multiply(
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    chain: int,
    activation: int,
    add: bool,
    threads: int,
) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _work(x, panels, bias, out, chain, activation, add, counter)
