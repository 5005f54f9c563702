"""Static batching, for models that need padding."""

from collections import Counter, deque

import numpy as np

from rowmill.backends.types.batch import PaddingRules, ScheduledBatch, TokenSpan
from rowmill.backends.types.sequence import Sequence, SequenceTable


class PaddedScheduler:
    """Batches rows of similar length. Only the group and the limits decide the batches, which gives level `batch`."""

    def __init__(self, max_rows: int, max_tokens: int, rules: PaddingRules) -> None:
        self.counters: Counter[str] = Counter()
        self.sequences = SequenceTable()
        self._max_rows, self._max_tokens, self._rules = max_rows, max_tokens, rules
        self._batches: deque[list[Sequence]] = deque()
        self._running: list[Sequence] = []

    @property
    def idle(self) -> bool:
        return not (self._batches or self._running)

    @property
    def wants_more(self) -> bool:
        return self.idle

    def add(self, sequences: list[Sequence]) -> None:
        self._batches.extend(self._split_into_batches(sequences))

    def schedule(self) -> ScheduledBatch:
        if not self._running:
            self._running = self._batches.popleft()
        return ScheduledBatch.of([TokenSpan.up_to(sequence, self._stop(sequence)) for sequence in self._running])

    def advance(self, batch: ScheduledBatch) -> None:
        self.sequences.num_computed[batch.slots] = batch.stops

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        self.release(parent)
        # Children take over copies of the parent's cache row. Any that exceed the limits start afresh, later.
        fitting = next((size for size in range(len(children), 1, -1) if self._fits(children[:size])), 1)
        for child in children[:fitting]:
            child.parent, child.num_computed = parent, parent.num_computed
        self._running += children[:fitting]
        self._batches.extendleft(reversed(self._split_into_batches(children[fitting:])))

    def release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)

    def reject(self, slots: np.ndarray) -> None:
        raise AssertionError("a padded batch has no drafts")

    def shrink(self, batch: ScheduledBatch) -> bool:
        if len(self._running) == 1:
            return False
        for sequence in self._running:
            sequence.num_computed = 0
        half = len(self._running) // 2
        self._batches.extendleft([self._running[half:], self._running[:half]])
        self._running = []
        return True

    def _stop(self, sequence: Sequence) -> int:
        if window := self._rules.window:
            return min(sequence.length, (sequence.num_computed // window.segment + 1) * window.segment)
        return sequence.length

    def _split_into_batches(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        batches: list[list[Sequence]] = []
        # Longest first: if memory is short, it shows at the start of the job.
        for sequence in sorted(sequences, key=lambda sequence: -sequence.length - len(sequence.source)):
            if batches and self._fits([*batches[-1], sequence]):
                batches[-1].append(sequence)
            else:
                batches.append([sequence])
        return batches

    def _fits(self, batch: list[Sequence]) -> bool:
        lengths = {sequence.length for sequence in batch}
        start = max(lengths) + max(len(sequence.source) for sequence in batch)
        widest = start + max(sequence.max_length - sequence.length for sequence in batch)
        width = start + max(sequence.max_length - sequence.spare_length - sequence.length for sequence in batch)
        if window := self._rules.window:
            width, widest = min(width, window.reach), min(widest, window.reach)
        rows = sum(sequence.branches for sequence in batch)
        return (
            rows <= self._max_rows
            and rows * width <= self._max_tokens
            and (self._rules.pads or len(lengths) == 1)
            and (self._rules.alone_above is None or widest <= self._rules.alone_above)
        )
