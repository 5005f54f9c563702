"""The block table of a paged KV cache: which blocks are free, held, or kept for their prefix.

Blocks form a tree: a block's parent holds the tokens before it. A new sequence walks down the tree, shares each
full block that matches, and copies the one block in which it departs.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from rowmill.backends.types.paging import BLOCK, blocks_for

# Blocks kept only for their prefix may outnumber those ever held at once by this many. More would cost memory, and
# gain little: rows with a common prefix are queued together.
_SPARE_BLOCKS = 256


def common_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


@dataclass(eq=False)
class _Block:
    # Its parent's id, or ("scope", scope) for a first block.
    parent: object
    tokens: list[int] = field(default_factory=list)
    # How many of `tokens` earlier steps computed. The rest are computed in the step being planned.
    ready: int = 0
    holders: int = 1
    children: int = 0


@dataclass(frozen=True)
class Match:
    """The cached start of a sequence: full blocks to share, then `partial` tokens to copy from `source`."""

    shared: list[int]
    source: int | None = None
    partial: int = 0

    @property
    def length(self) -> int:
        return len(self.shared) * BLOCK + self.partial


class BlockTable:
    def __init__(self, capacity: int, counters: Counter[str]) -> None:
        self.capacity = capacity
        self._counters = counters
        self._blocks: dict[int, _Block] = {}
        # (parent, first token) -> blocks. Dicts serve as ordered sets, so that runs repeat exactly.
        self._children: dict[tuple[object, int], dict[int, None]] = {}
        # Held by no sequence, least recently used first. A block always comes before its parent.
        self._kept: OrderedDict[int, None] = OrderedDict()
        # Freed blocks go out again before untouched ones, which cost no memory yet.
        self._freed: list[int] = []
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
        while piece := tokens[len(shared) * BLOCK : (len(shared) + 1) * BLOCK]:
            best, best_length = None, 0
            for candidate in self._children.get((shared[-1] if shared else ("scope", scope), piece[0]), ()):
                block = self._blocks[candidate]
                length = common_length(block.tokens, piece)
                if length == BLOCK:
                    shared.append(candidate)
                    break
                # A copy is made before the step, so it cannot take tokens that the step has yet to compute.
                if min(length, block.ready) > best_length:
                    best, best_length = candidate, min(length, block.ready)
            else:
                return Match(shared, best, best_length)
        return Match(shared)

    def cost_of_holding(self, blocks: list[int]) -> int:
        return sum(block in self._kept for block in blocks)

    def gain_of_releasing(self, blocks: list[int]) -> int:
        return sum(self._blocks[block].holders == 1 for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._blocks[block].holders += 1
            self._kept.pop(block, None)

    def write(self, scope: object, blocks: list[int], tokens: list[int], start: int, stop: int) -> None:
        """Record that positions `start` to `stop` of `tokens` go into `blocks`, which grows as needed."""
        for index in range(start // BLOCK, blocks_for(stop)):
            if index == len(blocks):
                parent = blocks[-1] if blocks else ("scope", scope)
                blocks.append(self._allocate(parent, tokens[index * BLOCK]))
            self._blocks[blocks[index]].tokens = tokens[index * BLOCK : min(stop, (index + 1) * BLOCK)]

    def mark_ready(self, blocks: list[int]) -> None:
        for block in blocks:
            self._blocks[block].ready = len(self._blocks[block].tokens)

    def release(self, blocks: list[int], keep: int) -> None:
        """Let go of a sequence's blocks. The first `keep` stay in the tree until their room is needed."""
        for index, block in reversed(list(enumerate(blocks))):
            self._blocks[block].holders -= 1
            if self._blocks[block].holders == 0:
                self._kept[block] = None
                if index >= keep and not self._blocks[block].children:
                    self._drop(block)

    def clear(self) -> None:
        self._blocks.clear()
        self._children.clear()
        self._kept.clear()
        self._freed.clear()
        self._peak = 0

    def _allocate(self, parent: object, first_token: int) -> int:
        self._peak = max(self._peak, self.held + 1)
        if self._peak > self._reported_peak:
            self._counters["peak_live_blocks"] += self._peak - self._reported_peak
            self._reported_peak = self._peak
        if len(self._blocks) == self.capacity or len(self._kept) > self._peak + _SPARE_BLOCKS:
            self._drop(next(iter(self._kept)))
            self._counters["evicted_blocks"] += 1
        block = self._freed.pop() if self._freed else len(self._blocks)
        self._blocks[block] = _Block(parent)
        self._children.setdefault((parent, first_token), {})[block] = None
        if isinstance(parent, int):
            self._blocks[parent].children += 1
        return block

    def _drop(self, block: int) -> None:
        entry = self._blocks.pop(block)
        siblings = self._children[entry.parent, entry.tokens[0]]
        del siblings[block], self._kept[block]
        if not siblings:
            del self._children[entry.parent, entry.tokens[0]]
        if isinstance(entry.parent, int):
            self._blocks[entry.parent].children -= 1
        self._freed.append(block)
