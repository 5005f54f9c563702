"""The innermost matrix product of every format: out[rows, width] from left[rows, depth] @ right[depth, width].

`rows` is 1 to TILE_ROWS, and `depth` counts words. The sums stay in registers. Each is one chain along `depth`, so it
cannot depend on the other rows. `left` is cut along `depth` into strips. Within a strip the rows start LANES words
apart, and strips are `strip_stride` apart, so that one pointer reaches all rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rowmill.backends.kernels.cpu.instructions import FEATURES, Instructions
from rowmill.backends.kernels.cpu.ir import F32, I64, fma, load, offset, pieces, prefetch, spread, store
from rowmill.backends.kernels.cpu.simd import LANES

TILE_ROWS = 6
# A TILE_ROWS x PANEL tile of sums must fit in the vector registers. The width changes speed only, never bits.
PANEL = 64 if "+avx512f" in FEATURES else LANES
VECTORS = PANEL // LANES
# A tile on a panel prefetches once in so many steps. In bursts, prefetches would hold up its own loads.
STEPS_PER_PREFETCH = 4 // VECTORS
_UNROLLED = 4
# The right operand: strip number -> step within the strip -> its vectors.
Right = Callable[[Any], Callable[[Any], list[Any]]]


class TileWriter:
    """Emits the IR for one tile of sums. Addresses are in bytes, and strides in words."""

    def __init__(self, builder: Any, rows: int, vectors: int, instructions: Instructions) -> None:
        self.rows, self._builder, self._vectors, self._instructions = rows, builder, vectors, instructions
        self._kind, count = ir.VectorType(instructions.word, instructions.lanes), vectors * LANES // instructions.lanes
        self._sums = [[cgutils.alloca_once_value(builder, self._kind(0)) for _ in range(count)] for _ in range(rows)]

    @classmethod
    def of_each_height(
        cls, builder: Any, height: Any, vectors: int, instructions: Instructions
    ) -> Iterator["TileWriter"]:
        """Yield a writer for each possible height. The code emitted through it runs if `height` matches."""
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, I64(rows))):
                yield cls(builder, rows, vectors, instructions)

    def start(self, starts: list[Any] | None = None) -> None:
        """Reset the sums to zero, or to one value per row."""
        for row, sums in enumerate(self._sums):
            value = spread(self._builder, starts[row], self._kind.count) if starts else self._kind(0)
            for total in sums:
                self._builder.store(value, total)

    def resume(self, address: Any, stride: Any) -> None:
        for total, _, target in self._sum_addresses(address, stride):
            self._builder.store(load(self._builder, target, self._kind), total)

    def add(self, address: Any, stride: Any) -> None:
        builder = self._builder
        for total, _, target in self._sum_addresses(address, stride):
            builder.store(builder.fadd(load(builder, target, self._kind), builder.load(total)), total)

    def save(self, address: Any, stride: Any, vector_stride: Any = None) -> None:
        for total, _, target in self._sum_addresses(address, stride, vector_stride):
            store(self._builder, self._builder.load(total), target)

    def save_scaled(self, address: Any, vector_stride: Any, row_scales: list[Any], column_scales: list[Any]) -> None:
        """Store integer sums as float32, times a scale for each row and a vector of scales for each LANES columns."""
        builder, lanes = self._builder, self._kind.count
        columns = [piece for vector in column_scales for piece in pieces(builder, vector, lanes)]
        for index, (total, row, target) in enumerate(self._sum_addresses(address, I64(LANES), vector_stride)):
            scaled = builder.fmul(self._as_floats(total), spread(builder, row_scales[row], lanes))
            store(builder, builder.fmul(scaled, columns[index % len(columns)]), target)

    def fold(self, address: Any, begun: Any, stride: Any, row_scales: list[Any]) -> None:
        """Store at `address` the float32 values at `begun` plus the integer sums times a scale for each row."""
        builder, addresses = (
            self._builder,
            zip(self._sum_addresses(address, stride), self._sum_addresses(begun, stride), strict=True),
        )
        for (total, row, target), (_, _, earlier) in addresses:
            scale = spread(builder, row_scales[row], self._kind.count)
            store(builder, fma(builder, self._as_floats(total), scale, load(builder, earlier, scale.type)), target)

    def multiply(
        self, left: Any, strip_stride: Any, right: Right, strips: Any, strip: int = LANES,
        prefetching: Callable[[], None] | None = None,
    ) -> None:  # fmt: skip
        """Accumulate `strips` full strips of `strip` steps. Calls `prefetching` once per STEPS_PER_PREFETCH steps."""
        builder = self._builder
        with cgutils.for_range(builder, strips) as loop:
            strip_start, right_at = offset(builder, left, builder.mul(loop.index, strip_stride)), right(loop.index)
            with cgutils.for_range_slice(builder, I64(0), I64(strip), I64(_UNROLLED)) as (first, _):
                for unrolled in range(_UNROLLED):
                    if prefetching and unrolled % STEPS_PER_PREFETCH == 0:
                        prefetching()
                    step = builder.add(first, I64(unrolled))
                    self._step(offset(builder, strip_start, step), right_at(step))

    def multiply_steps(
        self, left: Any, strip_stride: Any, right: Right, depth: Any, prefetching: Callable[[], None] | None = None
    ) -> None:
        """Accumulate `depth` steps in strips of LANES, of which the last may be short."""
        builder = self._builder
        self.multiply(left, strip_stride, right, strips := builder.sdiv(depth, I64(LANES)), prefetching=prefetching)
        with cgutils.for_range(builder, builder.srem(depth, I64(LANES))) as loop:
            target = offset(builder, left, builder.add(builder.mul(strips, strip_stride), loop.index))
            self._step(target, right(strips)(loop.index))

    def vectors_at(self, address: Any, count: int | None = None) -> list[Any]:
        """A row of `right`, or `count` vectors of it."""
        builder, kind = self._builder, ir.VectorType(self._instructions.word, LANES)
        return [load(builder, offset(builder, address, at * LANES), kind) for at in range(count or self._vectors)]

    def row_values(self, address: Any, stride: int, kind: Any = F32) -> list[Any]:
        """Load one word for each row of the tile."""
        return [load(self._builder, offset(self._builder, address, row * stride), kind) for row in range(self.rows)]

    def _step(self, left: Any, right: list[Any]) -> None:
        builder, (lanes, add_products, _, word) = self._builder, self._instructions
        weights = [piece for vector in right for piece in pieces(builder, vector, lanes)]
        for row, sums in enumerate(self._sums):
            inputs = spread(builder, load(builder, offset(builder, left, row * LANES), word), lanes)
            for total, vector in zip(sums, weights, strict=True):
                builder.store(add_products(builder, builder.load(total), inputs, vector), total)
        # Left to itself, LLVM starts the next step's loads early, and runs out of registers for the sums.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _as_floats(self, total: Any) -> Any:
        return self._builder.sitofp(self._builder.load(total), ir.VectorType(F32, self._kind.count))

    def _sum_addresses(self, address: Any, stride: Any, vector_stride: Any = None) -> Iterator[tuple[Any, int, Any]]:
        """Yield (sum, row, address) for each vector of sums."""
        builder = self._builder
        for row, sums in enumerate(self._sums):
            start = offset(builder, address, builder.mul(I64(row), stride))
            for index, total in enumerate(sums):
                vector, within = divmod(index * self._kind.count, LANES)
                target = offset(builder, start, builder.mul(I64(vector), vector_stride or I64(LANES)))
                yield total, row, offset(builder, target, within)


def streaming(builder: Any, ahead: Any, step: Any) -> Callable[[], None]:
    """Make a function that emits a prefetch from `ahead`, and then advances that address by `step` bytes."""
    cursor = cgutils.alloca_once_value(builder, ahead)

    def prefetching() -> None:
        prefetch(builder, builder.load(cursor))
        builder.store(builder.add(builder.load(cursor), step), cursor)

    return prefetching
