"""Cuts a step's attention into the tiles that its two kernels take. Imports no framework.

A token's softmax starts afresh every SEGMENT positions, counted from position 0, and its segments are then folded from
the left. So segments can be computed side by side, and a token still sees the same operations in the same order
however its step is cut.

Tall tiles run first, and do the prefill. They also work ahead: on common prefixes, which they read once for all rows,
and on rows so long that the GPU would wait for them, with one tile per segment. That work is saved as partial
softmaxes. Short tiles then take the rows that decode, and finish the rows that have partials.
"""

from typing import NamedTuple

import numpy as np

from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.sequence import ragged_range

# Positions per cache block, and per softmax segment. SEGMENT affects results.
BLOCK, SEGMENT = 64, 1024
# A tile's fields: first token, token count, block table offset, first key, stop key, first slot for partials, slots per
# token, and for a tall tile the key up to which it needs no mask, and what it saves.
TILE_FIELDS = 9
# What a tall tile saves: only its result; a partial of its one segment; or its earlier segments folded, and its last.
RESULT, ONE_PARTIAL, TWO_PARTIALS = range(3)
# A step has two slots for partials per token, and this many more for the segments of long rows.
SPARE_SLOTS = 4096
# A span with a common prefix and at most this many other keys finishes in short tiles, however many tokens it has.
_FEW_KEYS = 256
# By padded head size: the largest (rows, keys, warps) whose values fit in a multiprocessor's registers.
_TALL_TILES = {64: (128, 32, 8), 128: (128, 64, 8), 256: (32, 32, 8), 512: (32, 16, 8)}
# By the major compute capability: Hopper and Blackwell's large chips have other instructions for tall tiles.
_TALL_TILES_BY_CAPABILITY = {9: {64: (128, 64, 8)}, 10: {64: (64, 64, 8), 128: (64, 64, 8), 512: (16, 16, 8)}}
_TALL_TILES_BY_CAPABILITY[11] = _TALL_TILES_BY_CAPABILITY[10]
LARGEST_HEAD = max(_TALL_TILES)


