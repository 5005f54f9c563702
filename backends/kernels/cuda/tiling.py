"""Cuts a step's tokens into the tiles that attention takes. Imports no framework.

Rows with a common prefix first attend to it together, in tall tiles that read it once, and save their running softmax.
Each row's own tile then resumes from that. A token sees the same operations in the same order as if it were alone.
"""

from typing import NamedTuple

import numpy as np

from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.types.step import Step

# The positions in one block of the cache.
BLOCK = 64
# First token, tokens, the start of its block table, the key at which it resumes, and the key at which it pauses or 0.
TILE_FIELDS = 5
# By the head size, rounded up to a power of two: what a multiprocessor's registers and shared memory can hold.
_TILE_SHAPES = {128: (64, 64, 4), 256: (64, 32, 8), 512: (32, 16, 8)}
LARGEST_HEAD = max(_TILE_SHAPES)


class TileShape(NamedTuple):
    """It follows the layer's shape alone, so one compiled program serves prefill, decoding and prefixes."""

    # A row is one query head of one token.
    rows: int
    # The keys in one step of the softmax, counted from position 0. It decides bits.
    keys: int
    warps: int
    heads: int

    @classmethod
    def of(cls, shape: AttentionShape) -> "TileShape":
        rows, keys, warps = next(each for size, each in _TILE_SHAPES.items() if shape.head_size <= size)
        return cls(rows, keys, warps, min(shape.group, rows))

    @property
    def tokens(self) -> int:
        return self.rows // self.heads


class Prefixes(NamedTuple):
    """Runs of neighbouring spans whose first blocks are the same."""

    first: np.ndarray  # [runs]: its first span
    stop: np.ndarray  # [runs]
    by_span: np.ndarray  # [spans]: the blocks that it has in common with its whole run, or 0


def find_prefixes(step: Step) -> Prefixes:
    # Blocks form a tree, so two tables are equal up to some block and never again.
    settled = step.starts // BLOCK
    links = (step.tables[1:] == step.tables[:-1]).cumprod(axis=1, dtype=bool).sum(axis=1)
    links = np.pad(np.minimum(links, np.minimum(settled[1:], settled[:-1])), 1)
    # A system prompt that all have must not join documents that a few have, and cut their prefixes down to it.
    inner = links[1:-1]
    links[1:-1] = np.where(2 * inner >= np.maximum(links[:-2], links[2:]), inner, 0)
    edges = np.flatnonzero(np.diff(links > 0))
    first, stop = edges[::2], edges[1::2] + 1
    by_span = np.zeros(len(settled), np.int64)
    if len(first):
        common = np.minimum.reduceat(links, edges + 1)[::2]
        by_span[(links[:-1] > 0) | (links[1:] > 0)] = common.repeat(stop - first)
    return Prefixes(first, stop, by_span)


def plan_tiles(step: Step, prefixes: Prefixes, tokens_per_tile: int) -> tuple[np.ndarray, np.ndarray]:
    """The prefixes' tiles and the spans' own, each [tiles, TILE_FIELDS], with the longest first."""
    width, shared = step.tables.shape[1], prefixes.by_span * BLOCK
    run, token, count = _cut(step.offsets[prefixes.first], step.offsets[prefixes.stop], tokens_per_tile)
    span = prefixes.first[run]
    common = np.stack([token, count, span * width, 0 * span, shared[span]], axis=1)[np.argsort(-shared[span])]
    span, token, count = _cut(step.offsets[:-1], step.offsets[1:], tokens_per_tile)
    own = np.stack([token, count, span * width, shared[span], 0 * span], axis=1)
    return common, own[np.argsort(shared[span] - step.positions[token + count - 1])]


def _cut(starts: np.ndarray, stops: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each piece: which range it is of, its start and its length."""
    pieces = -((starts - stops) // size)
    owner = np.repeat(np.arange(len(starts)), pieces)
    start = starts[owner] + (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * size
    return owner, start, np.minimum(size, stops[owner] - start)
