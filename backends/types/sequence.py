"""The state of an engine's sequences: arrays by slot for what a decoding step touches, and an object for the rest."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rowmill.backends.types.images import PlacedImages
from rowmill.backends.types.paging import Integers
from rowmill.backends.types.ragged import Ragged
from rowmill.backends.types.window import Window

# Most sequences add fewer tokens or blocks than these, and then never move within their array.
_SPARE_TOKENS, _SPARE_BLOCKS = 256, 16


def pending_token(output: Integers) -> Integers:
    """Holds the place of the token that is being drawn from that output of the last step."""
    return -1 - output


class SequenceTable:
    """Each sequence has a slot from its start to its end. A step reads and writes whole columns, whatever its rows.

    Every column is an array of integers by slot, in which a new sequence has 0.
    """

    prompt_lengths: np.ndarray
    # How many tokens are final. After them come drafts and `pending_token`s, until their step's results are back.
    settled: np.ndarray
    # How many positions the cache holds. Positions leave out the `dropped` tokens of XL memory.
    computed: np.ndarray
    dropped: np.ndarray
    # 1: it cannot go on until the results of its last step are back.
    blocked: np.ndarray
    ended: np.ndarray
    # The slot of its recurrent state.
    states: np.ndarray
    # 1: it takes LongRoPE's frequencies for long rows.
    long: np.ndarray
    # Where its last image ends, and how far the rotary position of a later token is from its index.
    image_ends: np.ndarray
    position_shifts: np.ndarray
    # The most tokens that it may have with a draft. 0: it takes no drafts.
    draft_limits: np.ndarray
    # 1: its stored output is expected to be drawn again, and has been so far.
    replaying: np.ndarray
    # The drafter's: how many tokens it has read, where in its text it expects the next, and its backoff.
    draft_read: np.ndarray
    draft_cursors: np.ndarray
    draft_backoffs: np.ndarray

    def __init__(self) -> None:
        self.tokens, self.blocks = Ragged(np.int64, _SPARE_TOKENS), Ragged(np.int32, _SPARE_BLOCKS)
        # What each sequence's sample was in an earlier run, if that is known.
        self.stored_outputs = Ragged(np.int64)
        self.sequences: list[Any] = []
        self._free: list[int] = []
        self._removed: list[int] = []
        self._set_columns(np.zeros((len(SequenceTable.__annotations__), 0), np.int64))

    def __len__(self) -> int:
        return len(self.sequences) - len(self._free) - len(self._removed)

    def add(self, group: int, tokens: Any, prompt_length: int, max_length: int, **fields: Any) -> "Sequence":
        """A new sequence, with those other `fields`."""
        if not self._free:
            count = len(self.sequences)
            self._set_columns(np.pad(self._columns, ((0, 0), (0, count + 1))))
            self.sequences += [None] * (count + 1)
            self._free = list(reversed(range(count, len(self.sequences))))
        slot = self._free.pop()
        self._columns[:, slot] = 0
        self.tokens[slot], self.blocks[slot], self.stored_outputs[slot] = tokens, (), ()
        self.prompt_lengths[slot], self.settled[slot] = prompt_length, len(tokens)
        self.sequences[slot] = sequence = Sequence(self, slot, group, prompt_length, max_length, **fields)
        return sequence

    def remove(self, sequence: "Sequence") -> None:
        """End a sequence. A step that was planned ahead may still name its slot, so that is kept until `recycle`."""
        self.ended[sequence.slot] = 1
        self._removed.append(sequence.slot)

    def recycle(self) -> None:
        for slot in self._removed:
            self.sequences[slot], self.tokens[slot] = None, ()
        self._free += self._removed
        self._removed.clear()

    def settle(self, slots: np.ndarray, counts: np.ndarray, last_tokens: np.ndarray) -> None:
        """Make so many more tokens of each final: the drafts that were accepted, and then the token that was drawn."""
        self.settled[slots] = ends = self.settled[slots] + counts
        self.tokens.resize(slots, np.maximum(self.tokens.lengths[slots], ends))
        self.tokens.values[self.tokens.starts[slots] + ends - 1] = last_tokens
        self.blocked[slots] = 0

    def truncate(self, slots: np.ndarray) -> None:
        """Drop the tokens that are not final, and what the cache holds from the last final token on."""
        self.tokens.lengths[slots] = settled = self.settled[slots]
        self.computed[slots] = np.minimum(self.computed[slots], settled - 1 - self.dropped[slots])

    def _set_columns(self, columns: np.ndarray) -> None:
        self._columns = columns
        vars(self).update(zip(SequenceTable.__annotations__, columns, strict=True))


def _column(name: str) -> Any:
    """An attribute of a sequence that stands for its cell in that column of its table."""

    def read(sequence: "Sequence") -> int:
        return getattr(sequence.table, name).item(sequence.slot)

    def write(sequence: "Sequence", value: int) -> None:
        getattr(sequence.table, name)[sequence.slot] = value

    return property(read, write)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One row of a `SequenceTable`. The head owns the fields up to `consumed`, and the scheduler those after it."""

    table: SequenceTable
    slot: int
    group: int
    prompt_length: int
    # The most positions that it can ever occupy in a cache.
    max_length: int
    # Those of `max_length` that it is unlikely to reach. A static batch is sized without them.
    spare_length: int = 0
    # What the head does with its outputs. Schedulers and steppers never look inside.
    work: Any = None
    # The most sequences that it can become.
    branches: int = 1
    # What an encoder-decoder model's encoder reads.
    source: tuple[int, ...] = ()
    # The embedding of each virtual token among its tokens.
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    images: PlacedImages | None = None
    # How many positions' outputs are used up, or not needed. None: only the last is wanted.
    consumed: int | None = None
    # Sequences share cached tokens only with others of the same scope.
    scope: object = None
    parent: "Sequence | None" = None
    # How many of its positions other sequences can find in the block table.
    indexed: int = 0
    window: Window | None = None
    # Stands for keys and values that were carried into a new segment: the view's tokens no longer decide them.
    carried: object = None
    # How many of its first blocks have left its sliding layers' window.
    passed: int = 0

    settled, computed, dropped = _column("settled"), _column("computed"), _column("dropped")
    blocked, ended, state, long = _column("blocked"), _column("ended"), _column("states"), _column("long")

    @property
    def length(self) -> int:
        return self.table.tokens.lengths.item(self.slot)

    @property
    def tokens(self) -> np.ndarray:
        return self.table.tokens[self.slot]

    @property
    def blocks(self) -> list[int]:
        """A copy. To change the blocks, assign them."""
        return self.table.blocks[self.slot].tolist()

    @blocks.setter
    def blocks(self, blocks: list[int]) -> None:
        self.table.blocks[self.slot] = blocks

    @property
    def cache_scope(self) -> object:
        return self.carried or ((self.scope, "long") if self.long else self.scope)

    @property
    def view(self) -> np.ndarray:
        """The tokens by their position in the cache."""
        return self.window.view(self.tokens, self.dropped) if self.window else self.tokens

    @property
    def first_output(self) -> int:
        """The first index of `tokens` whose output is still wanted."""
        return self.length - 1 if self.consumed is None else self.consumed

    def place_images(self, images: PlacedImages | None) -> None:
        self.images = images
        if images:
            self.table.image_ends[self.slot], self.table.position_shifts[self.slot] = images.end, images.shift

    def branch(self, tokens: list[int], work: Any, branches: int = 1) -> "Sequence":
        """A new sequence that goes on from this one with `tokens`."""
        child = self.table.add(
            self.group, np.concatenate([self.tokens, tokens]), self.prompt_length, self.max_length, work=work,
            branches=branches, source=self.source, embeddings=self.embeddings, consumed=self.consumed,
            scope=self.scope, window=self.window, carried=self.carried, spare_length=self.spare_length,
        )  # fmt: skip
        child.dropped = self.dropped
        child.place_images(self.images)
        return child
