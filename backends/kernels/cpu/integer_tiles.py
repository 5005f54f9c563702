"""The innermost int8 products. Integer sums are exact, so each instruction set may add them up in its own way.

A row's inputs are quantised in groups. A group is a record: its values, its scale, and the value that its sums start
from. Each word of a record holds the values that one lane multiplies at once, and a tile's records lie row after row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.ir import F32, I32, I64, fma, load, offset, prefetch, shuffle, store
from rowmill.backends.kernels.cpu.tiles import FEATURES, PANEL, TILE_ROWS

# Inputs that share a scale. Changing it changes bits.
GROUP = 64
# Inputs take seven bits. With eight, the sum of two products would saturate on x86 without VNNI.
_LARGEST_INPUT = 64
# Inputs that a lane multiplies at once.
PACK = 4
I8, I16 = ir.IntType(8), ir.IntType(16)
_UNROLLED = 4
# Adding it rounds to a whole number, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23


class Instructions(NamedTuple):
    lanes: int
    # (builder, sums, a word of inputs in each lane, weights) -> sums
    add_products: Callable[..., Any]
    # Added to each weight, where one factor must be unsigned.
    bias: int = 128


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _as_bytes(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(I8, PACK * words.type.count))


def _pairs(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    halves = ir.VectorType(I16, 2 * sums.type.count)
    names = (
        ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        if halves.count == 16
        else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    )
    pairs = _call(builder, f"llvm.x86.{names[0]}", halves, weights, _as_bytes(builder, inputs))
    sums = builder.add(sums, _call(builder, f"llvm.x86.{names[1]}", sums.type, pairs, halves(1)))
    # Left to itself, LLVM reorders the sums of several steps, and runs out of registers for them.
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0,~{memory}", [sums], side_effect=True)


def _vnni(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    # From version 22 on, LLVM declares the factors as bytes. It still reads this form.
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return _call(builder, name, sums.type, sums, builder.bitcast(weights, sums.type), inputs)


def _arm_dot(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    return _call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, _as_bytes(builder, inputs), weights)


def _plain(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    wide = ir.VectorType(I32, weights.type.count)
    products = builder.mul(builder.sext(_as_bytes(builder, inputs), wide), builder.zext(weights, wide))
    for first in range(PACK):
        sums = builder.add(sums, shuffle(builder, products, list(range(first, wide.count, PACK))))
    return sums


# By the feature that each needs, best first.
INSTRUCTION_SETS = {
    "+avx512vnni": Instructions(16, _vnni),
    "+avxvnni": Instructions(8, _vnni),
    "+avx512bw": Instructions(16, _pairs),
    "+avx2": Instructions(8, _pairs),
    "+dotprod": Instructions(4, _arm_dot, bias=0),
    # VNNI's layout and arithmetic, on any processor.
    "": Instructions(8, _plain),
}
CHOSEN = next(each for feature, each in INSTRUCTION_SETS.items() if not feature or feature in FEATURES.split(","))
WEIGHT_BIAS = CHOSEN.bias
# In words.
RECORD = GROUP // PACK + 2
STEPS_PER_PREFETCH = max(1, 64 // (PACK * PANEL))


def _spread(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, I32(0))
    return shuffle(builder, first, [0] * width)


@intrinsic
def quantize_group(context: Any, record: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        record, floats, words = arguments[0], ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
        values = load(builder, arguments[1], floats)
        # As integers a NaN is the largest, and so reaches the result.
        sizes = builder.and_(builder.bitcast(values, words), words(2**31 - 1))
        largest = builder.bitcast(_call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), F32)
        is_sizeable = builder.fcmp_ordered(">", largest, F32(2.0**-100))
        factor = builder.select(is_sizeable, builder.fdiv(F32(_LARGEST_INPUT), largest), F32(0))
        rounded = fma(builder, values, _spread(builder, factor, GROUP), floats(_ROUNDER))
        whole = builder.sub(builder.bitcast(rounded, words), builder.bitcast(floats(_ROUNDER), words))
        store(builder, builder.trunc(whole, ir.VectorType(I8, GROUP)), record)
        store(builder, builder.fdiv(largest, F32(_LARGEST_INPUT)), offset(builder, record, RECORD - 2))
        total = _call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", I32, whole) if WEIGHT_BIAS else I32(0)
        store(builder, builder.mul(total, I32(-WEIGHT_BIAS)), offset(builder, record, RECORD - 1))

    return types.void(types.int64, types.int64), generate


def _write_group(builder: Any, rows: int, out: Any, left: Any, right: Any, cursor: Any, ahead_step: Any) -> None:
    lanes, vectors = CHOSEN.lanes, PANEL // CHOSEN.lanes

    def word(row: int, index: Any, kind: Any) -> Any:
        return _spread(builder, load(builder, offset(builder, offset(builder, left, row * RECORD), index), kind), lanes)

    starts = [word(row, RECORD - 1, I32) if WEIGHT_BIAS else ir.VectorType(I32, lanes)(0) for row in range(rows)]
    sums = [[cgutils.alloca_once(builder, start.type) for _ in range(vectors)] for start in starts]
    for start, own in zip(starts, sums, strict=True):
        for total in own:
            builder.store(start, total)
    with cgutils.for_range_slice(builder, I64(0), I64(GROUP // PACK), I64(_UNROLLED)) as (first, _):
        for unrolled in range(_UNROLLED):
            if unrolled % STEPS_PER_PREFETCH == 0:
                prefetch(builder, builder.load(cursor))
                builder.store(builder.add(builder.load(cursor), ahead_step), cursor)
            step = builder.add(first, I64(unrolled))
            places = (
                builder.add(builder.mul(step, I64(PANEL * PACK)), I64(at * lanes * PACK)) for at in range(vectors)
            )
            weights = [load(builder, builder.add(right, place), ir.VectorType(I8, lanes * PACK)) for place in places]
            for row, own in enumerate(sums):
                inputs = word(row, step, I32)
                for total, vector in zip(own, weights, strict=True):
                    builder.store(CHOSEN.add_products(builder, builder.load(total), inputs, vector), total)
    for row, own in enumerate(sums):
        scale = word(row, RECORD - 2, F32)
        for at, total in enumerate(own):
            place, exact = (
                offset(builder, out, row * PANEL + at * lanes),
                builder.sitofp(builder.load(total), scale.type),
            )
            store(builder, fma(builder, exact, scale, load(builder, place, scale.type)), place)


@intrinsic
def integer_tile(
    context: Any, rows: Any, out: Any, left: Any, right: Any, groups: Any, ahead: Any, ahead_step: Any
) -> Any:
    """Adds so many groups' products to `out`, [rows, PANEL], one after another. `right` is [steps, PANEL, PACK]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        height, out, left, right, groups, ahead, ahead_step = arguments
        cursor = cgutils.alloca_once_value(builder, ahead)
        for rows in range(1, TILE_ROWS + 1):
            with (
                builder.if_then(builder.icmp_signed("==", height, I64(rows))),
                cgutils.for_range(builder, groups) as loop,
            ):
                records = offset(builder, left, builder.mul(loop.index, I64(rows * RECORD)))
                weights = builder.add(right, builder.mul(loop.index, I64(GROUP * PANEL)))
                _write_group(builder, rows, out, records, weights, cursor, ahead_step)

    return types.void(*[types.int64] * 7), generate
