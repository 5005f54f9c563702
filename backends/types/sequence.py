"""The state of an engine's sequences: arrays indexed by slot for what each step touches, and objects for the rest.

The KV cache is cut into blocks of positions, whose size depends on the kernels. Layers form groups, and a block has one
page of memory per group. Most models have a single group.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from rowmill.backends.types.prompts import SequenceImages

Integers = TypeVar("Integers", int, np.ndarray)
# From this mean length on, copying slices is faster than fancy indexing.
_LONG_RANGE = 48
# Most sequences add fewer tokens or blocks than these, and then never move within their array.
_SPARE_TOKENS, _SPARE_BLOCKS = 256, 16


def blocks_for(tokens: Integers, block_size: int) -> Integers:
    return -(-tokens // block_size)


def slots_of(block_table: list[int] | np.ndarray, positions: np.ndarray, block_size: int) -> np.ndarray:
    """The cache slots of a sequence's `positions`, through its block table."""
    return np.asarray(block_table, np.int64)[positions // block_size] * block_size + positions % block_size


def one_page_each(blocks: np.ndarray) -> np.ndarray:
    return blocks[None]


def pages_in_turn(groups: int, blocks: np.ndarray) -> np.ndarray:
    """The page numbers of `blocks`, [groups, ...], when the pages of each block are adjacent."""
    return np.add.outer(np.arange(groups, dtype=blocks.dtype), blocks * groups)


@dataclass(frozen=True)
class Window:
    """XL memory, a segment-wise limit on which earlier tokens a position attends to.

    Segments are counted from the first token. A segment sees the `memory` tokens before it and the first `sinks`
    tokens. A sequence's view is those tokens followed by its current segment; the tokens in between are dropped.
    Positions count within the view, so they never exceed `reach`.
    """

    segment: int
    memory: int
    sinks: int
    # What the memory holds: each layer's input states, keys and values, or only tokens to encode again.
    form: Literal["states", "keys", "tokens"]

    @property
    def reach(self) -> int:
        return self.sinks + self.memory + self.segment

    def dropped_at(self, position: int) -> int:
        """How many tokens are dropped from the view of the token at `position`."""
        return max(0, position // self.segment * self.segment - self.memory - self.sinks)

    def boundary(self, num_dropped: Integers) -> Integers:
        """The index of the first token whose view drops more than `num_dropped` tokens."""
        return ((num_dropped + self.memory + self.sinks) // self.segment + 1) * self.segment

    def view(self, tokens: np.ndarray, num_dropped: int) -> np.ndarray:
        return np.concatenate([tokens[: self.sinks], tokens[self.sinks + num_dropped : self.boundary(num_dropped)]])


def ragged_range(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With `counts[i]` entries for each i: the i of every entry, and its index among the entries of that i."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class RaggedArray:
    """One growable row per slot in a single array, so that one NumPy call reads or extends many rows.

    A row moves when it outgrows its capacity, so a view of it is valid only until the next write.
    """

    def __init__(self, dtype: Any, spare: int = 0) -> None:
        """`spare` is the extra capacity that a row gets whenever it is allocated."""
        self.values, self._spare, self._used = np.zeros(1, dtype), spare, 0
        self.starts, self.lengths, self._capacities = self._layout = np.zeros((3, 0), np.int64)

    def __getitem__(self, slot: int) -> np.ndarray:
        start = self.starts.item(slot)
        return self.values[start : start + self.lengths.item(slot)]

    def __setitem__(self, slot: int, row: Any) -> None:
        """A slot must be set before any other use."""
        if slot >= len(self.starts):
            self.starts, self.lengths, self._capacities = self._layout = np.pad(self._layout, ((0, 0), (0, slot + 1)))
        if (size := len(row)) > (capacity := self._capacities.item(slot)):
            self.lengths[slot] = 0
            self._move(slot, size + self._spare)
        elif capacity > 2 * (size + self._spare):
            self._capacities[slot] = size + self._spare
        self.lengths[slot] = size
        if size:
            start = self.starts.item(slot)
            self.values[start : start + size] = row

    def resize(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        """Set the rows' lengths. New entries are uninitialised."""
        short = lengths > self._capacities[slots]
        for slot, length in zip(slots[short].tolist(), lengths[short].tolist(), strict=True):
            self._move(slot, 2 * length + self._spare)
        self.lengths[slots] = lengths

    def extend(self, slots: np.ndarray, counts: np.ndarray, values: np.ndarray) -> None:
        """Append `counts[i]` of `values` to the row of `slots[i]`. No slot is named twice."""
        before = self.lengths[slots]
        self.resize(slots, before + counts)
        self.values[_indices(self.starts[slots] + before, counts)] = values

    def take(self, slots: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Concatenate `row[starts[i]:stops[i]]` over the rows of `slots`."""
        firsts, counts = self.starts[slots] + starts, stops - starts
        if counts.sum() <= _LONG_RANGE * len(slots):
            return self.values[_indices(firsts, counts)]
        ranges = map(slice, firsts.tolist(), (firsts + counts).tolist())
        return np.concatenate(list(map(self.values.__getitem__, ranges)))

    def padded(self, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The first `counts[i]` values of each row, padded with zeros to [slots, max(counts)]."""
        width, starts, size = int(counts.max()), self.starts[slots], self.values.itemsize
        if (missing := starts.max() + width - len(self.values)) > 0:
            self.values = np.pad(self.values, (0, missing))
        # Indexing a sliding-window view copies each row in one piece.
        windows = np.ndarray((len(self.values) - width + 1, width), self.values.dtype, self.values, 0, (size, size))
        rows = windows[starts]
        rows *= np.arange(width, dtype=np.int32) < counts.astype(np.int32)[:, None]
        return rows

    def _move(self, slot: int, capacity: int) -> None:
        if self._used + capacity > len(self.values):
            self._compact(capacity)
        row = self[slot]
        self.values[self._used : self._used + len(row)] = row
        self.starts[slot], self._capacities[slot] = self._used, capacity
        self._used += capacity

    def _compact(self, extra: int) -> None:
        """Close the holes that moved and shrunk rows have left. The new array is at most a third full."""
        occupied = np.flatnonzero(self.lengths)
        rows = list(map(self.__getitem__, occupied.tolist()))
        self.starts[:] = self._capacities.cumsum() - self._capacities
        self._used = int(self._capacities.sum())
        self.values = np.zeros(max(4096, 3 * (self._used + extra)), self.values.dtype)
        for start, row in zip(self.starts[occupied].tolist(), rows, strict=True):
            self.values[start : start + len(row)] = row


def _indices(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    stops = counts.cumsum()
    return (firsts - stops + counts).repeat(counts) + np.arange(stops[-1] if len(stops) else 0)


def pending_token(output: Integers) -> Integers:
    """The placeholder for the token still being sampled from that output of the last step."""
    return -1 - output


class SequenceTable:
    """The state of all sequences as integer columns, so that a step needs no Python loop over its rows.

    A sequence keeps one slot, its index into every column, for its whole life. Its cells start at 0.
    """

    prompt_lengths: np.ndarray
    # Tokens after the final ones are drafts and `pending_token`s, until their step's results arrive.
    num_final: np.ndarray
    # Positions in the KV cache. They do not count the tokens that XL memory has dropped.
    num_computed: np.ndarray
    num_dropped: np.ndarray
    # 1 while the sequence waits for the results of its last step.
    blocked: np.ndarray
    ended: np.ndarray
    # The slot of the recurrent state.
    states: np.ndarray
    # 1 if the sequence uses LongRoPE's long-context frequencies.
    long: np.ndarray
    # Where the last image ends, and a later token's rotary position minus its index.
    image_ends: np.ndarray
    position_shifts: np.ndarray
    # The maximum length including a draft, or 0 for no speculation.
    draft_limits: np.ndarray
    # 1 while the sequence is expected to repeat its stored output, and has done so far.
    replaying: np.ndarray
    # `Drafter` state: tokens read, the cursor in its history, and the backoff.
    draft_read: np.ndarray
    draft_cursors: np.ndarray
    draft_backoffs: np.ndarray

    def __init__(self) -> None:
        self.tokens, self.block_tables = RaggedArray(np.int64, _SPARE_TOKENS), RaggedArray(np.int32, _SPARE_BLOCKS)
        # The output of each sequence's sample in an earlier run, if known.
        self.stored_outputs = RaggedArray(np.int64)
        self.sequences: list[Any] = []
        self._free: list[int] = []
        self._removed: list[int] = []
        self._set_columns(np.zeros((len(SequenceTable.__annotations__), 0), np.int64))

    def __len__(self) -> int:
        return len(self.sequences) - len(self._free) - len(self._removed)

    def add(self, group: int, tokens: Any, prompt_length: int, max_length: int, **fields: Any) -> "Sequence":
        """Allocate a slot and return its new `Sequence`, which also gets `fields`."""
        if not self._free:
            count = len(self.sequences)
            self._set_columns(np.pad(self._columns, ((0, 0), (0, count + 1))))
            self.sequences += [None] * (count + 1)
            self._free = list(reversed(range(count, len(self.sequences))))
        slot = self._free.pop()
        self._columns[:, slot] = 0
        self.tokens[slot], self.block_tables[slot], self.stored_outputs[slot] = tokens, (), ()
        self.prompt_lengths[slot], self.num_final[slot] = prompt_length, len(tokens)
        self.sequences[slot] = sequence = Sequence(self, slot, group, prompt_length, max_length, **fields)
        return sequence

    def remove(self, sequence: "Sequence") -> None:
        """End a sequence. Its slot stays reserved until `recycle`, since a step planned ahead may still use it."""
        self.ended[sequence.slot] = 1
        self._removed.append(sequence.slot)

    def recycle(self) -> None:
        for slot in self._removed:
            self.sequences[slot], self.tokens[slot] = None, ()
        self._free += self._removed
        self._removed.clear()

    def settle(self, slots: np.ndarray, counts: np.ndarray, last_tokens: np.ndarray) -> None:
        """Make `counts` more tokens final in each sequence: its accepted drafts, then its `last_tokens` entry."""
        self.num_final[slots] = ends = self.num_final[slots] + counts
        self.tokens.resize(slots, np.maximum(self.tokens.lengths[slots], ends))
        self.tokens.values[self.tokens.starts[slots] + ends - 1] = last_tokens
        self.blocked[slots] = 0

    def truncate(self, slots: np.ndarray) -> None:
        """Drop the tokens that are not final, and the cache entries from the last final token on."""
        self.tokens.lengths[slots] = num_final = self.num_final[slots]
        self.num_computed[slots] = np.minimum(self.num_computed[slots], num_final - 1 - self.num_dropped[slots])

    def _set_columns(self, columns: np.ndarray) -> None:
        self._columns = columns
        vars(self).update(zip(SequenceTable.__annotations__, columns, strict=True))


def _column(name: str) -> Any:
    """A `Sequence` property that reads and writes its cell in the table's column `name`."""

    def read(sequence: "Sequence") -> int:
        return getattr(sequence.table, name).item(sequence.slot)

    def write(sequence: "Sequence", value: int) -> None:
        getattr(sequence.table, name)[sequence.slot] = value

    return property(read, write)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One row of a `SequenceTable`.

    The output processor owns the fields up to `num_consumed`, and the scheduler owns the rest.
    """

    table: SequenceTable
    slot: int
    group: int
    prompt_length: int
    # The most cache positions that the sequence can ever occupy.
    max_length: int
    # The part of `max_length` that is unlikely to be reached. Static batches are sized without it.
    spare_length: int = 0
    # Whether a later request may begin with all of its tokens.
    has_next_turn: bool = False
    # The output processor's state. Schedulers and model runners never look inside.
    work: Any = None
    # The most sequences that this one can fork into.
    branches: int = 1
    # The encoder's input, for an encoder-decoder model.
    source: tuple[int, ...] = ()
    # The embedding of each virtual token among its tokens.
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    images: SequenceImages | None = None
    # Leading positions whose outputs were already used or are not needed. None: only the last output is wanted.
    num_consumed: int | None = None
    # Sequences share cached tokens only with others of the same scope.
    scope: object = None
    parent: "Sequence | None" = None
    # Leading positions that are registered for prefix caching.
    num_indexed: int = 0
    window: Window | None = None
    # A unique scope for keys and values carried into a new XL segment, which the view's tokens do not determine.
    carried: object = None
    # Leading blocks that have left the sliding window.
    num_passed_blocks: int = 0

    num_final, num_computed, num_dropped = _column("num_final"), _column("num_computed"), _column("num_dropped")
    blocked, ended, state, long = _column("blocked"), _column("ended"), _column("states"), _column("long")

    @property
    def length(self) -> int:
        return self.table.tokens.lengths.item(self.slot)

    @property
    def tokens(self) -> np.ndarray:
        return self.table.tokens[self.slot]

    @property
    def block_table(self) -> list[int]:
        """A copy of the block numbers. Assign to this property to change them."""
        return self.table.block_tables[self.slot].tolist()

    @block_table.setter
    def block_table(self, blocks: list[int]) -> None:
        self.table.block_tables[self.slot] = blocks

    @property
    def cache_scope(self) -> object:
        return self.carried or ((self.scope, "long") if self.long else self.scope)

    @property
    def view(self) -> np.ndarray:
        """The tokens by their position in the cache."""
        return self.window.view(self.tokens, self.num_dropped) if self.window else self.tokens

    @property
    def first_output(self) -> int:
        """The first index of `tokens` whose output is still wanted."""
        return self.length - 1 if self.num_consumed is None else self.num_consumed

    def place_images(self, images: SequenceImages | None) -> None:
        self.images = images
        if images:
            self.table.image_ends[self.slot], self.table.position_shifts[self.slot] = images.end, images.shift

    def branch(self, tokens: list[int], work: Any, branches: int = 1) -> "Sequence":
        """Fork a new sequence that continues this one with `tokens`."""
        child = self.table.add(
            self.group, np.concatenate([self.tokens, tokens]), self.prompt_length, self.max_length, work=work,
            branches=branches, source=self.source, embeddings=self.embeddings, num_consumed=self.num_consumed,
            scope=self.scope, window=self.window, carried=self.carried, spare_length=self.spare_length,
            has_next_turn=self.has_next_turn,
        )  # fmt: skip
        child.num_dropped = self.num_dropped
        child.place_images(self.images)
        return child
