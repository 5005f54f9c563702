"""The innermost matrix products: out[rows, width] from left[rows, depth] @ right[depth, width], in registers.

`rows` is 1 to TILE_ROWS. Each output is one chain of fused multiply-adds along `depth`, so it cannot depend on the
other rows. `left` is cut along `depth` into strips of LANES values. Within a strip the rows lie end to end, and strips
are `strip_stride` apart, so that one pointer reaches all rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.ir import F32, I32, I64, fma, load, offset, prefetch, shuffle, spread, store
from rowmill.backends.kernels.cpu.simd import CACHE_LINE, FLOATS, LANES

TILE_ROWS = 6
FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
# A TILE_ROWS x PANEL tile of sums must fit in the vector registers. The width changes speed only, never bits.
PANEL = 64 if "+avx512f" in FEATURES else LANES
VECTORS = PANEL // LANES
# A tile prefetches once in so many steps of `depth`. In bursts, prefetches would hold up its own loads.
STEPS_PER_PREFETCH = 4 // VECTORS
_UNROLLED = 4
# From a strip's number to a function that gives, for each step within the strip, the vectors of `right`.
Right = Callable[[Any], Callable[[Any], list[Any]]]


class _Tile:
    """The sums of one tile, while its code is written."""

    def __init__(self, builder: Any, rows: int, vectors: int) -> None:
        self.builder = builder
        self._sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(vectors)] for _ in range(rows)]

    def resume(self, address: Any, stride: Any) -> None:
        for total, place in self._places(address, stride, I64(LANES)):
            self.builder.store(load(self.builder, place, FLOATS), total)

    def add(self, address: Any, stride: Any) -> None:
        builder = self.builder
        for total, place in self._places(address, stride, I64(LANES)):
            builder.store(builder.fadd(load(builder, place, FLOATS), builder.load(total)), total)

    def save(self, address: Any, stride: Any, vector_stride: Any = None) -> None:
        for total, place in self._places(address, stride, vector_stride or I64(LANES)):
            store(self.builder, self.builder.load(total), place)

    def multiply(
        self,
        left: Any,
        strip_stride: Any,
        right: Right,
        depth: Any,
        ahead: Any,
        ahead_step: Any,
        every: int = STEPS_PER_PREFETCH,
    ) -> None:
        """Once in `every` steps it prefetches from `ahead`, which then moves on by `ahead_step` bytes."""
        builder = self.builder
        strips, cursor = builder.sdiv(depth, I64(LANES)), cgutils.alloca_once_value(builder, ahead)
        with cgutils.for_range(builder, strips) as loop:
            strip, right_at = offset(builder, left, builder.mul(loop.index, strip_stride)), right(loop.index)
            with cgutils.for_range_slice(builder, I64(0), I64(LANES), I64(_UNROLLED)) as (first, _):
                for unrolled in range(_UNROLLED):
                    if unrolled % every == 0:
                        prefetch(builder, builder.load(cursor))
                        builder.store(builder.add(builder.load(cursor), ahead_step), cursor)
                    step = builder.add(first, I64(unrolled))
                    self._step(offset(builder, strip, step), right_at(step))
        with cgutils.for_range(builder, builder.srem(depth, I64(LANES))) as loop:
            place = offset(builder, left, builder.add(builder.mul(strips, strip_stride), loop.index))
            self._step(place, right(strips)(loop.index))

    def _step(self, left: Any, right: list[Any]) -> None:
        builder = self.builder
        for row, sums in enumerate(self._sums):
            value = spread(builder, load(builder, offset(builder, left, row * LANES), F32), LANES)
            for total, vector in zip(sums, right, strict=True):
                builder.store(fma(builder, value, vector, builder.load(total)), total)
        # Left to itself, LLVM starts the next step's loads early, and runs out of registers for the sums.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _places(self, address: Any, stride: Any, vector_stride: Any) -> Iterator[tuple[Any, Any]]:
        builder = self.builder
        for row, sums in enumerate(self._sums):
            start = offset(builder, address, builder.mul(I64(row), stride))
            for index, total in enumerate(sums):
                yield total, offset(builder, start, builder.mul(I64(index), vector_stride))


def _for_each_height(vectors: int, write: Callable[..., None]) -> Any:
    """The signature and code of an intrinsic that takes `rows`, then what `write` takes after its tile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], I64(rows))):
                write(_Tile(builder, rows, vectors), *arguments[1:])

    return types.void(*[types.int64] * write.__code__.co_argcount), generate


def _vectors_at(builder: Any, address: Any, count: int) -> list[Any]:
    return [load(builder, offset(builder, address, index * LANES), FLOATS) for index in range(count)]


