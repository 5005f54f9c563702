"""The gated delta rule, token by token even in prefill, since the chunked form would give different bits.

histories: [slots, taps - 1, channels], the convolution's last inputs
memories:  [slots, value_heads, strips, key_size, STRIP]: a head's columns in strips, which never mix
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.compiling import parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.ir import F32, I64, fma, load, offset, spread, store
from rowmill.backends.kernels.cpu.simd import LANES, address_of, exp, sum_squares_at
from rowmill.backends.kernels.cpu.threads import next_task

# This many columns of a state stay in L1, and their sums in registers. It changes speed only.
STRIP = 4 * LANES
_COLUMNS = ir.VectorType(F32, STRIP)
_ONE, _EPSILON = np.float32(1), np.float32(1e-6)


@intrinsic
def _step(
    context: Any, source: Any, target: Any, size: Any, query: Any, key: Any, value: Any, fade: Any, rate: Any
) -> Any:
    """One token on one strip: state = fade * state + key x rate * (value - key . fade * state).

    All but `size`, `fade` and `rate` are addresses. What the query reads replaces the value.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target, size, query, key, value = arguments[:6]
        fade, rate = (spread(builder, scalar, STRIP) for scalar in arguments[6:])

        def row_of(state: Any, index: Any) -> Any:
            return offset(builder, state, builder.mul(index, I64(STRIP)))

        def spread_at(vector: Any, index: Any) -> Any:
            return spread(builder, load(builder, offset(builder, vector, index), F32), STRIP)

        total = cgutils.alloca_once_value(builder, _COLUMNS(0.0))
        with cgutils.for_range(builder, size) as loop:
            row = load(builder, row_of(source, loop.index), _COLUMNS)
            builder.store(fma(builder, spread_at(key, loop.index), row, builder.load(total)), total)
        known = builder.fmul(builder.load(total), fade)
        delta = builder.fmul(builder.fsub(load(builder, value, _COLUMNS), known), rate)
        builder.store(_COLUMNS(0.0), total)
        with cgutils.for_range(builder, size) as loop:
            faded = builder.fmul(load(builder, row_of(source, loop.index), _COLUMNS), fade)
            row = fma(builder, spread_at(key, loop.index), delta, faded)
            store(builder, row, row_of(target, loop.index))
            builder.store(fma(builder, spread_at(query, loop.index), row, builder.load(total)), total)
        store(builder, builder.load(total), value)

    return types.void(*[types.int64] * 6, types.float32, types.float32), generate


@parallel_kernel
def convolve(
    x: np.ndarray,  # [tokens, channels]
    weights: np.ndarray,
    spans: np.ndarray,
    offsets: np.ndarray,
    states: np.ndarray,
    histories: np.ndarray,
    key_heads: int,
    key_size: int,
) -> np.ndarray:
    """The causal convolution with SiLU. Then L2-normalises queries and keys, and scales queries by key_size**-0.5."""
    out, past = np.zeros_like(x), len(weights) - 1
    for token in prange(len(x)):
        target, first, slot = out[token], offsets[spans[token]], states[spans[token], 0]
        for tap in range(past + 1):
            at, weight = np.int64(token) - past + tap, weights[tap]
            if at >= first or slot >= 0:
                source = x[at] if at >= first else histories[slot, past + at - first]
                for index in range(len(target)):
                    target[index] += weight[index] * source[index]
        for index in range(len(target)):
            target[index] /= _ONE + exp(-target[index])
        for head in range(2 * key_heads):
            vector = target[head * key_size : (head + 1) * key_size]
            scale = _ONE / np.sqrt(sum_squares_at(address_of(vector), key_size) + _EPSILON)
            scale *= np.float32(key_size**-0.5) if head < key_heads else _ONE
            for index in range(key_size):
                vector[index] *= scale
    for span in prange(len(states)):
        source_slot, target_slot = states[span, 0], states[span, 1]
        for row in range(past):
            at, kept = offsets[span + 1] - past + row, histories[target_slot, row]
            source = x[at] if at >= offsets[span] else histories[max(source_slot, 0), past + at - offsets[span]]
            is_known = at >= offsets[span] or source_slot >= 0
            for index in range(len(kept)):
                kept[index] = source[index] if is_known else 0
    return out


@subroutine
def _run_head(
    x: np.ndarray,  # the span's rows, as `convolve` gives them
    rates: np.ndarray,
    head: int,
    key_heads: int,
    decay_scale: float,
    decay_bias: float,
    source: np.ndarray,
    target: np.ndarray,
    out: np.ndarray,  # [the span's tokens, value_heads, value_size]
) -> None:
    (heads, size), key_size = out.shape[1:], source.shape[1]
    query = head // (heads // key_heads) * key_size
    fades, writes, strip = np.empty(len(x), np.float32), np.empty(len(x), np.float32), np.zeros(STRIP, np.float32)
    for token in range(len(x)):
        rate = np.float64(rates[token, heads + head]) + decay_bias
        fade = math.exp(decay_scale * (max(rate, 0.0) + math.log1p(math.exp(-abs(rate)))))
        # Subnormal numbers are slow.
        fades[token], writes[token] = 0.0 if fade < 1e-20 else fade, _ONE / (_ONE + exp(-rates[token, head]))
    for index in range(len(source)):
        first, width = index * STRIP, min(STRIP, size - index * STRIP)
        strip[:] = 0
        for token in range(len(x)):
            row = x[token]
            value, result = row[2 * key_heads * key_size + head * size + first :], out[token, head, first:]
            for column in range(width):
                strip[column] = value[column]
            state = address_of(target[index]) if token else address_of(source[index])
            vectors = address_of(row[query:]), address_of(row[key_heads * key_size + query :]), address_of(strip)
            _step(state, address_of(target[index]), key_size, *vectors, fades[token], writes[token])
            for column in range(width):
                result[column] = strip[column]


@parallel_kernel
def recur(
    x: np.ndarray,
    rates: np.ndarray,
    decay_scales: np.ndarray,
    decay_biases: np.ndarray,
    offsets: np.ndarray,
    states: np.ndarray,
    memories: np.ndarray,
    key_heads: int,
    out: np.ndarray,
    threads: int,
) -> None:
    heads, counter, empty = memories.shape[1], np.zeros(1, np.int64), np.zeros_like(memories[0, 0])
    for _ in prange(threads):
        task = next_task(counter)
        while task < len(states) * heads:
            span, head = divmod(task, heads)
            start, stop = offsets[span], offsets[span + 1]
            source = memories[states[span, 0], head] if states[span, 0] >= 0 else empty
            _run_head(
                x[start:stop], rates[start:stop], head, key_heads, decay_scales[head], decay_biases[head], source,
                memories[states[span, 1], head], out[start:stop],
            )  # fmt: skip
            task = next_task(counter)
