"""The order in which waiting sequences start."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from rowmill.backends.engine.blocks import TOKEN_BYTES, token_bytes
from rowmill.backends.types.sequence import Sequence


class _Entry(NamedTuple):
    # Its `token_bytes`.
    key: bytes
    # Older groups first. Within one, those that may run longest: started last, they would end in a nearly empty batch.
    urgency: tuple[int, int]
    sequence: Sequence


class WaitingQueue:
    """Rows with a common prefix are neighbours, whatever their group, so that it is still cached when needed."""

    def __init__(self, block_size: int) -> None:
        self._block_bytes = block_size * TOKEN_BYTES
        self._resuming: deque[Sequence] = deque()
        self._new: deque[_Entry] = deque()
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._resuming) + len(self._new)

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._resuming, (entry.sequence for entry in self._new))

    @property
    def first(self) -> Sequence:
        return self._resuming[0] if self._resuming else self._new[0].sequence

    def pop(self) -> Sequence:
        return self._resuming.popleft() if self._resuming else self._new.popleft().sequence

    def add(self, sequences: list[Sequence]) -> None:
        arrival = next(self._arrivals)
        entries = [
            _Entry(token_bytes(each.tokens), (arrival, each.length - each.max_length), each) for each in sequences
        ]
        self._new = deque(self._in_starting_order([*self._new, *entries]))

    def resume(self, sequences: list[Sequence]) -> None:
        """These have begun, and go before all others."""
        self._resuming.extendleft(reversed(sequences))

    def remove(self, sequence: Sequence) -> None:
        """One that has begun."""
        self._resuming.remove(sequence)

    def _in_starting_order(self, entries: list[_Entry]) -> list[_Entry]:
        """Walks the tree of prefixes, a block at a time, and takes the most urgent branch first."""
        found: list[_Entry] = []
        pending = [sorted(entries, key=lambda entry: entry.key)]
        while pending:
            family = pending.pop()
            if not family or family[0].key == family[-1].key:
                found += family
                continue
            start = _common_bytes(family[0].key, family[-1].key) // self._block_bytes * self._block_bytes
            branches: dict[bytes, list[_Entry]] = {}
            for entry in family:
                branches.setdefault(entry.key[start : start + self._block_bytes], []).append(entry)
            pending += sorted(branches.values(), key=lambda branch: min(each.urgency for each in branch))[::-1]
        return found


def _common_bytes(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size))
    return int(differences[0]) if len(differences) else size
