"""Quantises float32 values to integers whose products cannot overflow. Every constant here affects results.

A value stands for its integer times a scale. A NaN or an infinity goes into the scale, and so reaches the result.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rowmill.backends.kernels.cpu.instructions import INT8
from rowmill.backends.kernels.cpu.ir import (
    F32,
    I8,
    I16,
    I32,
    I64,
    call,
    fma,
    inlined,
    load,
    offset,
    shuffle,
    spread,
    store,
)
from rowmill.backends.kernels.cpu.simd import FLOATS, LANES, WORDS, join_lanes

# How many inputs of a product share a scale.
INT16_GROUP, INT8_GROUP = 256, 64
_LARGEST_INT16, LARGEST_INT8 = 32767, 127
# No dot product of two vectors with at most this norm overflows an int32, even after rounding 6,000 values.
_LONGEST = 46300
# Values below this count as zeros, which keeps slow subnormals out.
_NEGLIGIBLE = 2.0**-100
# Between this and its inverse, squares neither overflow nor vanish.
_LARGEST_SQUARED = 2.0**50
# Adding this rounds to an integer, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23
# Arbitrary signs. Without them, the Hadamard transform would gather a group's mean into one large value.
SIGNS = np.array([1 - 2 * (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(INT8_GROUP)], np.int32)
_GROUP_OF_FLOATS = ir.VectorType(F32, INT8_GROUP)


def sizes_of(builder: Any, values: Any) -> Any:
    """Absolute values as integers, which have the same order, with NaN above all."""
    words = ir.VectorType(I32, values.type.count)
    return builder.and_(builder.bitcast(values, words), words(2**31 - 1))


def larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed(">", first, second), first, second)


def largest_of(builder: Any, sizes: Any) -> Any:
    return builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{sizes.type.count}i32", I32, sizes), F32)


def scale_for(builder: Any, largest: Any, limit: int) -> Any:
    """The scale at which `largest` becomes `limit`."""
    is_negligible = builder.fcmp_ordered("<", largest, F32(_NEGLIGIBLE))
    return builder.fmul(builder.select(is_negligible, F32(0), largest), F32(1 / limit))


def rounded(builder: Any, values: Any, scale: Any, element: Any) -> Any:
    """values / scale, as a vector of integers of the type `element`."""
    count = values.type.count
    factor = builder.select(builder.fcmp_ordered(">", scale, F32(0)), builder.fdiv(F32(1), scale), F32(0))
    shifted = fma(builder, values, spread(builder, factor, count), values.type(_ROUNDER))
    return builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, count)), ir.VectorType(element, count))


def _measure(builder: Any, source: Any, count: Any) -> tuple[Any, Any]:
    """The largest absolute value and the sum of squares of `count` values, a multiple of LANES."""
    sizes, squares = cgutils.alloca_once_value(builder, WORDS(0)), cgutils.alloca_once_value(builder, FLOATS(0))
    with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (start, _):
        values = load(builder, offset(builder, source, start), FLOATS)
        builder.store(larger(builder, builder.load(sizes), sizes_of(builder, values)), sizes)
        builder.store(fma(builder, values, values, builder.load(squares)), squares)
    return largest_of(builder, builder.load(sizes)), join_lanes(builder, builder.load(squares))


@inlined(types.float32)
def scale_by_largest(builder: Any, source: Any, count: Any, limit: Any) -> Any:
    """The scale at which the largest of `count` values, a multiple of LANES, becomes `limit`."""
    return builder.fdiv(scale_for(builder, _measure(builder, source, count)[0], 1), builder.sitofp(limit, F32))


@inlined(types.float32)
def scale_by_length(builder: Any, source: Any, count: Any) -> Any:
    """The finest int16 scale at which the norm of `count` values, a multiple of LANES, is at most _LONGEST.

    Bounding the norm, and not each value, lets a group be wider and finer, since few values are near the largest.
    """
    largest, squares = _measure(builder, source, count)
    is_usual = builder.and_(
        builder.fcmp_ordered("<", largest, F32(_LARGEST_SQUARED)),
        builder.fcmp_ordered(">", largest, F32(1 / _LARGEST_SQUARED)),
    )
    root = call(builder, "llvm.sqrt.f32", F32, builder.select(is_usual, squares, builder.sitofp(count, F32)))
    by_length = builder.fmul(root, builder.select(is_usual, F32(1 / _LONGEST), scale_for(builder, largest, _LONGEST)))
    by_largest = scale_for(builder, largest, _LARGEST_INT16)
    return builder.select(builder.fcmp_ordered(">", by_length, by_largest), by_length, by_largest)


@inlined()
def round_to_int16(builder: Any, target: Any, stride: Any, source: Any, count: Any, scale: Any) -> None:
    """Round `count` values, a multiple of LANES. Each LANES words of the result start `stride` words after the last."""
    with cgutils.for_range(builder, builder.sdiv(count, I64(LANES))) as loop:
        values = load(builder, offset(builder, source, builder.mul(loop.index, I64(LANES))), FLOATS)
        strip = offset(builder, target, builder.mul(builder.lshr(loop.index, I64(1)), stride))
        address = offset(builder, strip, builder.mul(builder.and_(loop.index, I64(1)), I64(LANES // 2)))
        store(builder, rounded(builder, values, scale, I16), address)


def _transformed(builder: Any, values: Any) -> Any:
    """The Hadamard transform of a group. It spreads outliers, and multiplies dot products by INT8_GROUP."""
    values, distance = builder.fmul(values, _GROUP_OF_FLOATS(SIGNS.tolist())), 1
    while distance < INT8_GROUP:
        signs = _GROUP_OF_FLOATS([-1 if lane & distance else 1 for lane in range(INT8_GROUP)])
        values = fma(builder, values, signs, shuffle(builder, values, [lane ^ distance for lane in range(INT8_GROUP)]))
        distance *= 2
    return values


def untransformed(integers: np.ndarray) -> np.ndarray:
    """Invert the Hadamard transform of integer rows of complete groups. The result is INT8_GROUP times the input."""
    values, distance = integers.astype(np.int32), 1
    while distance < INT8_GROUP:
        low, high = values.reshape(-1, 2, distance).swapaxes(0, 1)
        low[:], high[:] = low + high, low - high
        distance *= 2
    return (values.reshape(-1, INT8_GROUP) * SIGNS).reshape(integers.shape)


@inlined()
def transform_group(builder: Any, address: Any) -> None:
    store(builder, _transformed(builder, load(builder, address, _GROUP_OF_FLOATS)), address)


@inlined()
def round_int8_weights(builder: Any, target: Any, source: Any, scale: Any) -> None:
    """Round a group of transformed weights, and add the instructions' bias."""
    integers = rounded(builder, load(builder, source, _GROUP_OF_FLOATS), scale, I8)
    store(builder, builder.add(integers, integers.type(-INT8.bias)), target)


@inlined()
def quantize_int8_inputs(builder: Any, target: Any, header: Any, source: Any) -> None:
    """Transform and round a group of inputs. `header` gets their scale, and the start that cancels the weights' bias.

    Adjacent values sum to at most 128, so that x86 without VNNI can add their products in 16 bits.
    """
    values = _transformed(builder, load(builder, source, _GROUP_OF_FLOATS))
    pairs = builder.fadd(values, shuffle(builder, values, [lane ^ 1 for lane in range(INT8_GROUP)]))
    sizes = larger(builder, sizes_of(builder, values), sizes_of(builder, pairs))
    scale = scale_for(builder, largest_of(builder, sizes), LARGEST_INT8)
    store(builder, integers := rounded(builder, values, scale, I8), target)
    store(builder, builder.fmul(scale, F32(1 / INT8_GROUP)), header)
    total = call(builder, f"llvm.vector.reduce.add.v{INT8_GROUP}i32", I32, builder.sext(integers, sizes.type))
    store(builder, builder.mul(total, I32(-INT8.bias)), offset(builder, header, 1))
