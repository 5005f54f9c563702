"""Keys and values in int16, with a scale for each token and head, and attention's products with them.

A block's keys are BLOCK scales, then [half the padded head size, BLOCK] words, each of two neighbouring elements. Its
values are BLOCK scales, then [BLOCK / 2, padded head size] words, each of two neighbouring tokens.

Queries are quantised too. So are the softmax weights times the values' scales, with one scale per run of blocks. Runs
start at fixed positions, so neither the batch nor prefix sharing affects which weights share a scale.
"""

from typing import Any

import numpy as np
from numba.core import cgutils

from rowmill.backends.kernels.cpu.instructions import INT16
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES, I16, I64, inlined, load, offset, prefetch, store
from rowmill.backends.kernels.cpu.page_tiles import BLOCK, RUN, block_pair, keys_of, over_all_columns, values_of
from rowmill.backends.kernels.cpu.quantizing import (
    larger,
    largest_of,
    round_to_int16,
    rounded,
    scale_by_largest,
    scale_by_length,
    scale_for,
    sizes_of,
)
from rowmill.backends.kernels.cpu.simd import (
    FLOATS,
    LANES,
    WORDS,
    address_of,
    copy_int16_strided,
    copy_strided,
    set_float,
)
from rowmill.backends.kernels.cpu.tiles import VECTORS, TileWriter

# A run's RUN * BLOCK products of these fit in an int32.
_LARGEST_VALUE, _LARGEST_WEIGHT = 4095, 8191
# The words that LANES int16 values take. A strip of queries or weights has its scale after them.
_STRIP = LANES // 2


def words_per_block(padded: int) -> int:
    """The 32-bit words that one head's keys take in a block. Its values take as many."""
    return (1 + padded // 2) * BLOCK


def write_token(block: np.ndarray, offset: int, key: np.ndarray, value: np.ndarray, spare: np.ndarray) -> None:
    padded, keys, values = len(key), address_of(block), address_of(block) + len(block) // 2 * FLOAT_BYTES
    scale = scale_by_length(address_of(key), padded)
    set_float(keys + offset * FLOAT_BYTES, scale)
    round_to_int16(address_of(spare), LANES, address_of(key), padded, scale)
    copy_strided(
        keys + (BLOCK + offset) * FLOAT_BYTES, BLOCK * FLOAT_BYTES, address_of(spare), FLOAT_BYTES, padded // 2
    )
    scale = scale_by_largest(address_of(value), padded, _LARGEST_VALUE)
    set_float(values + offset * FLOAT_BYTES, scale)
    round_to_int16(address_of(spare), LANES, address_of(value), padded, scale)
    first = values + (BLOCK + offset // 2 * padded) * FLOAT_BYTES + offset % 2 * 2
    copy_int16_strided(first, FLOAT_BYTES, address_of(spare), 2, padded)


def read_token(block: np.ndarray, offset: int, key: np.ndarray, value: np.ndarray) -> None:
    padded, half, scales, shorts = len(key), len(block) // 2, block.view(np.float32), block.view(np.int16)
    first = 2 * (half + BLOCK + offset // 2 * padded) + offset % 2
    for index in range(padded):
        key[index] = np.float32(shorts[2 * ((1 + index // 2) * BLOCK + offset) + index % 2]) * scales[offset]
        value[index] = np.float32(shorts[first + 2 * index]) * scales[half + offset]


def lay_out_query(pool: np.ndarray, target: int, stride: int, query: np.ndarray) -> None:
    scale = scale_by_length(address_of(query), len(query))
    set_float(target + _STRIP * FLOAT_BYTES, scale)
    for strip in range(len(query) // LANES):
        source = address_of(query) + strip * LANES * FLOAT_BYTES
        round_to_int16(target + strip * stride * FLOAT_BYTES, 0, source, LANES, scale)


def _scales_of(builder: Any, blocks: Any, index: Any) -> Any:
    current, later = block_pair(builder, blocks, index)
    prefetch(builder, later)
    return load(builder, current, FLOATS)


@inlined()
def _key_tile(builder: Any, height: Any, out: Any, left: Any, stride: Any, blocks: Any, strips: Any) -> None:
    for tile in TileWriter.of_each_height(builder, height, VECTORS, INT16):
        tile.multiply(left, stride, keys_of(builder, tile, blocks, BLOCK, _STRIP), strips, _STRIP)
        key_scales = [_scales_of(builder, blocks, index) for index in range(VECTORS)]
        tile.save_scaled(out, stride, tile.row_values(offset(builder, left, _STRIP), LANES), key_scales)


def score_tile(pool: np.ndarray, height: int, out: int, left: int, stride: int, blocks: int, size: int) -> None:
    _key_tile(height, out, left, stride, blocks, -(-size // LANES))


@inlined()
def _round_weights(builder: Any, rows: Any, left: Any, stride: Any, blocks: Any, count: Any) -> None:
    """Quantise the weights of a run of `count` blocks in place. A short run repeats its last block, harmlessly."""
    last = builder.sub(count, I64(1))
    indices = [builder.select(builder.icmp_signed("<", I64(at), count), I64(at), last) for at in range(RUN)]
    value_scales = [_scales_of(builder, blocks, index) for index in indices]
    with cgutils.for_range(builder, rows) as loop:
        row = offset(builder, left, builder.mul(loop.index, I64(LANES)))
        addresses, sizes, scaled = [offset(builder, row, builder.mul(index, stride)) for index in indices], WORDS(0), []
        for address, scales in zip(addresses, value_scales, strict=True):
            # The scale of an unseen position may be anything.
            weights = load(builder, address, FLOATS)
            is_unseen = builder.fcmp_ordered("==", weights, FLOATS(0))
            scaled.append(builder.select(is_unseen, weights, builder.fmul(weights, scales)))
            sizes = larger(builder, sizes, sizes_of(builder, scaled[-1]))
        scale = scale_for(builder, largest_of(builder, sizes), _LARGEST_WEIGHT)
        for address, weights in zip(addresses, scaled, strict=True):
            store(builder, rounded(builder, weights, scale, I16), address)
        store(builder, scale, offset(builder, row, _STRIP))


def lay_out_weights(pool: np.ndarray, rows: int, left: int, stride: int, blocks: int, count: int) -> None:
    _round_weights(rows, left, stride, blocks, count)


def _value_tile(vectors: int) -> Any:
    @inlined()
    def product(
        builder: Any, height: Any, out: Any, padded: Any, left: Any, stride: Any, blocks: Any, column: Any, depth: Any
    ) -> None:
        count = builder.sdiv(builder.add(depth, I64(BLOCK - 1)), I64(BLOCK))
        for tile in TileWriter.of_each_height(builder, height, vectors, INT16):
            right = values_of(builder, tile, blocks, builder.add(column, I64(BLOCK)), padded)
            tile.multiply(left, stride, right, count, _STRIP)
            tile.fold(out, out, padded, tile.row_values(offset(builder, left, _STRIP), LANES))

    return product


mix_tile = over_all_columns(_value_tile)
