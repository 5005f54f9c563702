"""Finds the texts that repeat an earlier one. MinHash proposes pairs, and their Jaccard similarity decides."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.search.neighbours import Pairs
from rowmill.runner.search.shingles import MAX_TEXTS, Shingles, mixed, ranges, shingles_of, tagged
from rowmill.runner.search.threads import Map

_PERMUTATIONS = 128
# The chance that two texts whose similarity is just the threshold share no band.
_MAX_MISS = 0.01
# A bucket takes no more kept texts, or texts that share a template would each be compared with all the others. A copy
# of such a text is found by the bands that come from its own words.
_BUCKET_TEXTS = 16
# Texts are compared in blocks of this many, at most `MAX_TEXTS`.
_BLOCK_TEXTS = 1024
_BATCH_CHARACTERS, _PRODUCTS_AT_ONCE, _SHINGLES_AT_ONCE = 1 << 19, 1 << 18, 1 << 17
# A permutation of 32-bit numbers is a product with an odd one.
_FACTORS = mixed(np.arange(1, _PERMUTATIONS + 1, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)


class _Sketch(NamedTuple):
    """What the search needs of a batch of texts."""

    positions: np.ndarray
    shingles: Shingles
    # [texts, 2]: 128 bits that are equal for equal sets of n-grams.
    digests: np.ndarray
    # [bands, texts]
    band_keys: np.ndarray


def repeated_texts(texts: Iterable[tuple[int, str]], threshold: float, ngram: int, scratch: Path, mapped: Map) -> Pairs:
    """Each row to drop, in order, with a kept row before it whose similarity is at least `threshold`.

    Each text comes after the position of its row.
    """
    spool, keys, pieces = Spool(), [], []
    with (scratch / "shingles").open("w+b") as file:
        for sketch in mapped(partial(_sketch, ngram, _band_size(threshold)), _batches(texts)):
            file.write(sketch.shingles.hashes.data)
            keys.append(spool.put(pa.table({"keys": sketch.band_keys.ravel()})))
            pieces.append((sketch.positions, np.diff(sketch.shingles.bounds), sketch.digests))
        if not pieces:
            return Pairs.joined([])
        file.flush()
        positions, sizes, digests = map(np.concatenate, zip(*pieces, strict=True))
        # Only the first of equal texts is searched for. The others share its fate.
        firsts = _first_equals(digests)
        distinct = np.flatnonzero(firsts == np.arange(len(firsts)))
        bands = _PERMUTATIONS // _band_size(threshold)
        buckets = _Buckets(mapped(partial(_shared_buckets, keys, bands, distinct), range(bands)), len(firsts))
        originals, similarities = np.arange(len(firsts)), np.ones(len(firsts))
        for pairs in _repeats(buckets, _StoredShingles(file, sizes), threshold, mapped):
            originals[pairs.rows], similarities[pairs.rows] = pairs.others, pairs.similarities
    originals, similarities = originals[firsts], similarities[firsts]
    dropped = np.flatnonzero(originals != np.arange(len(originals)))
    return Pairs(positions[dropped], positions[originals[dropped]], similarities[dropped])


def _batches(texts: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    batch, size = [], 0
    for entry in texts:
        batch.append(entry)
        if (size := size + len(entry[1])) >= _BATCH_CHARACTERS or len(batch) == MAX_TEXTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _band_size(threshold: float) -> int:
    """The most minima in a band, and so the fewest false candidates, that still miss few pairs."""
    sizes = range(1, _PERMUTATIONS + 1)
    return max(size for size in sizes if (1 - threshold**size) ** (_PERMUTATIONS // size) <= _MAX_MISS)


def _sketch(ngram: int, band_size: int, batch: list[tuple[int, str]]) -> _Sketch:
    positions, texts = np.array([position for position, _ in batch]), [text for _, text in batch]
    hashes, bounds = shingles = shingles_of(texts, ngram)
    short, starts = hashes.astype(np.uint32), bounds[:-1]
    factors, step = _FACTORS[: _PERMUTATIONS // band_size * band_size, None], -(-_PRODUCTS_AT_ONCE // len(short))
    products = (factors[at : at + step] * short for at in range(0, len(factors), step))
    minima = np.concatenate([np.minimum.reduceat(product, starts, axis=1) for product in products])
    band_keys = np.zeros((len(factors) // band_size, len(texts)), np.uint64)
    for offset in range(band_size):
        band_keys = mixed(band_keys + minima[offset::band_size])
    digests = np.stack([np.add.reduceat(mixed(numbers), starts) for numbers in (hashes, ~hashes)], axis=1)
    return _Sketch(positions, shingles, digests, band_keys)


def _first_equals(digests: np.ndarray) -> np.ndarray:
    """For each text, the index of the first that has its digest."""
    order = np.lexsort(digests.T)
    is_new = np.append(True, (digests[order[1:]] != digests[order[:-1]]).any(axis=1))
    firsts = np.empty_like(order)
    firsts[order] = order[is_new][np.cumsum(is_new) - 1]
    return firsts


def _shared_buckets(keys: list[Spooled], bands: int, texts: np.ndarray, band: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of `texts` that share their key in `band` with another, bucket after bucket, and the buckets' sizes."""
    own = np.concatenate([read()["keys"].to_numpy().reshape(bands, -1)[band].copy() for read in keys])[texts]
    order = np.argsort(own)
    sizes = np.diff(np.flatnonzero(np.concatenate([[True], np.diff(own[order]) != 0, [True]])))
    return texts[order[np.repeat(sizes > 1, sizes)]], sizes[sizes > 1]


