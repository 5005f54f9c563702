"""Writes the paged KV cache. A layer's is [blocks, keys and values, kv_heads, BLOCK, head_size]."""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.rowwise import launch_over_rows
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.protocol import Attention

_BLOCK = tl.constexpr(BLOCK)
_VALUES_PER_COPY = 4096


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _angles(
    Positions: tl.tensor, Frequencies: tl.tensor, Out: tl.tensor, Used: tl.tensor, scale: tl.tensor,
    HALF: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside = (row < used) & (column < HALF)
        angle = tl.load(Positions + row, row < used, 0).to(tl.float32) * tl.load(Frequencies + column, column < HALF, 0)
        tl.store(Out + row * 2 * HALF + column, tl.cos(angle) * scale, inside)
        tl.store(Out + row * 2 * HALF + HALF + column, tl.sin(angle) * scale, inside)


def rotary_angles(gpu: Gpu, positions: Rows, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
    """[tokens, 2, frequencies]: cosines, then sines. The angle is rounded to float32, as it was in training."""
    out = gpu.empty(len(positions.values), 2, len(frequencies), dtype=torch.float32)
    launch_over_rows(
        gpu, _angles, len(out), len(frequencies), positions.values, frequencies, out, positions.used, scale
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _rotate_and_store(
    Qkv: tl.tensor, Norms: tl.tensor, Angles: tl.tensor, Slots: tl.tensor, Queries: tl.tensor, Cache: tl.tensor,
    Used: tl.tensor, epsilon: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one query head of one token, or one key head with its value head."""
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used * (HEADS + KV_HEADS):
        row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        token, head = (row // (HEADS + KV_HEADS)).to(tl.int64), row % (HEADS + KV_HEADS)
        inside, is_key = (token < used) & (column < SIZE), head >= HEADS
        source = Qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
        x = tl.load(source + column, inside, 0.0).to(tl.float32)
        if Norms is not None:
            norm = Norms + is_key.to(tl.int32) * SIZE
            scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
            x = x * scale * tl.load(norm + column, inside, 0.0).to(tl.float32)
        if HALF > 0:
            rotated, opposite = inside & (column < 2 * HALF), (column + HALF) % (2 * HALF)
            other = tl.load(source + opposite, rotated, 0.0).to(tl.float32)
            if Norms is not None:
                other = other * scale * tl.load(norm + opposite, rotated, 0.0).to(tl.float32)
            angles = Angles + token * 2 * HALF + column % HALF
            cos, sin = tl.load(angles, rotated, 1.0), tl.load(angles + HALF, rotated, 0.0)
            x = x * cos + tl.where(column < HALF, -other, other) * sin
        tl.store(Queries + (token * HEADS + head) * SIZE + column, x.to(Queries.dtype.element_ty), inside & ~is_key)
        value = tl.load(source + KV_HEADS * SIZE + column, inside & is_key, 0.0).to(tl.float32)
        # A token that must not see this one gives it the weight 0, and 0 times infinity is NaN. So the fault moves
        # into the key, where it reaches only those that see it.
        broken = tl.min((tl.abs(value) < float("inf")).to(tl.int32), 1)[:, None] == 0
        slot = tl.load(Slots + token, token < used, 0).to(tl.int64)
        target = Cache + ((slot // _BLOCK * 2 * KV_HEADS + head - HEADS) * _BLOCK + slot % _BLOCK) * SIZE + column
        tl.store(target, tl.where(broken, float("nan"), x).to(Cache.dtype.element_ty), inside & is_key)
        value = tl.where(broken, 0.0, value).to(Cache.dtype.element_ty)
        tl.store(target + KV_HEADS * _BLOCK * SIZE, value, inside & is_key)


def rotate_and_store(
    gpu: Gpu, qkv: Rows, attention: Attention, angles: torch.Tensor | None, slots: torch.Tensor, cache: torch.Tensor
) -> torch.Tensor:
    """Norms and rotates queries and keys, and stores keys and values. Returns the queries."""
    shape, norm, room = attention.shape, attention.head_norm, len(qkv.values)
    queries = gpu.empty(room, shape.heads * shape.head_size, dtype=qkv.values.dtype)
    launch_over_rows(
        gpu, _rotate_and_store, room * (shape.heads + shape.kv_heads), shape.head_size,
        qkv.values, norm and norm.weight, angles, slots, queries, cache, qkv.used, norm.epsilon if norm else 0.0,
        shape.heads, shape.kv_heads, len(attention.rotary.frequencies),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["count", "blocks"])
def _copy(
    Pool: tl.tensor, Copies: tl.tensor, count: tl.tensor, blocks: tl.tensor, VALUES: tl.constexpr, STEP: tl.constexpr
) -> None:
    """A program has the same part of every block, and goes in order: one copy may overwrite an earlier one's source."""
    value = tl.program_id(0) * STEP + tl.arange(0, STEP)
    layer = Pool + tl.program_id(1).to(tl.int64) * blocks * VALUES + value
    for copy in tl.range(0, count, num_stages=1):
        source, target = tl.load(Copies + 2 * copy), tl.load(Copies + 2 * copy + 1)
        tl.store(layer + target * VALUES, tl.load(layer + source * VALUES, value < VALUES), value < VALUES)


def copy_blocks(gpu: Gpu, pool: torch.Tensor, copies: torch.Tensor) -> None:
    """`pool` has the layers as a first axis. `copies` is [copies, 2] in int64."""
    layers, blocks, values = pool.flatten(2).shape
    grid = triton.cdiv(values, _VALUES_PER_COPY), layers
    gpu.launch(_copy, grid, pool, copies, len(copies), blocks, values, _VALUES_PER_COPY)
