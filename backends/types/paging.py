"""A paged cache is cut into blocks of positions. Each set of kernels has its own size of block."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def blocks_for(tokens: Integers, block_size: int) -> Integers:
    return -(-tokens // block_size)


def slots_of(blocks: Sequence[int] | np.ndarray, positions: np.ndarray, block_size: int) -> np.ndarray:
    """Where a sequence's positions lie in the cache."""
    return np.asarray(blocks, np.int64)[positions // block_size] * block_size + positions % block_size
