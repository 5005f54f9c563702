"""A paged cache is cut into blocks of positions. Each set of kernels has its own size of block.

The layers form groups, and a block has one page of memory for each group. Most models have a single group.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def blocks_for(tokens: Integers, block_size: int) -> Integers:
    return -(-tokens // block_size)


def slots_of(blocks: Sequence[int] | np.ndarray, positions: np.ndarray, block_size: int) -> np.ndarray:
    """Where a sequence's positions lie in the cache."""
    return np.asarray(blocks, np.int64)[positions // block_size] * block_size + positions % block_size


def one_page_each(blocks: np.ndarray) -> np.ndarray:
    return blocks[None]


def pages_in_turn(groups: int, blocks: np.ndarray) -> np.ndarray:
    """[groups, ...], where each block has its pages side by side."""
    return np.add.outer(np.arange(groups, dtype=blocks.dtype), blocks * groups)
