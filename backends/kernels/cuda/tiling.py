"""Cuts a step's attention into the tiles that its two kernels take. Imports no framework.

A token's softmax starts afresh every SEGMENT positions, counted from position 0, and its segments are then folded from
the left. So segments can be computed side by side, and a token still sees the same operations in the same order
however its step is cut.

Tall tiles run first. They take whole prompts. They also work ahead for rows with a common prefix, which they read once,
and for rows so long that they would keep the GPU waiting, with a tile for each segment. What they work ahead is saved
as partial softmaxes. Short tiles then take the rows that decode, and finish those that have partials.
"""

from typing import NamedTuple

import numpy as np

from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.types.ragged import ragged_range
from rowmill.backends.types.step import ForwardBatch

# The positions in one block of the cache, and in one segment of the softmax. The second decides bits.
BLOCK, SEGMENT = 64, 1024
# A tile's first token, its tokens, the start of its block table, its first key and its stop key. Then its first
# token's first slot for partials, and the slots of each token. A tall tile also has the key up to which it needs no
# mask, and what it saves.
TILE_FIELDS = 9
# What a tall tile saves: only its result; a partial of its one segment; or its earlier segments folded, and its last.
RESULT, ONE_PARTIAL, TWO_PARTIALS = range(3)
# A step has two slots for partials for each token, and so many more for the segments of long rows.
SPARE_SLOTS = 4096
# A span in a common prefix with up to so many keys of its own finishes in short tiles, however many tokens it has.
_FEW_KEYS = 256
# By the head size, rounded up: the most rows, keys and warps whose values stay in a multiprocessor's registers.
_TALL_TILES = {64: (128, 32, 8), 128: (128, 64, 8), 256: (32, 32, 8), 512: (32, 16, 8)}
# By the major compute capability: Hopper and Blackwell's large chips have other instructions for tall tiles.
_OWN_TALL_TILES = {9: {64: (128, 64, 8)}, 10: {64: (64, 64, 8), 128: (64, 64, 8), 512: (16, 16, 8)}}
_OWN_TALL_TILES[11] = _OWN_TALL_TILES[10]
LARGEST_HEAD = max(_TALL_TILES)


