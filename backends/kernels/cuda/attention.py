"""Paged attention, as one kernel for tall tiles and one for short tiles. `tiling` divides a step between them.

Both apply the same operations to a token, and no sum depends on the tile's height. A partial softmax, or "partial", is
the highest score, the sum of the weights, and the weighted values. Scores are in base 2.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda import tiling
from rowmill.backends.kernels.cuda.device import Gpu, with_all_registers
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.tiling import SPARE_SLOTS, TileShape
from rowmill.backends.kernels.protocol import Attention

_BLOCK, _SEGMENT, _TILE_FIELDS = map(tl.constexpr, (tiling.BLOCK, tiling.SEGMENT, tiling.TILE_FIELDS))
_RESULT, _TWO_PARTIALS = tl.constexpr(tiling.RESULT), tl.constexpr(tiling.TWO_PARTIALS)
_LOG2_E = tl.constexpr(math.log2(math.e))
# The highest score of a softmax that has seen no key.
_LOWEST = tl.constexpr(-1e30)
# The narrowest matrix that tensor cores take.
_NARROWEST = 16
# A stored partial is its weighted values, then its two scalars, padded to keep the next one aligned.
_TAIL = tl.constexpr(4)
# Programs for each multiprocessor. Many steps have no tall tile, and even a program without work takes time.
_TALL_PROGRAMS, _SHORT_PROGRAMS = 4, 64


@triton.jit
def _take_keys(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor, query: tl.tensor, Cache: tl.tensor, table: tl.tensor,
    first: tl.tensor, last: tl.tensor, start: tl.tensor, stop: tl.tensor, scale: tl.tensor,
    MASKED: tl.constexpr, CAP: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr, VALUES: tl.constexpr,
    SIZE: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Extend a partial softmax over the keys from `start` to `stop`. A key's value lies `VALUES` elements after it."""
    lane, column = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    # The page number is loaded an iteration ahead. Loading it in the iteration would halve Triton's pipelining.
    next_page = tl.load(table + start // _BLOCK * GROUPS, start < stop, 0)
    for at in range(start, stop, KEYS):
        keys = (
            Cache + next_page.to(tl.int64) * PAGE + (at - at // _BLOCK * _BLOCK) * SIZE + lane[:, None] * SIZE + column
        )
        next_page = tl.load(table + (at + KEYS) // _BLOCK * GROUPS, at + KEYS < stop, 0)
        # Slots past the end hold another row's data, and 0 times its NaN would be NaN.
        written = (column < SIZE) & (at + lane < stop)[:, None] if MASKED else column < SIZE
        scores, factor = tl.dot(query, tl.trans(tl.load(keys, written, 0.0)), input_precision="ieee"), scale
        if CAP > 0:
            scores, factor = 2 * tl.sigmoid(scores * (scale * (2 / CAP))) - 1, CAP
        if MASKED:
            key = at + lane[None, :]
            scores = tl.where((key >= first[:, None]) & (key <= last[:, None]), scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * factor)
        fade, weights = tl.exp2(top - higher), tl.exp2(tl.fma(scores, factor, -higher[:, None]))
        # A sum's order depends on the tile's thread layout, so this sum is made exact: above 2, a float's low bits
        # count in steps of 2^-22, and its high bits overflow away.
        counted = tl.sum((weights + 2.0).to(tl.int32, bitcast=True), 1)
        top, total = higher, total * fade + counted.to(tl.float32) * 2.0**-22
        values = tl.load(keys + VALUES, written, 0.0)
        mixed = tl.dot(weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return top, total, mixed


@triton.jit
def _empty(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)


@triton.jit
def _fold(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor, later_top: tl.tensor, later_total: tl.tensor,
    later_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Merge two partials. If one is empty, the result is exactly the other."""
    higher = tl.maximum(top, later_top)
    fade, later_fade = tl.exp2(top - higher), tl.exp2(later_top - higher)
    return higher, total * fade + later_total * later_fade, mixed * fade[:, None] + later_mixed * later_fade[:, None]


@triton.jit
def _load_partial(saved: tl.tensor, live: tl.tensor, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mixed = tl.load(saved[:, None] + tl.arange(0, PADDED)[None, :], live[:, None], 0.0)
    return tl.load(saved + PADDED, live, _LOWEST), tl.load(saved + PADDED + 1, live, 0.0), mixed


@triton.jit
def _store_partial(saved: tl.tensor, live: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor) -> None:
    tl.store(saved[:, None] + tl.arange(0, mixed.shape[1])[None, :], mixed, live[:, None])
    tl.store(saved + mixed.shape[1], top, live)
    tl.store(saved + mixed.shape[1] + 1, total, live)


@triton.jit
def _store_result(
    Out: tl.tensor, Sinks: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor, top: tl.tensor,
    total: tl.tensor, mixed: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    fade, column = 1.0, tl.arange(0, mixed.shape[1])[None, :]
    if Sinks is not None:
        sink = tl.load(Sinks + head, live, 0.0) * _LOG2_E
        fade = tl.exp2(top - tl.maximum(top, sink))
        total = total * fade + tl.exp2(sink - tl.maximum(top, sink))
    result = (mixed * (fade / total)[:, None]).to(Out.dtype.element_ty)
    tl.store(Out + (token * HEADS + head)[:, None] * SIZE + column, result, live[:, None] & (column < SIZE))


@triton.jit
def _rows_of(
    tile: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For each row of a tile: its token, its head, whether it is in use, and the offset of its first partial."""
    row = tl.arange(0, ROWS)
    member = tl.program_id(0) // KV_HEADS * TILE_HEADS + row % TILE_HEADS
    token, head = tl.load(tile) + row // TILE_HEADS, tl.program_id(0) % KV_HEADS * (HEADS // KV_HEADS) + member
    live = (row // TILE_HEADS < tl.load(tile + 1)) & (member < HEADS // KV_HEADS)
    slot = tl.load(tile + 5) + row // TILE_HEADS * tl.load(tile + 6)
    return token, head, live, (slot * HEADS + head) * (PADDED + _TAIL)


@triton.jit
def _load_queries(
    Queries: tl.tensor, First: tl.tensor, Last: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Load the queries, and the first and last key that each attends to."""
    column = tl.arange(0, PADDED)[None, :]
    query = tl.load(Queries + (token * HEADS + head)[:, None] * SIZE + column, live[:, None] & (column < SIZE), 0.0)
    return query, tl.load(First + token, live, 2**30), tl.load(Last + token, live, -1)


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["Count"])
def _attend_tall(
    Queries: tl.tensor, Cache: tl.tensor, Out: tl.tensor, Partials: tl.tensor, Tiles: tl.tensor, Count: tl.tensor,
    Tables: tl.tensor, First: tl.tensor, Last: tl.tensor, Sinks: tl.tensor, group: tl.tensor, scale: tl.tensor,
    CAP: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for tall tiles. Registers hold the current segment; earlier ones are merged in the row's first slot."""
    VALUES: tl.constexpr = KV_HEADS * _BLOCK * SIZE
    Cache += tl.program_id(0) % KV_HEADS * _BLOCK * SIZE
    for index in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1, disable_licm=True):
        tile = Tiles + index * _TILE_FIELDS
        token, head, live, _ = _rows_of(tile, HEADS, KV_HEADS, PADDED, ROWS, TILE_HEADS)
        query, first, last = _load_queries(Queries, First, Last, token, head, live, HEADS, SIZE, PADDED)
        table, start, stop = Tables + tl.load(tile + 2) * GROUPS + group, tl.load(tile + 3), tl.load(tile + 4)
        unmasked, saves = tl.load(tile + 7), tl.load(tile + 8)
        # A tile that sees no key still saves its empty partial.
        end = tl.maximum(stop, start + 1)
        for segment in tl.range(start // _SEGMENT * _SEGMENT, end, _SEGMENT, num_stages=1, disable_licm=True):
            low, high = tl.maximum(start, segment), tl.minimum(stop, segment + _SEGMENT)
            middle = tl.maximum(low, tl.minimum(high // KEYS * KEYS, unmasked))
            top, total, mixed = _empty(ROWS, PADDED)
            top, total, mixed = _take_keys(
                top, total, mixed, query, Cache, table, first, last, low, middle, scale, False, CAP, GROUPS, PAGE,
                VALUES, SIZE, KEYS,
            )  # fmt: skip
            top, total, mixed = _take_keys(
                top, total, mixed, query, Cache, table, first, last, middle, high, scale, True, CAP, GROUPS, PAGE,
                VALUES, SIZE, KEYS,
            )  # fmt: skip
            tl.debug_barrier()  # Other threads may have written the earlier segments.
            # Recomputed here, since keeping them would take registers from the loop over keys.
            row_token, row_head, row_is_live, partial_at = _rows_of(tile, HEADS, KV_HEADS, PADDED, ROWS, TILE_HEADS)
            stays_apart = (high == stop) & (saves == _TWO_PARTIALS)
            if (segment > start) & ~stays_apart:
                earlier_top, earlier_total, earlier_mixed = _load_partial(Partials + partial_at, row_is_live, PADDED)
                top, total, mixed = _fold(earlier_top, earlier_total, earlier_mixed, top, total, mixed)
                tl.debug_barrier()
            if (high == stop) & (saves == _RESULT):
                _store_result(Out, Sinks, row_token, row_head, row_is_live, top, total, mixed, HEADS, SIZE)
            else:
                if stays_apart & (segment <= start):
                    # There is no earlier segment. The weighted values of an empty partial are never used.
                    tl.store(Partials + partial_at + PADDED, _LOWEST, row_is_live)
                    tl.store(Partials + partial_at + PADDED + 1, 0.0, row_is_live)
                partial_at += tl.where(stays_apart, HEADS * (PADDED + _TAIL), 0)
                _store_partial(Partials + partial_at, row_is_live, top, total, mixed)


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["Count"])
def _attend_short(
    Queries: tl.tensor, Cache: tl.tensor, Out: tl.tensor, Partials: tl.tensor, Tiles: tl.tensor, Count: tl.tensor,
    Tables: tl.tensor, First: tl.tensor, Last: tl.tensor, Sinks: tl.tensor, group: tl.tensor, scale: tl.tensor,
    CAP: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for short tiles. A row continues its last partial, which covers the segment of the key before `start`."""
    VALUES: tl.constexpr = KV_HEADS * _BLOCK * SIZE
    Cache += tl.program_id(0) % KV_HEADS * _BLOCK * SIZE
    for index in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1, disable_licm=True):
        tile = Tiles + index * _TILE_FIELDS
        token, head, live, partial_at = _rows_of(tile, HEADS, KV_HEADS, PADDED, ROWS, TILE_HEADS)
        query, first, last = _load_queries(Queries, First, Last, token, head, live, HEADS, SIZE, PADDED)
        table, start, stop = Tables + tl.load(tile + 2) * GROUPS + group, tl.load(tile + 3), tl.load(tile + 4)
        partials = tl.load(tile + 6)
        earlier_top, earlier_total, earlier_mixed = _empty(ROWS, PADDED)
        top, total, mixed = _empty(ROWS, PADDED)
        for partial in tl.range(0, partials, num_stages=3):
            earlier_top, earlier_total, earlier_mixed = _fold(
                earlier_top, earlier_total, earlier_mixed, top, total, mixed
            )
            top, total, mixed = _load_partial(Partials + partial_at + partial * HEADS * (PADDED + _TAIL), live, PADDED)
            mixed = tl.where(top[:, None] == _LOWEST, 0.0, mixed)
        first_segment = (start - (partials > 0)) // _SEGMENT * _SEGMENT
        for segment in tl.range(first_segment, stop, _SEGMENT, num_stages=1, disable_licm=True):
            low, high = tl.maximum(start, segment), tl.minimum(stop, segment + _SEGMENT)
            top, total, mixed = _take_keys(
                top, total, mixed, query, Cache, table, first, last, low, high, scale, True, CAP, GROUPS, PAGE, VALUES,
                SIZE, KEYS,
            )  # fmt: skip
            if high < stop:
                earlier_top, earlier_total, earlier_mixed = _fold(
                    earlier_top, earlier_total, earlier_mixed, top, total, mixed
                )
                top, total, mixed = _empty(ROWS, PADDED)
        top, total, mixed = _fold(earlier_top, earlier_total, earlier_mixed, top, total, mixed)
        _store_result(Out, Sinks, token, head, live, top, total, mixed, HEADS, SIZE)


def attend(
    gpu: Gpu, queries: torch.Tensor, cache: torch.Tensor, page: int, layer: Attention, inputs: StepInputs, group: int
) -> torch.Tensor:
    """Attend for a step. `cache` starts at the layer's keys in the first page, and a page has `page` values."""
    shape, max_tokens, plan = layer.shape, len(queries), inputs.tiling_of(layer.shape)
    padded = max(_NARROWEST, triton.next_power_of_2(shape.head_size))
    out = gpu.empty(*queries.shape, dtype=queries.dtype)
    partials = gpu.empty(2 * max_tokens + SPARE_SLOTS, shape.heads, padded + _TAIL.value, dtype=torch.float32)

    def launch(kernel: Any, kind: str, tile: TileShape, max_tiles: int, programs: int) -> None:
        across = shape.kv_heads * triton.cdiv(shape.group, tile.heads)
        buffers = (gpu.shared_memory // queries.itemsize // padded - 2 * tile.rows) // (2 * tile.keys)
        gpu.launch(
            kernel, (across, min(max_tiles, triton.cdiv(programs * gpu.multiprocessors, across))), queries, cache, out,
            partials, inputs[kind, plan], inputs.count((kind, plan)), inputs["tables"], inputs["first", shape.reach],
            inputs["last", shape.reach], layer.sinks, group, shape.scale * _LOG2_E.value,
            (shape.cap or 0) * _LOG2_E.value, inputs.groups, page, shape.heads, shape.kv_heads, shape.head_size, padded,
            tile.rows, tile.heads, tile.keys, num_stages=3 if buffers >= 3 else 2, **with_all_registers(tile.warps),
        )  # fmt: skip

    tall, short = plan.max_tiles(max_tokens, max_tokens)
    launch(_attend_tall, "tall", TileShape.tall(shape, gpu.capability), tall, _TALL_PROGRAMS)
    launch(_attend_short, "short", TileShape.short(shape, gpu.capability), min(max_tokens, short), _SHORT_PROGRAMS)
    return out
