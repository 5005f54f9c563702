"""Paged attention, with one summation order per query whatever the batch, chunking or prefix sharing.

Queries are processed in tiles that share their reads of the cache: adjacent tokens of one sequence, and sequences with
a common prefix. A key that a query must not see gets the weight 0, and adding 0 changes no bit, so the other members of
a tile do not affect the result.
"""

import numpy as np

from rowmill.backends.kernels.cpu import float_cache, int16_cache
from rowmill.backends.kernels.cpu.cache import PageSlice, rotate_and_store
from rowmill.backends.kernels.cpu.compiling import by_element_type, kernel, subroutine, task_loop
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.page_tiles import BLOCK, BLOCKS_AHEAD, RUN
from rowmill.backends.kernels.cpu.rowwise import copy_padded, soft_cap
from rowmill.backends.kernels.cpu.simd import LANES, address_of, aligned_empty, divide_vector, fill_outside, softmax_at
from rowmill.backends.kernels.cpu.threads import finish_task, next_task, on_threads, task_counters, wait_for_tasks
from rowmill.backends.kernels.cpu.tiles import TILE_ROWS, VECTORS

_QUERIES_PER_TILE = 8 * TILE_ROWS
# Sequences share a tile if at least this fraction of their blocks is common.
_MIN_COMMON = 1 / 3
_VECTOR_BYTES = LANES * FLOAT_BYTES
_UNSEEN = np.float32(-np.inf)
# A tile reads, or prefetches, up to so many blocks past its own last one.
_OVERRUN = BLOCKS_AHEAD + VECTORS
# Writes a padded query to `target`, in strips that are `stride` words apart.
_lay_out_query = by_element_type(float32=float_cache.lay_out_query, int32=int16_cache.lay_out_query)
# Writes the scores of `height` queries at `left` against VECTORS blocks of keys.
_score_tile = by_element_type(float32=float_cache.score_tile, int32=int16_cache.score_tile)
# Converts, in place, the softmax weights of a run of `count` blocks into the form that `_mix_tile` reads.
_lay_out_weights = by_element_type(float32=float_cache.lay_out_weights, int32=int16_cache.lay_out_weights)
# Adds the weighted values of a run's first `depth` positions to `height` rows at `out`.
_mix_tile = by_element_type(float32=float_cache.mix_tile, int32=int16_cache.mix_tile)


