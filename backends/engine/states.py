"""The slots of a recurrent model's states: one for each running sequence, and snapshots in the others.

A state sums up all of the tokens before it, so a prefix is of use only where a snapshot ends it. A span may read one
slot and write another, so that a snapshot is made, and gone on from, without a copy of its own.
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
# So many waiting sequences are asked where they part from one that starts.
_NEIGHBOURS = 32


class _Prefix(NamedTuple):
    length: int
    scope: object
    digest: bytes


def _prefixes(sequence: Sequence, lengths: Iterable[int]) -> Iterator[_Prefix]:
    """`lengths` ascend."""
    content, done = hashlib.sha256(), 0
    for length in lengths:
        content.update(sequence.tokens[done:length].tobytes())
        done = length
        yield _Prefix(length, sequence.cache_scope, content.digest())


class StateTable:
    def __init__(self, slots: int, counters: Counter[str]) -> None:
        self._slots, self._counters = slots, counters
        # The others are left for snapshots.
        self.max_running = slots - max(1, slots // 5)
        self.clear()

    def clear(self) -> None:
        self._free = list(reversed(range(self._slots)))
        # Least recently used first.
        self._snapshots: OrderedDict[_Prefix, int] = OrderedDict()
        # Those that running sequences have yet to make, shortest first.
        self._promised: dict[Sequence, list[_Prefix]] = {}
        self.begin_step()

    def begin_step(self) -> None:
        # By a sequence's slot: the snapshot that it goes on from in this step. That stays until the step has run.
        self.sources: dict[int, int] = {}

    def usable_lengths(self, sequence: Sequence, most: int) -> list[int] | None:
        """Where it could start, ascending. None if it had better wait for a snapshot that is on its way."""
        promised = {prefix for own in self._promised.values() for prefix in own}
        lengths = sorted({each.length for each in (*self._snapshots, *promised) if each.length <= most})
        found = [each for each in _prefixes(sequence, lengths) if each in self._snapshots or each in promised]
        if found and found[-1] not in self._snapshots:
            return None
        return [0, *(each.length for each in found if each in self._snapshots)]

    def start(self, sequence: Sequence, length: int) -> bool:
        """Give it a slot, to go on from the snapshot of so many tokens. False if there is none to be had yet."""
        if length:
            (prefix,) = _prefixes(sequence, [length])
            self._snapshots.move_to_end(prefix)
            self.sources[sequence.slot] = self._snapshots[prefix]
        if (slot := self._take()) is None:
            self.sources.pop(sequence.slot, None)
            return False
        sequence.state = slot
        return True

    def promise(self, sequence: Sequence, cached: int, waiting: Iterable[Sequence]) -> None:
        """Plan snapshots where waiting sequences part from it, and after `cached` tokens, where an earlier one did."""
        least, tokens, partings = sequence.computed + _MIN_GAIN, token_bytes(sequence.tokens), {cached}
        for other in islice(waiting, _NEIGHBOURS):
            common = common_length(tokens, token_bytes(other.tokens)) if other.scope is sequence.scope else -1
            if common < least and not common == other.length == sequence.length:
                break
            partings.add(min(common, other.first_output))
        lengths: list[int] = []
        for length in sorted(min(each, sequence.prompt_length - 1) for each in partings):
            if length >= least:
                lengths.append(length)
                least = length + _MIN_GAIN
        if lengths:
            self._promised[sequence] = list(_prefixes(sequence, lengths))

    def next_stop(self, sequence: Sequence, stop: int) -> int:
        """No span passes a snapshot that is promised."""
        return min(
            [stop, *(each.length for each in self._promised.get(sequence, ()) if each.length > sequence.computed)]
        )

    def begin_span(self, sequence: Sequence) -> None:
        """If it stands where it has promised a snapshot, it leaves its slot as that."""
        if not (own := self._promised.get(sequence)) or own[0].length != sequence.computed:
            return
        prefix = own.pop(0)
        if not own:
            del self._promised[sequence]
        if prefix not in self._snapshots and (slot := self._take()) is not None:
            self._snapshots[prefix] = self.sources[sequence.slot] = sequence.state
            sequence.state = slot
            self._counters["state_snapshots"] += 1

    def leave(self, sequence: Sequence, goes_on: bool) -> None:
        """If it or its branches will go on, its slot stays as a snapshot."""
        self._promised.pop(sequence, None)
        (prefix,) = _prefixes(sequence, [sequence.computed * goes_on])
        if prefix.length and prefix not in self._snapshots:
            self._snapshots[prefix] = sequence.state
        else:
            self._free.append(sequence.state)

    def _take(self) -> int | None:
        if self._free:
            return self._free.pop()
        read = set(self.sources.values())
        oldest = next((prefix for prefix, slot in self._snapshots.items() if slot not in read), None)
        return None if oldest is None else self._snapshots.pop(oldest)
