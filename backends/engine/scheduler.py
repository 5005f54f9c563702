"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from loguru import logger

from rowmill.backends.engine.blocks import BlockTable, Match
from rowmill.backends.engine.budget import TokenBudget
from rowmill.backends.engine.queue import WaitingQueue
from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.route import Route
from rowmill.backends.types.sequence import Batch, Move, Sequence, Span, no_blocks
from rowmill.backends.types.window import Window

_BLOCKS = attrgetter("sequence.blocks")
# Half as slow as calling Span, whose constructor is written in Python.
_new_span = partial(tuple.__new__, Span)


@dataclass(frozen=True)
class Paging:
    """What a paged scheduler has to deal out."""

    blocks: int
    block_size: int
    max_rows: int
    max_tokens: int
    prefix_sharing: bool = True
    # False at level `batch`, where only a group and the limits may decide its batches.
    mix_groups: bool = True
    window: Window | None = None
    # Where only the blocks in use take memory, more kept prefixes than these would cost it, and gain little.
    spare_blocks: int | None = 256
    # It takes another group while no more than so many rows wait.
    backlog: int = 0

    @classmethod
    def of(cls, route: Route, block_size: int, token_bytes: int, auto_tokens_per_row: int) -> "Paging":
        limits = route.limits
        tokens = limits.cache_bytes // token_bytes
        if limits.cache_is_ceiling:
            tokens = min(tokens, limits.max_batch_rows * auto_tokens_per_row)
        sizes = max(1, tokens // block_size), block_size, limits.max_batch_rows, limits.max_batch_tokens
        return cls(*sizes, bool(limits.prefix_sharing), mix_groups=route.level == "row", window=route.window)


class PagedScheduler:
    """Older sequences always win: when blocks run out the youngest is preempted, so the oldest always finishes."""

    def __init__(self, paging: Paging, reserve: Callable[[int], None], counters: Counter[str] | None = None) -> None:
        """`reserve` makes the cache hold so many blocks. If memory runs out, it leaves the cache as it was."""
        self._paging, self._size, self._reserve = paging, paging.block_size, reserve
        reserve(paging.blocks)
        self.counters: Counter[str] = Counter() if counters is None else counters
        self.table = BlockTable(paging.blocks, paging.block_size, paging.spare_blocks, self.counters)
        self._budget = TokenBudget(paging.max_tokens)
        self._waiting = WaitingQueue(paging.block_size)
        self._running: list[Sequence] = []
        self._warned = False

    @property
    def wants_more(self) -> bool:
        paging = self._paging
        has_room = paging.backlog or len(self._running) < paging.max_rows
        return self.idle or bool(paging.mix_groups and has_room and len(self._waiting) <= paging.backlog)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, sequences: list[Sequence]) -> None:
        paging = self._paging
        if not paging.mix_groups:
            # What an earlier group left, or made the cache grow to, would change this group's batches.
            self.table.clear()
            self.table.capacity = paging.blocks
            self._budget.restore()
        for sequence in sequences:
            if paging.window:
                sequence.window, sequence.max_length = paging.window, min(sequence.max_length, paging.window.reach)
            if not paging.prefix_sharing:
                sequence.scope = object()
        self._waiting.add(sequences)

    def schedule(self) -> Batch:
        spans: list[Span] = []
        copies: list[tuple[int, int]] = []
        moves: list[Move] = []
        too_large: list[Sequence] = []
        running, size, budget, crowded = self._running, self._size, self._budget.tokens, False
        for sequence in running:  # Preempting shortens the list, but only at its end.
            start = sequence.computed
            if not budget or sequence.blocked:
                continue
            if start % size and sequence.prompt_length <= start == len(sequence.tokens) - 1 and not sequence.window:
                spans.append(_new_span((sequence, start, start + 1, 1)))  # Decoding within a block, as most rows are.
                budget -= 1
            else:
                span, preempted = self._next_span(sequence, budget, moves)
                crowded |= preempted
                if span:
                    spans.append(span)
                    budget -= span.stop - span.start
        while self._waiting and budget and not crowded and len(running) < self._paging.max_rows:
            sequence = self._waiting.first
            if not self._cache_can_hold(sequence):
                too_large.append(self._waiting.pop())
            elif self._admit(sequence, copies):
                running.append(self._waiting.pop())
                spans.append(self._span(sequence, min(len(sequence.view), sequence.computed + budget)))
                budget -= spans[-1].stop - spans[-1].start
            else:
                break
        # Neighbours that hold the same blocks can read them once between them.
        spans.sort(key=_BLOCKS)
        return Batch(spans, copies, moves, too_large)

    def advance(self, batch: Batch) -> None:
        for sequence, _, stop, _ in batch.spans:
            sequence.computed = stop
        self.table.mark_ready()

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._leave(parent, keep=len(parent.blocks))
        self._waiting.resume(children)

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=0 if sequence.dropped else blocks_for(sequence.prompt_length, self._size))
        self._budget.note_finished_row()

    def shrink(self, batch: Batch) -> bool:
        # The failed step wrote some layers and not others, so nothing in the cache can be trusted.
        for sequence in self._running:
            sequence.blocks, sequence.computed, sequence.indexed = no_blocks(), 0, 0
        self.table.clear()
        self._waiting.resume(self._running)
        self._running.clear()
        if batch.tokens == 1:
            self._budget.restore()  # One row was to blame, and no other needs small steps.
            return False
        self._budget.halve(batch.tokens)
        return True

    def _next_span(self, sequence: Sequence, budget: int, moves: list[Move]) -> tuple[Span | None, bool]:
        """Of a running sequence, and whether any had to be preempted to make room. None if it was itself."""
        preempted = None
        while preempted is not sequence:
            start, length = sequence.computed, len(sequence.view)
            if start == length and self._can_enter_segment(sequence):
                self._enter_segment(sequence, moves)
            elif start < length and self._has_room(sequence, stop := min(length, start + budget)):
                return self._span(sequence, stop), preempted is not None
            else:
                self._preempt(preempted := self._running[-1])
        return None, True

    def _cache_can_hold(self, sequence: Sequence) -> bool:
        """The cache grows for a row that would not fit into it alone, as far as the device allows."""
        most = blocks_for(sequence.max_length, self._size)
        needed = most if sequence.window else blocks_for(len(sequence.tokens), self._size)
        if needed <= self.table.capacity:
            return True
        if not self._warned:
            logger.warning(
                "The cache holds {} tokens and one row needs up to {}, so it grows to fit one row at a time. "
                "A larger hardware.cache_memory would be faster.",
                self.table.capacity * self._size,
                sequence.max_length,
            )
            self._warned = True
        while not if_it_fits(partial(self._grow, most)):
            if most == needed:
                return False
            most = (needed + most) // 2  # It may well end before its limit.
        return True

    def _grow(self, blocks: int) -> bool:
        self._reserve(blocks)
        self.table.capacity = blocks
        return True

    def _admit(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        match = self._match(sequence)
        needed = blocks_for(len(sequence.view), self._size) - len(match.shared)
        # A spare block for each running row keeps a newcomer from being preempted at once.
        if needed + self.table.cost_of_holding(match.shared) + len(self._running) > self.table.available:
            return False
        self.table.hold(match.shared)
        sequence.blocks.extend(match.shared)
        sequence.computed, sequence.indexed = match.length, len(match.shared) * self._size
        if match.source is not None:
            self.table.extend(sequence.carried or sequence.scope, sequence.blocks, match.length)
            # If the source was evicted to make this very block, the tokens are already in place.
            if match.source != sequence.blocks[-1]:
                copies.append((match.source, sequence.blocks[-1]))
        self.counters["prefix_hit_tokens"] += match.length
        return True

    def _match(self, sequence: Sequence) -> Match:
        window = sequence.window
        if window and window.form == "tokens":
            sequence.dropped = window.dropped_at(sequence.first_output)  # No earlier segment matters.
        view = sequence.view
        # Tokens whose outputs are wanted are always computed.
        known = view[: min(len(view) - 1, sequence.first_output - sequence.dropped)]
        match = self.table.match(sequence.carried or sequence.scope, known)
        if window and sequence.carried and match.length < window.sinks + window.memory:
            sequence.dropped, sequence.carried = 0, None  # Its memory was evicted, so it starts again.
            return self._match(sequence)
        return match

    def _has_room(self, sequence: Sequence, stop: int) -> bool:
        return blocks_for(stop, self._size) - len(sequence.blocks) <= self.table.available

    def _can_enter_segment(self, sequence: Sequence) -> bool:
        room = self.table.available + self.table.gain_of_releasing(sequence.blocks)
        return blocks_for(sequence.max_length, self._size) <= room

    def _enter_segment(self, sequence: Sequence, moves: list[Move]) -> None:
        """Give a sequence that has computed its whole view the next one."""
        window, sources = sequence.window, sequence.blocks
        assert window is not None
        shift = window.dropped_at(sequence.dropped + sequence.computed) - sequence.dropped
        self.table.release(sources, keep=0)
        sequence.dropped += shift
        sequence.blocks, sequence.computed, sequence.indexed = no_blocks(), 0, 0
        if window.form == "keys":
            sequence.carried, sequence.computed = object(), window.sinks + window.memory
            if sequence.computed:
                self.table.extend(sequence.carried, sequence.blocks, sequence.computed)
                moves.append(Move(list(sources), list(sequence.blocks), window.sinks, shift, sequence.computed))

    def _span(self, sequence: Sequence, stop: int) -> Span:
        self.table.extend(sequence.carried or sequence.scope, sequence.blocks, stop)
        # Hardly any other row wants a row's new tokens, so those are indexed only when it leaves.
        if sequence.computed + sequence.dropped < sequence.prompt_length or stop - sequence.computed > 1:
            self._index(sequence, stop - (sequence.view[stop - 1] < 0), ready=False)
        return sequence.span(stop)

    def _index(self, sequence: Sequence, stop: int, ready: bool) -> None:
        if stop > sequence.indexed:
            self.table.index(sequence.blocks, sequence.view, sequence.indexed, stop, ready)
            sequence.indexed = stop

    def _preempt(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=len(sequence.blocks))
        self._waiting.resume([sequence])
        self.counters["preemptions"] += 1

    def _leave(self, sequence: Sequence, keep: int) -> None:
        if sequence.blocks:
            self._running.remove(sequence)
        else:
            self._waiting.remove(sequence)  # It was preempted while its last result was on the way.
        self._index(sequence, min(sequence.computed, keep * self._size), ready=True)
        self.table.release(sequence.blocks, keep)
        sequence.blocks, sequence.computed, sequence.indexed = no_blocks(), 0, 0
