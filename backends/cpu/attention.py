"""Attention over a paged cache, with one summation order per query whatever the batch, chunking or sharing.

keys:   [blocks, kv_heads, head_size, BLOCK], transposed so that a block's scores are one small matrix product
values: [blocks, kv_heads, BLOCK, head_size rounded up to LANES]

Queries are handled in tiles that share their reads of the cache. A key that one query of a tile must not see gets
the weight 0, and adding 0 changes no bit, so the tile's other members do not matter.
"""

import numpy as np
from numba import prange

from rowmill.backends.blocks import BLOCK
from rowmill.backends.cpu.rowwise import scale_by_rms
from rowmill.backends.cpu.simd import (
    FLOAT_BYTES,
    LANES,
    PANEL,
    TILE_ROWS,
    address_of,
    exp,
    kernel,
    max_at,
    narrow_tile,
    parallel_kernel,
    sum_at,
    wide_tile,
)

assert BLOCK == LANES, "one vector holds the scores of one block"

QUERIES_PER_TILE = 8 * TILE_ROWS
_CACHE_LINE = 64


@parallel_kernel
def rotate_and_store(
    qkv: np.ndarray,  # [tokens, heads + 2 * kv_heads, head_size], changed in place
    head_norms: np.ndarray,  # [2, head_size] for queries and keys, or empty
    epsilon: float,
    rotary: np.ndarray,  # [tokens, 2, rotated size / 2]
    slots: np.ndarray,  # [tokens]: block * BLOCK + offset
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    kv_heads, size, half = keys.shape[1], qkv.shape[2], rotary.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    for token in prange(len(qkv)):
        cos, sin = rotary[token, 0], rotary[token, 1]
        for head in range(heads + kv_heads):
            if len(head_norms):
                scale_by_rms(qkv[token, head], head_norms[int(head >= heads)], epsilon)
            low, high = qkv[token, head, :half], qkv[token, head, half:]
            for index in range(half):
                a, b = low[index], high[index]
                low[index] = a * cos[index] - b * sin[index]
                high[index] = b * cos[index] + a * sin[index]
        block, offset = slots[token] // BLOCK, slots[token] % BLOCK
        for head in range(kv_heads):
            for index in range(size):
                keys[block, head, index, offset] = qkv[token, heads + head, index]
            for index in range(size):
                values[block, head, offset, index] = qkv[token, heads + kv_heads + head, index]


@parallel_kernel
def carry(
    keys: np.ndarray,  # here with the layers as a second axis
    values: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    sinks: int,
    shift: int,
    length: int,
    turn: np.ndarray,  # [2, rotated size / 2]
) -> None:
    """Make a `Move`."""
    half = turn.shape[1]
    for task in prange(keys.shape[1] * keys.shape[2]):
        layer, head = divmod(np.int64(task), keys.shape[2])
        held_keys = np.empty((length, keys.shape[3]), np.float32)
        held_values = np.empty((length, values.shape[4]), np.float32)
        for position in range(length):
            block, offset = divmod(position if position < sinks else position + shift, BLOCK)
            key = held_keys[position]
            for index in range(len(key)):
                key[index] = keys[sources[block], layer, head, index, offset]
                held_values[position, index] = values[sources[block], layer, head, offset, index]
            for index in range(half if position >= sinks else 0):
                a, b = key[index], key[half + index]
                key[index] = a * turn[0, index] - b * turn[1, index]
                key[half + index] = b * turn[0, index] + a * turn[1, index]
        for position in range(length):
            block, offset = divmod(position, BLOCK)
            for index in range(keys.shape[3]):
                keys[targets[block], layer, head, index, offset] = held_keys[position, index]
                values[targets[block], layer, head, offset, index] = held_values[position, index]


@kernel
def _score(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, blocks: np.ndarray, head: int, out: np.ndarray
) -> None:
    """out[query, position] = query . key, for every position of `blocks`."""
    rows, size = queries.shape
    stride = out.shape[1]
    for index in range(len(blocks)):
        slab = blocks[index] * keys.shape[1] + head
        right = address_of(keys) + slab * size * BLOCK * FLOAT_BYTES
        ahead = address_of(values) + slab * values.shape[3] * BLOCK * FLOAT_BYTES
        for row in range(0, rows, TILE_ROWS):
            target = address_of(out) + (row * stride + index * BLOCK) * FLOAT_BYTES
            left = address_of(queries) + row * size * FLOAT_BYTES
            step = 0 if row else _CACHE_LINE
            narrow_tile(min(TILE_ROWS, rows - row), target, stride, left, size, right, BLOCK, size, 0, ahead, step)


@kernel
def _weigh(scores: np.ndarray, first: int, stop: int) -> np.float32:
    """Replace scores `first` to `stop` by their softmax numerators and the others by 0. Returns the sum."""
    top = max_at(address_of(scores) + first * FLOAT_BYTES, stop - first)
    for index in range(len(scores)):
        scores[index] = exp(scores[index] - top)
    scores[:first] = 0
    scores[stop:] = 0
    return sum_at(address_of(scores), len(scores))


@kernel
def _mix(weights: np.ndarray, values: np.ndarray, blocks: np.ndarray, head: int, length: int, out: np.ndarray) -> None:
    """out[query] = weights[query] @ values, over the first `length` positions: later ones hold stale data."""
    rows, size = out.shape
    stride = weights.shape[1]
    for index in range(len(blocks)):
        depth = min(BLOCK, length - index * BLOCK)
        slab = address_of(values) + (blocks[index] * values.shape[1] + head) * BLOCK * size * FLOAT_BYTES
        for row in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - row)
            left = address_of(weights) + (row * stride + index * BLOCK) * FLOAT_BYTES
            column = 0
            while column < size:
                target = address_of(out) + (row * size + column) * FLOAT_BYTES
                right = slab + column * FLOAT_BYTES
                if size - column >= PANEL:
                    wide_tile(height, target, size, left, stride, right, size, depth, index, right, 0)
                    column += PANEL
                else:
                    narrow_tile(height, target, size, left, stride, right, size, depth, index, right, 0)
                    column += LANES


