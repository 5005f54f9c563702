"""Finds the vectors that repeat an earlier one, by comparing each with all that were kept."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.search.cosines import Vectors, close_cosines
from rowmill.runner.search.neighbours import Pairs
from rowmill.runner.search.threads import Map

_STORED_ROWS = 1024


def repeated_vectors(tiles: Iterable[Vectors], threshold: float, mapped: Map) -> Pairs:
    """Each row to drop, in order, with the first kept row whose cosine with it is at least `threshold`."""
    kept, repeats = _KeptVectors(), []
    for tile in tiles:
        matches = Pairs.joined(mapped(partial(_first_matches, tile, threshold), kept.tiles()))
        repeats.append(matches.take(np.unique(matches.rows, return_index=True)[1]))
        new = tile[~np.isin(tile.positions, matches.rows)]
        repeats.append(within := _repeats_within(new, threshold))
        kept.add(new[~np.isin(new.positions, within.rows)])
    pairs = Pairs.joined(repeats)
    return pairs.take(np.argsort(pairs.rows))


def _first_matches(tile: Vectors, threshold: float, kept: Vectors) -> Pairs:
    pieces = []
    for rows, columns, cosines in close_cosines(tile, kept, np.full(len(tile), threshold)):
        first = (cosines >= threshold).argmax(axis=1)
        pairs = Pairs(tile.positions[rows], kept.positions[columns[first]], cosines[np.arange(len(rows)), first])
        pieces.append(pairs.take(pairs.similarities >= threshold))
    return Pairs.joined(pieces)


def _repeats_within(tile: Vectors, threshold: float) -> Pairs:
    is_kept, repeats = np.ones(len(tile), bool), []
    for rows, columns, cosines in close_cosines(tile, tile, np.full(len(tile), threshold)):
        is_match = (cosines >= threshold) & (columns < rows[:, None])
        for at in np.flatnonzero(is_match.any(axis=1)):
            if len(first := np.flatnonzero(is_match[at] & is_kept[columns])[:1]):
                is_kept[rows[at]] = False
                repeats.append(Pairs(tile.positions[rows[[at]]], tile.positions[columns[first]], cosines[at, first]))
    return Pairs.joined(repeats)


class _KeptVectors:
    """The vectors that were kept, in order. All but the latest wait in a spool."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._stored: list[Spooled] = []
        self._latest: list[Vectors] = []

    def add(self, vectors: Vectors) -> None:
        latest = Vectors.joined([*self._latest, vectors])
        self._latest = [latest] if len(latest) < _STORED_ROWS else []
        if not self._latest:
            lists = pa.FixedSizeListArray.from_arrays(latest.values.ravel(), latest.values.shape[1])
            self._stored.append(self._spool.put(pa.table({"values": lists, "positions": latest.positions})))

    def tiles(self) -> Iterator[Vectors]:
        for read in self._stored:
            lists, positions = read().to_batches()[0].columns
            yield Vectors.of(lists.flatten().to_numpy().reshape(len(lists), -1), positions.to_numpy())
        yield from self._latest
