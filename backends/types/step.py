"""A step as kernels see it: the tokens of all spans end to end, in a few arrays of integers."""

import math
from dataclasses import dataclass, replace
from operator import getitem

import numpy as np

from rowmill.backends.types.images import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.sequence import Batch, Move, Sequence


@dataclass(frozen=True)
class Step:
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
    def of(cls, batch: Batch, block_size: int) -> "Step":
        """A GPU waits for this, so it does as little as it can for each row in Python."""
        sequences, *columns = batch.columns
        starts, stops, wanted = (np.fromiter(column, np.int64, len(sequences)) for column in columns)
        lengths, counts = stops - starts, blocks_for(stops, block_size)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        spans, indices = np.repeat(np.arange(len(lengths)), lengths), np.arange(offsets[-1])
        positions = indices + (starts - offsets[:-1])[spans]
        tables = np.zeros((len(counts), counts.max()), np.int32)
        blocks = np.frombuffer(b"".join([sequence.blocks for sequence in sequences]), np.int32)
        tables[np.arange(tables.shape[1]) < counts[:, None]] = blocks
        views = [sequence.view if sequence.window else sequence.tokens for sequence in sequences]
        tokens = np.fromiter(map(getitem, views, batch.columns.starts), np.int64, len(views))[spans]
        for span in np.flatnonzero(lengths > 1).tolist():
            tokens[offsets[span] : offsets[span + 1]] = views[span][starts[span] : stops[span]]
        virtual = np.flatnonzero(tokens >= FIRST_VIRTUAL_TOKEN)
        embeddings = batch.embeddings(tokens[virtual].tolist()) if len(virtual) else np.zeros((0, 0), np.float32)
        tokens[virtual] = 0
        pages, states = batch.pages(tables), np.zeros((0, 2), np.int64)
        if (sources := batch.state_sources) is not None:
            states = np.array([(sources.get(each, each.state), each.state) for each in sequences], np.int64)
            states[starts == 0, 0] = -1
        step = cls(
            tokens=tokens,
            positions=positions,
            slots=pages[:, spans, positions // block_size].astype(np.int64) * block_size + positions % block_size,
            spans=spans,
            offsets=offsets,
            tables=tables,
            pages=pages,
            outputs=np.flatnonzero(positions >= (stops - wanted)[spans]),
            virtual=virtual,
            embeddings=embeddings,
            copies=np.array(batch.copies, np.int64).reshape(-1, 2),
            moves=[[_in_pages(move, batch, group) for move in batch.moves] for group in range(len(pages))],
            stops=positions + 1,
            coordinates=positions[:, None] * np.array([1, 1, 1, 0]),
            states=states,
        )
        for span in [at for at, each in enumerate(sequences) if each.images or each.long]:
            step._place(slice(offsets[span], offsets[span + 1]), sequences[span])
        return step

    def _place(self, own: slice, sequence: Sequence) -> None:
        positions = self.positions[own]
        self.coordinates[own, 3] = sequence.long
        if images := sequence.images:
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


def _in_pages(move: Move, batch: Batch, group: int) -> Move:
    sources, targets = (batch.pages(np.array(blocks))[group].tolist() for blocks in (move.sources, move.targets))
    return replace(move, sources=sources, targets=targets)
