"""The paged KV cache, in float32 or int16, and the kernels that write it.

A page holds one block of positions for a group of layers. Each KV head of each layer has its keys and then its values
there, in the layout of `float_cache` or `int16_cache`. Kernels tell which from the pool's element type.
"""

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu import float_cache, int16_cache
from rowmill.backends.kernels.cpu.compiling import by_element_type, parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.page_tiles import BLOCK
from rowmill.backends.kernels.cpu.rowwise import copy_padded, rotate, scale_by_rms
from rowmill.backends.kernels.cpu.simd import LANES, aligned_zeros, round_up
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.model.decoders.shapes import AttentionShape

# A layer's part of each page: (first word, KV heads, words per head).
PageSlice = tuple[int, int, int]
# Write or read one token's key and value, zero-padded to full vectors, in a head's block. `spare` is scratch space.
_write_token = by_element_type(float32=float_cache.write_token, int32=int16_cache.write_token)
_read_token = by_element_type(float32=float_cache.read_token, int32=int16_cache.read_token)


class PagePool:
    """The cache's memory. Pages are the outermost axis, so the OS commits no huge page beyond those in use."""

    def __init__(self, shapes: dict[int, AttentionShape], layout: CacheLayout, in_int16: bool) -> None:
        words_per_block = (int16_cache if in_int16 else float_cache).words_per_block
        self.page_slices: dict[int, PageSlice] = {}
        for layer, shape in shapes.items():
            words = 2 * words_per_block(round_up(shape.head_size, LANES))
            self.page_slices[layer] = layout.locations[layer][1] * shape.kv_heads * words, shape.kv_heads, words
        page = max(first + heads * words for first, heads, words in self.page_slices.values())
        self._groups = len(layout.groups)
        # [pages, words]
        self.pages = np.zeros((0, page), np.int32 if in_int16 else np.float32)
        self.block_bytes = self._groups * page * self.pages.itemsize

    def grow(self, blocks: int) -> None:
        if (pages := blocks * self._groups) > len(old := self.pages):
            larger = aligned_zeros(pages, old.shape[1]).view(old.dtype)
            larger[: len(old)] = old
            self.pages = larger


@subroutine
def rotate_and_store(
    qkv: np.ndarray,  # [tokens, heads + 2 * kv_heads, head_size], changed in place
    heads: int,
    head_norms: np.ndarray,  # [2, head_size] for queries and keys, or empty
    epsilon: float,
    rotary: np.ndarray,  # [tokens, 2, rotated size / 2]
    growth: np.ndarray,  # [tokens] of factors for the queries, or empty
    slots: np.ndarray,  # [tokens]: page * BLOCK + offset
    pool: np.ndarray,
    page_slice: PageSlice,
    scratch: np.ndarray,  # [3, head_size rounded up to LANES], with zeros beyond head_size in its first two rows
) -> None:
    kv_heads, size, (first, _, words) = (qkv.shape[1] - heads) // 2, qkv.shape[2], page_slice
    for token in range(len(qkv)):
        cos, sin = rotary[token, 0], rotary[token, 1]
        for head in range(heads + kv_heads):
            vector = qkv[token, head]
            if len(head_norms):
                scale_by_rms(vector, head_norms[int(head >= heads)], epsilon)
            rotate(vector, cos, sin)
            for index in range(size if len(growth) and head < heads else 0):
                vector[index] *= growth[token]
        page, offset = slots[token] // BLOCK, slots[token] % BLOCK
        for head in range(kv_heads):
            copy_padded(scratch[0], qkv[token, heads + head], np.float32(1))
            copy_padded(scratch[1], qkv[token, heads + kv_heads + head], np.float32(1))
            block = pool[page][first + head * words : first + (head + 1) * words]
            _write_token(block, offset, scratch[0], scratch[1], scratch[2])


@parallel_kernel
def carry(
    pool: np.ndarray,
    page_slice: PageSlice,
    size: int,
    sources: np.ndarray,
    targets: np.ndarray,
    sinks: int,
    shift: int,
    length: int,
    rotation: np.ndarray,  # [2, rotated size / 2]
) -> None:
    """Apply a `CacheMove` to one layer."""
    (first, kv_heads, words), padded = page_slice, -(-size // LANES) * LANES
    for head in prange(kv_heads):
        start = first + head * words
        entries, spare = np.empty((length, 2, padded), np.float32), np.empty(padded, np.float32)
        for position in range(length):
            block, offset = divmod(position if position < sinks else position + shift, BLOCK)
            _read_token(pool[sources[block]][start : start + words], offset, entries[position, 0], entries[position, 1])
            if position >= sinks:
                rotate(entries[position, 0], rotation[0], rotation[1])
        for position in range(length):
            block, offset = divmod(position, BLOCK)
            words_of_head = pool[targets[block]][start : start + words]
            _write_token(words_of_head, offset, entries[position, 0], entries[position, 1], spare)
