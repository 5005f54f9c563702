"""The paged KV cache, and what writes it. To the kernels, one layer's share of a page is a block of its own, a slab.

keys:   [slabs, kv_heads, head_size rounded up to LANES, BLOCK], so that a block's scores are one small matrix product
values: [slabs, kv_heads, BLOCK, head_size rounded up to LANES]
"""

import math

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import parallel_kernel
from rowmill.backends.kernels.cpu.rowwise import scale_by_rms
from rowmill.backends.kernels.cpu.simd import LANES, aligned_zeros, round_up
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.model.decoders.shapes import AttentionShape

# One vector holds the scores of one block.
BLOCK = LANES


class Pool:
    """With pages outermost, the part in use is contiguous, and the system commits no huge page for the rest."""

    def __init__(self, shapes: dict[int, AttentionShape], layout: CacheLayout) -> None:
        self._layout = layout
        self._heads = {layer: (shape.kv_heads, round_up(shape.head_size, LANES)) for layer, shape in shapes.items()}
        # Each layer reads the whole pool as an array of its own slabs.
        slabs = [math.prod(self._heads[group[0]]) * BLOCK for group in layout.groups]
        largest = max(slab * len(group) for slab, group in zip(slabs, layout.groups, strict=True))
        self._page = round_up(largest, math.lcm(*slabs))
        self._arrays = [np.zeros((0, self._page), np.float32)] * 2

    def of(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys and the values, as the kernels take them."""
        (heads, size), (keys, values) = self._heads[layer], self._arrays
        return keys.reshape(-1, heads, size, BLOCK), values.reshape(-1, heads, BLOCK, size)

    def slabs(self, pages: np.ndarray, layer: int) -> np.ndarray:
        """Where a layer's shares of these pages lie."""
        return pages * self.slabs_per_page(layer) + self._layout.places[layer][1]

    def slabs_per_page(self, layer: int) -> int:
        return self._page // (math.prod(self._heads[layer]) * BLOCK)

    def grow(self, blocks: int) -> None:
        if (pages := blocks * len(self._layout.groups)) > (used := len(self._arrays[0])):
            larger = [aligned_zeros(pages, self._page) for _ in self._arrays]
            for new, old in zip(larger, self._arrays, strict=True):
                new[:used] = old
            self._arrays = larger

    def copy(self, source: int, target: int) -> None:
        for array in self._arrays:
            array[target] = array[source]


@parallel_kernel
def rotate_and_store(
    qkv: np.ndarray,  # [tokens, heads + 2 * kv_heads, head_size], changed in place
    heads: int,
    head_norms: np.ndarray,  # [2, head_size] for queries and keys, or empty
    epsilon: float,
    rotary: np.ndarray,  # [tokens, 2, rotated size / 2]
    slots: np.ndarray,  # [tokens]: block * BLOCK + offset
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    kv_heads, size, half = (qkv.shape[1] - heads) // 2, qkv.shape[2], rotary.shape[2]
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