class TileShape(NamedTuple):
    """The size of an attention tile."""

    # A row is one query head of one token.
    rows: int
    # Keys per softmax iteration, counted from position 0. It affects results, so it never depends on the batch.
    keys: int
    warps: int
    heads: int

    @classmethod
    def tall(cls, shape: AttentionShape, capability: int) -> "TileShape":
        tiles = _TALL_TILES | _TALL_TILES_BY_CAPABILITY.get(capability // 10, {})
        rows, keys, warps = next(tile for size, tile in tiles.items() if shape.head_size <= size)
        return cls(rows, keys, warps, min(shape.group, rows))

    @classmethod
    def short(cls, shape: AttentionShape, capability: int) -> "TileShape":
        """The shortest tile whose products have the same bits as a tall tile's.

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
    """Everything that determines a layer's tiles. Layers with equal tilings share their tiles."""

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
        """The most tall and short tiles that a step of that size can have."""
        return spans + tokens // self.tall_tokens + SPARE_SLOTS, spans + tokens // self.short_tokens


def shared_keys(step: ForwardBatch) -> np.ndarray:
    """[spans - 1]: how many keys, all from earlier steps, each span has in common with the next."""
    tables, full_blocks = step.tables, step.starts // BLOCK
    # Blocks form a tree, so two tables are equal up to some block and never again. An added column ends them all.
    common = np.argmin(np.pad(tables[1:] == tables[:-1], ((0, 0), (0, 1))), axis=1)
    return BLOCK * np.minimum(common, np.minimum(full_blocks[1:], full_blocks[:-1]))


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
    members, indices = ragged_range(runs.stop - runs.first)
    ahead[runs.first[members] + indices] = runs.keys[members]
    partials[runs.first[members] + indices] = runs.partials[members]
    finishes_tall = ~is_short & (ahead == 0)
    partials += finishes_tall  # One slot holds the segments that it has folded so far.
    slots = (tokens * partials).cumsum() - tokens * partials
    builder = _TileBuilder(step, first, last, tiling.keys, slots, partials)
    tall = [builder.of(starts[finishes_tall], stops[finishes_tall], tiling.tall_tokens)[1]]
    if len(runs.first):
        tall.append(_tiles_ahead(step, runs, builder, tiling))
    _, short = builder.of(starts[~finishes_tall], stops[~finishes_tall], tiling.short_tokens)
    short[:, 3] = np.maximum(short[:, 3], ahead[step.spans[short[:, 0]]])
    return _longest_first(np.concatenate(tall)), _longest_first(short)


class _Runs(NamedTuple):
    """Runs of neighbouring spans for which tall tiles work ahead. Each field is [runs]."""

    first: np.ndarray
    stop: np.ndarray
    # The key up to which tall tiles work ahead, the first segment that any token sees, and the partials per token.
    keys: np.ndarray
    first_segment: np.ndarray
    partials: np.ndarray
    is_split: np.ndarray


def _find_runs(
    step: ForwardBatch, shared: np.ndarray, is_short: np.ndarray, low: np.ndarray, high: np.ndarray, tiling: Tiling
) -> _Runs:
    """Find the runs of spans to work ahead for. A span attends to the keys from its `low` up to its `high`."""
    links = np.zeros(len(low) + 1, np.int64)
    links[1:-1] = np.where(shared > np.maximum(low[1:], low[:-1]), shared, 0)
    nearest = np.maximum(links[1:], links[:-1])
    unshared = high - np.maximum(low, nearest)
    heights = -(np.diff(step.offsets) // -tiling.tall_tokens)
    # A tile with more keys than this would still be running when all the others are done.
    max_keys = max(2 * SEGMENT, int((heights * unshared).sum() + np.maximum(np.diff(links), 0).sum()) // tiling.lanes)
    is_long = (unshared > max_keys) & (4 * unshared > nearest)
    if not (is_long.any() or links.any()):
        return _Runs(*np.zeros((6, 0), np.int64))
    joins = (is_short | (unshared <= _FEW_KEYS)) & ~is_long
    # A system prompt common to all rows must not merge the runs of different documents, and shorten their prefixes.
    links[1:-1] *= joins[1:] & joins[:-1] & (2 * links[1:-1] >= np.maximum(links[:-2], links[2:]))
    is_member = (links[1:] > 0) | (links[:-1] > 0) | is_long
    first, stop = np.flatnonzero(is_member & (links[:-1] == 0)), np.flatnonzero(is_member & (links[1:] == 0)) + 1
    if not len(first):
        return _Runs(*np.zeros((6, 0), np.int64))
    # Spans between the runs count for none of them.
    keys = np.minimum.reduceat(np.where(is_long, high, np.where(links[1:] > 0, links[1:], high.max())), first)
    lowest = np.minimum(np.minimum.reduceat(np.where(is_member, low, high.max()), first), keys - 1)
    segments = (keys - 1) // SEGMENT - lowest // SEGMENT + 1
    is_split = keys - lowest > max_keys
    is_split &= (is_split * segments * (step.offsets[stop] - step.offsets[first])).cumsum() <= SPARE_SLOTS
    runs = _Runs(first, stop, keys, lowest // SEGMENT, np.where(is_split, segments, 2), is_split)
    return _Runs(*(column[is_split | (stop - first > 1)] for column in runs))


class _TileBuilder(NamedTuple):
    """Builds tiles that cover all the keys which their tokens attend to."""

    step: ForwardBatch
    first: np.ndarray
    last: np.ndarray
    keys: int
    slots: np.ndarray
    partials: np.ndarray

    def of(self, starts: np.ndarray, stops: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
        """Split those token ranges into tiles. Returns each tile's range index, and the tiles."""
        if not len(starts):
            return starts, np.zeros((0, TILE_FIELDS), np.int64)
        owners, indices = ragged_range(-((starts - stops) // height))
        token = starts[owners] + indices * height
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


def _tiles_ahead(step: ForwardBatch, runs: _Runs, builder: _TileBuilder, tiling: Tiling) -> np.ndarray:
    run, tiles = builder.of(step.offsets[runs.first], step.offsets[runs.stop], tiling.tall_tokens)
    # These tiles hold tokens of several spans, so each token counts.
    edges = np.column_stack([tiles[:, 0], tiles[:, 0] + tiles[:, 1]]).ravel()
    first, last = np.append(builder.first, 0), np.append(builder.last, 0)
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
