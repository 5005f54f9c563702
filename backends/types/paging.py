"""A paged cache is cut into blocks of positions."""

import numpy as np

BLOCK = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def slots_of(blocks: list[int], positions: np.ndarray) -> np.ndarray:
    """Where a sequence's positions lie in the cache."""
    return np.array(blocks)[positions // BLOCK] * BLOCK + positions % BLOCK
