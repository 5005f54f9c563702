"""The batch that a scheduler makes for one step: a span of tokens from each of several sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rowmill.backends.types.paging import one_page_each
from rowmill.backends.types.sequence import Sequence, SequenceTable


class TokenSpan(NamedTuple):
    """Positions `start` to `stop` of a sequence, to compute in this step. The last `outputs` need hidden states."""

    sequence: Sequence
    start: int
    stop: int
    outputs: int

    @classmethod
    def up_to(cls, sequence: Sequence, stop: int) -> "TokenSpan":
        """From the first position that has not been computed."""
        start = sequence.computed
        return cls(sequence, start, stop, max(0, stop - max(start, sequence.first_output - sequence.dropped)))


@dataclass(frozen=True)
class Move:
    """Carries a memory into a new segment. `sources` and `targets` are block tables, and may overlap.

    The targets get `length` positions: the first `sinks` as they are, the others from `shift` further on, with
    their keys rotated back by as much.
    """

    sources: list[int]
    targets: list[int]
    sinks: int
    shift: int
    length: int


@dataclass(frozen=True)
class ScheduledBatch:
    table: SequenceTable
    # The fields of its spans, each [spans].
    slots: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    outputs: np.ndarray
    # (source, target) pages of the cache, to copy in order before anything is computed.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # Made in order, before the copies.
    moves: list[Move] = field(default_factory=list)
    # Sequences that no cache on this device can hold.
    too_large: list[Sequence] = field(default_factory=list)
    # From blocks to their pages, with the group of layers as a new first axis.
    pages: Callable[[np.ndarray], np.ndarray] = one_page_each
    # For a recurrent model, by slot: the sequences that start from another recurrent state than their own.
    state_sources: dict[int, int] | None = None

    @classmethod
    def of(cls, spans: list[TokenSpan], **fields: Any) -> "ScheduledBatch":
        """From at least one span."""
        return cls(spans[0].sequence.table, *columns_of(spans), **fields)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def tokens(self) -> int:
        return int((self.stops - self.starts).sum())

    @cached_property
    def spans(self) -> list[TokenSpan]:
        """As objects, for code that takes rows one by one."""
        sequences = map(self.table.sequences.__getitem__, self.slots.tolist())
        return list(map(TokenSpan, sequences, self.starts.tolist(), self.stops.tolist(), self.outputs.tolist()))

    @property
    def with_outputs(self) -> list[TokenSpan]:
        return [span for span in self.spans if span.outputs]

    def embeddings(self, virtual_tokens: list[int]) -> np.ndarray:
        """`virtual_tokens` are all of those in the spans, in order."""
        if placed := [(span, span.sequence.images) for span in self.spans if span.sequence.images]:
            return np.concatenate([own for span, images in placed for own in images.embeddings(span.start, span.stop)])
        known = {token: vector for span in self.spans for token, vector in span.sequence.embeddings.items()}
        return np.stack([known[token] for token in virtual_tokens])


def columns_of(spans: list[TokenSpan]) -> np.ndarray:
    """[4, spans]: slots, starts, stops and outputs."""
    return np.array([(span.sequence.slot, *span[1:]) for span in spans], np.int64).reshape(-1, 4).T
