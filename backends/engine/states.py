"""Manages the state slots of a recurrent model: one for each running sequence, and snapshots in the rest.

A state summarises all tokens before it, so a prefix can be reused only where a snapshot ends. A span may read one slot
and write another, so taking a snapshot and resuming from it need no copy.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from rowmill.backends.engine.blocks import common_length, token_bytes
from rowmill.backends.types.sequence import Sequence

# A snapshot costs a step and a slot, so it must save at least this many tokens.
_MIN_GAIN = 16
# How many waiting sequences are compared with a starting one, to find where they diverge from it.
_NEIGHBOURS = 32


class _Prefix(NamedTuple):
    length: int
    scope: object
    digest: bytes


def _prefixes(sequence: Sequence, lengths: Iterable[int]) -> Iterator[_Prefix]:
    """The sequence's prefixes of the ascending `lengths`."""
    content, done = hashlib.sha256(), 0
    for length in lengths:
        content.update(sequence.tokens[done:length].tobytes())
        done = length
        yield _Prefix(length, sequence.cache_scope, content.digest())


class StateManager:
    """Allocates state slots, and keeps snapshots at the prefixes that waiting sequences share."""

    def __init__(self, num_slots: int, counters: Counter[str]) -> None:
        self._num_slots, self._counters = num_slots, counters
        # The remaining slots are left for snapshots.
        self.max_running = num_slots - max(1, num_slots // 5)
        self.clear()

    def clear(self) -> None:
        self._free = list(reversed(range(self._num_slots)))
        # Least recently used first.
        self._snapshots: OrderedDict[_Prefix, int] = OrderedDict()
        # Snapshots that running sequences have yet to take, shortest first.
        self._planned: dict[Sequence, list[_Prefix]] = {}
        self.begin_step()

    def begin_step(self) -> None:
        # Sequence slot -> the snapshot that it resumes from in this step, which must not be evicted before the step
        # runs.
        self.sources: dict[int, int] = {}

    def usable_lengths(self, sequence: Sequence, max_length: int) -> list[int] | None:
        """The prefix lengths that the sequence can start from, ascending. None to wait for a planned snapshot."""
        planned = {prefix for prefixes in self._planned.values() for prefix in prefixes}
        lengths = sorted({prefix.length for prefix in (*self._snapshots, *planned) if prefix.length <= max_length})
        matches = [prefix for prefix in _prefixes(sequence, lengths) if prefix in self._snapshots or prefix in planned]
        if matches and matches[-1] not in self._snapshots:
            return None
        return [0, *(prefix.length for prefix in matches if prefix in self._snapshots)]

    def start(self, sequence: Sequence, length: int) -> bool:
        """Allocate a slot for a sequence that resumes from its snapshot at `length`. False if none is free yet."""
        if length:
            (prefix,) = _prefixes(sequence, [length])
            self._snapshots.move_to_end(prefix)
            self.sources[sequence.slot] = self._snapshots[prefix]
        if (slot := self._allocate()) is None:
            self.sources.pop(sequence.slot, None)
            return False
        sequence.state = slot
        return True

    def plan_snapshots(self, sequence: Sequence, cached: int, waiting: Iterable[Sequence]) -> None:
        """Plan snapshots where waiting sequences diverge from this one, and at `cached`, where an earlier one did."""
        min_length, tokens, branch_points = sequence.num_computed + _MIN_GAIN, token_bytes(sequence.tokens), {cached}
        for other in islice(waiting, _NEIGHBOURS):
            common = common_length(tokens, token_bytes(other.tokens)) if other.scope is sequence.scope else -1
            if common < min_length and not common == other.length == sequence.length:
                break
            branch_points.add(min(common, other.first_output))
        lengths: list[int] = []
        for length in sorted(min(point, sequence.prompt_length - 1) for point in branch_points):
            if length >= min_length:
                lengths.append(length)
                min_length = length + _MIN_GAIN
        if lengths:
            self._planned[sequence] = list(_prefixes(sequence, lengths))

    def next_stop(self, sequence: Sequence, stop: int) -> int:
        """Shorten a span so that it ends at the next planned snapshot."""
        return min(
            [
                stop,
                *(prefix.length for prefix in self._planned.get(sequence, ()) if prefix.length > sequence.num_computed),
            ]
        )

    def begin_span(self, sequence: Sequence) -> None:
        """If a snapshot is planned at the sequence's position, keep its slot as that, and give it a new one."""
        if not (prefixes := self._planned.get(sequence)) or prefixes[0].length != sequence.num_computed:
            return
        prefix = prefixes.pop(0)
        if not prefixes:
            del self._planned[sequence]
        if prefix not in self._snapshots and (slot := self._allocate()) is not None:
            self._snapshots[prefix] = self.sources[sequence.slot] = sequence.state
            sequence.state = slot
            self._counters["state_snapshots"] += 1

    def leave(self, sequence: Sequence, continues: bool) -> None:
        """Free the sequence's slot, or keep it as a snapshot if the sequence or its forks will continue."""
        self._planned.pop(sequence, None)
        (prefix,) = _prefixes(sequence, [sequence.num_computed * continues])
        if prefix.length and prefix not in self._snapshots:
            self._snapshots[prefix] = sequence.state
        else:
            self._free.append(sequence.state)

    def _allocate(self) -> int | None:
        if self._free:
            return self._free.pop()
        read = set(self.sources.values())
        oldest = next((prefix for prefix, slot in self._snapshots.items() if slot not in read), None)
        return None if oldest is None else self._snapshots.pop(oldest)
