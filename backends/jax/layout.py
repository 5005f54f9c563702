"""Lays the spans of a step out as left-padded batches of a few fixed shapes. Imports no JAX."""

from collections.abc import Iterator
from dataclasses import dataclass

from rowmill.backends.types.paging import BLOCK, blocks_for
from rowmill.backends.types.sequence import Span

# A long span is cut into rows of this many columns. They attend through the cache, so they can share a batch.
COLUMNS = 32
# A span up to this long gets a row for each token: padding it would cost more.
_SHORT = 8


@dataclass(frozen=True)
class Row:
    span: int  # its index in the step
    start: int
    stop: int


@dataclass(frozen=True)
class Bucket:
    height: int
    columns: int
    rows: list[Row]


def heights(most: int, divisors: tuple[int, ...]) -> list[int]:
    return sorted({-(-most // divisor) for divisor in divisors})


def cut(count: int, sizes: list[int]) -> Iterator[tuple[slice, int]]:
    """Runs of at most the largest size, each with the smallest size that holds it."""
    for start in range(0, count, sizes[-1]):
        stop = min(count, start + sizes[-1])
        yield slice(start, stop), next(size for size in sizes if size >= stop - start)


def buckets(spans: list[Span], max_rows: int, max_tokens: int) -> Iterator[Bucket]:
    """In an order in which every token comes after those that it sees."""
    narrow: list[Row] = []
    wide: list[Row] = []
    written_late: set[int] = set()
    for index, span in enumerate(spans):
        blocks = span.sequence.blocks
        if span.stop - span.start <= _SHORT and written_late.isdisjoint(blocks):
            narrow += [Row(index, position, position + 1) for position in range(span.start, span.stop)]
            continue
        stops = reversed(range(span.stop, span.start, -COLUMNS))
        wide += [Row(index, max(span.start, stop - COLUMNS), stop) for stop in stops]
        written_late.update(blocks[span.start // BLOCK : blocks_for(span.stop)])
    for rows, height in cut(len(narrow), heights(max_rows, (1, 2, 8))):
        yield Bucket(height, 1, narrow[rows])
    for rows, height in cut(len(wide), heights(-(-max_tokens // COLUMNS), (1, 4))):
        yield Bucket(height, COLUMNS, wide[rows])
