"""Vector building blocks for the Numba kernels, written as LLVM IR to fix the order of every sum.

Memory is passed as byte addresses of float32 values, and strides count values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.compiling import kernel
from rowmill.backends.kernels.cpu.ir import (
    F32,
    FLOAT_BYTES,
    I16,
    I32,
    I64,
    exponential,
    fma,
    inlined,
    load,
    offset,
    pieces,
    prefetch,
    spread,
    store,
)

LANES = 16
CACHE_LINE = 64
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def _add(builder: Any, total: Any, value: Any) -> Any:
    return builder.fadd(total, value)


def _add_square(builder: Any, total: Any, value: Any) -> Any:
    return fma(builder, value, value, total)


def _larger(builder: Any, best: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, best), value, best)


def join_lanes(builder: Any, vector: Any, join: Callable[..., Any] = _add) -> Any:
    """Reduce a vector to one value, in a tree of halves."""
    while (half := vector.type.count // 2) > 0:
        vector = join(builder, *pieces(builder, vector, half))
    return builder.extract_element(vector, I32(0))


def _over_vectors(
    builder: Any,
    address: Any,
    stride: Any,
    count: Any,
    start: float,
    take: Callable[..., Any],
    join: Callable[..., Any],
) -> Any:
    """Reduce `count` strided vectors lane by lane with `take(total, address)`, then `join` the lanes in a tree."""
    lanes = cgutils.alloca_once_value(builder, FLOATS(start))
    with cgutils.for_range(builder, count) as loop:
        builder.store(take(builder.load(lanes), offset(builder, address, builder.mul(loop.index, stride))), lanes)
    return join_lanes(builder, builder.load(lanes), join)


def _fold(start: float, take: Callable[..., Any], join: Callable[..., Any]) -> Any:
    """Reduce `count` values at an address: whole vectors first, then the tail."""

    @inlined(types.float32)
    def fold(builder: Any, address: Any, count: Any) -> Any:
        def take_at(total: Any, at: Any) -> Any:
            return take(builder, total, load(builder, at, total.type))

        vectors = builder.sdiv(count, I64(LANES))
        head = _over_vectors(builder, address, I64(LANES), vectors, start, take_at, join)
        total = cgutils.alloca_once_value(builder, head)
        with cgutils.for_range_slice(builder, builder.mul(vectors, I64(LANES)), count, I64(1)) as (index, _):
            builder.store(take_at(builder.load(total), offset(builder, address, index)), total)
        return builder.load(total)

    return fold


sum_at = _fold(0.0, _add, _add)
sum_squares_at = _fold(0.0, _add_square, _add)
max_at = _fold(-np.inf, _larger, _larger)


@inlined(types.float32)
def softmax_at(builder: Any, address: Any, stride: Any, count: Any, sink: Any) -> Any:
    """Replace the scores in `count` vectors, `stride` apart, by their softmax numerators.

    Returns their sum, with that of one more score, `sink`.
    """

    def compare(best: Any, at: Any) -> Any:
        return _larger(builder, best, load(builder, at, FLOATS))

    highest = _larger(builder, _over_vectors(builder, address, stride, count, -np.inf, compare, _larger), sink)
    top = spread(builder, highest, LANES)

    def weigh(total: Any, at: Any) -> Any:
        weights = exponential(builder, builder.fsub(load(builder, at, FLOATS), top))
        store(builder, weights, at)
        return builder.fadd(total, weights)

    total = _over_vectors(builder, address, stride, count, 0.0, weigh, _add)
    return builder.fadd(total, exponential(builder, builder.fsub(sink, highest)))


@inlined()
def fill_outside(builder: Any, address: Any, first: Any, stop: Any, value: Any) -> None:
    """Set the lanes of the vector at `address` to `value`, except those from `first` up to `stop`."""
    lanes, (first, stop) = (
        WORDS(list(range(LANES))),
        (spread(builder, builder.trunc(x, I32), LANES) for x in (first, stop)),
    )
    inside = builder.and_(builder.icmp_signed(">=", lanes, first), builder.icmp_signed("<", lanes, stop))
    store(builder, builder.select(inside, load(builder, address, FLOATS), spread(builder, value, LANES)), address)


@inlined(types.float32)
def float_at(builder: Any, address: Any) -> Any:
    return load(builder, address, F32)


@inlined()
def set_float(builder: Any, address: Any, value: Any) -> None:
    store(builder, value, address)


@inlined()
def copy_strided(builder: Any, target: Any, target_step: Any, source: Any, source_step: Any, count: Any) -> None:
    """Copy `count` words. The steps between them are in bytes."""
    _copy_each(builder, I32, target, target_step, source, source_step, count)


@inlined()
def copy_int16_strided(builder: Any, target: Any, target_step: Any, source: Any, source_step: Any, count: Any) -> None:
    _copy_each(builder, I16, target, target_step, source, source_step, count)


def _copy_each(
    builder: Any, kind: Any, target: Any, target_step: Any, source: Any, source_step: Any, count: Any
) -> None:
    with cgutils.for_range(builder, count) as loop:
        addresses = (
            builder.add(start, builder.mul(loop.index, step))
            for start, step in ((source, source_step), (target, target_step))
        )
        source_pointer, target_pointer = (builder.inttoptr(address, kind.as_pointer()) for address in addresses)
        builder.store(builder.load(source_pointer), target_pointer)


@inlined()
def divide_vector(builder: Any, target: Any, source: Any, divisor: Any) -> None:
    store(builder, builder.fdiv(load(builder, source, FLOATS), spread(builder, divisor, LANES)), target)


@inlined()
def copy_vector(builder: Any, target: Any, source: Any) -> None:
    store(builder, load(builder, source, FLOATS), target)


@inlined()
def add_vector(builder: Any, target: Any, source: Any) -> None:
    store(builder, builder.fadd(load(builder, target, FLOATS), load(builder, source, FLOATS)), target)


@inlined()
def multiply_vector(builder: Any, target: Any, source: Any) -> None:
    store(builder, builder.fmul(load(builder, target, FLOATS), load(builder, source, FLOATS)), target)


@inlined()
def scale_vector(builder: Any, target: Any, source: Any, factor: Any) -> None:
    store(builder, builder.fmul(load(builder, source, FLOATS), spread(builder, factor, LANES)), target)


@inlined()
def rotate_vectors(builder: Any, low: Any, high: Any, cosines: Any, sines: Any) -> None:
    a, b, cos, sin = (load(builder, address, FLOATS) for address in (low, high, cosines, sines))
    store(builder, builder.fsub(builder.fmul(a, cos), builder.fmul(b, sin)), low)
    store(builder, builder.fadd(builder.fmul(b, cos), builder.fmul(a, sin)), high)


@inlined()
def fetch(builder: Any, address: Any, lines: Any) -> None:
    """Prefetch `lines` cache lines."""
    with cgutils.for_range(builder, lines) as loop:
        prefetch(builder, builder.add(address, builder.mul(loop.index, I64(CACHE_LINE))))


@intrinsic
def address_of(context: Any, array: Any) -> Any:
    """The address of an array's first value. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), generate


@inlined(types.float32)
def exp(builder: Any, value: Any) -> Any:
    """A float32 exponential that loops vectorise."""
    return exponential(builder, value)


@kernel
def aligned_empty(rows: int, width: int) -> np.ndarray:
    """An uninitialised float32 array that starts on a cache line, which avoids false sharing between threads."""
    spare = np.empty(rows * width + LANES, np.float32)
    skip = -address_of(spare) // FLOAT_BYTES % LANES
    return spare[skip : skip + rows * width].reshape(rows, width)


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line. The system commits the pages only when they are written."""
    size = int(np.prod(shape))
    spare = np.zeros(size + LANES, np.float32)
    skip = -spare.ctypes.data // FLOAT_BYTES % LANES
    return spare[skip : skip + size].reshape(shape)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
