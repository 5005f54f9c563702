"""Vector building blocks for the Numba kernels, written as LLVM IR so that the order of every sum is ours.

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
    I32,
    I64,
    exponential,
    fma,
    load,
    offset,
    prefetch,
    shuffle,
    spread,
    store,
)

LANES = 16
CACHE_LINE = 64
FLOATS = ir.VectorType(F32, LANES)


def _add(builder: Any, total: Any, value: Any) -> Any:
    return builder.fadd(total, value)


def _add_square(builder: Any, total: Any, value: Any) -> Any:
    return fma(builder, value, value, total)


def _larger(builder: Any, best: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, best), value, best)


def _over_vectors(
    builder: Any,
    address: Any,
    stride: Any,
    count: Any,
    start: float,
    take: Callable[..., Any],
    join: Callable[..., Any],
) -> Any:
    """Each lane takes its value of `count` vectors in turn, by their addresses. Then the lanes join in a tree."""
    lanes = cgutils.alloca_once_value(builder, FLOATS(start))
    with cgutils.for_range(builder, count) as loop:
        builder.store(take(builder.load(lanes), offset(builder, address, builder.mul(loop.index, stride))), lanes)
    tree = builder.load(lanes)
    while (half := tree.type.count // 2) > 0:
        low, high = list(range(half)), list(range(half, 2 * half))
        tree = join(builder, shuffle(builder, tree, low), shuffle(builder, tree, high))
    return builder.extract_element(tree, I32(0))


def _fold(start: float, take: Callable[..., Any], join: Callable[..., Any]) -> Any:
    """Reduce `count` values at an address: whole vectors first, then the tail."""

    @intrinsic
    def fold(context: Any, address: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address, count = arguments

            def take_at(total: Any, at: Any) -> Any:
                return take(builder, total, load(builder, at, total.type))

            vectors = builder.sdiv(count, I64(LANES))
            head = _over_vectors(builder, address, I64(LANES), vectors, start, take_at, join)
            total = cgutils.alloca_once_value(builder, head)
            with cgutils.for_range_slice(builder, builder.mul(vectors, I64(LANES)), count, I64(1)) as (index, _):
                builder.store(take_at(builder.load(total), offset(builder, address, index)), total)
            return builder.load(total)

        return types.float32(types.int64, types.int64), generate

    return fold


sum_at = _fold(0.0, _add, _add)
sum_squares_at = _fold(0.0, _add_square, _add)
max_at = _fold(-np.inf, _larger, _larger)


@intrinsic
def softmax_at(context: Any, address: Any, stride: Any, count: Any, sink: Any) -> Any:
    """Replace the scores in `count` vectors, `stride` apart, by their softmax numerators.

    Returns their sum, with that of one more score, `sink`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, stride, count, sink = arguments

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

    return types.float32(*[types.int64] * 3, types.float32), generate


@intrinsic
def copy_vector(context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        store(builder, load(builder, arguments[1], FLOATS), arguments[0])

    return types.void(types.int64, types.int64), generate


@intrinsic
def add_vector(context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        store(builder, builder.fadd(*(load(builder, each, FLOATS) for each in arguments)), arguments[0])

    return types.void(types.int64, types.int64), generate


@intrinsic
def multiply_vector(context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        store(builder, builder.fmul(*(load(builder, each, FLOATS) for each in arguments)), arguments[0])

    return types.void(types.int64, types.int64), generate


@intrinsic
def fetch(context: Any, address: Any, lines: Any) -> Any:
    """Ask for so many cache lines, without waiting for them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        with cgutils.for_range(builder, arguments[1]) as loop:
            prefetch(builder, builder.add(arguments[0], builder.mul(loop.index, I64(CACHE_LINE))))

    return types.void(types.int64, types.int64), generate


@intrinsic
def address_of(context: Any, array: Any) -> Any:
    """The address of an array's first value. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), generate


@intrinsic
def exp(context: Any, value: Any) -> Any:
    """A float32 exponential that loops vectorise."""
    return types.float32(types.float32), lambda context, builder, signature, arguments: exponential(builder, *arguments)


@kernel
def aligned_empty(rows: int, width: int) -> np.ndarray:
    """Starts on a cache line, so that threads which write neighbouring vectors share none."""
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
