"""The order in which waiting sequences start."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

from rowmill.backends.engine.blocks import TOKEN_BYTES, common_length, token_bytes
from rowmill.backends.types.sequence import Sequence


class _Waiting(NamedTuple):
    # The sequence's `token_bytes`.
    key: bytes
    # Older groups first, and within a group the longest generations, which would otherwise end in a near-empty batch.
    urgency: tuple[int, int]
    sequence: Sequence


class WaitingQueue:
    """Keeps rows with a common prefix together, across groups, so that the prefix is still cached when needed."""

    def __init__(self, block_size: int) -> None:
        self._block_size, self._block_bytes = block_size, block_size * TOKEN_BYTES
        self._resuming: deque[Sequence] = deque()
        self._new: deque[_Waiting] = deque()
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
            _Waiting(token_bytes(sequence.tokens), (arrival, sequence.length - sequence.max_length), sequence)
            for sequence in sequences
        ]
        self._new = deque(self._in_starting_order([*self._new, *entries]))

    def resume(self, sequences: list[Sequence]) -> None:
        """Put preempted or forked sequences at the front of the queue."""
        self._resuming.extendleft(reversed(sequences))

    def remove(self, sequence: Sequence) -> None:
        """Remove a sequence that was queued by `resume`."""
        self._resuming.remove(sequence)

    def _in_starting_order(self, entries: list[_Waiting]) -> list[_Waiting]:
        """Walk the prefix tree a block at a time, taking the most urgent branch first."""
        ordered: list[_Waiting] = []
        pending = [sorted(entries, key=lambda entry: entry.key)]
        while pending:
            family = pending.pop()
            if not family or family[0].key == family[-1].key:
                ordered += family
                continue
            start = common_length(family[0].key, family[-1].key) // self._block_size * self._block_bytes
            branches: dict[bytes, list[_Waiting]] = {}
            for entry in family:
                branches.setdefault(entry.key[start : start + self._block_bytes], []).append(entry)
            pending += sorted(branches.values(), key=lambda branch: min(entry.urgency for entry in branch))[::-1]
        return ordered
