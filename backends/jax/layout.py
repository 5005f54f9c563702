"""Lays the spans of a step out as left-padded batches of a few fixed shapes. Imports no JAX."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from rowmill.backends.types.batch import ForwardBatch

BLOCK = 16
# A long span is cut into rows of this many columns. They attend through the cache, so they can share a batch.
COLUMNS = 32
# A span up to this long gets a row for each token: padding it would cost more.
_SHORT = 8


@dataclass(frozen=True)
class Row:
    """A range of the step's tokens, all of one span."""

    start: int
    stop: int


@dataclass(frozen=True)
class Bucket:
    """Rows that run as one batch, padded to [height, columns]."""

    height: int
    columns: int
    rows: list[Row]


def heights(max_height: int, divisors: tuple[int, ...]) -> list[int]:
    return sorted({-(-max_height // divisor) for divisor in divisors})


def cut(count: int, sizes: list[int]) -> Iterator[tuple[slice, int]]:
    """Split `count` items into slices of at most the largest size, each with the smallest of `sizes` that holds it."""
    for start in range(0, count, sizes[-1]):
        stop = min(count, start + sizes[-1])
        yield slice(start, stop), next(size for size in sizes if size >= stop - start)


def buckets(step: ForwardBatch, max_rows: int, max_tokens: int) -> Iterator[Bucket]:
    """The step's batches, in an order in which every token comes after those that it attends to."""
    narrow: list[Row] = []
    wide: list[Row] = []
    written_late: set[int] = set()
    for table, (first, end) in zip(step.tables, pairwise(step.offsets.tolist()), strict=True):
        blocks = table[: step.positions[end - 1] // BLOCK + 1].tolist()
        if end - first <= _SHORT and written_late.isdisjoint(blocks):
            narrow += [Row(token, token + 1) for token in range(first, end)]
            continue
        wide += [Row(max(first, stop - COLUMNS), stop) for stop in reversed(range(end, first, -COLUMNS))]
        written_late.update(blocks[step.positions[first] // BLOCK :])
    for rows, height in cut(len(narrow), heights(max_rows, (1, 2, 8))):
        yield Bucket(height, 1, narrow[rows])
    for rows, height in cut(len(wide), heights(-(-max_tokens // COLUMNS), (1, 4))):
        yield Bucket(height, COLUMNS, wide[rows])
