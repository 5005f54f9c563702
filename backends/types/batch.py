"""One engine step: the scheduled batch, its flat form for the kernels, and the protocols of the loop's parts."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN, SequenceImages
from rowmill.backends.types.results import Result
from rowmill.backends.types.sequence import Sequence, SequenceTable, Window, blocks_for, one_page_each, ragged_range


class TokenSpan(NamedTuple):
    """Positions `start` to `stop` of a sequence, to compute in this step. The last `num_outputs` yield outputs."""

    sequence: Sequence
    start: int
    stop: int
    num_outputs: int

    @classmethod
    def up_to(cls, sequence: Sequence, stop: int) -> "TokenSpan":
        """The span from the sequence's first uncomputed position to `stop`."""
        start = sequence.num_computed
        return cls(sequence, start, stop, max(0, stop - max(start, sequence.first_output - sequence.num_dropped)))


@dataclass(frozen=True)
class CacheMove:
    """Carries XL memory into a new segment. `sources` and `targets` are block tables, and may overlap.

    The targets get `length` positions. The first `sinks` are copied as they are; the others come from `shift` positions
    later, with their keys rotated back by `shift`.
    """

    sources: list[int]
    targets: list[int]
    sinks: int
    shift: int
    length: int


@dataclass(frozen=True)
class ScheduledBatch:
    """What a scheduler picks for one step: a span of tokens from each of several sequences."""

    table: SequenceTable
    # The fields of the spans, each [spans].
    slots: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    num_outputs: np.ndarray
    # (source, target) pages of the cache, to copy in order before anything is computed.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # Applied in order, before the copies.
    moves: list[CacheMove] = field(default_factory=list)
    # Sequences that no cache on this device can hold.
    too_large: list[Sequence] = field(default_factory=list)
    # Maps block numbers to page numbers, with the layer group as a new first axis.
    pages: Callable[[np.ndarray], np.ndarray] = one_page_each
    # For a recurrent model: sequence slot -> the snapshot that it starts from, in place of its own state.
    state_sources: dict[int, int] | None = None

    @classmethod
    def of(cls, spans: list[TokenSpan], **fields: Any) -> "ScheduledBatch":
        """Build a batch from one or more spans."""
        return cls(spans[0].sequence.table, *columns_of(spans), **fields)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def num_tokens(self) -> int:
        return int((self.stops - self.starts).sum())

    @cached_property
    def spans(self) -> list[TokenSpan]:
        """The spans as objects, for code that handles rows one by one."""
        sequences = map(self.table.sequences.__getitem__, self.slots.tolist())
        return list(map(TokenSpan, sequences, self.starts.tolist(), self.stops.tolist(), self.num_outputs.tolist()))

    @property
    def with_outputs(self) -> list[TokenSpan]:
        return [span for span in self.spans if span.num_outputs]

    def embeddings(self, virtual_tokens: list[int]) -> np.ndarray:
        """The embeddings of `virtual_tokens`, which must be all of the batch's virtual tokens, in order."""
        if with_images := [(span, span.sequence.images) for span in self.spans if span.sequence.images]:
            return np.concatenate(
                [part for span, images in with_images for part in images.embeddings(span.start, span.stop)]
            )
        vectors = {token: vector for span in self.spans for token, vector in span.sequence.embeddings.items()}
        return np.stack([vectors[token] for token in virtual_tokens])


def columns_of(spans: list[TokenSpan]) -> np.ndarray:
    """The spans as a [4, spans] array of slots, starts, stops and output counts."""
    return np.array([(span.sequence.slot, *span[1:]) for span in spans], np.int64).reshape(-1, 4).T


