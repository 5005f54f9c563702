"""The gated delta rule, token by token even in prefill, since the chunked form would give different bits.

A program keeps some columns of one head's state in registers while it passes over a span.
"""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.protocol import Recurrence

_TOKENS, _CHANNELS = 16, 256
# The values of a state that one program holds. It is a single warp, whose sums need no barrier.
_STATE_VALUES = 1024
# Programs for each multiprocessor.
_PROGRAMS = 32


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
            current_input = tl.load(X + at * CHANNELS + channel, inside & (at >= first), 0.0).to(tl.float32)
            kept = Histories + (slot * PAST + PAST + at - first) * CHANNELS + channel
            x = tl.where(at >= first, current_input, tl.load(kept, inside & (at < first) & (slot >= 0), 0.0))
            total += x * tl.load(Weights + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        tl.store(Out + token * CHANNELS + channel, (total * tl.sigmoid(total)).to(Out.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["Count"])
def _remember(
    X: tl.tensor, Histories: tl.tensor, Offsets: tl.tensor, States: tl.tensor, Count: tl.tensor,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Update the convolution histories. Each row is read before the row that it replaces is written."""
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for span in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1):
        first, stop = tl.load(Offsets + span).to(tl.int64), tl.load(Offsets + span + 1).to(tl.int64)
        source, target = tl.load(States + 2 * span).to(tl.int64), tl.load(States + 2 * span + 1).to(tl.int64)
        for row in tl.static_range(PAST):
            at, inside = stop - PAST + row + 0 * channel, channel < CHANNELS
            current_input = tl.load(X + at * CHANNELS + channel, inside & (at >= first), 0.0).to(tl.float32)
            kept = Histories + (source * PAST + PAST + at - first) * CHANNELS + channel
            x = tl.where(at >= first, current_input, tl.load(kept, inside & (at < first) & (source + 0 * at >= 0), 0.0))
            tl.debug_barrier()
            tl.store(Histories + (target * PAST + row) * CHANNELS + channel, x, inside)


@triton.jit
def _read_token(
    X: tl.tensor, Rates: tl.tensor, token: tl.tensor, stop: tl.tensor, head: tl.tensor, depth: tl.tensor,
    column: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Load one head's query, key, value, write rate and decay rate, in their stored type."""
    token = tl.minimum(token, stop - 1).to(tl.int64)
    row, rates = X + token * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE), Rates + token * 2 * HEADS + head
    keyed = row + head // (HEADS // KEY_HEADS) * KEY_SIZE + depth
    query, key = tl.load(keyed, depth < KEY_SIZE, 0.0), tl.load(keyed + KEY_HEADS * KEY_SIZE, depth < KEY_SIZE, 0.0)
    value = tl.load(row + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + column, column < SIZE, 0.0)
    return query, key, value, tl.load(rates), tl.load(rates + HEADS)


@triton.jit(do_not_specialize_on_alignment=["Count"])
def _recur(
    X: tl.tensor, Rates: tl.tensor, DecayScales: tl.tensor, DecayBiases: tl.tensor, Memories: tl.tensor, Out: tl.tensor,
    Offsets: tl.tensor, States: tl.tensor, Count: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A state is [value_heads, value_size, key_size] here, so that a program's part of it is one run of memory."""
    head, depth = tl.program_id(0) % HEADS, tl.arange(0, PADDED)[None, :]
    column = tl.program_id(0) // HEADS * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    state_at, inside = (head * SIZE + column) * KEY_SIZE + depth, (depth < KEY_SIZE) & (column < SIZE)
    decay_scale, decay_bias = tl.load(DecayScales + head), tl.load(DecayBiases + head)
    for span in tl.range(tl.program_id(1), tl.load(Count), tl.num_programs(1), num_stages=1):
        source, target = tl.load(States + 2 * span).to(tl.int64), tl.load(States + 2 * span + 1).to(tl.int64)
        state = tl.load(Memories + source * HEADS * KEY_SIZE * SIZE + state_at, tl.where(inside, source, -1) >= 0, 0.0)
        first, stop = tl.load(Offsets + span), tl.load(Offsets + span + 1)
        # Each token is loaded two iterations ahead, so that no iteration waits for memory.
        current = _read_token(X, Rates, first, stop, head, depth, column, KEY_HEADS, HEADS, KEY_SIZE, SIZE)
        following = _read_token(X, Rates, first + 1, stop, head, depth, column, KEY_HEADS, HEADS, KEY_SIZE, SIZE)
        for token in tl.range(first, stop, num_stages=1):
            query, key, value = current[0].to(tl.float32), current[1].to(tl.float32), current[2].to(tl.float32)
            write, decay = current[3].to(tl.float32), current[4].to(tl.float32) + decay_bias
            current = following
            following = _read_token(X, Rates, token + 2, stop, head, depth, column, KEY_HEADS, HEADS, KEY_SIZE, SIZE)
            query *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) + 1e-6) * KEY_SIZE**-0.5
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + 1e-6)
            state *= tl.exp(decay_scale * (tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))))
            state = tl.fma(key, (value - tl.sum(key * state, 1, keep_dims=True)) * tl.sigmoid(write), state)
            read = tl.sum(query * state, 1, keep_dims=True).to(Out.dtype.element_ty)
            tl.store(Out + (token * HEADS + head) * SIZE + column, read, column < SIZE)
        tl.store(Memories + target * HEADS * KEY_SIZE * SIZE + state_at, state, inside)


def recur(
    gpu: Gpu, x: Rows, rates: Rows, layer: Recurrence, states: tuple[torch.Tensor, torch.Tensor], inputs: StepInputs
) -> Rows:
    shape, max_tokens, (histories, memories) = layer.shape, len(x.values), states
    spans, count, sizes = (
        (inputs["offsets"], inputs["states"]),
        inputs.count("states"),
        (shape.channels, shape.taps - 1),
    )

    def grid(across: int) -> tuple[int, int]:
        return across, min(max_tokens, triton.cdiv(_PROGRAMS * gpu.multiprocessors, across))

    mixed, runs = gpu.empty(*x.values.shape, dtype=x.values.dtype), triton.cdiv(shape.channels, _CHANNELS)
    gpu.launch(
        _convolve, (triton.cdiv(max_tokens, _TOKENS), runs), x.values, layer.convolution, histories, mixed,
        inputs["spans"], *spans, x.used, *sizes, _TOKENS, _CHANNELS, num_warps=8,
    )  # fmt: skip
    gpu.launch(_remember, grid(runs), x.values, histories, *spans, count, *sizes, _CHANNELS, num_warps=2)
    out = gpu.empty(max_tokens, shape.value_heads * shape.value_size, dtype=x.values.dtype)
    padded = triton.next_power_of_2(shape.key_size)
    columns = min(triton.next_power_of_2(shape.value_size), max(1, _STATE_VALUES // padded))
    gpu.launch(
        _recur, grid(shape.value_heads * triton.cdiv(shape.value_size, columns)), mixed, rates.values,
        layer.decay_scale, layer.decay_bias, memories, out, *spans, count, shape.key_heads, shape.value_heads,
        shape.key_size, shape.value_size, padded, columns, num_warps=1,
    )  # fmt: skip
    return Rows(out, x.used)
