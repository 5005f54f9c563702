"""The block table of a model with sliding layers: their pages of a block are let go once it has left the window.

Pages of all groups have one size and come from one pool, so what long rows save is there for other rows. Capacity
still counts whole blocks.
"""

from bisect import insort_left
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowmill.backends.engine.blocks import BlockTable, Match
from rowmill.backends.types import sequence as sequences
from rowmill.backends.types.paging import blocks_for


@dataclass(frozen=True)
class Sliding:
    window: int
    # The last so many groups are those of sliding layers.
    groups: int


class SlidingTable(BlockTable):
    """A block's pages for the sliding layers are its window."""

    # A prefix is computed again when its windows are gone, and that twin must be found first.
    _insert = staticmethod(insort_left)

    def __init__(
        self, capacity: int, block_size: int, spare: int | None, counters: Counter[str], groups: int, sliding: Sliding,
        step_tokens: int,
    ) -> None:  # fmt: skip
        super().__init__(capacity, block_size, spare, counters, groups)
        self._window, self._sliding, self._whole = sliding.window, sliding.groups, groups - sliding.groups
        # The most windows that a sequence holds: those that a step's tokens see, and are in.
        self._max_windows = blocks_for(sliding.window, block_size) + blocks_for(step_tokens, block_size) + 2
        self._pages = np.zeros((groups, 64), np.int32)
        # By block, for those that have a window: how many sequences hold it.
        self._windows: dict[int, int] = {}
        self._kept_windows: OrderedDict[int, int] = OrderedDict()
        self._free_pages: list[int] = []
        self._touched_pages = self._peak_pages = 0

    @property
    def available(self) -> int:
        return (self.capacity * self._groups - self._held_pages) // self._groups

    def match(self, scope: object, tokens: np.ndarray) -> Match:
        """The longest cached prefix whose next token finds all the windows that it reads."""
        found, run, longest = super().match(scope, tokens), 0, 0
        for count, block in enumerate(found.shared, 1):
            run = run + 1 if block in self._windows else 0
            if count - run <= self._first_seen(count * self._size):
                longest = count
        if found.source in self._windows and len(found.shared) - run <= self._first_seen(found.length):
            return found
        return Match(longest * self._size, found.shared[:longest])

    def pages(self, blocks: np.ndarray) -> np.ndarray:
        """A window that is gone shows as the pages that it had."""
        return self._pages[:, blocks]

    def needed_alone(self, tokens: int) -> int:
        blocks = blocks_for(tokens, self._size)
        return self._in_blocks(blocks, blocks) + 1

    def cost_of(self, match: Match, tokens: int) -> int:
        new, seen = blocks_for(tokens, self._size) - len(match.shared), match.shared[self._first_seen(match.length) :]
        windows = new + sum(block in self._kept_windows for block in seen)
        return self._in_blocks(super().cost_of(match, tokens), windows) + (match.source is not None)

    def take(self, sequence: sequences.Sequence, match: Match) -> list[tuple[int, int]]:
        sequence.passed = self._first_seen(match.length)
        # The source is held meanwhile, or its pages might become the new block's in another order.
        source = [] if match.source is None else [match.source]
        self.hold(source)
        for block in match.shared[sequence.passed :] + source:
            self._windows[block] += 1
            self._kept_windows.pop(block, None)
        copies = super().take(sequence, match)
        self.release(source, keep=1)
        return copies

    def slide(self, sequence: sequences.Sequence) -> None:
        # A draft that fails takes the sequence back to its last final token.
        first = self._first_seen(min(sequence.computed, sequence.settled))
        self._release_windows(sequence.blocks[sequence.passed : first])
        sequence.passed = first

    def release(self, blocks: Sequence[int], keep: int, passed: int = 0) -> None:
        self._release_windows(blocks[passed:][::-1])
        super().release(blocks, keep)

    def clear(self) -> None:
        super().clear()
        for each in (self._windows, self._kept_windows, self._free_pages):
            each.clear()
        self._touched_pages = self._peak_pages = 0

    @property
    def _held_pages(self) -> int:
        return self.held * self._whole + (len(self._windows) - len(self._kept_windows)) * self._sliding

    def _first_seen(self, position: int) -> int:
        return max(0, position - self._window + 1) // self._size

    def _in_blocks(self, blocks: int, windows: int) -> int:
        return -(-(blocks * self._whole + min(windows, self._max_windows) * self._sliding) // self._groups)

    def _release_windows(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._windows[block] -= 1
            if not self._windows[block]:
                self._kept_windows[block] = next(self._clock)

    def _allocate(self, parent: object) -> int:
        number = super()._allocate(parent)
        if number == self._pages.shape[1]:
            self._pages = np.tile(self._pages, 2)
        for group in range(self._groups):
            self._pages[group, number] = self._free_pages.pop() if self._free_pages else self._touched_pages
            self._touched_pages = max(self._touched_pages, int(self._pages[group, number]) + 1)
        self._windows[number] = 1
        return number

    def _make_room(self) -> None:
        self._peak_pages = max(self._peak_pages, self._held_pages + self._groups)
        most = self.capacity * self._groups
        if self._spare is not None:
            most = min(most, 2 * self._peak_pages + self._spare * self._groups)
        while self._touched_pages - len(self._free_pages) + self._groups > most:
            window, block = (next(iter(kept.items()), (0, np.inf)) for kept in (self._kept_windows, self._kept))
            if window[1] < block[1]:
                self._drop_window(window[0])
            else:
                self._drop(block[0])
            self._counters["evicted_blocks"] += 1

    def _drop(self, number: int) -> None:
        if number in self._windows:
            self._drop_window(number)
        self._free_pages += self._pages[: self._whole, number].tolist()
        super()._drop(number)

    def _drop_window(self, number: int) -> None:
        del self._windows[number], self._kept_windows[number]
        self._free_pages += self._pages[self._whole :, number].tolist()