class _Buckets:
    """The kept texts in each bucket that has several texts. A bucket is a count, and then room for its texts."""

    def __init__(self, bands: Iterable[tuple[np.ndarray, np.ndarray]], count: int) -> None:
        # Of each band and text, where its bucket begins. 0, a bucket that is never filled, if the text is alone.
        starts, end = [], 1
        for texts, sizes in bands:
            rooms = 1 + np.minimum(sizes, _BUCKET_TEXTS)
            firsts, end = end + np.cumsum(rooms) - rooms, end + int(rooms.sum())
            starts.append(np.zeros(count, np.min_scalar_type(end)))
            starts[-1][texts] = np.repeat(firsts, sizes)
        self._starts, self._cells = starts, np.zeros(end, np.min_scalar_type(count))

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The texts that share a bucket, in order and a few at a time, with their buckets as [texts, bands]."""
        for first in range(0, len(self._starts[0]), _BLOCK_TEXTS):
            block = np.stack([band[first : first + _BLOCK_TEXTS] for band in self._starts], axis=1, dtype=np.int64)
            sharing = np.flatnonzero(block.any(axis=1))
            yield first + sharing, block[sharing]

    def candidates(
        self, texts: np.ndarray, buckets: np.ndarray, among: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each of `texts` beside each kept text in its buckets, or each `among` some: two arrays, sorted by both."""
        counts = self._cells[buckets].astype(np.int64)
        others = self._cells[ranges(buckets.ravel() + 1, counts.ravel())].astype(np.int64)
        owners, size = np.repeat(np.arange(len(texts)), counts.sum(axis=1)), len(self._starts[0])
        pairs = owners * size + others
        pairs = np.sort(pairs if among is None else pairs[np.isin(others, among)])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        return texts[pairs // size], pairs % size

    def is_next(self, buckets: np.ndarray) -> np.ndarray:
        """For each of some texts in order, whether it is their first in each of its buckets that has room."""
        is_first = ~self._has_room(buckets)
        is_first.flat[np.unique(buckets, return_index=True)[1]] = True
        return np.logical_and.reduce(is_first, axis=1)

    def keep(self, texts: np.ndarray, buckets: np.ndarray) -> None:
        """Add texts to their buckets, as far as those have room. No two texts may share one that has."""
        has_room = self._has_room(buckets)
        texts, buckets = texts[np.nonzero(has_room)[0]], buckets[has_room]
        self._cells[buckets] += 1
        self._cells[buckets + self._cells[buckets].astype(np.int64)] = texts

    def _has_room(self, buckets: np.ndarray) -> np.ndarray:
        return (buckets > 0) & (self._cells[buckets] < _BUCKET_TEXTS)


class _StoredShingles:
    """The n-grams of all texts, in a file."""

    def __init__(self, file: IO[bytes], sizes: np.ndarray) -> None:
        self._descriptor, self.sizes, self._offsets = file.fileno(), sizes, 8 * (np.cumsum(sizes) - sizes)

    def similar(self, threshold: float, texts: np.ndarray, others: np.ndarray, mapped: Map) -> Pairs:
        """For each text, the first of its pairs whose similarity reaches `threshold`. The texts are of one block."""
        work = np.cumsum(self.sizes[texts] + self.sizes[others]) // _SHINGLES_AT_ONCE
        cuts = [*np.flatnonzero(np.diff(work, prepend=-1)).tolist(), len(texts)]
        pairs = Pairs.joined(mapped(lambda run: self._jaccard(texts[run], others[run]), map(slice, cuts, cuts[1:])))
        pairs = pairs.take(pairs.similarities >= threshold)
        return pairs.take(pairs.ranks() == 0)

    def _jaccard(self, texts: np.ndarray, others: np.ndarray) -> Pairs:
        (own, owners), (distinct, places) = (np.unique(side, return_inverse=True) for side in (texts, others))
        sizes, starts = self.sizes[others], np.cumsum(self.sizes[distinct]) - self.sizes[distinct]
        held = tagged(self._read(own), np.repeat(np.arange(len(own)), self.sizes[own]))
        sought = tagged(self._read(distinct)[ranges(starts[places], sizes)], np.repeat(owners, sizes))
        is_shared = held.take(held.searchsorted(sought), mode="clip") == sought
        shared = np.add.reduceat(is_shared, np.cumsum(sizes) - sizes, dtype=np.int64)
        return Pairs(texts, others, shared / (self.sizes[texts] + sizes - shared))

    def _read(self, texts: np.ndarray) -> np.ndarray:
        places = zip(self.sizes[texts].tolist(), self._offsets[texts].tolist(), strict=True)
        return np.frombuffer(b"".join([os.pread(self._descriptor, 8 * size, at) for size, at in places]), np.uint64)


def _repeats(buckets: _Buckets, shingles: _StoredShingles, threshold: float, mapped: Map) -> Iterator[Pairs]:
    """Each text that repeats a kept text in one of its buckets. The same texts are kept as if each took its turn."""
    for texts, own in buckets.blocks():
        kept = None
        while len(texts):
            yield (found := shingles.similar(threshold, *buckets.candidates(texts, own, kept), mapped))
            is_open = ~np.isin(texts, found.rows)
            texts, own = texts[is_open], own[is_open]
            # A text that waits for an earlier one in a bucket is compared with it, should that be kept.
            is_next = buckets.is_next(own)
            buckets.keep(kept := texts[is_next], own[is_next])
            texts, own = texts[~is_next], own[~is_next]
