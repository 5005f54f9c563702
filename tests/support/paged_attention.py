"""The CPU's attention on its own, over keys and values that a test gives."""

import numba
import numpy as np

from rowmill.backends.kernels.cpu import float_cache, int16_cache
from rowmill.backends.kernels.cpu.attention import attend
from rowmill.backends.kernels.cpu.page_tiles import BLOCK
from rowmill.backends.kernels.cpu.simd import LANES, round_up


class Cache:
    def __init__(self, keys, values, in_int16):
        """Both are [slots, KV heads, head size]."""
        slots, heads, size = keys.shape
        words = 2 * (int16_cache if in_int16 else float_cache).words_per_block(round_up(size, LANES))
        self._pool = np.zeros((slots // BLOCK, heads * words), np.int32 if in_int16 else np.float32)
        self._share, none = (0, heads, words), np.zeros((0, 3), np.int64)
        qkv = np.concatenate([keys, keys, values], axis=1)
        self._call(qkv, np.arange(slots), none, np.zeros(0, np.int64), none, none, 1.0, np.zeros(heads, np.float32))

    def attend(self, queries, visible, spans, tiles, tables, scale, sinks=None):
        """`queries` is [tokens, heads, head size], and so is the result. It stores nothing."""
        sinks = np.full(queries.shape[1], -np.inf, np.float32) if sinks is None else sinks
        return self._call(queries, np.zeros(0, np.int64), visible, spans, tiles, tables, scale, sinks)

    def _call(self, qkv, slots, visible, spans, tiles, tables, scale, sinks):
        tokens, _, size = qkv.shape
        unchanged = np.zeros((0, 0), np.float32), 0.0, np.zeros((tokens, 2, 0), np.float32), np.zeros(0, np.float32)
        return attend(
            qkv.reshape(tokens, -1).copy(), size, *unchanged, slots, visible, spans, tiles, tables, scale, 0.0, sinks,
            self._pool, self._share, numba.get_num_threads(),
        ).reshape(tokens, -1, size)  # fmt: skip
