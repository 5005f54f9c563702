"""One paged attention, for prefill, decoding and shared prefixes. `tiling` says how they share it."""

import math

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.tiling import BLOCK, TILE_FIELDS, TileShape
from rowmill.backends.kernels.protocol import Attention

_BLOCK, _TILE_FIELDS = tl.constexpr(BLOCK), tl.constexpr(TILE_FIELDS)
# Scores are kept as powers of two.
_LOG2_E = tl.constexpr(math.log2(math.e))
# The narrowest matrix that tensor cores take.
_NARROWEST = 16
# Room for two numbers that leaves the next row aligned.
_TAIL = tl.constexpr(4)
# Programs for each multiprocessor. Most steps have few prefix tiles, and even a program without work takes time.
_PROGRAMS = {"prefix tiles": 2, "tiles": 32}


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["Count"])
def _attend(
    Queries: tl.tensor, Cache: tl.tensor, Out: tl.tensor, Paused: tl.tensor, Tiles: tl.tensor, Count: tl.tensor,
    Tables: tl.tensor, First: tl.tensor, Last: tl.tensor, Sinks: tl.tensor, group: tl.tensor, scale: tl.tensor,
    CAP: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """`Paused` is [tokens, heads, PADDED + _TAIL]: the weighted values, the highest score and the weights' sum."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, row, column = tl.program_id(0) % KV_HEADS, tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    member = tl.program_id(0) // KV_HEADS * TILE_HEADS + row % TILE_HEADS
    for index in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1, disable_licm=True):
        tile = Tiles + index * _TILE_FIELDS
        table, resume, pause = Tables + tl.load(tile + 2) * GROUPS + group, tl.load(tile + 3), tl.load(tile + 4)
        token, live = tl.load(tile) + row // TILE_HEADS, (row // TILE_HEADS < tl.load(tile + 1)) & (member < GROUP)
        first, last = tl.load(First + token, live, 2**30), tl.load(Last + token, live, -1)
        start = tl.maximum(resume, tl.min(first) // KEYS * KEYS)
        stop = tl.where(pause > 0, pause, tl.max(last) + 1)
        head, inside = token.to(tl.int64) * HEADS + kv_head * GROUP + member, live[:, None] & (column < SIZE)
        query = tl.load(Queries + head[:, None] * SIZE + column, inside, 0.0)
        paused, resumed = Paused + head * (PADDED + _TAIL), tl.where(live, resume, 0) > 0
        mixed = tl.load(paused[:, None] + column, resumed[:, None], 0.0)
        top = tl.load(paused + PADDED, resumed, -1e30)
        total = tl.load(paused + PADDED + 1, resumed, 0.0)
        if Sinks is not None:
            top = tl.where(resumed, top, tl.load(Sinks + kv_head * GROUP + member, live, 0.0) * _LOG2_E)
            total = tl.where(resumed, total, 1.0)
        for at in range(start, stop, KEYS):
            key = at + tl.arange(0, KEYS)
            page = tl.load(table + at // _BLOCK * GROUPS).to(tl.int64)
            keys = Cache + page * PAGE + kv_head * _BLOCK * SIZE + (key % _BLOCK)[:, None] * SIZE + column
            # Past the end lies what another row left, and 0 times its NaN would be NaN.
            written = (key < stop)[:, None] & (column < SIZE)
            scores = tl.dot(query, tl.trans(tl.load(keys, written, 0.0)), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
            values = tl.load(keys + KV_HEADS * _BLOCK * SIZE, written, 0.0)
            visible = (key[None, :] >= first[:, None]) & (key[None, :] <= last[:, None])
            scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
            # The order of `tl.sum` follows the tile's layout over threads, which is the same for each row of the one
            # compiled program. With tiles of several heights, this would have to be a product with ones.
            top, total = higher, total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee")
        if pause > 0:
            tl.store(paused[:, None] + column, mixed, live[:, None])
            tl.store(paused + PADDED, top, live)
            tl.store(paused + PADDED + 1, total, live)
        else:
            tl.store(Out + head[:, None] * SIZE + column, (mixed / total[:, None]).to(Out.dtype.element_ty), inside)


def attend(
    gpu: Gpu, queries: torch.Tensor, cache: torch.Tensor, layer: Attention, inputs: StepInputs, group: int
) -> torch.Tensor:
    shape = layer.shape
    tile, padded = TileShape.of(shape), max(_NARROWEST, triton.next_power_of_2(shape.head_size))
    out = gpu.empty(*queries.shape, dtype=queries.dtype)
    paused = gpu.empty(len(queries), shape.heads, padded + _TAIL.value, dtype=torch.float32)
    across = shape.kv_heads * triton.cdiv(shape.group, tile.heads)
    # A load through the block table takes two stages for each buffer of keys and values.
    buffers = (gpu.shared_memory // queries.itemsize // padded - 2 * tile.rows) // (2 * tile.keys)
    for kind, programs in _PROGRAMS.items():
        name, most = (kind, tile.tokens), triton.cdiv(programs * gpu.multiprocessors, across)
        gpu.launch(
            _attend, (across, min(len(queries), most)), queries, cache, out, paused, inputs[name], inputs.count(name),
            inputs["tables"], inputs["first", shape.reach], inputs["last", shape.reach], layer.sinks, group,
            shape.scale * _LOG2_E.value, (shape.cap or 0) * _LOG2_E.value, inputs.groups, cache.stride(0),
            shape.heads, shape.kv_heads, shape.head_size, padded, tile.rows, tile.heads, tile.keys,
            num_warps=tile.warps, num_stages=5 if buffers >= 3 else 3,
        )  # fmt: skip
    return out
