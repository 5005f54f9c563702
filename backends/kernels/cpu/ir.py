"""Short names for LLVM IR on 32-bit words and vectors. Nothing here allows fast-math, so no sum is reordered."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT_BYTES = 4
F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def inlined(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make a Numba intrinsic from a function `(builder, *arguments)` that emits IR.

    Integers and booleans arrive as int64, and real numbers as float32.
    """

    def decorate(write: Callable[..., Any]) -> Any:
        @wraps(write)
        def signature_and_code(context: Any, *argument_types: Any) -> Any:
            kinds = (types.float32 if isinstance(kind, types.Float) else types.int64 for kind in argument_types)
            return result(*kinds), lambda context, builder, signature, arguments: write(builder, *arguments)

        return intrinsic(signature_and_code)

    return decorate


def offset(builder: Any, address: Any, words: Any) -> Any:
    """`address` advanced by `words` 32-bit words."""
    return builder.add(address, builder.mul(I64(words) if isinstance(words, int) else words, I64(FLOAT_BYTES)))


def load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES)


def store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=FLOAT_BYTES)


def shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))


def joined(builder: Any, vectors: list[Any]) -> Any:
    """Concatenate 1, 2 or 4 vectors."""
    while len(vectors) > 1:
        lanes = ir.VectorType(I32, 2 * vectors[0].type.count)(list(range(2 * vectors[0].type.count)))
        vectors = [builder.shuffle_vector(*vectors[at : at + 2], lanes) for at in range(0, len(vectors), 2)]
    return vectors[0]


def pieces(builder: Any, vector: Any, width: int) -> list[Any]:
    """Split a vector into vectors of `width` lanes."""
    return [shuffle(builder, vector, list(range(start, start + width))) for start in range(0, vector.type.count, width)]


def spread(builder: Any, value: Any, width: int) -> Any:
    """Broadcast a scalar to `width` lanes."""
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, I32(0))
    return shuffle(builder, first, [0] * width)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = f"llvm.fma.v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "llvm.fma.f32"
    return call(builder, name, a.type, a, b, c)


def prefetch(builder: Any, address: Any) -> None:
    """Prefetch `address` into L2, for reading."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def exponential(builder: Any, value: Any) -> Any:
    """exp of a scalar or a vector, with equal bits for both. Below -60 it is 0, which avoids slow subnormals."""
    real = value.type
    integer = ir.VectorType(I32, real.count) if isinstance(real, ir.VectorType) else I32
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
    power = builder.shl(builder.add(builder.bitcast(shifted, integer), integer(127)), integer(23))
    result = builder.fmul(series, builder.bitcast(power, real))
    return builder.select(builder.fcmp_ordered("<", x, real(-60.0)), real(0.0), result)
