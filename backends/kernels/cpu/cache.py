"""Writes the paged KV cache.

keys:   [blocks, kv_heads, head_size, BLOCK], transposed so that a block's scores are one small matrix product
values: [blocks, kv_heads, BLOCK, head_size rounded up to LANES]
"""

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import parallel_kernel
from rowmill.backends.kernels.cpu.rowwise import scale_by_rms
from rowmill.backends.types.paging import BLOCK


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
    keys: np.ndarray,  # here with the layers as a second axis
    values: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    sinks: int,
    shift: int,
    length: int,
    turn: np.ndarray,  # [2, rotated size / 2]
) -> None:
    """Make a `Move`."""
    half = turn.shape[1]
    for task in prange(keys.shape[1] * keys.shape[2]):
        layer, head = divmod(np.int64(task), keys.shape[2])
        held_keys = np.empty((length, keys.shape[3]), np.float32)
        held_values = np.empty((length, values.shape[4]), np.float32)
        for position in range(length):
            block, offset = divmod(position if position < sinks else position + shift, BLOCK)
            key = held_keys[position]
            for index in range(len(key)):
                key[index] = keys[sources[block], layer, head, index, offset]
                held_values[position, index] = values[sources[block], layer, head, offset, index]
            for index in range(half if position >= sinks else 0):
                a, b = key[index], key[half + index]
                key[index] = a * turn[0, index] - b * turn[1, index]
                key[half + index] = b * turn[0, index] + a * turn[1, index]
        for position in range(length):
            block, offset = divmod(position, BLOCK)
            for index in range(keys.shape[3]):
                keys[targets[block], layer, head, index, offset] = held_keys[position, index]
                values[targets[block], layer, head, offset, index] = held_values[position, index]