class TileShape(NamedTuple):
    # A row is one query head of one token.
    rows: int
    # The keys in one step of the softmax, counted from position 0. It decides bits, and so never follows the batch.
    keys: int
    warps: int
    heads: int

    @classmethod
    def tall(cls, shape: AttentionShape, capability: int) -> "TileShape":
        tiles = _TALL_TILES | _OWN_TALL_TILES.get(capability // 10, {})
        rows, keys, warps = next(each for size, each in tiles.items() if shape.head_size <= size)
        return cls(rows, keys, warps, min(shape.group, rows))

    @classmethod
    def short(cls, shape: AttentionShape, capability: int) -> "TileShape":
        """The lowest tile whose products have the bits of a tall one's.

        Only on Hopper are the instructions for 64 rows known to sum as those for 16 do.
        """
        tall = cls.tall(shape, capability)
        if 100 <= capability < 120:
            return tall
        return cls(16, tall.keys, 4 if shape.head_size <= 256 else tall.warps, min(shape.group, 16))

    @property
    def tokens(self) -> int:
        return self.rows // self.heads


class Tiling(NamedTuple):
    """All that decides the tiles of a layer. Layers that agree in it share them."""

    reach: tuple[int | None, int | None]
    tall_tokens: int
    short_tokens: int
    keys: int
    # How many tiles the GPU works on at once.
    lanes: int

    @classmethod
    def of(cls, shape: AttentionShape, capability: int, multiprocessors: int) -> "Tiling":
        tall, short = TileShape.tall(shape, capability), TileShape.short(shape, capability)
        return cls(shape.reach, tall.tokens, short.tokens, tall.keys, -(-2 * multiprocessors // shape.kv_heads))

    def max_tiles(self, tokens: int, spans: int) -> tuple[int, int]:
        """Tall and short ones, for a step of up to that size."""
        return spans + tokens // self.tall_tokens + SPARE_SLOTS, spans + tokens // self.short_tokens


def shared_keys(step: ForwardBatch) -> np.ndarray:
    """[spans - 1]: how many keys, all from earlier steps, each span has in common with the next."""
    tables, settled = step.tables, step.starts // BLOCK
    # Blocks form a tree, so two tables are equal up to some block and never again. An added column ends them all.
    common = np.argmin(np.pad(tables[1:] == tables[:-1], ((0, 0), (0, 1))), axis=1)
    return BLOCK * np.minimum(common, np.minimum(settled[1:], settled[:-1]))


def plan_tiles(
    step: ForwardBatch, shared: np.ndarray, first: np.ndarray, last: np.ndarray, tiling: Tiling
) -> tuple[np.ndarray, np.ndarray]:
    """The tall and the short tiles, each [tiles, TILE_FIELDS], with the longest first.

    `shared` is from `shared_keys`. Each token sees the keys from its `first` to its `last`.
    """
    starts, stops = step.offsets[:-1], step.offsets[1:]
    tokens, low, high = stops - starts, first[starts], last[stops - 1] + 1
    is_short = tokens <= tiling.short_tokens
    runs = _find_runs(step, shared, is_short, low, high, tiling)
    # By span: the keys that tall tiles work ahead, and its first slot for partials and those of each of its tokens.
    ahead, partials = np.zeros((2, len(tokens)), np.int64)
    members, places = ragged_range(runs.stop - runs.first)
    ahead[runs.first[members] + places] = runs.keys[members]
    partials[runs.first[members] + places] = runs.partials[members]
    finishes_tall = ~is_short & (ahead == 0)
    partials += finishes_tall  # One slot holds the segments that it has folded so far.
    slots = (tokens * partials).cumsum() - tokens * partials
    fields = _Fields(step, first, last, tiling.keys, slots, partials)
    tall = [fields.of(starts[finishes_tall], stops[finishes_tall], tiling.tall_tokens)[1]]
    if len(runs.first):
        tall.append(_tiles_ahead(step, runs, fields, tiling))
    _, short = fields.of(starts[~finishes_tall], stops[~finishes_tall], tiling.short_tokens)
    short[:, 3] = np.maximum(short[:, 3], ahead[step.spans[short[:, 0]]])
    return _longest_first(np.concatenate(tall)), _longest_first(short)


class _Runs(NamedTuple):
    """Runs of neighbouring spans for which tall tiles work ahead. Each field is [runs]."""

    first: np.ndarray
    stop: np.ndarray
    # The key up to which they do, the first segment that any token sees, and the partials that each token gets.
    keys: np.ndarray
    first_segment: np.ndarray
    partials: np.ndarray
    is_split: np.ndarray


def _find_runs(
    step: ForwardBatch, shared: np.ndarray, is_short: np.ndarray, low: np.ndarray, high: np.ndarray, tiling: Tiling
) -> _Runs:
    """Each span sees the keys from its `low` up to its `high`."""
    links = np.zeros(len(low) + 1, np.int64)
    links[1:-1] = np.where(shared > np.maximum(low[1:], low[:-1]), shared, 0)
    nearest = np.maximum(links[1:], links[:-1])
    own = high - np.maximum(low, nearest)
    heights = -(np.diff(step.offsets) // -tiling.tall_tokens)
    # A tile with more keys than this would still be running when all the others are done.
    fair = max(2 * SEGMENT, int((heights * own).sum() + np.maximum(np.diff(links), 0).sum()) // tiling.lanes)
    is_long = (own > fair) & (4 * own > nearest)
    if not (is_long.any() or links.any()):
        return _Runs(*np.zeros((6, 0), np.int64))
    joins = (is_short | (own <= _FEW_KEYS)) & ~is_long
    # A system prompt that all have must not join documents that a few have, and cut their prefixes down to it.
    links[1:-1] *= joins[1:] & joins[:-1] & (2 * links[1:-1] >= np.maximum(links[:-2], links[2:]))
    is_member = (links[1:] > 0) | (links[:-1] > 0) | is_long
    first, stop = np.flatnonzero(is_member & (links[:-1] == 0)), np.flatnonzero(is_member & (links[1:] == 0)) + 1
    if not len(first):
        return _Runs(*np.zeros((6, 0), np.int64))
    # Spans between the runs count for none of them.
    keys = np.minimum.reduceat(np.where(is_long, high, np.where(links[1:] > 0, links[1:], high.max())), first)
    lowest = np.minimum(np.minimum.reduceat(np.where(is_member, low, high.max()), first), keys - 1)
    segments = (keys - 1) // SEGMENT - lowest // SEGMENT + 1
    is_split = keys - lowest > fair
    is_split &= (is_split * segments * (step.offsets[stop] - step.offsets[first])).cumsum() <= SPARE_SLOTS
    runs = _Runs(first, stop, keys, lowest // SEGMENT, np.where(is_split, segments, 2), is_split)
    return _Runs(*(each[is_split | (stop - first > 1)] for each in runs))


class _Fields(NamedTuple):
    """Makes tiles that take all the keys which their tokens see."""

    step: ForwardBatch
    first: np.ndarray
    last: np.ndarray
    keys: int
    slots: np.ndarray
    partials: np.ndarray

    def of(self, starts: np.ndarray, stops: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
        """Cuts those ranges of tokens. Returns which range each tile is of, and the tiles."""
        if not len(starts):
            return starts, np.zeros((0, TILE_FIELDS), np.int64)
        owners, places = ragged_range(-((starts - stops) // height))
        token = starts[owners] + places * height
        end, span = np.minimum(token + height, stops[owners]), self.step.spans[token]
        tiles = np.zeros((TILE_FIELDS, len(token)), np.int64)
        tiles[0], tiles[1], tiles[2] = token, end - token, span * self.step.tables.shape[1]
        # Within a span, a later token never sees less far, nor further back.
        tiles[3], tiles[4] = self.first[token] // self.keys * self.keys, self.last[end - 1] + 1
        tiles[5], tiles[6] = (
            self.slots[span] + (token - self.step.offsets[span]) * self.partials[span],
            self.partials[span],
        )
        tiles[7] = np.where(self.first[end - 1] > tiles[3], 0, (self.last[token] + 1) // self.keys * self.keys)
        return owners, tiles.T


def _tiles_ahead(step: ForwardBatch, runs: _Runs, fields: _Fields, tiling: Tiling) -> np.ndarray:
    run, tiles = fields.of(step.offsets[runs.first], step.offsets[runs.stop], tiling.tall_tokens)
    # These tiles hold tokens of several spans, so each token counts.
    edges = np.column_stack([tiles[:, 0], tiles[:, 0] + tiles[:, 1]]).ravel()
    first, last = np.append(fields.first, 0), np.append(fields.last, 0)
    start = np.minimum.reduceat(first, edges)[::2] // tiling.keys * tiling.keys
    unmasked = (np.minimum.reduceat(last, edges)[::2] + 1) // tiling.keys * tiling.keys
    tiles[:, 3], tiles[:, 4] = start, np.minimum(runs.keys[run], np.maximum.reduceat(last, edges)[::2] + 1)
    tiles[:, 7], tiles[:, 8] = np.where(np.maximum.reduceat(first, edges)[::2] > start, 0, unmasked), TWO_PARTIALS
    if not runs.is_split.any():
        return tiles
    owners, segment = ragged_range(np.where(runs.is_split, runs.partials, 1)[run])
    tiles, run = tiles[owners], run[owners]
    begin, is_split = (runs.first_segment[run] + segment) * SEGMENT, runs.is_split[run]
    tiles[is_split, 3] = np.maximum(tiles[:, 3], begin)[is_split]
    tiles[is_split, 4] = np.minimum(tiles[:, 4], begin + SEGMENT)[is_split]
    tiles[:, 5] += segment
    tiles[is_split, 8] = ONE_PARTIAL
    return tiles


def _longest_first(tiles: np.ndarray) -> np.ndarray:
    return tiles[np.argsort(tiles[:, 3] - tiles[:, 4])]
