"""A step as kernels see it: the tokens of all spans end to end, in a few arrays of integers."""

from dataclasses import dataclass
from operator import getitem

import numpy as np

from rowmill.backends.types.conditions import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.sequence import Batch, Move


@dataclass(frozen=True)
class Step:
    tokens: np.ndarray  # [tokens]; a `pending_token` is below 0, and a virtual token is 0
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens]: where each goes in the cache, block * block size + offset
    spans: np.ndarray  # [tokens]: the span that each belongs to
    offsets: np.ndarray  # [spans + 1]: span i is tokens offsets[i] to offsets[i + 1]
    tables: np.ndarray  # [spans, most blocks] in int32, filled up with 0
    outputs: np.ndarray  # the tokens whose states are wanted
    virtual: np.ndarray  # the tokens whose embeddings are given
    embeddings: np.ndarray  # [virtual tokens, width] in float32
    copies: np.ndarray  # [copies, 2]; these and the moves are the batch's
    moves: list[Move]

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
        return cls(
            tokens=tokens,
            positions=positions,
            slots=tables[spans, positions // block_size].astype(np.int64) * block_size + positions % block_size,
            spans=spans,
            offsets=offsets,
            tables=tables,
            outputs=np.flatnonzero(positions >= (stops - wanted)[spans]),
            virtual=virtual,
            embeddings=embeddings,
            copies=np.array(batch.copies, np.int64).reshape(-1, 2),
            moves=batch.moves,
        )

    @property
    def starts(self) -> np.ndarray:
        """[spans]: the first position of each."""
        return self.positions[self.offsets[:-1]]

    def visible(self, window: int | None) -> np.ndarray:
        """[tokens, 2]: each token sees the positions from the first up to the second."""
        stop = self.positions + 1
        return np.stack([np.maximum(stop - window, 0) if window else np.zeros_like(stop), stop], axis=1)
