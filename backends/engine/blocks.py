"""The block table of a paged KV cache: which blocks are free, held, or kept for their prefix.

Blocks form a tree: a block's parent holds the tokens before it. A new sequence walks down the tree, shares each
full block that matches, and copies the one block in which it departs.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

import numpy as np

from rowmill.backends.types import sequence as sequences
from rowmill.backends.types.paging import blocks_for, pages_in_turn

_TOKENS = attrgetter("tokens")


def common_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


@dataclass(eq=False, slots=True)
class _Block:
    number: int
    # Its parent's number, or ("scope", scope) for a first block.
    parent: object
    # Those that other sequences can find in it.
    tokens: list[int] = field(default_factory=list)
    # How many of `tokens` earlier steps computed. The rest are computed in the step being planned.
    ready: int = 0
    holders: int = 1
    children: int = 0


@dataclass(frozen=True)
class Match:
    """The first `length` tokens of a sequence are cached: in full blocks to share, and the rest in `source`."""

    length: int
    shared: list[int]
    source: int | None = None


class BlockTable:
    _insert: Callable[..., None] = staticmethod(insort)

    def __init__(
        self, capacity: int, block_size: int, spare: int | None, counters: Counter[str], groups: int = 1
    ) -> None:
        """Blocks that are kept only for their prefix may outnumber those ever held at once by `spare`."""
        self.capacity, self._size, self._spare = capacity, block_size, spare
        self._counters, self._groups, self._clock = counters, groups, count()
        self._blocks: dict[int, _Block] = {}
        # By parent, sorted by their tokens, so that the best match among thousands is found by bisection.
        self._children: dict[object, list[_Block]] = {}
        # Held by no sequence, with the time since when, oldest first. A block always comes before its parent.
        self._kept: OrderedDict[int, int] = OrderedDict()
        # Freed blocks go out again before untouched ones, which cost no memory yet.
        self._freed: list[int] = []
        self._unready: list[_Block] = []
        self._peak = self._reported_peak = 0

    @property
    def held(self) -> int:
        return len(self._blocks) - len(self._kept)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def match(self, scope: object, tokens: list[int]) -> Match:
        """The longest cached prefix of `tokens`."""
        shared: list[int] = []
        while piece := tokens[len(shared) * self._size : (len(shared) + 1) * self._size]:
            siblings = self._children.get(shared[-1] if shared else ("scope", scope), [])
            at = bisect_left(siblings, piece, key=_TOKENS)
            if len(piece) < self._size or at == len(siblings) or siblings[at].tokens != piece:
                source, length = _best_to_copy(siblings, at, piece)
                return Match(len(shared) * self._size + length, shared, source)
            shared.append(siblings[at].number)
        return Match(len(shared) * self._size, shared)

    def is_being_computed(self, match: Match) -> bool:
        return bool(match.shared) and self._blocks[match.shared[-1]].ready < self._size

    def pages(self, blocks: np.ndarray) -> np.ndarray:
        return pages_in_turn(self._groups, blocks)

    def needed_alone(self, tokens: int) -> int:
        """The capacity in which a sequence of that length can run."""
        return blocks_for(tokens, self._size)

    def cost_of(self, match: Match, tokens: int) -> int:
        """How much of what is available a sequence of that length takes, if it starts from `match`."""
        return blocks_for(tokens, self._size) - len(match.shared) + sum(block in self._kept for block in match.shared)

    def take(self, sequence: sequences.Sequence, match: Match) -> list[tuple[int, int]]:
        """Give a sequence without blocks those of `match`. Returns the pages to copy."""
        self.hold(match.shared)
        sequence.blocks.extend(match.shared)
        if match.source is None:
            return []
        self.extend(sequence.cache_scope, sequence.blocks, match.length)
        # If the source was evicted to make this very block, the tokens are already in place.
        pairs = self.pages(np.array([match.source, sequence.blocks[-1]])).tolist()
        return [(source, target) for source, target in pairs if source != target]

    def slide(self, sequence: sequences.Sequence) -> None:
        """Let go of what a sequence's later tokens will not read."""

    def gain_of_releasing(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].holders == 1 for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._blocks[block].holders += 1
            self._kept.pop(block, None)

    def extend(self, scope: object, blocks: MutableSequence[int], positions: int) -> None:
        """Allocate until `blocks` has room for so many positions."""
        while len(blocks) * self._size < positions:
            blocks.append(self._allocate(blocks[-1] if blocks else ("scope", scope)))

    def index(self, blocks: Sequence[int], tokens: list[int], start: int, stop: int, ready: bool) -> None:
        """Let other sequences find positions `start` to `stop` of `tokens` in `blocks`.

        Unless `ready`, the step being planned computes them.
        """
        for at in range(start // self._size, blocks_for(stop, self._size)):
            block = self._blocks[blocks[at]]
            self._unlink(block)
            block.tokens = tokens[at * self._size : min(stop, (at + 1) * self._size)]
            self._insert(self._children.setdefault(block.parent, []), block, key=_TOKENS)
            if ready:
                block.ready = len(block.tokens)
            else:
                self._unready.append(block)

    def mark_ready(self) -> None:
        for block in self._unready:
            block.ready = len(block.tokens)
        self._unready.clear()

    def release(self, blocks: Sequence[int], keep: int, passed: int = 0) -> None:
        """Let go of a sequence's blocks. The first `keep` stay in the tree until their room is needed."""
        for index, block in reversed(list(enumerate(blocks))):
            self._blocks[block].holders -= 1
            if self._blocks[block].holders == 0:
                self._kept[block] = next(self._clock)
                if index >= keep and not self._blocks[block].children:
                    self._drop(block)

    def clear(self) -> None:
        for each in (self._blocks, self._children, self._kept, self._freed, self._unready):
            each.clear()
        self._peak = 0

    def _allocate(self, parent: object) -> int:
        self._peak = max(self._peak, self.held + 1)
        if self._peak > self._reported_peak:
            self._counters["peak_live_blocks"] += self._peak - self._reported_peak
            self._reported_peak = self._peak
        self._make_room()
        number = self._freed.pop() if self._freed else len(self._blocks)
        self._blocks[number] = _Block(number, parent)
        if isinstance(parent, int):
            self._blocks[parent].children += 1
        return number

    def _make_room(self) -> None:
        too_many_kept = self._spare is not None and len(self._kept) > self._peak + self._spare
        if len(self._blocks) == self.capacity or too_many_kept:
            self._drop(next(iter(self._kept)))
            self._counters["evicted_blocks"] += 1

    def _drop(self, number: int) -> None:
        block = self._blocks.pop(number)
        self._unlink(block)
        del self._kept[number]
        if isinstance(block.parent, int):
            self._blocks[block.parent].children -= 1
        self._freed.append(number)

    def _unlink(self, block: _Block) -> None:
        if block.tokens:
            siblings = self._children[block.parent]
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_TOKENS))]
            if not siblings:
                del self._children[block.parent]


def _best_to_copy(siblings: list[_Block], at: int, piece: list[int]) -> tuple[int | None, int]:
    """The block with the most of `piece`, and how much. The further from `at`, the less each has in common with it."""
    best, best_length = None, 0
    for side in (range(at, len(siblings)), range(at - 1, -1, -1)):
        for block in map(siblings.__getitem__, side):
            if block.ready <= best_length:
                continue  # A copy is made before the step, so it cannot take tokens that the step has yet to compute.
            if (length := common_length(block.tokens, piece)) <= best_length:
                break
            best, best_length = block.number, min(length, block.ready)
    return best, best_length
