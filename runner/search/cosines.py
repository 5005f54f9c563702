"""Cosines in two passes: a fast float32 product picks the pairs that may matter, and integer sums give their value."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

# Queries in one exact product. Each is multiplied with the candidates of all, so more would waste work.
_EXACT_ROWS = 32
# Between these, a float32 sum of squares neither overflows nor loses digits to underflow.
_SAFE_SQUARES = (1e-20, 1e30)


class _Digits(NamedTuple):
    """Vectors in fixed point. Each component is two digits, so small that any sum of products is exact in float64."""

    # [vectors, 2, width]: whole numbers, the high digit first.
    digits: np.ndarray
    # The worth of a low digit beside a high one.
    unit: float
    # [vectors]
    squared_lengths: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Digits":
        bits = (52 - (values.shape[1] - 1).bit_length()) // 2
        scaled, digits = _rescaled(values, bits), np.empty((len(values), 2, values.shape[1]))
        high, low = np.rint(scaled, out=digits[:, 0]), digits[:, 1]
        np.rint((scaled - high) * 2.0**bits, out=low)
        mixed, unit = np.vecdot(high, low), 2.0**-bits
        return cls(digits, unit, _total(np.vecdot(high, high), mixed + mixed, np.vecdot(low, low), unit))

    def cosines(self, other: "_Digits") -> np.ndarray:
        """[own vectors, the other's]. Equal vectors give exactly 1."""
        width = self.digits.shape[2]
        sums = self.digits.reshape(-1, width) @ other.digits.reshape(-1, width).T
        dots = _total(sums[::2, ::2], sums[::2, 1::2] + sums[1::2, ::2], sums[1::2, 1::2], self.unit)
        # Adding zero takes the sign off a zero, which may follow the order of a sum.
        return np.clip(dots / np.sqrt(np.outer(self.squared_lengths, other.squared_lengths)), -1, 1) + 0.0


def _total(high: np.ndarray, mixed: np.ndarray, low: np.ndarray, unit: float) -> np.ndarray:
    return high + (mixed + low * unit) * unit


def _rescaled(values: np.ndarray, bits: int) -> np.ndarray:
    """Each vector in float64, times the power of two that brings its largest component just below 2 ** `bits`."""
    _, exponents = np.frexp(np.abs(values).max(axis=1, keepdims=True))
    return np.ldexp(values.astype(np.float64), bits - exponents)


class Vectors:
    """Vectors that have a direction, each with the position of its row."""

    def __init__(self, values: np.ndarray, units: np.ndarray, positions: np.ndarray) -> None:
        """`units` are the `values` at length 1, in float32."""
        self.values, self.units, self.positions = values, units, positions

    @classmethod
    def of(cls, values: np.ndarray, positions: np.ndarray) -> "Vectors":
        """Those of `values` [rows, width] that are finite and not zero."""
        with np.errstate(all="ignore"):
            squares = np.vecdot(values, values)
            units = (values * (1 / np.sqrt(squares))[:, None]).astype(np.float32, copy=False)
        vectors = cls(values, units, positions)
        if (is_usable := (squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])).all():
            return vectors
        extreme = np.flatnonzero(~is_usable & np.isfinite(values).all(axis=1) & values.any(axis=1))
        scaled = _rescaled(values[extreme], 0)
        units[extreme], is_usable[extreme] = scaled / np.linalg.norm(scaled, axis=1, keepdims=True), True
        return vectors[is_usable]

    @classmethod
    def joined(cls, pieces: list["Vectors"]) -> "Vectors":
        if not pieces:
            return cls.of(np.empty((0, 1)), np.empty(0, np.int64))
        return cls(*map(np.concatenate, zip(*((one.values, one.units, one.positions) for one in pieces), strict=True)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: np.ndarray | slice) -> "Vectors":
        return Vectors(self.values[rows], self.units[rows], self.positions[rows])

    @cached_property
    def digits(self) -> _Digits:
        return _Digits.of(self.values)


def close_cosines(
    queries: Vectors, corpus: Vectors, floors: np.ndarray, k: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Blocks of exact cosines: ascending indexes of some queries and of some corpus vectors, and a matrix of those.

    The blocks hold every pair whose cosine reaches its query's floor, and with `k` is also among that query's k highest
    or tied with one. They hold other pairs too. A query is in at most one block.
    """
    if not (len(queries) and len(corpus)):
        return
    # In any order of summing, rounding moves a float32 product of unit vectors by at most width * 2 ** -24, and the
    # rounding of the two lengths adds as much again. This is twice the total.
    margin = (queries.values.shape[1] + 8) * 2.0**-22
    rough, bars = queries.units @ corpus.units.T, (floors - margin).astype(np.float32)
    hit = np.flatnonzero(rough.max(axis=1) >= bars)
    for rows in (hit[start : start + _EXACT_ROWS] for start in range(0, len(hit), _EXACT_ROWS)):
        scores = rough[rows]
        is_close = scores >= bars[rows, None]
        if k and np.count_nonzero(is_close) > k * len(rows):
            is_close &= scores >= np.partition(scores, -k, axis=1)[:, -k, None] - 2 * margin
        columns = np.flatnonzero(is_close.any(axis=0))
        # With many ties, the whole corpus's digits are made once, and serve all blocks.
        if 2 * len(columns) > len(corpus):
            yield rows, np.arange(len(corpus)), queries[rows].digits.cosines(corpus.digits)
        else:
            yield rows, columns, queries[rows].digits.cosines(corpus[columns].digits)