@dataclass(frozen=True)
class ForwardBatch:
    """A step as the kernels see it: the tokens of all spans end to end, in a few integer arrays."""

    tokens: np.ndarray  # [tokens]; a `pending_token` is below 0, and a virtual token is 0
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [groups, tokens]: where each goes in the cache, page * block size + offset
    spans: np.ndarray  # [tokens]: the span that each belongs to
    offsets: np.ndarray  # [spans + 1]: span i is tokens offsets[i] to offsets[i + 1]
    tables: np.ndarray  # [spans, max blocks] in int32: the block tables, padded with 0
    pages: np.ndarray  # [groups, spans, max blocks]: `tables` as page numbers
    outputs: np.ndarray  # indices of the tokens whose hidden states are wanted
    virtual: np.ndarray  # indices of the virtual tokens
    embeddings: np.ndarray  # [virtual tokens, width] in float32
    copies: np.ndarray  # [copies, 2], in pages
    moves: list[list[CacheMove]]  # for each group, in pages
    stops: np.ndarray  # [tokens]: the first position that each token cannot attend to
    coordinates: np.ndarray  # [tokens, 4]: the rotary position on three axes, and 1 for LongRoPE's long frequencies
    states: np.ndarray  # [spans or 0, 2]: the recurrent state slot to read (-1 for none), and the one to write

    @classmethod
    def of(cls, batch: ScheduledBatch, block_size: int) -> "ForwardBatch":
        table, slots, starts, stops = batch.table, batch.slots, batch.starts, batch.stops
        spans, positions = ragged_range(stops - starts)
        positions += starts[spans]
        indices = positions
        if (num_dropped := table.num_dropped[slots]).any():
            indices = positions + num_dropped[spans] * (positions >= table.sequences[slots[0]].window.sinks)
        tokens = table.tokens.values[table.tokens.starts[slots][spans] + indices]
        virtual = np.flatnonzero(tokens >= FIRST_VIRTUAL_TOKEN)
        embeddings = batch.embeddings(tokens[virtual].tolist()) if len(virtual) else np.zeros((0, 0), np.float32)
        tokens[virtual] = 0
        tables = table.block_tables.padded(slots, blocks_for(stops, block_size))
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
            outputs=np.flatnonzero(positions >= (stops - batch.num_outputs)[spans]),
            virtual=virtual,
            embeddings=embeddings,
            copies=np.array(batch.copies, np.int64).reshape(-1, 2),
            moves=[[_in_pages(move, batch, group) for move in batch.moves] for group in range(len(pages))],
            stops=positions + 1,
            coordinates=coordinates,
            states=_states_of(batch),
        )
        for span in np.flatnonzero(starts < table.image_ends[slots]).tolist():
            step._apply_images(slice(*step.offsets[span : span + 2]), table.sequences[slots[span]].images)
        return step

    def _apply_images(self, span: slice, images: SequenceImages) -> None:
        positions = self.positions[span]
        self.coordinates[span, :3] = images.coordinates_of(positions)
        for start, stop in images.runs:
            self.stops[span][(start <= positions) & (positions < stop)] = stop

    @property
    def starts(self) -> np.ndarray:
        """The first position of each span."""
        return self.positions[self.offsets[:-1]]

    def visible(self, window: int | None, ahead: int | None = None) -> np.ndarray:
        """[tokens, 2]: the (start, stop) of the positions that each token attends to."""
        after = self.positions + 1
        first = np.maximum(after - window, 0) if window else np.zeros_like(after)
        return np.stack([first, self.stops if ahead is None else np.minimum(self.stops, after + ahead)], axis=1)

    def query_scales(self, rate: float, period: int) -> np.ndarray:
        """The float32 factor of each token's query, for `AttentionShape.growth`."""
        periods = self.positions // period
        return np.array([1 + rate * math.log1p(index) for index in range(periods.max() + 1)], np.float32)[periods]


def _states_of(batch: ScheduledBatch) -> np.ndarray:
    if batch.state_sources is None:
        return np.zeros((0, 2), np.int64)
    sources = batch.table.states.copy()
    sources[list(batch.state_sources)] = list(batch.state_sources.values())
    return np.stack([np.where(batch.starts > 0, sources[batch.slots], -1), batch.table.states[batch.slots]], axis=1)


def _in_pages(move: CacheMove, batch: ScheduledBatch, group: int) -> CacheMove:
    sources, targets = (batch.pages(np.array(blocks))[group].tolist() for blocks in (move.sources, move.targets))
    return replace(move, sources=sources, targets=targets)


class SequenceUpdate(NamedTuple):
    """The results that a sequence produced in a step, and its successors: itself, its forks, or none."""

    sequence: Sequence
    results: list[Result]
    successors: list[Sequence]


class StepUpdates(NamedTuple):
    """What an output processor made of one step."""

    # Sequences that simply continue have no entry.
    updates: list[SequenceUpdate]
    num_generated: int = 0
    num_accepted_drafts: int = 0
    # The slots of sequences that continue after a rejected draft token.
    rejected: np.ndarray | None = None


class Scheduler(Protocol):
    """Decides which tokens each step computes."""

    counters: Counter[str]
    sequences: SequenceTable

    @property
    def wants_more(self) -> bool:
        """Whether to add another request group now."""

    @property
    def idle(self) -> bool: ...

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences of one group."""

    def schedule(self) -> ScheduledBatch:
        """Pick the next batch. Blocked sequences are left out, so it may be empty."""

    def advance(self, batch: ScheduledBatch) -> None:
        """Record that the batch's forward pass was launched."""

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """End `parent`, and continue with `children`, which extend it."""

    def release(self, sequence: Sequence) -> None: ...

    def reject(self, slots: np.ndarray) -> None:
        """Roll those sequences back to their last accepted token."""

    def shrink(self, batch: ScheduledBatch) -> bool:
        """Requeue a batch that ran out of memory, to run in smaller pieces. False if it cannot get smaller."""


class ModelRunner(Protocol):
    """Runs the model's forward pass on a batch."""

    def forward(self, batch: ScheduledBatch) -> Outputs: ...


class OutputProcessor(Protocol):
    """Turns requests into sequences, and their outputs into results."""

    def start(self, table: SequenceTable, group: int, request: Any) -> list[Sequence]: ...

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        """Queue sampling or scoring for the batch, and leave each sequence ready for its next step, or blocked.

        A sequence may have ended, or had its draft rejected, since it was scheduled. If the device runs out of memory
        here, no state has changed.
        """

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]: ...


@dataclass(frozen=True)
class PaddingRules:
    """What a left-padded model can put in one batch."""

    # False if padding would change the model's results, so that a batch needs prompts of equal length.
    pads: bool = True
    # Rows that may grow past this length run alone, because the longest row decides the rotary frequencies.
    alone_above: int | None = None
    # XL memory, which the model runner keeps itself. It takes one segment per step.
    window: Window | None = None