@kernel
def plan_tiles(offsets: np.ndarray, tables: np.ndarray, full_blocks: np.ndarray, group: int) -> np.ndarray:
    """Plan the tiles, [tiles, 3]: first token, stop token, and the leading blocks that the tile's spans share.

    Span i is tokens offsets[i] to offsets[i + 1], and all of them come after its first `full_blocks[i]` blocks.
    `group` is the number of query heads for each KV head.
    """
    height = max(1, _QUERIES_PER_TILE // group)
    tiles, count = np.empty((offsets[-1], 3), np.int64), 0
    for span in range(len(tables)):
        start, stop = offsets[span], offsets[span + 1]
        if span and stop - tiles[count - 1, 0] <= height:
            max_common = min(full_blocks[span], tiles[count - 1, 2] or full_blocks[span - 1])
            common = 0
            while common < max_common and tables[span, common] == tables[span - 1, common]:
                common += 1
            if common and common >= _MIN_COMMON * max(full_blocks[span], full_blocks[span - 1]):
                tiles[count - 1, 1], tiles[count - 1, 2] = stop, common
                continue
        for first in range(start, stop, height):
            tiles[count, 0], tiles[count, 1], tiles[count, 2] = first, min(first + height, stop), 0
            count += 1
    return tiles[:count]


@subroutine
def _list_parts(visible: np.ndarray, spans: np.ndarray, common: int, group: int, parts: np.ndarray) -> tuple[int, int]:
    """Split a tile into parts: all its rows against the common blocks, then each span against its other blocks.

    A part is (first row, stop row, span, first block, stop position). Returns the number of parts, and the first block
    that any row attends to.
    """
    origin = visible[0, 0]
    for token in range(len(visible)):
        origin = min(origin, visible[token, 0])
    origin //= BLOCK
    # No run is split between two parts.
    shared = max(origin, common // RUN * RUN)
    parts[0, 0], parts[0, 1], parts[0, 2], parts[0, 3] = 0, len(spans) * group, spans[0], origin
    parts[0, 4], count, start = shared * BLOCK, 1, 0
    for stop in range(1, len(spans) + 1):
        if stop == len(spans) or spans[stop] != spans[start]:
            parts[count, 0], parts[count, 1], parts[count, 2] = start * group, stop * group, spans[start]
            # Blocks before a span's sliding window may have lost their pages.
            parts[count, 3], parts[count, 4] = max(shared, visible[start, 0] // BLOCK), visible[stop - 1, 1]
            count, start = count + 1, stop
    return count, origin


@subroutine
def _list_blocks(
    parts: np.ndarray, tables: np.ndarray, head: int, page_bytes: int, half: int, blocks: np.ndarray
) -> int:
    """Write the addresses of the parts' keys, and then of their values, to `blocks`. Returns how many of each.

    `head` is the address of the head's keys in page 0, and its values are `half` bytes further on.
    """
    count = 0
    for part in range(len(parts)):
        for block in range(parts[part, 3], -(-parts[part, 4] // BLOCK)):
            blocks[count] = head + tables[parts[part, 2], block] * page_bytes
            count += 1
    for index in range(count):
        blocks[count + index] = blocks[index] + half
    return count


@subroutine
def _softmax_row(
    scores: np.ndarray, stride: int, blocks: int, first: int, stop: int, cap: float, sink: float
) -> np.float32:
    """Replace a row's scores `first` to `stop` by their softmax numerators and the others by 0. Returns the sum.

    The scores of consecutive blocks are `stride` values apart.
    """
    for block in range(blocks if cap else 0):
        soft_cap(scores[block * stride : block * stride + BLOCK], cap)
    for block in range(-(-first // BLOCK)):
        fill_outside(address_of(scores) + block * stride * FLOAT_BYTES, first - block * BLOCK, BLOCK, _UNSEEN)
    for block in range(stop // BLOCK, blocks):
        fill_outside(address_of(scores) + block * stride * FLOAT_BYTES, 0, stop - block * BLOCK, _UNSEEN)
    return softmax_at(address_of(scores), stride, blocks, sink)


@subroutine
def _attend_tile(
    qkv: np.ndarray,  # [the tile's tokens, the query heads and any others, head_size]
    visible: np.ndarray,
    parts: np.ndarray,
    origin: int,
    blocks: int,  # the address of what `_list_blocks` wrote
    heads: tuple[int, int],  # the first query head, and how many
    settings: tuple[np.float32, np.float32],  # the scale and the cap
    sinks: np.ndarray,
    pool: np.ndarray,
    query: np.ndarray,  # [head_size rounded up to LANES], with zeros beyond head_size
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    (first_head, group), (scale, cap), size = heads, settings, out.shape[2]
    rows, padded = len(qkv) * group, len(query)
    # An odd stride keeps a row's vectors from mapping to the same few CPU cache sets.
    stride = (rows | 1) * LANES
    # [rows]; [rows, padded]; [strips, rows, LANES]; [blocks, rows, BLOCK]
    room = (rows | 1) * padded
    totals, mixed, queries, scores = scratch, scratch[room:], address_of(scratch[2 * room :]), scratch[3 * room :]
    for token in range(len(qkv)):
        for member in range(group):
            copy_padded(query, qkv[token, first_head + member], scale)
            _lay_out_query(pool, queries + (token * group + member) * _VECTOR_BYTES, stride, query)
    for index in range(rows * padded):
        mixed[index] = 0
    for part in range(len(parts)):
        top, bottom, first, stop = parts[part, 0], parts[part, 1], parts[part, 3], -(-parts[part, 4] // BLOCK)
        # A tile takes VECTORS blocks. Scores of blocks past the part's end are overwritten, or never read.
        for block in range(first, stop, VECTORS):
            target, addresses = (
                address_of(scores) + (block - origin) * stride * FLOAT_BYTES,
                blocks + 8 * (block - first),
            )
            for row in range(top, bottom, TILE_ROWS):
                at = row * _VECTOR_BYTES
                _score_tile(pool, min(TILE_ROWS, bottom - row), target + at, queries + at, stride, addresses, size)
        blocks += 8 * (stop - first)
        for token in range(top // group, bottom // group if part else 0):
            start, end = visible[token, 0] - origin * BLOCK, visible[token, 1] - origin * BLOCK
            for member in range(group):
                row, sink = token * group + member, sinks[first_head + member]
                totals[row] = _softmax_row(scores[row * BLOCK :], stride, stop - origin, start, end, cap, sink)
    for part in range(len(parts)):
        top, bottom, block, length = parts[part, 0], parts[part, 1], parts[part, 3], parts[part, 4]
        while block * BLOCK < length:
            # Later positions hold stale data.
            depth = min((RUN - block % RUN) * BLOCK, length - block * BLOCK)
            count, weights = -(-depth // BLOCK), address_of(scores) + (block - origin) * stride * FLOAT_BYTES
            _lay_out_weights(pool, bottom - top, weights + top * _VECTOR_BYTES, stride, blocks, count)
            for row in range(top, bottom, TILE_ROWS):
                target, left = address_of(mixed) + row * padded * FLOAT_BYTES, weights + row * _VECTOR_BYTES
                _mix_tile(pool, min(TILE_ROWS, bottom - row), target, padded, left, stride, blocks, depth)
            block, blocks = block + count, blocks + 8 * count
    for token in range(len(qkv)):
        for member in range(group):
            row, target, vectorized = token * group + member, out[token, first_head + member], size // LANES * LANES
            for start in range(0, vectorized * FLOAT_BYTES, _VECTOR_BYTES):
                divide_vector(address_of(target) + start, address_of(mixed[row * padded :]) + start, totals[row])
            for index in range(vectorized, size):
                target[index] = mixed[row * padded + index] / totals[row]


@task_loop
def _attention_tasks(
    thread: int, qkv: np.ndarray, head_norms: np.ndarray, epsilon: float, rotary: np.ndarray, growth: np.ndarray,
    slots: np.ndarray, visible: np.ndarray, spans: np.ndarray, tiles: np.ndarray, tables: np.ndarray,
    settings: tuple[np.float32, np.float32], sinks: np.ndarray, pool: np.ndarray, page_slice: PageSlice,
    out: np.ndarray, buffers: tuple[np.ndarray, ...], counters: np.ndarray,
) -> None:  # fmt: skip
    """One thread's loop. The first tasks rotate and store tokens; each later task is one tile for one KV head."""
    (first_word, kv_heads, words), heads, threads = page_slice, len(sinks), len(buffers[0])
    vectors, scratch, parts, blocks = buffers[0][thread], buffers[1][thread], buffers[2][thread], buffers[3][thread]
    group, tokens_per_task = heads // kv_heads, min(BLOCK, max(1, len(slots) // (2 * threads)))
    stores, task = -(-len(slots) // tokens_per_task), next_task(counters)
    while task < stores:
        tokens = slice(task * tokens_per_task, (task + 1) * tokens_per_task)
        rotate_and_store(
            qkv[tokens],
            heads,
            head_norms,
            epsilon,
            rotary[tokens],
            growth[tokens],
            slots[tokens],
            pool,
            page_slice,
            vectors,
        )
        finish_task(counters)
        task = next_task(counters)
    wait_for_tasks(counters, stores)
    # Double buffering: a task's blocks are listed during the previous task, whose last tiles prefetch them.
    task, turn, last = task - stores, 0, (0, 0, 0, 0, 0, 0)
    while True:
        listed = 0, 0, 0, 0, 0, 0
        if task < len(tiles) * kv_heads:
            head, tile = divmod(task, len(tiles))
            start, stop = tiles[tile, 0], tiles[tile, 1]
            count, origin = _list_parts(visible[start:stop], spans[start:stop], tiles[tile, 2], group, parts[turn])
            address, half = address_of(pool) + (first_word + head * words) * FLOAT_BYTES, words // 2 * FLOAT_BYTES
            used = 2 * _list_blocks(parts[turn][:count], tables, address, pool.strides[0], half, blocks[turn])
            listed, task = (used, start, stop, count, origin, head), next_task(counters) - stores
        used, start, stop, count, origin, head = last
        if used:
            tile_blocks = blocks[1 - turn]
            for index in range(_OVERRUN):
                tile_blocks[used + index] = blocks[turn, min(index, listed[0] - 1)] if listed[0] else tile_blocks[0]
            _attend_tile(
                qkv[start:stop], visible[start:stop], parts[1 - turn][:count], origin, address_of(tile_blocks),
                (head * group, group), settings, sinks, pool, vectors[0], scratch, out[start:stop],
            )  # fmt: skip
        if not listed[0]:
            return
        turn, last = 1 - turn, listed


@kernel
def attend(
    qkv: np.ndarray,  # [tokens, (heads + 2 * kv_heads) * head_size], changed in place
    size: int,
    head_norms: np.ndarray,  # this and the next four as for `rotate_and_store`
    epsilon: float,
    rotary: np.ndarray,
    growth: np.ndarray,
    slots: np.ndarray,
    visible: np.ndarray,  # [tokens, 2]: (start, stop) of the positions that each token attends to
    spans: np.ndarray,  # [tokens]: its row of `tables`
    tiles: np.ndarray,
    tables: np.ndarray,  # [spans, blocks] of pages
    scale: float,
    cap: float,  # or 0
    sinks: np.ndarray,  # [heads]; minus infinity for none
    pool: np.ndarray,
    page_slice: PageSlice,
    threads: int,
) -> np.ndarray:
    """Store the tokens' keys and values, then attend. Returns [tokens, heads * head_size], written only for `tiles`."""
    out = aligned_empty(len(qkv), len(sinks) * size)
    padded, group, max_blocks = -(-size // LANES) * LANES, len(sinks) // page_slice[1], tables.shape[1] + VECTORS
    max_tokens = max(1, _QUERIES_PER_TILE // group)
    buffers = (
        # Three rows for `rotate_and_store`, and one of padding against false sharing.
        np.zeros((threads, 4, padded), np.float32),
        aligned_empty(threads, (max_tokens * group | 1) * (3 * padded + max_blocks * BLOCK)),
        np.empty((threads, 2, max_tokens + 1, 5), np.int64),
        np.empty((threads, 2, 2 * (max_tokens + 1) * max_blocks + _OVERRUN), np.int64),
    )
    arguments = (
        qkv.reshape(len(qkv), qkv.shape[1] // size, size), head_norms, epsilon, rotary, growth, slots, visible, spans,
        tiles, tables, (np.float32(scale), np.float32(cap)), sinks, pool, page_slice,
        out.reshape(len(qkv), len(sinks), size), buffers, task_counters(),
    )  # fmt: skip
    on_threads(threads, _attention_tasks, arguments)
    return out
