"""The k nearest neighbours of some queries, in one pass over a corpus of any size."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rowmill.runner.search.cosines import Vectors, close_cosines
from rowmill.runner.search.threads import Map

_QUERIES_PER_TASK = 1024


class Pairs(NamedTuple):
    """Pairs of rows by their positions, each with its similarity."""

    rows: np.ndarray
    others: np.ndarray
    similarities: np.ndarray

    @classmethod
    def joined(cls, pieces: Iterable["Pairs"]) -> "Pairs":
        empty = (np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return cls(*map(np.concatenate, zip(empty, *pieces, strict=True)))

    def take(self, indexes: np.ndarray) -> "Pairs":
        return Pairs(*(column[indexes] for column in self))

    def ranks(self) -> np.ndarray:
        """Each pair's place among those of its row, from 0. `rows` must be sorted."""
        return np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)


def nearest_neighbours(queries: Vectors, corpus: Iterable[Vectors], k: int, mapped: Map) -> Pairs:
    """Each query with its best k corpus rows, the highest cosine first, and of equals the earliest row.

    `corpus` comes in the order of its positions.
    """
    # Each query's k-th cosine so far. It is that of an earlier row, so a row must exceed it.
    floors = np.full(len(queries), -np.inf)

    def candidates(task: tuple[Vectors, int]) -> Pairs:
        tile, first = task
        own = floors[first : first + _QUERIES_PER_TASK]
        pieces = []
        for rows, columns, cosines in close_cosines(queries[first : first + _QUERIES_PER_TASK], tile, own, k):
            is_wanted = cosines > own[rows, None]
            if np.count_nonzero(is_wanted) > k * len(rows):
                last = np.partition(cosines, -k, axis=1)[:, -k, None]
                is_tied = cosines == last
                is_wanted &= (cosines > last) | (is_tied & (is_tied.cumsum(axis=1) <= k))
            row, column = np.nonzero(is_wanted)
            pieces.append(Pairs(first + rows[row], tile.positions[columns[column]], cosines[row, column]))
        return Pairs.joined(pieces)

    tiles = (_first_copies(tile, k) for tile in corpus)
    tasks = ((tile, first) for tile in tiles for first in range(0, len(queries), _QUERIES_PER_TASK))
    held, added = [], 0
    for pairs in mapped(candidates, tasks):
        held.append(pairs)
        if 2 * (added := added + len(pairs.rows)) >= k * len(queries):
            held, added = [best := _best(held, k)], 0
            # A new array, since running tasks read the old one.
            raised, last = floors.copy(), best.take(best.ranks() == k - 1)
            raised[last.rows] = last.similarities
            floors = raised
    best = _best(held, k)
    return best._replace(rows=queries.positions[best.rows])


def _first_copies(tile: Vectors, k: int) -> Vectors:
    """The tile with at most k copies of each vector. Later ones lose every tie, and would each be scored exactly."""
    leading = np.sort(tile.values[:, 0])
    if not (leading[k:] == leading[:-k]).any():
        return tile
    seen, is_kept = Counter[bytes](), np.empty(len(tile), bool)
    for at, vector in enumerate(map(np.ndarray.tobytes, tile.values)):
        seen[vector] += 1
        is_kept[at] = seen[vector] <= k
    return tile[is_kept]


def _best(pieces: list[Pairs], k: int) -> Pairs:
    """Each row's k most similar pairs, in order. Equally similar ones stay in the order of `pieces`."""
    pairs = Pairs.joined(pieces)
    # NumPy sorts complex numbers by the real part and then the imaginary, and runs that are in order cost little.
    pairs = pairs.take(np.argsort(pairs.rows - 1j * pairs.similarities, kind="stable"))
    return pairs.take(pairs.ranks() < k)
