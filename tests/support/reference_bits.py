"""Digests of what the CPU kernels give for fixed inputs. It needs only NumPy and Numba, so it runs under an emulator.

python -m tests.support.reference_bits [NAME ...]
"""

import hashlib
import json
import sys

import numba
import numpy as np

from rowmill.backends.kernels.cpu import rowwise
from rowmill.backends.kernels.cpu.attention import plan_tiles
from rowmill.backends.kernels.cpu.linear import linear
from rowmill.backends.kernels.cpu.matrices import PackedMatrix
from rowmill.backends.types.weight_format import WeightFormat
from tests.support.paged_attention import Cache


def values(seed, *shape):
    """From -1 to 1, by integer arithmetic alone."""
    words = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(4 * int(np.prod(shape))), "<i4")
    return ((words >> 8).astype(np.float32) / np.float32(2**23)).reshape(shape)


def products(weights):
    matrix, threads = (
        PackedMatrix.pack(values(0, 140, 850) / np.float32(16), values(1, 140), True, weights),
        numba.get_num_threads(),
    )
    return [linear(values(2, rows, 850), matrix, threads, rowwise.SILU) for rows in (1, 2, 3, 4, 5, 6, 110)]


def attention(in_int16):
    tables, tokens = np.array([[3, 1, 0, 2, 4]]), 70
    visible = np.stack([np.zeros(tokens, np.int64), np.arange(1, tokens + 1)], axis=1)
    tiles = plan_tiles(np.array([0, tokens]), tables, np.zeros(1, np.int64), 2)
    stored = values(3, 5, 2, 80, 16).transpose(0, 3, 1, 2), values(4, 5, 2, 16, 80).swapaxes(1, 2)
    cache, queries = Cache(*(each.reshape(80, 2, 80) for each in stored), in_int16), values(6, tokens, 8, 80)[:, :4]
    return [cache.attend(queries, visible, np.zeros(tokens, np.int64), tiles, tables, 0.3, values(5, 4))]


def norms():
    return [rowwise.normalize(values(7, 3, 100), values(8, 100), values(9, 100), 1e-5, values(10, 3, 100), 0.5)]


KERNELS = {
    "float32": lambda: products(WeightFormat.FLOAT),
    "int16": lambda: products(WeightFormat.INT16),
    "int8": lambda: products(WeightFormat.INT8),
    "attention": lambda: attention(in_int16=False),
    "int16 attention": lambda: attention(in_int16=True),
    "norms": norms,
}


def digest_of(name):
    return hashlib.sha256(b"".join(each.tobytes() for each in KERNELS[name]())).hexdigest()[:16]


if __name__ == "__main__":
    print(json.dumps({name: digest_of(name) for name in sys.argv[1:] or KERNELS}))
