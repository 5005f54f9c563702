"""Short names for LLVM IR on float32 values and vectors. Nothing here allows fast-math, so no sum is reordered."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

FLOAT_BYTES = 4
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def offset(builder: Any, address: Any, values: Any) -> Any:
    """The address so many float32 values further on."""
    return builder.add(address, builder.mul(I64(values) if isinstance(values, int) else values, I64(FLOAT_BYTES)))


def load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES)


def store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=FLOAT_BYTES)


def shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))


def spread(builder: Any, value: Any, width: int) -> Any:
    return shuffle(builder, builder.insert_element(ir.VectorType(F32, width)(ir.Undefined), value, I32(0)), [0] * width)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = f"llvm.fma.v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "llvm.fma.f32"
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name)
    return builder.call(declared, [a, b, c])


def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    declared = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(declared, [pointer, I32(0), I32(2), I32(1)])  # for reading, into L2, data


def exponential(builder: Any, value: Any) -> Any:
    """Of a value or a vector, with the same bits. Below -60 it is 0, which keeps slow subnormals out of sums."""
    real = value.type
    whole = ir.VectorType(I32, real.count) if isinstance(real, ir.VectorType) else I32
    x = builder.select(builder.fcmp_ordered(">", value, real(88.0)), real(88.0), value)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to a whole number and leaves n in the low bits.
    rounder = real(1.5 * 2**23)
    shifted = fma(builder, x, real(float(1 / np.log(2))), rounder)
    n = builder.fsub(shifted, rounder)
    ln2_high = float(np.float32(np.log(2)))
    r = fma(builder, n, real(float(ln2_high - np.log(2))), fma(builder, n, real(-ln2_high), x))
    series = real(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = fma(builder, series, r, real(1 / factorial))
    power = builder.shl(builder.add(builder.bitcast(shifted, whole), whole(127)), whole(23))
    result = builder.fmul(series, builder.bitcast(power, real))
    return builder.select(builder.fcmp_ordered("<", x, real(-60.0)), real(0.0), result)
