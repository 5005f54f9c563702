"""Attention over the paged cache, with one summation order per query whatever the batch, chunking or sharing.

Queries are handled in tiles that share their reads of the cache: neighbouring tokens of one row, and rows with a
common prefix. A key that one query of a tile must not see gets the weight 0, and adding 0 changes no bit, so the
tile's other members do not matter.
"""

from typing import Any

import numpy as np
from numba import get_num_threads

from rowmill.backends.kernels.cpu.cache import BLOCK
from rowmill.backends.kernels.cpu.compiling import kernel, subroutine
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.rowwise import soft_cap
from rowmill.backends.kernels.cpu.simd import CACHE_LINE, LANES, address_of, aligned_empty, softmax_at
from rowmill.backends.kernels.cpu.threads import next_task, on_threads
from rowmill.backends.kernels.cpu.tiles import PANEL, TILE_ROWS, VECTORS, key_tile, narrow_value_tile, value_tile

_QUERIES_PER_TILE = 8 * TILE_ROWS
# Rows share a tile if this part of their blocks is common.
_LEAST_COMMON = 1 / 3
# The values of so many blocks stay in the first cache while all queries of a tile pass over them.
_BLOCKS_AT_ONCE = 4
_UNSEEN = np.float32(-np.inf)


@kernel
def plan_tiles(offsets: np.ndarray, tables: np.ndarray, settled: np.ndarray, group: int) -> np.ndarray:
    """[tiles, 3]: first token, last token + 1, and how many first blocks the tile's spans have in common.

    Span i is tokens offsets[i] to offsets[i + 1], and all of them come after its first `settled[i]` blocks.
    `group` is the number of query heads for each KV head.
    """
    height = max(1, _QUERIES_PER_TILE // group)
    tiles, count = np.empty((offsets[-1], 3), np.int64), 0
    for span in range(len(tables)):
        start, stop = offsets[span], offsets[span + 1]
        if span and stop - tiles[count - 1, 0] <= height:
            most = min(settled[span], tiles[count - 1, 2] or settled[span - 1])
            common = 0
            while common < most and tables[span, common] == tables[span - 1, common]:
                common += 1
            if common and common >= _LEAST_COMMON * max(settled[span], settled[span - 1]):
                tiles[count - 1, 1], tiles[count - 1, 2] = stop, common
                continue
        for first in range(start, stop, height):
            tiles[count, 0], tiles[count, 1], tiles[count, 2] = first, min(first + height, stop), 0
            count += 1
    return tiles[:count]


@subroutine
def _score(
    queries: np.ndarray,  # [strips, rows, LANES]
    scores: np.ndarray,  # [blocks and VECTORS spare ones, rows, BLOCK], from the first of `slabs`
    first: int,
    stop: int,
    slabs: np.ndarray,  # block * kv_heads + head
    keys: np.ndarray,
    size: int,
) -> None:
    """Rows `first` to `stop` against every key. A tile takes VECTORS blocks, so the last block fills the last tile."""
    rows = scores.shape[1]
    pages = np.empty(len(slabs) + VECTORS, np.int64)
    for index in range(len(pages) if len(slabs) else 0):
        pages[index] = slabs[min(index, len(slabs) - 1)] * keys.shape[2] * BLOCK * FLOAT_BYTES
    for index in range(0, len(slabs), VECTORS):
        for row in range(first, stop, TILE_ROWS):
            target = address_of(scores) + (index * rows + row) * BLOCK * FLOAT_BYTES
            left = address_of(queries) + row * LANES * FLOAT_BYTES
            # While the tiles reuse these pages, each fetches one of the next.
            ahead = address_of(keys) + pages[min(index + VECTORS + (row - first) // TILE_ROWS, len(pages) - 1)]
            height, own_pages = min(TILE_ROWS, stop - row), address_of(pages[index:])
            key_tile(height, target, left, rows * LANES, address_of(keys), own_pages, size, ahead)


@subroutine
def _weigh(scores: np.ndarray, row: int, first: int, stop: int, cap: np.float32, sink: np.float32) -> np.float32:
    """Replace a row's scores `first` to `stop` by their softmax numerators and the others by 0. Returns the sum."""
    for block in range(len(scores) if cap else 0):
        soft_cap(scores[block, row], cap)
    for position in range(first):
        scores[position // BLOCK, row, position % BLOCK] = _UNSEEN
    for position in range(stop, len(scores) * BLOCK):
        scores[position // BLOCK, row, position % BLOCK] = _UNSEEN
    return softmax_at(address_of(scores) + row * BLOCK * FLOAT_BYTES, scores.shape[1] * BLOCK, len(scores), sink)


@subroutine
def _mix(
    weights: np.ndarray, first: int, stop: int, slabs: np.ndarray, length: int, values: np.ndarray, out: np.ndarray
) -> None:
    """Rows `first` to `stop` of `out` take in the first `length` positions: later ones hold stale data."""
    rows, size = weights.shape[1], out.shape[1]
    page_bytes = BLOCK * size * FLOAT_BYTES
    pages = slabs * page_bytes
    for index in range(0, len(pages), _BLOCKS_AT_ONCE):
        depth, own_pages = min(_BLOCKS_AT_ONCE * BLOCK, length - index * BLOCK), address_of(pages) + 8 * index
        # Each tile fetches a line of the following pages for each of its steps.
        fetched = (index + _BLOCKS_AT_ONCE) * page_bytes
        for row in range(first, stop, TILE_ROWS):
            height, column = min(TILE_ROWS, stop - row), 0
            left = address_of(weights) + (index * rows + row) * BLOCK * FLOAT_BYTES
            while column < size:
                target = address_of(out) + (row * size + column) * FLOAT_BYTES
                right = address_of(values) + column * FLOAT_BYTES
                later, skip = divmod(fetched, page_bytes)
                ahead = address_of(values) + (pages[later] + skip if later < len(pages) else pages[-1])
                fetched += _BLOCKS_AT_ONCE * BLOCK * CACHE_LINE
                if PANEL > LANES and size - column >= PANEL:
                    value_tile(height, target, size, left, rows * BLOCK, right, own_pages, depth, ahead)
                    column += PANEL
                else:
                    narrow_value_tile(height, target, size, left, rows * BLOCK, right, own_pages, depth, ahead)
                    column += LANES


@subroutine
def _attend_tile(
    qkv: np.ndarray,  # [the tile's tokens, the query heads and any others, head_size]
    visible: np.ndarray,
    spans: np.ndarray,
    common: int,
    tables: np.ndarray,
    head: int,
    scale: float,
    cap: np.float32,
    sinks: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    kv_heads, size, padded = keys.shape[1], out.shape[2], values.shape[3]
    group = out.shape[1] // kv_heads
    rows = len(qkv) * group
    # An odd number of rows keeps a row's vectors from all falling into the same few sets of the cache.
    room = rows | 1
    queries = np.empty((padded // LANES, room, LANES), np.float32)
    for row in range(rows):
        query = qkv[row // group, head * group + row % group]
        for start in range(0, size, LANES):
            source, target = query[start : start + LANES], queries[start // LANES, row]
            for index in range(len(source)):
                target[index] = source[index] * np.float32(scale)
    lowest, highest = visible[0, 0], visible[0, 1]
    for token in range(len(visible)):
        lowest, highest = min(lowest, visible[token, 0]), max(highest, visible[token, 1])
    origin = lowest // BLOCK
    shared = max(0, common - origin)
    blocks = -(-highest // BLOCK) - origin
    scores = aligned_empty((blocks + VECTORS) * room, BLOCK).reshape(-1, room, BLOCK)
    mixed, totals = np.zeros((rows, padded), np.float32), np.empty(rows, np.float32)
    common_slabs = tables[spans[0], origin : origin + shared] * kv_heads + head
    _score(queries, scores, 0, rows, common_slabs, keys, size)
    for weighed in (False, True):
        start = 0
        while start < len(qkv):
            stop = start + 1
            while stop < len(qkv) and spans[stop] == spans[start]:
                stop += 1
            length = visible[stop - 1, 1] - origin * BLOCK
            own = -(-length // BLOCK)
            # The pages of blocks before a span's window are no longer its own.
            skip = max(shared, visible[start, 0] // BLOCK - origin)
            slabs = tables[spans[start], origin + skip : origin + own] * kv_heads + head
            if weighed:
                _mix(scores[skip:], start * group, stop * group, slabs, length - skip * BLOCK, values, mixed)
            else:
                _score(queries, scores[skip:], start * group, stop * group, slabs, keys, size)
                for row in range(start * group, stop * group):
                    first, end = visible[row // group, 0] - origin * BLOCK, visible[row // group, 1] - origin * BLOCK
                    totals[row] = _weigh(scores[:own], row, first, end, cap, sinks[head * group + row % group])
            start = stop
        if not weighed:
            _mix(scores, 0, rows, common_slabs, shared * BLOCK, values, mixed)
    for row in range(rows):
        target = out[row // group, head * group + row % group]
        for index in range(size):
            target[index] = mixed[row, index] / totals[row]


@subroutine
def _work(
    qkv: np.ndarray, visible: np.ndarray, spans: np.ndarray, tiles: np.ndarray, tables: np.ndarray, scale: float,
    cap: np.float32, sinks: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray, counter: np.ndarray,
) -> None:  # fmt: skip
    """One thread's share. A task is one tile for one KV head."""
    task = next_task(counter)
    while task < len(tiles) * keys.shape[1]:
        head, tile = divmod(task, len(tiles))
        start, stop, common = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        _attend_tile(
            qkv[start:stop], visible[start:stop], spans[start:stop], common, tables, head, scale, cap, sinks, keys,
            values, out[start:stop],
        )  # fmt: skip
        task = next_task(counter)


@kernel
def _attend(threads: int, *given: Any) -> None:
    on_threads(threads, _work, given)


def attend(
    qkv: np.ndarray,
    visible: np.ndarray,  # [tokens, 2]: each token sees the positions from the first up to the second
    spans: np.ndarray,  # [tokens]: its row of `tables`
    tiles: np.ndarray,
    tables: np.ndarray,  # [spans, blocks]
    scale: float,
    cap: np.float32,  # or 0
    sinks: np.ndarray,  # [heads]; minus infinity for none
    keys: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """[tokens, heads, head_size], for the tokens of `tiles`."""
    out, counter = np.empty((len(qkv), len(sinks), qkv.shape[2]), np.float32), np.zeros(1, np.int64)
    _attend(get_num_threads(), qkv, visible, spans, tiles, tables, scale, cap, sinks, keys, values, out, counter)
    return out
