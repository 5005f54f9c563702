"""Manages the blocks of a paged KV cache: which are free, in use, or cached for their prefix.

Blocks form a tree, in which a block's parent holds the tokens before it. A new sequence walks down the tree, shares
every full block that matches, and copies the one block in which it diverges.
"""

from bisect import bisect_left, insort, insort_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

import numpy as np

from rowmill.backends.types.sequence import Sequence, blocks_for, pages_in_turn

TOKEN_BYTES = 8
_TOKENS = attrgetter("tokens")


def token_bytes(tokens: np.ndarray) -> bytes:
    """Encode tokens as bytes that sort in the same order, and compare much faster."""
    return tokens.astype(">i8").tobytes()


def common_length(first: bytes, second: bytes) -> int:
    """The length, in tokens, of the common prefix of two `token_bytes` results."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - blocks_for(difference.bit_length(), 8)) // TOKEN_BYTES


@dataclass(eq=False, slots=True)
class _Block:
    number: int
    # The parent block's number, or ("scope", scope) for a first block.
    parent: object
    # The tokens registered for prefix matching, as `token_bytes`.
    tokens: bytes = b""
    # How many of `tokens` earlier steps computed. The rest are computed in the step being planned.
    num_ready: int = 0
    ref_count: int = 1
    num_children: int = 0


@dataclass(frozen=True)
class PrefixMatch:
    """A cached prefix of `length` tokens: the full blocks to share, and a `source` block to copy the rest from."""

    length: int
    shared: list[int]
    source: int | None = None


class BlockManager:
    """Allocates blocks, counts their references, and caches released ones for prefix sharing."""

    _insert: Callable[..., None] = staticmethod(insort)

    def __init__(
        self, capacity: int, block_size: int, spare: int | None, counters: Counter[str], groups: int = 1
    ) -> None:
        """Cached, unreferenced blocks may outnumber the peak of blocks in use by `spare`. None is no limit."""
        self.capacity, self._block_size, self._spare = capacity, block_size, spare
        self._counters, self._num_groups, self._clock = counters, groups, count()
        self._blocks: dict[int, _Block] = {}
        # Each parent's children, sorted by their tokens, so that bisection finds the best match among thousands.
        self._children: dict[object, list[_Block]] = {}
        # Unreferenced blocks and their release times, oldest first. A block always comes before its parent.
        self._cached: OrderedDict[int, int] = OrderedDict()
        # Freed blocks are reused before untouched ones, which take no memory yet.
        self._freed: list[int] = []
        self._unready: list[_Block] = []
        self._peak = self._reported_peak = 0

    @property
    def held(self) -> int:
        return len(self._blocks) - len(self._cached)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def match(self, scope: object, tokens: np.ndarray) -> PrefixMatch:
        """The longest cached prefix of `tokens`."""
        shared: list[int] = []
        parent: object = ("scope", scope)
        text, full = token_bytes(tokens), self._block_size * TOKEN_BYTES
        for start in range(0, len(text), full):
            piece, siblings = text[start : start + full], self._children.get(parent, [])
            at = bisect_left(siblings, piece, key=_TOKENS)
            if len(piece) < full or at == len(siblings) or siblings[at].tokens != piece:
                source, length = _best_to_copy(siblings, at, piece)
                return PrefixMatch(len(shared) * self._block_size + length, shared, source)
            shared.append(parent := siblings[at].number)
        return PrefixMatch(len(shared) * self._block_size, shared)

    def is_being_computed(self, match: PrefixMatch) -> bool:
        return bool(match.shared) and self._blocks[match.shared[-1]].num_ready < self._block_size

    def pages(self, blocks: np.ndarray) -> np.ndarray:
        return pages_in_turn(self._num_groups, blocks)

    def needed_alone(self, num_tokens: int) -> int:
        """The capacity that a sequence of `num_tokens` needs when it runs alone."""
        return blocks_for(num_tokens, self._block_size)

    def cost_of(self, match: PrefixMatch, num_tokens: int) -> int:
        """How many available blocks a sequence of `num_tokens` takes if it starts from `match`."""
        return blocks_for(num_tokens, self._block_size) - len(match.shared) + len(self._cached.keys() & match.shared)

    def take(self, sequence: Sequence, match: PrefixMatch) -> list[tuple[int, int]]:
        """Give the blocks of `match` to a sequence that has none. Returns the (source, target) pages to copy."""
        self.hold(match.shared)
        sequence.block_table = match.shared
        if match.source is None:
            return []
        blocks = self.extend(sequence, match.length)
        # If the source was evicted to make this very block, the tokens are already in place.
        pairs = self.pages(np.array([match.source, blocks[-1]])).tolist()
        return [(source, target) for source, target in pairs if source != target]

    def slide(self, sequence: Sequence) -> None:
        """Release the pages that have left the sequence's sliding window, if the model has one."""

    def gain_of_releasing(self, blocks: Iterable[int]) -> int:
        return sum(self._blocks[block].ref_count == 1 for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._blocks[block].ref_count += 1
            self._cached.pop(block, None)

    def extend(self, sequence: Sequence, num_positions: int) -> list[int]:
        """Allocate blocks until the sequence has room for `num_positions`. Returns its block table."""
        blocks = sequence.block_table
        if missing := max(0, blocks_for(num_positions, self._block_size) - len(blocks)):
            for _ in range(missing):
                blocks.append(self._allocate(blocks[-1] if blocks else ("scope", sequence.cache_scope)))
            sequence.block_table = blocks
        return blocks

    def index(self, blocks: list[int], tokens: np.ndarray, start: int, stop: int, ready: bool) -> None:
        """Register positions `start` to `stop` of `tokens`, held in `blocks`, for prefix matching.

        `ready` is False if the step being planned has yet to compute them.
        """
        first, full = start // self._block_size, self._block_size * TOKEN_BYTES
        text = token_bytes(tokens[first * self._block_size : stop])
        for number, at in zip(blocks[first:], range(0, len(text), full), strict=False):
            block = self._blocks[number]
            self._unlink(block)
            block.tokens = text[at : at + full]
            self._insert(self._children.setdefault(block.parent, []), block, key=_TOKENS)
            if ready:
                block.num_ready = len(block.tokens) // TOKEN_BYTES
            else:
                self._unready.append(block)

    def mark_ready(self) -> None:
        for block in self._unready:
            block.num_ready = len(block.tokens) // TOKEN_BYTES
        self._unready.clear()

    def release(self, blocks: list[int], keep: int, num_passed_blocks: int = 0) -> None:
        """Release a sequence's blocks. The first `keep` stay cached until their space is needed."""
        for index in reversed(range(len(blocks))):
            block = self._blocks[blocks[index]]
            block.ref_count -= 1
            if not block.ref_count:
                self._cached[block.number] = next(self._clock)
                if index >= keep and not block.num_children:
                    self._drop(block.number)

    def clear(self) -> None:
        for collection in (self._blocks, self._children, self._cached, self._freed, self._unready):
            collection.clear()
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
            self._blocks[parent].num_children += 1
        return number

    def _make_room(self) -> None:
        too_many_cached = self._spare is not None and len(self._cached) > self._peak + self._spare
        if len(self._blocks) == self.capacity or too_many_cached:
            self._drop(next(iter(self._cached)))
            self._counters["evicted_blocks"] += 1

    def _drop(self, number: int) -> None:
        block = self._blocks.pop(number)
        self._unlink(block)
        del self._cached[number]
        if isinstance(block.parent, int):
            self._blocks[block.parent].num_children -= 1
        self._freed.append(number)

    def _unlink(self, block: _Block) -> None:
        if block.tokens:
            siblings = self._children[block.parent]
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_TOKENS))]
            if not siblings:
                del self._children[block.parent]


