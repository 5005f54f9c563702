"""A step as kernels see it: the tokens of all spans end to end, in a few arrays of integers."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rowmill.backends.types.batch import Move, ScheduledBatch
from rowmill.backends.types.images import FIRST_VIRTUAL_TOKEN, PlacedImages
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.ragged import ragged_range


@dataclass(frozen=True)
class ForwardBatch:
    tokens: np.ndarray  # [tokens]; a `pending_token` is below 0, and a virtual token is 0
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [groups, tokens]: where each goes in the cache, page * block size + offset
    spans: np.ndarray  # [tokens]: the span that each belongs to
    offsets: np.ndarray  # [spans + 1]: span i is tokens offsets[i] to offsets[i + 1]
    tables: np.ndarray  # [spans, most blocks] in int32, filled up with 0
    pages: np.ndarray  # [groups, spans, most blocks]: those of the blocks in `tables`
    outputs: np.ndarray  # the tokens whose states are wanted
    virtual: np.ndarray  # the tokens whose embeddings are given
    embeddings: np.ndarray  # [virtual tokens, width] in float32
    copies: np.ndarray  # [copies, 2], in pages
    moves: list[list[Move]]  # for each group, in pages
    stops: np.ndarray  # [tokens]: the first position that each does not see
    coordinates: np.ndarray  # [tokens, 4]: its rotary position along three axes, and 1 if its row is a long one
    states: np.ndarray  # [spans or none, 2]: the slot that its recurrent state comes from or -1, and the one it goes to

    @classmethod
    def of(cls, batch: ScheduledBatch, block_size: int) -> "ForwardBatch":
        table, slots, starts, stops = batch.table, batch.slots, batch.starts, batch.stops
        spans, positions = ragged_range(stops - starts)
        positions += starts[spans]
        indices = positions
        if (dropped := table.dropped[slots]).any():
            indices = positions + dropped[spans] * (positions >= table.sequences[slots[0]].window.sinks)
        tokens = table.tokens.values[table.tokens.starts[slots][spans] + indices]
        virtual = np.flatnonzero(tokens >= FIRST_VIRTUAL_TOKEN)
        embeddings = batch.embeddings(tokens[virtual].tolist()) if len(virtual) else np.zeros((0, 0), np.float32)
        tokens[virtual] = 0
        tables = table.blocks.padded(slots, blocks_for(stops, block_size))
        pages, (blocks, within) = batch.pages(tables), np.divmod(positions, block_size)
        coordinates = np.empty((len(tokens), 4), np.int64)
        coordinates[:, :3] = (positions + table.position_shifts[slots][spans])[:, None]
        coordinates[:, 3] = table.long[slots][spans]
        step = cls(
            tokens=tokens,
            positions=positions,
            slots=pages[:, spans, blocks].astype(np.int64) * block_size + within,
            spans=spans,
            offsets=np.concatenate([[0], (stops - starts).cumsum()]),
            tables=tables,
            pages=pages,
            outputs=np.flatnonzero(positions >= (stops - batch.outputs)[spans]),
            virtual=virtual,
            embeddings=embeddings,
            copies=np.array(batch.copies, np.int64).reshape(-1, 2),
            moves=[[_in_pages(move, batch, group) for move in batch.moves] for group in range(len(pages))],
            stops=positions + 1,
            coordinates=coordinates,
            states=_states_of(batch),
        )
        for span in np.flatnonzero(starts < table.image_ends[slots]).tolist():
            step._place(slice(*step.offsets[span : span + 2]), table.sequences[slots[span]].images)
        return step

    def _place(self, own: slice, images: PlacedImages) -> None:
        positions = self.positions[own]
        self.coordinates[own, :3] = images.coordinates_of(positions)
        for start, stop in images.runs:
            self.stops[own][(start <= positions) & (positions < stop)] = stop

    @property
    def starts(self) -> np.ndarray:
        """[spans]: the first position of each."""
        return self.positions[self.offsets[:-1]]

    def visible(self, window: int | None, ahead: int | None = None) -> np.ndarray:
        """[tokens, 2]: each token sees the positions from the first up to the second."""
        after = self.positions + 1
        first = np.maximum(after - window, 0) if window else np.zeros_like(after)
        return np.stack([first, self.stops if ahead is None else np.minimum(self.stops, after + ahead)], axis=1)

    def query_scales(self, rate: float, period: int) -> np.ndarray:
        """[tokens] in float32, for `AttentionShape.growth`."""
        periods = self.positions // period
        return np.array([1 + rate * math.log1p(each) for each in range(periods.max() + 1)], np.float32)[periods]


def _states_of(batch: ScheduledBatch) -> np.ndarray:
    if batch.state_sources is None:
        return np.zeros((0, 2), np.int64)
    sources = batch.table.states.copy()
    sources[list(batch.state_sources)] = list(batch.state_sources.values())
    return np.stack([np.where(batch.starts > 0, sources[batch.slots], -1), batch.table.states[batch.slots]], axis=1)


def _in_pages(move: Move, batch: ScheduledBatch, group: int) -> Move:
    sources, targets = (batch.pages(np.array(blocks))[group].tolist() for blocks in (move.sources, move.targets))
    return replace(move, sources=sources, targets=targets)
