"""The multiply-add of each weight format, on each instruction set.

A 32-bit word holds one float32, two int16 or four int8 values. A lane multiplies a word of inputs by a word of weights,
and adds the products to its sum. Integer sums are exact, so every instruction set gives the same ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir

from rowmill.backends.kernels.cpu.ir import F32, I8, I16, I32, call, fma, shuffle
from rowmill.backends.kernels.cpu.simd import LANES

FEATURES = (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")


class Instructions(NamedTuple):
    """How one instruction set multiplies and adds the words of one format."""

    lanes: int
    # (builder, sums, a word of inputs in each lane, a word of weights in each lane) -> sums
    add_products: Callable[..., Any]
    # Added to each weight, where one factor must be unsigned.
    bias: int = 0
    word: Any = I32


def _unpacked(builder: Any, words: Any, element: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(element, words.type.count * 32 // element.width))


def _in_order(builder: Any, sums: Any) -> Any:
    """An optimisation barrier. Without it, LLVM reorders the sums of several steps and runs out of registers."""
    register = "w" if "+neon" in FEATURES else "v"
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", f"={register},0", [sums], side_effect=True)


def _vnni(name: str, builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    # From version 22 on, LLVM declares the factors by their elements. It still reads this form.
    return call(builder, f"llvm.x86.avx512.{name}.{32 * sums.type.count}", sums.type, sums, weights, inputs)


def _x86_int16(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    name = "avx2.pmadd.wd" if sums.type.count == 8 else "avx512.pmaddw.d.512"
    factors = (_unpacked(builder, words, I16) for words in (inputs, weights))
    return _in_order(builder, builder.add(sums, call(builder, f"llvm.x86.{name}", sums.type, *factors)))


def _x86_int8(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Neighbouring products are added in 16 bits. Inputs are quantised so that this cannot saturate."""
    name = "avx2.pmadd.ub.sw" if sums.type.count == 8 else "avx512.pmaddubs.w.512"
    factors = (_unpacked(builder, words, I8) for words in (weights, inputs))
    pairs = call(builder, f"llvm.x86.{name}", ir.VectorType(I16, 2 * sums.type.count), *factors)
    return _x86_int16(builder, sums, builder.bitcast(pairs, sums.type), builder.bitcast(pairs.type(1), sums.type))


def _arm_int16(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """LLVM joins each widening product with its addition, as `smlal`."""
    inputs, weights = (_unpacked(builder, words, I16) for words in (inputs, weights))
    for first in range(2):
        factors = (shuffle(builder, words, list(range(first, 8, 2))) for words in (weights, inputs))
        sums = _in_order(
            builder, builder.add(sums, call(builder, "llvm.aarch64.neon.smull.v4i32", sums.type, *factors))
        )
    return sums


def _arm_int8(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    factors = (_unpacked(builder, words, I8) for words in (inputs, weights))
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *factors)


def _plain(element: Any, builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    inputs, weights = (_unpacked(builder, words, element) for words in (inputs, weights))
    wide, per_word = ir.VectorType(I32, inputs.type.count), 32 // element.width
    products = builder.mul(builder.sext(inputs, wide), builder.sext(weights, wide))
    for first in range(per_word):
        sums = builder.add(sums, shuffle(builder, products, list(range(first, wide.count, per_word))))
    return sums


def _best(choices: dict[str, Instructions]) -> Instructions:
    """The first of `choices` whose CPU feature, its key, is available."""
    return next(instructions for feature, instructions in choices.items() if not feature or feature in FEATURES)


FLOAT32 = Instructions(LANES, lambda builder, sums, inputs, weights: fma(builder, inputs, weights, sums), word=F32)
INT16 = _best(
    {
        "+avx512vnni": Instructions(16, partial(_vnni, "vpdpwssd")),
        "+avx512bw": Instructions(16, _x86_int16),
        "+avxvnni": Instructions(8, partial(_vnni, "vpdpwssd")),
        "+avx2": Instructions(8, _x86_int16),
        "+neon": Instructions(4, _arm_int16),
        "": Instructions(8, partial(_plain, I16)),
    }
)
INT8 = _best(
    {
        "+avx512vnni": Instructions(16, partial(_vnni, "vpdpbusd"), bias=128),
        "+avx512bw": Instructions(16, _x86_int8, bias=128),
        "+avxvnni": Instructions(8, partial(_vnni, "vpdpbusd"), bias=128),
        "+avx2": Instructions(8, _x86_int8, bias=128),
        "+dotprod": Instructions(4, _arm_int8),
        "": Instructions(8, partial(_plain, I8)),
    }
)
