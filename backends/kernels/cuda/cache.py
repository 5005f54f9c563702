"""Writes the paged KV cache, which for one layer is [pages, keys and values, kv_heads, BLOCK, head_size]."""

import numpy as np
import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.rowwise import launch_over_rows
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.protocol import Attention
from rowmill.backends.model.decoders.rotary import Rotary

_BLOCK = tl.constexpr(BLOCK)
_VALUES_PER_COPY, _ANGLES_PER_PROGRAM = 4096, 1024


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _angles(
    Coordinates: tl.tensor, Frequencies: tl.tensor, Axes: tl.tensor, Out: tl.tensor, Used: tl.tensor, scale: tl.tensor,
    HALF: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside, coordinates = (row < used) & (column < HALF), Coordinates + 4 * row
        position = tl.load(coordinates + tl.load(Axes + column, column < HALF, 0), inside, 0)
        angle = position.to(tl.float32) * tl.load(
            Frequencies + tl.load(coordinates + 3, row < used, 0) * HALF + column, inside, 0
        )
        tl.store(Out + row * 2 * HALF + column, tl.cos(angle) * scale, inside)
        tl.store(Out + row * 2 * HALF + HALF + column, tl.sin(angle) * scale, inside)


class Angles:
    """Computes the RoPE cosines and sines of a step."""

    def __init__(self, gpu: Gpu, rotary: Rotary) -> None:
        self._gpu, self._half, self._scale = gpu, len(rotary.frequencies), rotary.scale
        axes = np.zeros(self._half) if rotary.axes is None else rotary.axes
        self._tables = gpu.upload(rotary.both_frequencies), gpu.upload(axes.astype(np.int32))

    def of(self, inputs: StepInputs, max_tokens: int) -> torch.Tensor:
        """Cosines and sines as [tokens, 2, frequencies]. Angles are rounded to float32, as they were in training."""
        out = self._gpu.empty(max_tokens, 2, self._half, dtype=torch.float32)
        arguments = inputs["coordinates"], *self._tables, out, inputs.count("tokens"), self._scale
        launch_over_rows(self._gpu, _angles, max_tokens, self._half, *arguments, per_program=_ANGLES_PER_PROGRAM)
        return out


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _rotate_and_store(
    Qkv: tl.tensor, Norms: tl.tensor, Angles: tl.tensor, Slots: tl.tensor, Queries: tl.tensor, Cache: tl.tensor,
    Positions: tl.tensor, Used: tl.tensor, epsilon: tl.tensor, GROWTH: tl.constexpr, PERIOD: tl.constexpr,
    PAGE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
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
        if PERIOD > 0:
            periods = (tl.load(Positions + token, token < used, 0) // PERIOD).to(tl.float32)
            x *= tl.where(is_key, 1.0, 1 + GROWTH * tl.log(1 + periods))
        tl.store(Queries + (token * HEADS + head) * SIZE + column, x.to(Queries.dtype.element_ty), inside & ~is_key)
        value = tl.load(source + KV_HEADS * SIZE + column, inside & is_key, 0.0).to(tl.float32)
        # A token that must not see this one gives it the weight 0, and 0 times infinity is NaN. So a non-finite value
        # is moved into the key, where it reaches only the tokens that attend to it.
        broken = tl.min((tl.abs(value) < float("inf")).to(tl.int32), 1)[:, None] == 0
        slot = tl.load(Slots + token, token < used, 0).to(tl.int64)
        target = Cache + slot // _BLOCK * PAGE + ((head - HEADS) * _BLOCK + slot % _BLOCK) * SIZE + column
        tl.store(target, tl.where(broken, float("nan"), x).to(Cache.dtype.element_ty), inside & is_key)
        value = tl.where(broken, 0.0, value).to(Cache.dtype.element_ty)
        tl.store(target + KV_HEADS * _BLOCK * SIZE, value, inside & is_key)


def rotate_and_store(
    gpu: Gpu, qkv: Rows, attention: Attention, angles: torch.Tensor | None, inputs: StepInputs, group: int,
    cache: torch.Tensor, page: int,
) -> torch.Tensor:  # fmt: skip
    """Norms and rotates queries and keys, and stores keys and values. Returns the queries."""
    shape, norm, max_tokens = attention.shape, attention.head_norm, len(qkv.values)
    queries = gpu.empty(max_tokens, shape.heads * shape.head_size, dtype=qkv.values.dtype)
    launch_over_rows(
        gpu, _rotate_and_store, max_tokens * (shape.heads + shape.stored_heads), shape.head_size,
        qkv.values, norm and norm.weight, angles, inputs["slots", group], queries, cache, inputs["positions"], qkv.used,
        norm.epsilon if norm else 0.0, *(shape.growth or (0.0, 0)), page, shape.heads, shape.stored_heads,
        len(attention.rotary.frequencies),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["count"])
def _copy(Pool: tl.tensor, Copies: tl.tensor, count: tl.tensor, VALUES: tl.constexpr, STEP: tl.constexpr) -> None:
    """Copy pages in order, since a copy may overwrite an earlier one's source. A program takes a part of each page."""
    value = tl.program_id(0) * STEP + tl.arange(0, STEP)
    for copy in tl.range(0, count, num_stages=1):
        source, target = tl.load(Copies + 2 * copy), tl.load(Copies + 2 * copy + 1)
        values_read = tl.load(Pool + source * VALUES + value, value < VALUES)
        tl.store(Pool + target * VALUES + value, values_read, value < VALUES)


def copy_pages(gpu: Gpu, pool: torch.Tensor, copies: torch.Tensor) -> None:
    """`copies` is [copies, 2] in int64."""
    values = pool.shape[1]
    gpu.launch(_copy, (triton.cdiv(values, _VALUES_PER_COPY),), pool, copies, len(copies), values, _VALUES_PER_COPY)
