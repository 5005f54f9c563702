"""The paged KV cache, and what writes it. To the kernels, one layer's share of a block is a block of its own.

keys:   [blocks, kv_heads, head_size, BLOCK], transposed so that a block's scores are one small matrix product
values: [blocks, kv_heads, BLOCK, head_size rounded up to LANES]
"""

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import parallel_kernel
from rowmill.backends.kernels.cpu.rowwise import scale_by_rms
from rowmill.backends.kernels.cpu.simd import LANES, aligned_zeros, round_up

# One vector holds the scores of one block.
BLOCK = LANES


class Pool:
    """The cache of layers with one shape. With blocks outermost, the part in use is contiguous, and the system
    commits no huge page for the rest."""

    def __init__(self, layers: int, kv_heads: int, head_size: int) -> None:
        self._layers = layers
        self._shapes = (layers, kv_heads, head_size, BLOCK), (layers, kv_heads, BLOCK, round_up(head_size, LANES))
        self._arrays = [np.zeros((0, *shape), np.float32) for shape in self._shapes]

    @property
    def flat(self) -> list[np.ndarray]:
        """The keys and the values, as the kernels take them."""
        return [array.reshape(-1, *array.shape[2:]) for array in self._arrays]

    def slabs(self, blocks: np.ndarray, layer: int) -> np.ndarray:
        """Where a layer's shares of these blocks lie in `flat`."""
        return blocks * self._layers + layer

    def grow(self, blocks: int) -> None:
        if blocks > (used := len(self._arrays[0])):
            larger = [aligned_zeros(blocks, *shape) for shape in self._shapes]
            for new, old in zip(larger, self._arrays, strict=True):
                new[:used] = old
            self._arrays = larger

    def copy(self, source: int, target: int) -> None:
        for array in self._arrays:
            array[target] = array[source]


@parallel_kernel
def rotate_and_store(
    qkv: np.ndarray,  # [tokens, heads + 2 * kv_heads, head_size], changed in place
    head_norms: np.ndarray,  # [2, head_size] for queries and keys, or empty
    epsilon: float,
    rotary: np.ndarray,  # [tokens, 2, rotated size / 2]
    slots: np.ndarray,  # [tokens]: block * BLOCK + offset
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    kv_heads, size, half = keys.shape[1], qkv.shape[2], rotary.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    for token in prange(len(qkv)):
        cos, sin = rotary[token, 0], rotary[token, 1]
        for head in range(heads + kv_heads):
            if len(head_norms):
                scale_by_rms(qkv[token, head], head_norms[int(head >= heads)], epsilon)
            low, high = qkv[token, head, :half], qkv[token, head, half:]
            for index in range(half):
                a, b = low[index], high[index]
                low[index] = a * cos[index] - b * sin[index]
                high[index] = b * cos[index] + a * sin[index]
        block, offset = slots[token] // BLOCK, slots[token] % BLOCK
        for head in range(kv_heads):
            for index in range(size):
                keys[block, head, index, offset] = qkv[token, heads + head, index]
            for index in range(size):
                values[block, head, offset, index] = qkv[token, heads + kv_heads + head, index]


@parallel_kernel
def carry(
    keys: np.ndarray,
    values: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    sinks: int,
    shift: int,
    length: int,
    rotation: np.ndarray,  # [2, rotated size / 2]
) -> None:
    """Make a `Move`."""
    half = rotation.shape[1]
    for head in prange(keys.shape[1]):
        held_keys = np.empty((length, keys.shape[2]), np.float32)
        held_values = np.empty((length, values.shape[3]), np.float32)
        for position in range(length):
            block, offset = divmod(position if position < sinks else position + shift, BLOCK)
            key = held_keys[position]
            for index in range(len(key)):
                key[index] = keys[sources[block], head, index, offset]
                held_values[position, index] = values[sources[block], head, offset, index]
            for index in range(half if position >= sinks else 0):
                a, b = key[index], key[half + index]
                key[index] = a * rotation[0, index] - b * rotation[1, index]
                key[half + index] = b * rotation[0, index] + a * rotation[1, index]
        for position in range(length):
            block, offset = divmod(position, BLOCK)
            for index in range(keys.shape[2]):
                keys[targets[block], head, index, offset] = held_keys[position, index]
                values[targets[block], head, offset, index] = held_values[position, index]
