"""Matrix products in any weight format. A row's result has the same bits in any batch and on any number of threads."""

import numpy as np

from rowmill.backends.kernels.cpu.compiling import kernel, subroutine, task_loop
from rowmill.backends.kernels.cpu.integer_weights import HEADER
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.matrices import SLAB, PackedMatrix, lay_out, multiply_slab
from rowmill.backends.kernels.cpu.rowwise import NO_ACTIVATION, activate
from rowmill.backends.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    add_vector,
    address_of,
    aligned_empty,
    copy_vector,
    fetch,
    multiply_vector,
)
from rowmill.backends.kernels.cpu.threads import finish_task, next_task, on_threads, task_counters, wait_for_tasks
from rowmill.backends.kernels.cpu.tiles import PANEL, STEPS_PER_PREFETCH, TILE_ROWS

# In float32, each output is the sum, in order, of one chain per DEPTH inputs. Changing DEPTH changes bits.
DEPTH = 768
# Logits can be large sums of small terms, whose rounding adds up over a document. Shorter chains round less.
LOGIT_DEPTH = 64
# ROW_BLOCK and _STEPS_AHEAD change speed only.
ROW_BLOCK = 16 * TILE_ROWS
_STEPS_AHEAD = 2 * SLAB
_ROW_BYTES = PANEL * FLOAT_BYTES
# Each thread's buffer sizes, in values: for a gated pair's sums, and for `_multiply_panel`.
_SUMS, _SCRATCH = 2 * ROW_BLOCK * PANEL, (TILE_ROWS + SLAB + ROW_BLOCK) * PANEL
# How a product is combined with the values already in its output.
STORE, ADD, MULTIPLY = range(3)
# (scale, activation, its slope, its limit, STORE or ADD or MULTIPLY)
Epilogue = tuple[np.float32, int, np.float32, np.float32, int]
_NO_ROWS, _ONE_EXPERT = np.zeros((0, 0), np.float32), np.zeros(0, np.int64)


def linear(
    x: np.ndarray,
    matrix: PackedMatrix,
    threads: int,
    activation: int = NO_ACTIVATION,
    onto: np.ndarray | None = None,
    combine: int = STORE,
    shape: tuple[float, float] = (0.0, 0.0),
    starts: np.ndarray = _ONE_EXPERT,
    chain: int = DEPTH,
) -> np.ndarray:
    """Multiply [rows, inputs] into [rows, outputs], and combine that with `onto`, which may be overwritten.

    `shape` is the activation's slope and limit. Expert i takes the rows from starts[i] to starts[i + 1].
    """
    out = _multiply(
        _padded(x, matrix.packing.multiple), starts, matrix.panels, matrix.scales, matrix.bias,
        _NO_ROWS if onto is None else _padded(onto, PANEL), chain, matrix.packing.slab, float(matrix.scale), activation,
        *shape, combine, threads,
    )  # fmt: skip
    return np.ascontiguousarray(out[:, : matrix.outputs]) if matrix.outputs % PANEL else out


def _padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    count, width = rows.shape
    if not width % multiple:
        return np.ascontiguousarray(rows)
    padded = np.zeros((count, width + -width % multiple), rows.dtype)  # np.pad takes longer than a small product.
    padded[:, :width] = rows
    return padded


