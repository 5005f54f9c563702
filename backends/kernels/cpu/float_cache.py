"""Keys and values in float32, and attention's products with them.

A block's keys are [head size rounded up to LANES, BLOCK], so that its scores are one small matrix product. Its values
are [BLOCK, head size rounded up to LANES].
"""

from typing import Any

import numpy as np

from rowmill.backends.kernels.cpu.instructions import FLOAT32
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES, I64, inlined
from rowmill.backends.kernels.cpu.page_tiles import BLOCK, keys_of, over_all_columns, values_of
from rowmill.backends.kernels.cpu.simd import LANES, address_of, copy_vector
from rowmill.backends.kernels.cpu.tiles import VECTORS, TileWriter


def words_per_block(padded: int) -> int:
    """The 32-bit words that one head's keys take in a block. Its values take as many."""
    return padded * BLOCK


def write_token(block: np.ndarray, offset: int, key: np.ndarray, value: np.ndarray, spare: np.ndarray) -> None:
    padded = len(key)
    for index in range(padded):
        block[index * BLOCK + offset] = key[index]
    for index in range(padded):
        block[(BLOCK + offset) * padded + index] = value[index]


def read_token(block: np.ndarray, offset: int, key: np.ndarray, value: np.ndarray) -> None:
    padded = len(key)
    for index in range(padded):
        key[index], value[index] = block[index * BLOCK + offset], block[(BLOCK + offset) * padded + index]


def lay_out_query(pool: np.ndarray, target: int, stride: int, query: np.ndarray) -> None:
    for strip in range(len(query) // LANES):
        copy_vector(target + strip * stride * FLOAT_BYTES, address_of(query) + strip * LANES * FLOAT_BYTES)


@inlined()
def _key_tile(builder: Any, height: Any, out: Any, left: Any, stride: Any, blocks: Any, depth: Any) -> None:
    for tile in TileWriter.of_each_height(builder, height, VECTORS, FLOAT32):
        tile.multiply_steps(left, stride, keys_of(builder, tile, blocks), depth)
        tile.save(out, I64(LANES), stride)


def score_tile(pool: np.ndarray, height: int, out: int, left: int, stride: int, blocks: int, size: int) -> None:
    _key_tile(height, out, left, stride, blocks, size)


def _value_tile(vectors: int) -> Any:
    @inlined()
    def product(
        builder: Any, height: Any, out: Any, padded: Any, left: Any, stride: Any, blocks: Any, column: Any, depth: Any
    ) -> None:
        for tile in TileWriter.of_each_height(builder, height, vectors, FLOAT32):
            tile.resume(out, padded)
            tile.multiply_steps(left, stride, values_of(builder, tile, blocks, column, padded), depth)
            tile.save(out, padded)

    return product


mix_tile = over_all_columns(_value_tile)


def lay_out_weights(pool: np.ndarray, rows: int, left: int, stride: int, blocks: int, count: int) -> None:
    """Nothing to do: float32 tiles read the softmax weights as they are."""
