"""Vector building blocks for the Numba kernels, written as LLVM IR so that the order of every sum is ours.

Nothing here uses fast-math: the compiler may not reorder a sum, so vector and scalar code give the same bits.
Memory is passed as byte addresses of float32 values, and strides count values.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT_BYTES = 4
LANES = 16
TILE_ROWS = 6
# A TILE_ROWS x PANEL tile of sums must fit in the vector registers. The width changes speed only, never bits.
PANEL = 64 if "+avx512f" in (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()) else LANES
# Numba's fallback thread pool aborts if two threads enter it. Held by the heads, which replicas may call at once.
ONE_CALLER = threading.Lock()

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile `function` on first use, and keep the machine code on disk where some folder is writable."""
    options = {"nogil": True, "error_model": "numpy", "parallel": {"prange": True} | _ONLY_LOOPS if parallel else False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


# Array expressions stay serial: a parallel reduction would sum in an order that follows the thread count.
_ONLY_LOOPS = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"], False)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose `prange` loops are spread over the threads."""
    return kernel(function, parallel=True)


def _pointer(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(offset, _I64(FLOAT_BYTES))), kind.as_pointer())


def _load(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.load(_pointer(builder, address, offset, kind), align=FLOAT_BYTES)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = f"llvm.fma.v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "llvm.fma.f32"
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name)
    return builder.call(declared, [a, b, c])


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    declared = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(declared, [pointer, _I32(0), _I32(2), _I32(1)])  # for reading, into L2, data


def _emit_tile(builder: Any, rows: int, width: int, arguments: list[Any]) -> None:
    out, out_stride, left, left_stride, right, right_stride, depth, add, ahead, ahead_step = arguments
    vector = ir.VectorType(_F32, width)
    sums = [cgutils.alloca_once_value(builder, vector([0.0] * width)) for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        _prefetch(builder, builder.add(ahead, builder.mul(loop.index, ahead_step)))
        right_row = _load(builder, right, builder.mul(loop.index, right_stride), vector)
        for row, total in enumerate(sums):
            value = _load(builder, left, builder.add(builder.mul(_I64(row), left_stride), loop.index), _F32)
            spread = _shuffle(builder, builder.insert_element(vector(ir.Undefined), value, _I32(0)), [0] * width)
            builder.store(_fma(builder, spread, right_row, builder.load(total)), total)
    for row, total in enumerate(sums):
        target = _pointer(builder, out, builder.mul(_I64(row), out_stride), vector)
        with builder.if_then(builder.icmp_signed("!=", add, _I64(0))):
            builder.store(builder.fadd(builder.load(target, align=FLOAT_BYTES), builder.load(total)), total)
        builder.store(builder.load(total), target, align=FLOAT_BYTES)


def _tile_product(width: int) -> Any:
    """out[rows, width] = (or +=, if `add`) left[rows, depth] @ right[depth, width], for 1 to TILE_ROWS rows.

    Each output is one chain of fused multiply-adds along `depth`, so it cannot depend on the other rows.
    Step k also prefetches the byte at `ahead + k * ahead_step`, which hides the wait for the next operand.
    """

    @intrinsic
    def product(
        context: Any, rows: Any, out: Any, out_stride: Any, left: Any, left_stride: Any, right: Any,
        right_stride: Any, depth: Any, add: Any, ahead: Any, ahead_step: Any,
    ) -> Any:  # fmt: skip
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", arguments[0], _I64(count))):
                    _emit_tile(builder, count, width, list(arguments[1:]))

        return types.void(*[types.int64] * 11), generate

    return product


wide_tile = _tile_product(PANEL)
narrow_tile = _tile_product(LANES)


def _fold(start: float, take: Callable[..., Any], join: Callable[..., Any]) -> Any:
    """Reduce `count` values at an address: value i goes to lane i % LANES, lanes join in a tree, then the tail."""

    @intrinsic
    def fold(context: Any, address: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address, count = arguments
            vector = ir.VectorType(_F32, LANES)
            whole = builder.and_(count, _I64(-LANES))
            lanes = cgutils.alloca_once_value(builder, vector([start] * LANES))
            with cgutils.for_range_slice(builder, _I64(0), whole, _I64(LANES)) as (index, _):
                builder.store(take(builder, builder.load(lanes), _load(builder, address, index, vector)), lanes)
            tree = builder.load(lanes)
            while (half := tree.type.count // 2) > 0:
                low, high = list(range(half)), list(range(half, 2 * half))
                tree = join(builder, _shuffle(builder, tree, low), _shuffle(builder, tree, high))
            total = cgutils.alloca_once_value(builder, builder.extract_element(tree, _I32(0)))
            with cgutils.for_range_slice(builder, whole, count, _I64(1)) as (index, _):
                builder.store(take(builder, builder.load(total), _load(builder, address, index, _F32)), total)
            return builder.load(total)

        return types.float32(types.int64, types.int64), generate

    return fold


def _add(builder: Any, total: Any, value: Any) -> Any:
    return builder.fadd(total, value)


def _add_square(builder: Any, total: Any, value: Any) -> Any:
    return _fma(builder, value, value, total)


def _larger(builder: Any, best: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, best), value, best)


sum_at = _fold(0.0, _add, _add)
sum_squares_at = _fold(0.0, _add_square, _add)
max_at = _fold(-np.inf, _larger, _larger)


@intrinsic
def address_of(context: Any, array: Any) -> Any:
    """The address of an array's first value. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _I64)

    return types.int64(array), generate


@intrinsic
def exp(context: Any, value: Any) -> Any:
    """A float32 exponential that loops vectorise. Below -60 it is 0, which keeps slow subnormals out of sums."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", arguments[0], _F32(88.0)), _F32(88.0), arguments[0])
        # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to a whole number and leaves n in the low bits.
        rounder = _F32(1.5 * 2**23)
        shifted = _fma(builder, x, _F32(1 / np.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        ln2_high = float(np.float32(np.log(2)))
        r = _fma(builder, n, _F32(ln2_high - np.log(2)), _fma(builder, n, _F32(-ln2_high), x))
        series = _F32(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = _fma(builder, series, r, _F32(1 / factorial))
        power = builder.shl(builder.add(builder.bitcast(shifted, _I32), _I32(127)), _I32(23))
        result = builder.fmul(series, builder.bitcast(power, _F32))
        return builder.select(builder.fcmp_ordered("<", x, _F32(-60.0)), _F32(0.0), result)

    return types.float32(types.float32), generate


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line. The system commits the pages only when they are written."""
    size = int(np.prod(shape))
    spare = np.zeros(size + LANES, np.float32)
    skip = -spare.ctypes.data // FLOAT_BYTES % LANES
    return spare[skip : skip + size].reshape(shape)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