@subroutine
def _multiply_panel(
    left: np.ndarray,  # [rows, words], in which each tile has laid out its own rows
    offsets: np.ndarray,  # the first row of each tile, and the end of the last
    panel: np.ndarray,
    following: int,  # the address of the panel that this thread takes next
    chain: int,
    slab: int,
    sums: int,  # the address of [rows, PANEL], for the result
    scratch: np.ndarray,  # rows of PANEL: a tile of zeros, a widened slab, and the unfinished chains
    out: int,  # the address where the result will go, to prefetch it
    out_stride: int,
) -> None:
    steps, row_bytes, tiles = len(panel), panel.strides[0], len(offsets) - 1
    widened = address_of(scratch) + TILE_ROWS * _ROW_BYTES
    chains, ahead_step = widened + SLAB * _ROW_BYTES, -(-row_bytes * STEPS_PER_PREFETCH // tiles)
    start, slabs = 0, 0
    while start < steps:
        within = start % chain
        stop = min(start + slab, start - within + chain, steps)
        depth = stop - start
        ends = stop == steps or within + depth == chain
        # While the tiles reuse this slab, each fetches its share of a later one.
        later = start + min(_STEPS_AHEAD, steps)
        ahead = address_of(panel) + later * row_bytes if later < steps else following + (later - steps) * row_bytes
        for tile in range(tiles):
            row, height = offsets[tile] - offsets[0], offsets[tile + 1] - offsets[tile]
            for waiting in range(slabs, height if stop == steps else min(slabs + 1, height)):
                fetch(out + (row + waiting) * out_stride, _ROW_BYTES // CACHE_LINE)
            target = (sums if ends else chains) + row * _ROW_BYTES
            begun = chains + row * _ROW_BYTES if within else address_of(scratch)
            tile_inputs, adds = address_of(left) + offsets[tile] * left.strides[0], ends and start >= chain
            multiply_slab(
                panel, height, target, adds, begun, tile_inputs, start, depth, tile == 0, widened, ahead, ahead_step
            )
            ahead += depth // STEPS_PER_PREFETCH * ahead_step
        start, slabs = stop, slabs + 1


@subroutine
def _cut_rows(rows: int, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut each expert's rows into even blocks, and those into even tiles.

    Returns where the tiles start, and for each block its first tile, its last tile + 1, and its expert.
    """
    experts = max(1, len(starts) - 1)
    blocks = np.empty((rows // ROW_BLOCK + experts, 3), np.int64)
    offsets = np.empty(rows // TILE_ROWS + len(blocks) + 1, np.int64)
    count, tiles = 0, 0
    for expert in range(experts):
        first, expert_rows = (starts[expert], starts[expert + 1] - starts[expert]) if len(starts) else (0, rows)
        pieces = -(-expert_rows // ROW_BLOCK)
        for piece in range(pieces):
            top, bottom = first + piece * expert_rows // pieces, first + (piece + 1) * expert_rows // pieces
            # 32 rows are 5+5+6+5+5+6, since a last tile of 2 would leave the multipliers idle.
            needed = -(-(bottom - top) // TILE_ROWS)
            for tile in range(needed):
                offsets[tiles + tile] = top + tile * (bottom - top) // needed
            blocks[count, 0], blocks[count, 1], blocks[count, 2] = tiles, tiles + needed, expert
            count, tiles = count + 1, tiles + needed
    offsets[tiles] = rows
    return offsets[: tiles + 1], blocks[:count]


@subroutine
def _finish(sums: np.ndarray, rows: int, halves: int, epilogue: Epilogue, target: int, stride: int) -> None:
    """Apply the epilogue to `sums`, a flat [2, ROW_BLOCK, PANEL], and write the rows from the address `target` on."""
    values, (scale, activation, slope, limit, combine) = sums[: rows * PANEL], epilogue
    for index in range(len(values) if scale != 1 else 0):
        values[index] *= scale
    if activation != NO_ACTIVATION:
        activate(values, sums[ROW_BLOCK * PANEL :][: rows * PANEL * (halves - 1)], activation, slope, limit)
    for row in range(rows):
        for column in range(0, _ROW_BYTES, CACHE_LINE):
            destination, source = target + row * stride + column, address_of(sums) + row * _ROW_BYTES + column
            if combine == ADD:
                add_vector(destination, source)
            elif combine == MULTIPLY:
                multiply_vector(destination, source)
            else:
                copy_vector(destination, source)


@task_loop
def _product_tasks(
    thread: int, x: np.ndarray, left: np.ndarray, offsets: np.ndarray, blocks: np.ndarray, panels: np.ndarray,
    scales: np.ndarray, bias: np.ndarray, out: np.ndarray, chain: int, slab: int, epilogue: Epilogue,
    buffers: np.ndarray, counters: np.ndarray,
) -> None:  # fmt: skip
    """One thread's loop. The first tasks each lay out one tile of inputs.

    Each later task is a block of rows against one panel, or a gated pair of panels. The products left over after an
    even split are divided by tiles, so that the threads finish together.
    """
    halves, count, stride, tiles = panels.shape[1], out.shape[1] // PANEL, out.strides[0], len(offsets) - 1
    threads, sums, scratch = len(buffers), buffers[thread][:_SUMS], buffers[thread][_SUMS:]
    for index in range(TILE_ROWS * PANEL):
        scratch[index] = 0
    task = next_task(counters)
    while task < tiles:
        top, bottom = offsets[task], offsets[task + 1]
        lay_out(panels, x[top:bottom], address_of(left) + top * left.strides[0])
        finish_task(counters)
        task = next_task(counters)
    wait_for_tasks(counters, tiles)
    task, products = task - tiles, len(blocks) * count
    even = products - products % threads
    cuts = min(threads // max(1, products - even), blocks[-1, 1] - blocks[-1, 0])
    while task < even + (products - even) * cuts:
        product, piece = (task, -1) if task < even else (even + (task - even) // cuts, (task - even) % cuts)
        task = next_task(counters) - tiles
        later = min(task if task < even else even + (task - even) // cuts, products - 1)
        (block, column), later = divmod(product, count), blocks[later // count, 2] * count + later % count
        first, stop, index = blocks[block, 0], blocks[block, 1], blocks[block, 2] * count + column
        if piece >= 0:
            first, stop = first + piece * (stop - first) // cuts, first + (piece + 1) * (stop - first) // cuts
        rows, target = offsets[stop] - offsets[first], address_of(out) + offsets[first] * stride + column * _ROW_BYTES
        for half in range(halves if rows else 0):
            following = address_of(panels[index, 1] if half + 1 < halves else panels[later, 0])
            half_sums, panel = address_of(sums) + half * ROW_BLOCK * _ROW_BYTES, panels[index, half]
            _multiply_panel(
                left, offsets[first : stop + 1], panel, following, chain, slab, half_sums, scratch, target, stride
            )
            at = (index * halves + half) * _ROW_BYTES
            for row in range(rows if len(scales) or len(bias) else 0):
                for part in range(0, _ROW_BYTES, CACHE_LINE):
                    if len(scales):
                        multiply_vector(half_sums + row * _ROW_BYTES + part, address_of(scales) + at + part)
                    if len(bias):
                        add_vector(half_sums + row * _ROW_BYTES + part, address_of(bias) + at + part)
        _finish(sums, rows, halves, epilogue, target, stride)


@kernel
def _multiply(
    x: np.ndarray, starts: np.ndarray, panels: np.ndarray, scales: np.ndarray, bias: np.ndarray, onto: np.ndarray,
    chain: int, slab: int, scale: float, activation: int, slope: float, limit: float, combine: int, threads: int,
) -> np.ndarray:  # fmt: skip
    steps, (offsets, blocks) = panels.shape[2], _cut_rows(len(x), starts)
    out = onto if combine != STORE else aligned_empty(len(x), len(panels) // max(1, len(starts) - 1) * PANEL)
    # Room for a row's strips, and at most one header per strip.
    strips = -(-steps // LANES)
    left = aligned_empty(len(x), (strips + (-(-strips * HEADER // LANES) if len(scales) else 0)) * LANES)
    epilogue = np.float32(scale), activation, np.float32(slope), np.float32(limit), combine
    # Integer sums are folded into float32 after each group, so they need no chains.
    chain = steps if len(scales) else chain
    if len(x):
        buffers = aligned_empty(threads, _SUMS + _SCRATCH)
        arguments = x, left, offsets, blocks, panels, scales, bias, out, chain, slab, epilogue, buffers, task_counters()
        on_threads(threads, _product_tasks, arguments)
    return out
