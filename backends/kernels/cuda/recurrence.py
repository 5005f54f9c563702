"""The gated delta rule, one token after another in prefill too: its chunked form would give other bits.

A program keeps some columns of one head's state in registers while it passes over a span.
"""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.protocol import Recurrence

_TOKENS, _CHANNELS = 16, 256
# The values of a state that one program holds.
_STATE_VALUES = 4096
# Programs for each multiprocessor.
_PROGRAMS = 16


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _convolve(
    X: tl.tensor, Weights: tl.tensor, Histories: tl.tensor, Out: tl.tensor, Spans: tl.tensor, Offsets: tl.tensor,
    States: tl.tensor, Used: tl.tensor, CHANNELS: tl.constexpr, PAST: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        span, inside = tl.load(Spans + token, token < used, 0), (token < used) & (channel < CHANNELS)
        first, slot = tl.load(Offsets + span), tl.load(States + 2 * span).to(tl.int64)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(PAST + 1):
            at = token - PAST + tap
            own = tl.load(X + at * CHANNELS + channel, inside & (at >= first), 0.0).to(tl.float32)
            kept = Histories + (slot * PAST + PAST + at - first) * CHANNELS + channel
            x = tl.where(at >= first, own, tl.load(kept, inside & (at < first) & (slot >= 0), 0.0))
            total += x * tl.load(Weights + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        tl.store(Out + token * CHANNELS + channel, (total * tl.sigmoid(total)).to(Out.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["Count"])
def _remember(
    X: tl.tensor, Histories: tl.tensor, Offsets: tl.tensor, States: tl.tensor, Count: tl.tensor,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row is read before the one that it replaces is written."""
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for span in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1):
        first, stop = tl.load(Offsets + span).to(tl.int64), tl.load(Offsets + span + 1).to(tl.int64)
        source, target = tl.load(States + 2 * span).to(tl.int64), tl.load(States + 2 * span + 1).to(tl.int64)
        for row in tl.static_range(PAST):
            at, inside = stop - PAST + row + 0 * channel, channel < CHANNELS
            own = tl.load(X + at * CHANNELS + channel, inside & (at >= first), 0.0).to(tl.float32)
            kept = Histories + (source * PAST + PAST + at - first) * CHANNELS + channel
            x = tl.where(at >= first, own, tl.load(kept, inside & (at < first) & (source + 0 * at >= 0), 0.0))
            tl.debug_barrier()
            tl.store(Histories + (target * PAST + row) * CHANNELS + channel, x, inside)


@triton.jit(do_not_specialize_on_alignment=["Count"])
def _recur(
    X: tl.tensor, Rates: tl.tensor, DecayScales: tl.tensor, DecayBiases: tl.tensor, Memories: tl.tensor, Out: tl.tensor,
    Offsets: tl.tensor, States: tl.tensor, Count: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    head, depth = tl.program_id(0) % HEADS, tl.arange(0, PADDED)
    column = tl.program_id(0) // HEADS * COLUMNS + tl.arange(0, COLUMNS)
    keyed, own = head // (HEADS // KEY_HEADS) * KEY_SIZE + depth, head * SIZE + column
    place = (head * KEY_SIZE + depth[:, None]) * SIZE + column[None, :]
    inside = (depth < KEY_SIZE)[:, None] & (column < SIZE)[None, :]
    decay_scale, decay_bias = tl.load(DecayScales + head), tl.load(DecayBiases + head)
    for span in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1):
        source, target = tl.load(States + 2 * span).to(tl.int64), tl.load(States + 2 * span + 1).to(tl.int64)
        state = tl.load(Memories + source * HEADS * KEY_SIZE * SIZE + place, tl.where(inside, source, -1) >= 0, 0.0)
        first, stop = tl.load(Offsets + span), tl.load(Offsets + span + 1)
        row, rates = X + first.to(tl.int64) * CHANNELS, Rates + first * 2 * HEADS + head
        out = Out + first.to(tl.int64) * HEADS * SIZE
        for _ in tl.range(first, stop, num_stages=1):
            query = tl.load(row + keyed, depth < KEY_SIZE, 0.0).to(tl.float32)
            key = tl.load(row + KEY_HEADS * KEY_SIZE + keyed, depth < KEY_SIZE, 0.0).to(tl.float32)
            value = tl.load(row + 2 * KEY_HEADS * KEY_SIZE + own, column < SIZE, 0.0).to(tl.float32)
            write, decay = tl.load(rates).to(tl.float32), tl.load(rates + HEADS).to(tl.float32) + decay_bias
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * KEY_SIZE**-0.5
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            state *= tl.exp(decay_scale * (tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))))
            news = (value - tl.sum(key[:, None] * state, 0)) / (1 + tl.exp(-write))
            state += key[:, None] * news[None, :]
            tl.store(out + own, tl.sum(query[:, None] * state, 0).to(Out.dtype.element_ty), column < SIZE)
            row, rates, out = row + CHANNELS, rates + 2 * HEADS, out + HEADS * SIZE
        tl.store(Memories + target * HEADS * KEY_SIZE * SIZE + place, state, inside)


def recur(
    gpu: Gpu, x: Rows, rates: Rows, layer: Recurrence, states: tuple[torch.Tensor, torch.Tensor], inputs: StepInputs
) -> Rows:
    shape, room, (histories, memories) = layer.shape, len(x.values), states
    spans, count, sizes = (
        (inputs["offsets"], inputs["states"]),
        inputs.count("states"),
        (shape.channels, shape.taps - 1),
    )

    def grid(across: int) -> tuple[int, int]:
        return across, min(room, triton.cdiv(_PROGRAMS * gpu.multiprocessors, across))

    mixed, runs = gpu.empty(*x.values.shape, dtype=x.values.dtype), triton.cdiv(shape.channels, _CHANNELS)
    gpu.launch(
        _convolve, (triton.cdiv(room, _TOKENS), runs), x.values, layer.convolution, histories, mixed, inputs["spans"],
        *spans, x.used, *sizes, _TOKENS, _CHANNELS, num_warps=8,
    )  # fmt: skip
    gpu.launch(_remember, grid(runs), x.values, histories, *spans, count, *sizes, _CHANNELS, num_warps=2)
    out = gpu.empty(room, shape.value_heads * shape.value_size, dtype=x.values.dtype)
    padded = triton.next_power_of_2(shape.key_size)
    columns = min(triton.next_power_of_2(shape.value_size), max(1, _STATE_VALUES // padded))
    gpu.launch(
        _recur, grid(shape.value_heads * triton.cdiv(shape.value_size, columns)), mixed, rates.values,
        layer.decay_scale, layer.decay_bias, memories, out, *spans, count, shape.key_heads, shape.value_heads,
        shape.key_size, shape.value_size, padded, columns, num_warps=2,
    )  # fmt: skip
    return Rows(out, x.used)