@kernel
def _attend_tile(
    qkv: np.ndarray,  # [the tile's tokens, heads + 2 * kv_heads, head_size]
    visible: np.ndarray,  # [the tile's tokens, 2]
    table: np.ndarray,
    head: int,
    scale: float,
    keys: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    group, size = out.shape[1] // keys.shape[1], out.shape[2]
    rows = len(qkv) * group
    blocks = table[visible[0, 0] // BLOCK : (visible[-1, 1] + BLOCK - 1) // BLOCK]
    origin = visible[0, 0] // BLOCK * BLOCK
    queries = np.empty((rows, size), np.float32)
    for row in range(rows):
        query = qkv[row // group, head * group + row % group]
        for index in range(size):
            queries[row, index] = query[index] * np.float32(scale)
    weights = np.empty((rows, len(blocks) * BLOCK), np.float32)
    _score(queries, keys, values, blocks, head, weights)
    totals = np.empty(rows, np.float32)
    for row in range(rows):
        totals[row] = _weigh(weights[row], visible[row // group, 0] - origin, visible[row // group, 1] - origin)
    mixed = np.empty((rows, values.shape[3]), np.float32)
    _mix(weights, values, blocks, head, visible[-1, 1] - origin, mixed)
    for row in range(rows):
        target = out[row // group, head * group + row % group]
        for index in range(size):
            target[index] = mixed[row, index] / totals[row]


@parallel_kernel
def attend(
    qkv: np.ndarray,
    visible: np.ndarray,  # [tokens, 2]: each token sees the positions from the first up to the second
    tiles: np.ndarray,  # [tiles, 3]: first token, last token + 1, row of `tables`
    tables: np.ndarray,  # [spans, blocks]
    scale: float,
    keys: np.ndarray,
    values: np.ndarray,
    threads: int,
) -> np.ndarray:
    """[tokens, heads, head_size]"""
    kv_heads = keys.shape[1]
    out = np.empty((len(qkv), qkv.shape[1] - 2 * kv_heads, qkv.shape[2]), np.float32)
    # Tasks are dealt out in turn: a long prefill's tiles lie together, and cost far more than the others.
    for thread in prange(threads):
        for task in range(np.int64(thread), len(tiles) * kv_heads, threads):
            head, tile = divmod(task, len(tiles))
            start, stop, span = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
            _attend_tile(qkv[start:stop], visible[start:stop], tables[span], head, scale, keys, values, out[start:stop])
    return out