def _widened(builder: Any, address: Any) -> list[Any]:
    """PANEL / 2 words hold the upper halves of PANEL values: word i has value i below and i + PANEL / 2 above."""
    kind = ir.VectorType(I32, PANEL // 2)
    words = load(builder, address, kind)
    halves = builder.shl(words, kind(16)), builder.and_(words, kind(-(2**16)))
    row = builder.shuffle_vector(*halves, ir.VectorType(I32, PANEL)(list(range(PANEL))))
    row = builder.bitcast(row, ir.VectorType(F32, PANEL))
    return [shuffle(builder, row, list(range(start, start + LANES))) for start in range(0, PANEL, LANES)]


def _panel_tile(widens: bool) -> Any:
    """Goes on with the chains at `begun`, and stores them at `out`, or adds them to it. Both are [rows, PANEL].

    If it `widens`, `right` is in bfloat16, and it leaves a float32 copy at `copy` for the tiles that follow.
    """

    def write(
        tile: _Tile, out: Any, add: Any, begun: Any, left: Any, strip_stride: Any, right: Any, depth: Any, copy: Any,
        ahead: Any, ahead_step: Any,
    ) -> None:  # fmt: skip
        builder = tile.builder

        def right_of(strip: Any) -> Any:
            def row(step: Any) -> list[Any]:
                index = builder.add(builder.mul(strip, I64(LANES)), step)
                if not widens:
                    return _vectors_at(builder, offset(builder, right, builder.mul(index, I64(PANEL))), VECTORS)
                vectors = _widened(builder, offset(builder, right, builder.mul(index, I64(PANEL // 2))))
                target = offset(builder, copy, builder.mul(index, I64(PANEL)))
                for column, vector in enumerate(vectors):
                    store(builder, vector, offset(builder, target, column * LANES))
                return vectors

            return row

        tile.resume(begun, I64(PANEL))
        tile.multiply(left, strip_stride, right_of, depth, ahead, ahead_step)
        with builder.if_then(builder.icmp_signed("!=", add, I64(0))):
            tile.add(out, I64(PANEL))
        tile.save(out, I64(PANEL))

    @intrinsic
    def product(
        context: Any, rows: Any, out: Any, add: Any, begun: Any, left: Any, strip_stride: Any, right: Any, depth: Any,
        copy: Any, ahead: Any, ahead_step: Any,
    ) -> Any:  # fmt: skip
        return _for_each_height(VECTORS, write)

    return product


def _page(builder: Any, base: Any, pages: Any, index: Any) -> Any:
    """`pages` is the address of int64 values, each a distance in bytes from `base`."""
    return builder.add(base, load(builder, builder.add(pages, builder.mul(index, I64(8))), I64))


@intrinsic
def key_tile(
    context: Any, rows: Any, out: Any, left: Any, stride: Any, keys: Any, pages: Any, depth: Any, ahead: Any
) -> Any:
    """`right` is VECTORS pages of [depth, LANES], side by side. `out` gets a strip for each, `stride` apart."""

    def write(tile: _Tile, out: Any, left: Any, stride: Any, keys: Any, pages: Any, depth: Any, ahead: Any) -> None:
        builder = tile.builder
        starts = [_page(builder, keys, pages, I64(index)) for index in range(VECTORS)]

        def right_of(strip: Any) -> Any:
            own = [offset(builder, start, builder.mul(strip, I64(LANES * LANES))) for start in starts]
            return lambda step: [
                load(builder, offset(builder, each, builder.mul(step, I64(LANES))), FLOATS) for each in own
            ]

        tile.multiply(left, stride, right_of, depth, ahead, I64(CACHE_LINE), every=1)
        tile.save(out, I64(LANES), stride)

    return _for_each_height(VECTORS, write)


def _value_tile(vectors: int) -> Any:
    """Goes on with the chains in `out`. `right` has a page for each strip. The rows of both are `size` apart."""

    def write(
        tile: _Tile, out: Any, size: Any, left: Any, stride: Any, values: Any, pages: Any, depth: Any, ahead: Any
    ) -> None:
        builder = tile.builder

        def right_of(strip: Any) -> Any:
            start = _page(builder, values, pages, strip)
            return lambda step: _vectors_at(builder, offset(builder, start, builder.mul(step, size)), vectors)

        tile.resume(out, size)
        tile.multiply(left, stride, right_of, depth, ahead, I64(CACHE_LINE), every=1)
        tile.save(out, size)

    @intrinsic
    def product(
        context: Any,
        rows: Any,
        out: Any,
        size: Any,
        left: Any,
        stride: Any,
        values: Any,
        pages: Any,
        depth: Any,
        ahead: Any,
    ) -> Any:
        return _for_each_height(vectors, write)

    return product


panel_tile, widening_tile = _panel_tile(widens=False), _panel_tile(widens=True)
value_tile, narrow_value_tile = _value_tile(VECTORS), _value_tile(1)
