"""How tiles read keys and values from the scattered blocks of the cache.

`blocks` is the address of int64 addresses, one for each block of keys or values, in the order in which they are used.
With each vector that it loads, a tile prefetches the same vector of the block that comes BLOCKS_AHEAD later.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES, I64, load, offset, prefetch
from rowmill.backends.kernels.cpu.simd import LANES
from rowmill.backends.kernels.cpu.tiles import PANEL, VECTORS, Right, TileWriter

# The positions in a block. One vector holds their scores.
BLOCK = LANES
# The values of a run of this many blocks stay in L1 while all queries of a tile pass over them. In int16 a run's
# weights share a scale, so changing RUN changes results.
RUN = 4
BLOCKS_AHEAD = 8


def block_pair(builder: Any, blocks: Any, index: Any) -> list[Any]:
    """The address of a block, and that of the one to prefetch with it."""
    entry = builder.add(blocks, builder.mul(I64(index) if isinstance(index, int) else index, I64(8)))
    return [load(builder, builder.add(entry, I64(8 * later)), I64) for later in (0, BLOCKS_AHEAD)]


def _fetched(builder: Any, tile: TileWriter, pair: list[Any], words: Any, count: int | None = None) -> list[Any]:
    vectors = tile.vectors_at(offset(builder, pair[0], words), count)
    for index in range(len(vectors)):
        prefetch(builder, offset(builder, offset(builder, pair[1], words), index * LANES))
    return vectors


def keys_of(builder: Any, tile: TileWriter, blocks: Any, skipped: int = 0, strip: int = LANES) -> Right:
    """The right operand for scores: VECTORS key blocks side by side, each [steps, BLOCK] after `skipped` words."""
    pairs = [block_pair(builder, blocks, index) for index in range(VECTORS)]

    def row(number: Any, step: Any) -> list[Any]:
        words = builder.mul(builder.add(builder.mul(number, I64(strip)), step), I64(BLOCK))
        return [_fetched(builder, tile, pair, builder.add(words, I64(skipped)), 1)[0] for pair in pairs]

    return lambda number: lambda step: row(number, step)


def values_of(builder: Any, tile: TileWriter, blocks: Any, skipped: Any, padded: Any) -> Right:
    """The right operand for mixing values: one [steps, padded] block per strip, from `skipped` words on."""

    def right_of(number: Any) -> Any:
        pair = block_pair(builder, blocks, number)
        return lambda step: _fetched(builder, tile, pair, builder.add(builder.mul(step, padded), skipped))

    return right_of


def over_all_columns(value_tile: Callable[[int], Any]) -> Callable[..., None]:
    """Make a `mix_tile` that covers a head with wide tiles, then narrow ones. `value_tile(n)` is n vectors wide."""
    wide_tile, narrow_tile = value_tile(VECTORS), value_tile(1)

    def mix_tile(
        pool: np.ndarray, height: int, out: int, padded: int, left: int, stride: int, blocks: int, depth: int
    ) -> None:
        wide = padded // PANEL * PANEL if PANEL > LANES else 0
        for column in range(0, wide, PANEL):
            wide_tile(height, out + column * FLOAT_BYTES, padded, left, stride, blocks, column, depth)
        for column in range(wide, padded, LANES):
            narrow_tile(height, out + column * FLOAT_BYTES, padded, left, stride, blocks, column, depth)

    return mix_tile
