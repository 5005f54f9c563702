"""The innermost matrix products: out[rows, width] from left[rows, depth] @ right[depth, width], in registers.

`rows` is 1 to TILE_ROWS. Each output is one chain of fused multiply-adds along `depth`, so it cannot depend on the
other rows. `left` is cut along `depth` into strips of LANES values. Within a strip the rows lie end to end, and strips
are `strip_stride` apart, so that one pointer reaches all rows.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.cpu.ir import F32, I64, fma, load, offset, prefetch, spread, store
from rowmill.backends.cpu.simd import LANES

TILE_ROWS = 6
# A TILE_ROWS x PANEL tile of sums must fit in the vector registers. The width changes speed only, never bits.
PANEL = 64 if "+avx512f" in (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()) else LANES
# Of `panel_tile`, for each strip: enough for four tiles to fetch a whole panel.
PREFETCHES = PANEL // 4


class _Tile:
    """The sums of one tile, while its code is written."""

    def __init__(self, builder: Any, rows: int, width: int, out: Any, out_stride: Any) -> None:
        self._builder, self._kind = builder, ir.VectorType(F32, width)
        self.targets = [offset(builder, out, builder.mul(I64(row), out_stride)) for row in range(rows)]
        self._sums = [cgutils.alloca_once_value(builder, self._kind(0.0)) for _ in range(rows)]

    def resume(self) -> None:
        for total, target in zip(self._sums, self.targets, strict=True):
            self._builder.store(load(self._builder, target, self._kind), total)

    def add_targets(self) -> None:
        builder = self._builder
        for total, target in zip(self._sums, self.targets, strict=True):
            builder.store(builder.fadd(load(builder, target, self._kind), builder.load(total)), total)

    def multiply(self, left: Any, strip_stride: Any, right_of: Callable[[Any], Any], stride: Any, depth: Any) -> None:
        """`right_of` gives the address of `right` for a strip's number."""
        builder = self._builder
        strips = builder.sdiv(depth, I64(LANES))
        with cgutils.for_range(builder, strips) as loop:
            strip, right = offset(builder, left, builder.mul(loop.index, strip_stride)), right_of(loop.index)
            for step in range(LANES):
                self._step(strip, right, stride, I64(step))
        with cgutils.for_range(builder, builder.srem(depth, I64(LANES))) as loop:
            self._step(offset(builder, left, builder.mul(strips, strip_stride)), right_of(strips), stride, loop.index)

    def save(self) -> None:
        for total, target in zip(self._sums, self.targets, strict=True):
            store(self._builder, self._builder.load(total), target)

    def _step(self, strip: Any, right: Any, stride: Any, step: Any) -> None:
        builder = self._builder
        right_row = load(builder, offset(builder, right, builder.mul(step, stride)), self._kind)
        for row, total in enumerate(self._sums):
            value = load(builder, offset(builder, strip, builder.add(step, I64(row * LANES))), F32)
            builder.store(fma(builder, spread(builder, value, self._kind.count), right_row, builder.load(total)), total)


def _for_each_height(width: int, count: int, write: Callable[..., None]) -> Any:
    """The signature and code of an intrinsic whose `count` arguments start with rows, out and out_stride."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], I64(rows))):
                tile = _Tile(builder, rows, width, *arguments[1:3])
                write(builder, tile, *arguments[3:])
                tile.save()

    return types.void(*[types.int64] * count), generate


@intrinsic
def panel_tile(
    context: Any, rows: Any, out: Any, out_stride: Any, left: Any, strip_stride: Any, right: Any, depth: Any, add: Any,
    ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    """out = (or +=, if `add`) the product, PANEL wide. On the way it prefetches from `ahead`, in steps of bytes."""

    def write(
        builder: Any, tile: _Tile, left: Any, strip_stride: Any, right: Any, depth: Any, add: Any, ahead: Any, step: Any
    ) -> None:
        def right_of(strip: Any) -> Any:
            for index in range(PREFETCHES):
                count = builder.add(builder.mul(strip, I64(PREFETCHES)), I64(index))
                prefetch(builder, builder.add(ahead, builder.mul(count, step)))
            return offset(builder, right, builder.mul(strip, I64(LANES * PANEL)))

        for target in tile.targets:
            for column in range(0, PANEL, LANES):
                prefetch(builder, offset(builder, target, column))
        tile.multiply(left, strip_stride, right_of, I64(PANEL), depth)
        with builder.if_then(builder.icmp_signed("!=", add, I64(0))):
            tile.add_targets()

    return _for_each_height(PANEL, 10, write)


@intrinsic
def vector_tile(
    context: Any, rows: Any, out: Any, out_stride: Any, left: Any, strip_stride: Any, right: Any, depth: Any
) -> Any:
    """out = the product, LANES wide."""

    def write(builder: Any, tile: _Tile, left: Any, strip_stride: Any, right: Any, depth: Any) -> None:
        def right_of(strip: Any) -> Any:
            return offset(builder, right, builder.mul(strip, I64(LANES * LANES)))

        tile.multiply(left, strip_stride, right_of, I64(LANES), depth)

    return _for_each_height(LANES, 7, write)


def _paged_tile(width: int) -> Any:
    """Goes on with the chains in `out`. At `pages`, an int64 for each strip says how many bytes past `right` it is."""

    def write(
        builder: Any, tile: _Tile, left: Any, strip_stride: Any, right: Any, right_stride: Any, pages: Any, depth: Any
    ) -> None:
        def right_of(strip: Any) -> Any:
            return builder.add(right, load(builder, builder.add(pages, builder.mul(strip, I64(8))), I64))

        tile.resume()
        tile.multiply(left, strip_stride, right_of, right_stride, depth)

    @intrinsic
    def product(
        context: Any, rows: Any, out: Any, out_stride: Any, left: Any, strip_stride: Any, right: Any,
        right_stride: Any, pages: Any, depth: Any,
    ) -> Any:  # fmt: skip
        return _for_each_height(width, 9, write)

    return product


paged_panel_tile = _paged_tile(PANEL)
paged_vector_tile = _paged_tile(LANES)
