"""The block table of a paged KV cache: which blocks are free, held, or kept for their prefix.

Blocks form a tree: a block's parent holds the tokens before it. A new sequence walks down the tree, shares each
full block that matches, and copies the one block in which it departs.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

import numpy as np

from rowmill.backends.types import sequence as sequences
from rowmill.backends.types.paging import blocks_for, pages_in_turn

TOKEN_BYTES = 8
_TOKENS = attrgetter("tokens")


def token_bytes(tokens: np.ndarray) -> bytes:
    """Tokens as bytes, which sort as the tokens do, and compare many times as fast."""
    return tokens.astype(">i8").tobytes()


def common_length(first: bytes, second: bytes) -> int:
    """How many tokens two results of `token_bytes` begin with alike."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - blocks_for(difference.bit_length(), 8)) // TOKEN_BYTES


@dataclass(eq=False, slots=True)
class _Block:
    number: int
    # Its parent's number, or ("scope", scope) for a first block.
    parent: object
    # Those that other sequences can find in it, as `token_bytes`.
    tokens: bytes = b""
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

    def match(self, scope: object, tokens: np.ndarray) -> Match:
        """The longest cached prefix of `tokens`."""
        shared: list[int] = []
        parent: object = ("scope", scope)
        text, full = token_bytes(tokens), self._size * TOKEN_BYTES
        for start in range(0, len(text), full):
            piece, siblings = text[start : start + full], self._children.get(parent, [])
            at = bisect_left(siblings, piece, key=_TOKENS)
            if len(piece) < full or at == len(siblings) or siblings[at].tokens != piece:
                source, length = _best_to_copy(siblings, at, piece)
                return Match(len(shared) * self._size + length, shared, source)
            shared.append(parent := siblings[at].number)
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
        return blocks_for(tokens, self._size) - len(match.shared) + len(self._kept.keys() & match.shared)

    def take(self, sequence: sequences.Sequence, match: Match) -> list[tuple[int, int]]:
        """Give a sequence without blocks those of `match`. Returns the pages to copy."""
        self.hold(match.shared)
        sequence.blocks = match.shared
        if match.source is None:
            return []
        blocks = self.extend(sequence, match.length)
        # If the source was evicted to make this very block, the tokens are already in place.
        pairs = self.pages(np.array([match.source, blocks[-1]])).tolist()
        return [(source, target) for source, target in pairs if source != target]

    def slide(self, sequence: sequences.Sequence) -> None:
        """Let go of what a sequence's later tokens will not read."""

    def gain_of_releasing(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].holders == 1 for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._blocks[block].holders += 1
            self._kept.pop(block, None)

    def extend(self, sequence: sequences.Sequence, positions: int) -> list[int]:
        """Allocate until the sequence has room for so many positions. Returns its blocks."""
        blocks = sequence.blocks
        if missing := max(0, blocks_for(positions, self._size) - len(blocks)):
            for _ in range(missing):
                blocks.append(self._allocate(blocks[-1] if blocks else ("scope", sequence.cache_scope)))
            sequence.blocks = blocks
        return blocks

    def index(self, blocks: Sequence[int], tokens: np.ndarray, start: int, stop: int, ready: bool) -> None:
        """Let other sequences find positions `start` to `stop` of `tokens` in `blocks`.

        Unless `ready`, the step being planned computes them.
        """
        first, full = start // self._size, self._size * TOKEN_BYTES
        text = token_bytes(tokens[first * self._size : stop])
        for number, at in zip(blocks[first:], range(0, len(text), full), strict=False):
            block = self._blocks[number]
            self._unlink(block)
            block.tokens = text[at : at + full]
            self._insert(self._children.setdefault(block.parent, []), block, key=_TOKENS)
            if ready:
                block.ready = len(block.tokens) // TOKEN_BYTES
            else:
                self._unready.append(block)

    def mark_ready(self) -> None:
        for block in self._unready:
            block.ready = len(block.tokens) // TOKEN_BYTES
        self._unready.clear()

    def release(self, blocks: Sequence[int], keep: int, passed: int = 0) -> None:
        """Let go of a sequence's blocks. The first `keep` stay in the tree until their room is needed."""
        for index in reversed(range(len(blocks))):
            block = self._blocks[blocks[index]]
            block.holders -= 1
            if not block.holders:
                self._kept[block.number] = next(self._clock)
                if index >= keep and not block.children:
                    self._drop(block.number)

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


def _best_to_copy(siblings: list[_Block], at: int, piece: bytes) -> tuple[int | None, int]:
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
