"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter, deque

from loguru import logger

from rowmill.backends.blocks import BLOCK, BlockTable, blocks_for
from rowmill.backends.sequence import Sequence, Span, Step


class PagedScheduler:
    """Older sequences always win: when blocks run out the youngest is put back, so the oldest always finishes."""

    def __init__(self, blocks: int, max_rows: int, max_tokens: int, prefix_sharing: bool, mix_groups: bool) -> None:
        self.counters: Counter[str] = Counter()
        self.table = BlockTable(blocks, self.counters)
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._prefix_sharing, self._mix_groups = prefix_sharing, mix_groups
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._warned = False

    @property
    def wants_more(self) -> bool:
        return self.idle or (self._mix_groups and not self._waiting and len(self._running) < self._max_rows)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, sequences: list[Sequence]) -> None:
        if not self._mix_groups:
            self.table.clear()  # What an earlier group left would change this group's batches.
        for sequence in sequences:
            self._make_room_for(sequence)
            if not self._prefix_sharing:
                sequence.scope = object()
        # In token order, rows with a common prefix are neighbours, so the prefix is still cached when needed.
        self._waiting.extend(sorted(sequences, key=lambda sequence: sequence.tokens))

    def schedule(self) -> Step:
        spans: list[Span] = []
        copies: list[tuple[int, int]] = []
        budget = self._max_tokens
        crowded = False
        while len(spans) < len(self._running) and budget:
            sequence = self._running[len(spans)]
            stop = min(len(sequence.tokens), sequence.computed + budget)
            if blocks_for(stop) - len(sequence.blocks) > self.table.available:
                self._put_back(self._running[-1])
                crowded = True
                continue
            spans.append(self._span(sequence, stop))
            budget -= stop - sequence.computed
        while self._waiting and budget and not crowded and len(self._running) < self._max_rows:
            sequence = self._waiting[0]
            if not self._admit(sequence, copies):
                break
            self._running.append(self._waiting.popleft())
            spans.append(self._span(sequence, min(len(sequence.tokens), sequence.computed + budget)))
            budget -= spans[-1].stop - spans[-1].start
        return Step(spans, copies, self.table.capacity)

    def advance(self, step: Step) -> None:
        for span in step.spans:
            span.sequence.computed = span.stop
            self.table.mark_ready(span.sequence.blocks[span.start // BLOCK :])

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._leave(parent, keep=len(parent.blocks))
        self._waiting.extendleft(reversed(children))

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=blocks_for(sequence.prompt_length))

    def shrink(self, step: Step) -> bool:
        tokens = sum(span.stop - span.start for span in step.spans)
        # The failed step wrote some layers and not others, so nothing in the cache can be trusted.
        for sequence in self._running:
            sequence.blocks, sequence.computed = [], 0
        self.table.clear()
        if tokens == 1:
            self._waiting.extendleft(reversed(self._running[1:]))
            del self._running[1:]
            return False
        self._max_tokens = tokens // 2
        self._waiting.extendleft(reversed(self._running))
        self._running.clear()
        return True

    def _admit(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        # The last token is always computed: its logits are what is wanted.
        match = self.table.match(sequence.scope, sequence.tokens[:-1])
        needed = blocks_for(len(sequence.tokens)) - len(match.shared) + self.table.cost_of_holding(match.shared)
        # A spare block for each running row keeps a newcomer from being put back at once.
        if needed + len(self._running) > self.table.available:
            return False
        self.table.hold(match.shared)
        sequence.blocks, sequence.computed = list(match.shared), match.length
        if match.source is not None:
            self.table.write(sequence.scope, sequence.blocks, sequence.tokens, match.length - 1, match.length)
            # If the source was evicted to make this very block, the tokens are already in place.
            if match.source != sequence.blocks[-1]:
                copies.append((match.source, sequence.blocks[-1]))
        self.counters["prefix_hit_tokens"] += match.length
        return True

    def _span(self, sequence: Sequence, stop: int) -> Span:
        self.table.write(sequence.scope, sequence.blocks, sequence.tokens, sequence.computed, stop)
        return Span(sequence, sequence.computed, stop, outputs=int(stop == len(sequence.tokens)))

    def _put_back(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=len(sequence.blocks))
        self._waiting.appendleft(sequence)
        self.counters["preemptions"] += 1

    def _leave(self, sequence: Sequence, keep: int) -> None:
        self._running.remove(sequence)
        self.table.release(sequence.blocks, keep)
        sequence.blocks, sequence.computed = [], 0

    def _make_room_for(self, sequence: Sequence) -> None:
        if blocks_for(sequence.max_length) <= self.table.capacity:
            return
        if not self._warned:
            logger.warning(
                "The cache holds {} tokens and one row needs up to {}, so it grows to fit one row at a time. "
                "A larger hardware.cache_memory would be faster.",
                self.table.capacity * BLOCK,
                sequence.max_length,
            )
            self._warned = True
        self.table.capacity = blocks_for(sequence.max_length)
