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
from rowmill.runner.search.shingles import MAX_TEXTS, Shingles, mixed, shingles_of
from rowmill.runner.search.threads import Map

_PERMUTATIONS = 128
# The chance that two texts whose similarity is just the threshold share no band.
_MAX_MISS = 0.01
# A bucket takes no more kept texts, or texts that share a template would each be compared with all the others. A copy
# of such a text is found by the bands that come from its own words.
_BUCKET_TEXTS = 16
_BATCH_CHARACTERS, _PRODUCTS_AT_ONCE = 1 << 19, 1 << 18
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
        originals, similarities = _match(buckets, _StoredShingles(file, sizes), threshold)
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
        self._starts, self._cells = starts, np.zeros(end + _BUCKET_TEXTS, np.min_scalar_type(count))
        self._places = np.arange(1, _BUCKET_TEXTS + 1)

    def texts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each text that shares a bucket, in order, with those buckets."""
        for first in range(0, len(self._starts[0]), 1 << 14):
            block = np.stack([band[first : first + (1 << 14)] for band in self._starts], axis=1, dtype=np.int64)
            for at in np.flatnonzero(block.any(axis=1)).tolist():
                yield first + at, block[at][block[at] > 0]

    def kept_in(self, buckets: np.ndarray) -> list[int]:
        cells = self._cells[buckets[:, None] + self._places]
        return sorted(set(cells[self._places <= self._cells[buckets, None]].tolist()))

    def keep(self, text: int, buckets: np.ndarray) -> None:
        buckets = buckets[self._cells[buckets] < _BUCKET_TEXTS]
        self._cells[buckets] += 1
        self._cells[buckets + self._cells[buckets].astype(np.int64)] = text


class _StoredShingles:
    """The n-grams of all texts, in a file."""

    def __init__(self, file: IO[bytes], sizes: np.ndarray) -> None:
        self._descriptor, self.sizes, self._offsets = file.fileno(), sizes, 8 * (np.cumsum(sizes) - sizes)

    def jaccard(self, text: int, others: list[int]) -> np.ndarray:
        """The similarity of one text with each of some others."""
        own, theirs, sizes = self._read([text]), self._read(others), self.sizes[others]
        is_shared = own.take(own.searchsorted(theirs), mode="clip") == theirs
        shared = np.add.reduceat(is_shared, sizes.cumsum() - sizes, dtype=np.int64)
        return shared / (len(own) + sizes - shared)

    def _read(self, texts: list[int]) -> np.ndarray:
        places = zip(self.sizes[texts].tolist(), self._offsets[texts].tolist(), strict=True)
        return np.frombuffer(b"".join([os.pread(self._descriptor, 8 * size, at) for size, at in places]), np.uint64)


def _match(buckets: _Buckets, shingles: _StoredShingles, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """For each text: the first kept text in its buckets that it repeats, or else itself; and their similarity."""
    originals, similarities = np.arange(len(shingles.sizes)), np.ones(len(shingles.sizes))
    for text, own in buckets.texts():
        if others := buckets.kept_in(own):
            jaccard = shingles.jaccard(text, others)
            if jaccard[first := int((jaccard >= threshold).argmax())] >= threshold:
                originals[text], similarities[text] = others[first], jaccard[first]
                continue
        buckets.keep(text, own)
    return originals, similarities