def _best_to_copy(siblings: list[_Block], at: int, piece: bytes) -> tuple[int | None, int]:
    """The sibling that shares the longest computed prefix with `piece`, and that length.

    `at` is where `piece` sorts among the siblings, so the common prefix shrinks with the distance from it.
    """
    best, best_length = None, 0
    for side in (range(at, len(siblings)), range(at - 1, -1, -1)):
        for block in map(siblings.__getitem__, side):
            if block.num_ready <= best_length:
                continue  # A copy is made before the step, so it cannot take tokens that the step has yet to compute.
            if (length := common_length(block.tokens, piece)) <= best_length:
                break
            best, best_length = block.number, min(length, block.num_ready)
    return best, best_length


@dataclass(frozen=True)
class SlidingWindow:
    """A model's sliding-window attention."""

    window: int
    # How many layer groups slide. They come last.
    groups: int


class SlidingBlockManager(BlockManager):
    """A block manager that frees a block's pages for sliding layers (its "window") once they are out of sight.

    All groups take equal pages from one pool, so what long rows save is available to other rows. Capacity still counts
    full blocks.
    """

    # A prefix whose windows were evicted is computed again, and the new copy must be found first.
    _insert = staticmethod(insort_left)

    def __init__(
        self, capacity: int, block_size: int, spare: int | None, counters: Counter[str], groups: int,
        sliding: SlidingWindow, step_tokens: int,
    ) -> None:  # fmt: skip
        super().__init__(capacity, block_size, spare, counters, groups)
        self._window, self._num_sliding_groups, self._num_full_groups = (
            sliding.window,
            sliding.groups,
            groups - sliding.groups,
        )
        # The most windows that one sequence holds: those that a step's tokens attend to or write.
        self._max_windows = blocks_for(sliding.window, block_size) + blocks_for(step_tokens, block_size) + 2
        self._pages = np.zeros((groups, 64), np.int32)
        # The reference count of each block that still has its window.
        self._windows: dict[int, int] = {}
        self._cached_windows: OrderedDict[int, int] = OrderedDict()
        self._free_pages: list[int] = []
        self._touched_pages = self._peak_pages = 0

    @property
    def available(self) -> int:
        return (self.capacity * self._num_groups - self._held_pages) // self._num_groups

    def match(self, scope: object, tokens: np.ndarray) -> PrefixMatch:
        """The longest cached prefix that still has every window that its next token attends to."""
        match, run, longest = super().match(scope, tokens), 0, 0
        for num_blocks, block in enumerate(match.shared, 1):
            run = run + 1 if block in self._windows else 0
            if num_blocks - run <= self._first_visible_block(num_blocks * self._block_size):
                longest = num_blocks
        if match.source in self._windows and len(match.shared) - run <= self._first_visible_block(match.length):
            return match
        return PrefixMatch(longest * self._block_size, match.shared[:longest])

    def pages(self, blocks: np.ndarray) -> np.ndarray:
        """An evicted window keeps its old page numbers, which no kernel reads."""
        return self._pages[:, blocks]

    def needed_alone(self, num_tokens: int) -> int:
        blocks = blocks_for(num_tokens, self._block_size)
        return self._in_blocks(blocks, blocks) + 1

    def cost_of(self, match: PrefixMatch, num_tokens: int) -> int:
        new, seen = (
            blocks_for(num_tokens, self._block_size) - len(match.shared),
            match.shared[self._first_visible_block(match.length) :],
        )
        windows = new + sum(block in self._cached_windows for block in seen)
        return self._in_blocks(super().cost_of(match, num_tokens), windows) + (match.source is not None)

    def take(self, sequence: Sequence, match: PrefixMatch) -> list[tuple[int, int]]:
        sequence.num_passed_blocks = self._first_visible_block(match.length)
        # Hold the source meanwhile, or its pages might be reused for the new block in another order.
        source = [] if match.source is None else [match.source]
        self.hold(source)
        for block in match.shared[sequence.num_passed_blocks :] + source:
            self._windows[block] += 1
            self._cached_windows.pop(block, None)
        copies = super().take(sequence, match)
        self.release(source, keep=1)
        return copies

    def slide(self, sequence: Sequence) -> None:
        # A rejected draft rolls the sequence back to its last final token.
        first = self._first_visible_block(min(sequence.num_computed, sequence.num_final))
        self._release_windows(sequence.block_table[sequence.num_passed_blocks : first])
        sequence.num_passed_blocks = first

    def release(self, blocks: list[int], keep: int, num_passed_blocks: int = 0) -> None:
        self._release_windows(blocks[num_passed_blocks:][::-1])
        super().release(blocks, keep)

    def clear(self) -> None:
        super().clear()
        for collection in (self._windows, self._cached_windows, self._free_pages):
            collection.clear()
        self._touched_pages = self._peak_pages = 0

    @property
    def _held_pages(self) -> int:
        return (
            self.held * self._num_full_groups
            + (len(self._windows) - len(self._cached_windows)) * self._num_sliding_groups
        )

    def _first_visible_block(self, position: int) -> int:
        return max(0, position - self._window + 1) // self._block_size

    def _in_blocks(self, blocks: int, windows: int) -> int:
        return -(
            -(blocks * self._num_full_groups + min(windows, self._max_windows) * self._num_sliding_groups)
            // self._num_groups
        )

    def _release_windows(self, blocks: list[int]) -> None:
        for block in blocks:
            self._windows[block] -= 1
            if not self._windows[block]:
                self._cached_windows[block] = next(self._clock)

    def _allocate(self, parent: object) -> int:
        number = super()._allocate(parent)
        if number == self._pages.shape[1]:
            self._pages = np.tile(self._pages, 2)
        for group in range(self._num_groups):
            self._pages[group, number] = self._free_pages.pop() if self._free_pages else self._touched_pages
            self._touched_pages = max(self._touched_pages, int(self._pages[group, number]) + 1)
        self._windows[number] = 1
        return number

    def _make_room(self) -> None:
        self._peak_pages = max(self._peak_pages, self._held_pages + self._num_groups)
        max_pages = self.capacity * self._num_groups
        if self._spare is not None:
            max_pages = min(max_pages, 2 * self._peak_pages + self._spare * self._num_groups)
        while self._touched_pages - len(self._free_pages) + self._num_groups > max_pages:
            window, block = (next(iter(kept.items()), (0, np.inf)) for kept in (self._cached_windows, self._cached))
            if window[1] < block[1]:
                self._drop_window(window[0])
            else:
                self._drop(block[0])
            self._counters["evicted_blocks"] += 1

    def _drop(self, number: int) -> None:
        if number in self._windows:
            self._drop_window(number)
        self._free_pages += self._pages[: self._num_full_groups, number].tolist()
        super()._drop(number)

    def _drop_window(self, number: int) -> None:
        del self._windows[number], self._cached_windows[number]
        self._free_pages += self._pages[self._num_full_groups :, number].tolist()
