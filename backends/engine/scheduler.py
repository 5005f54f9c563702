"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from loguru import logger

from rowmill.backends.engine.blocks import Match
from rowmill.backends.engine.budget import TokenBudget
from rowmill.backends.engine.paging import Paging
from rowmill.backends.engine.queue import WaitingQueue
from rowmill.backends.engine.states import StateTable
from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.sequence import Batch, Move, Sequence, Span, no_blocks

_BLOCKS = attrgetter("sequence.blocks")
# Half as slow as calling Span, whose constructor is written in Python.
_new_span = partial(tuple.__new__, Span)


class PagedScheduler:
    """Older sequences always win: when blocks run out the youngest is preempted, so the oldest always finishes."""

    def __init__(self, paging: Paging, reserve: Callable[[int], None], counters: Counter[str] | None = None) -> None:
        """`reserve` makes the cache hold so many blocks. If memory runs out, it leaves the cache as it was."""
        self._paging, self._size, self._reserve = paging, paging.block_size, reserve
        reserve(paging.blocks)
        self.counters: Counter[str] = Counter() if counters is None else counters
        self.table = paging.open_table(self.counters)
        self._states = StateTable(paging.states, self.counters) if paging.states else None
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
            self._clear_cache()
            self.table.capacity = paging.blocks
            self._budget.restore()
        for sequence in sequences:
            if paging.window:
                sequence.window, sequence.max_length = paging.window, min(sequence.max_length, paging.window.reach)
            if not paging.prefix_sharing:
                sequence.scope = object()
        self._waiting.add(sequences)

    def schedule(self) -> Batch:
        if self._states:
            self._states.begin_step()
        if self._paging.long_above:
            self._restart_long_rows(self._paging.long_above)
        batch = Batch([], pages=self.table.pages, state_sources=self._states.sources if self._states else None)
        spans, size, budget, crowded = batch.spans, self._size, self._budget.tokens, False
        for sequence in self._running:  # Preempting shortens the list, but only at its end.
            start = sequence.computed
            if budget <= 0 or sequence.blocked:
                continue
            if start % size and sequence.prompt_length <= start == len(sequence.tokens) - 1 and not sequence.window:
                spans.append(_new_span((sequence, start, start + 1, 1)))  # Decoding within a block, as most rows are.
                budget -= 1
            else:
                span, preempted = self._next_span(sequence, budget, batch)
                crowded |= preempted
                if span:
                    spans.append(span)
                    budget -= span.stop - span.start
        if not crowded:
            self._start_waiting_rows(batch, budget)
        # Neighbours that hold the same blocks can read them once between them.
        spans.sort(key=_BLOCKS)
        return batch

    def advance(self, batch: Batch) -> None:
        for sequence, _, stop, _ in batch.spans:
            sequence.computed = stop
        self.table.mark_ready()

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._leave(parent, keep=len(parent.blocks), goes_on=True)
        self._waiting.resume(children)

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=0 if sequence.dropped else blocks_for(sequence.prompt_length, self._size))
        self._budget.note_finished_row()

    def shrink(self, batch: Batch) -> bool:
        # The failed step wrote some layers and not others, so nothing in the cache can be trusted.
        for sequence in self._running:
            _forget_cache(sequence)
        self._clear_cache()
        self._waiting.resume(self._running)
        self._running.clear()
        # Only an image that cannot be cut passes the budget.
        if batch.tokens == 1 or (len(batch.spans) == 1 and batch.tokens > self._budget.tokens):
            self._budget.restore()  # One row was to blame, and no other needs small steps.
            return False
        self._budget.halve(batch.tokens)
        return True

    def _clear_cache(self) -> None:
        self.table.clear()
        if self._states:
            self._states.clear()

    def _restart_long_rows(self, threshold: int) -> None:
        grown = [each for each in self._running if len(each.tokens) > threshold and not (each.long or each.window)]
        for sequence in grown:
            self._leave(sequence, keep=blocks_for(sequence.prompt_length, self._size))
        self._waiting.resume(grown)

    def _start_waiting_rows(self, batch: Batch, budget: int) -> None:
        # These share a prefix that this step computes, and can take it only afterwards.
        postponed: list[Sequence] = []
        room = self._paging.max_rows - len(self._running)
        if self._states:  # A fork's branches need slots at once, before its snapshot is lost.
            room = min(self._paging.max_rows, self._states.most_running) - sum(each.branches for each in self._running)
        while self._waiting and budget > 0 and room > 0:
            sequence = self._waiting.first
            if not self._cache_can_hold(sequence):
                batch.too_large.append(self._waiting.pop())
                continue
            if not (found := self._match(sequence)):
                postponed.append(self._waiting.pop())
            elif span := self._admit(sequence, *found, budget, batch):
                batch.spans.append(span)
                budget -= span.stop - span.start
            else:
                break
            room -= sequence.branches if self._states else 1
        self._waiting.resume(postponed)

    def _next_span(self, sequence: Sequence, budget: int, batch: Batch) -> tuple[Span | None, bool]:
        """Of a running sequence, if it gets one, and whether any had to be preempted to make room."""
        preempted = None
        self.table.slide(sequence)
        while preempted is not sequence:
            start, length = sequence.computed, len(sequence.view)
            if start == length and self._can_enter_segment(sequence):
                self._enter_segment(sequence, batch.moves)
            elif start < length and self._has_room(sequence, stop := _chunk_end(sequence, start, budget, batch)):
                return self._span(sequence, stop) if stop > start else None, preempted is not None
            else:
                self._preempt(preempted := self._running[-1])
        return None, True

    def _cache_can_hold(self, sequence: Sequence) -> bool:
        """The cache grows for a row that would not fit into it alone, as far as the device allows."""
        most = self.table.needed_alone(sequence.max_length)
        needed = most if sequence.window else self.table.needed_alone(len(sequence.tokens))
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

    def _admit(self, sequence: Sequence, match: Match, cached: int, budget: int, batch: Batch) -> Span | None:
        """Start the first waiting sequence, if there is room."""
        # A spare block for each running row keeps a newcomer from being preempted at once.
        fits = self.table.cost_of(match, len(sequence.view)) + len(self._running) <= self.table.available
        if not fits or (stop := _chunk_end(sequence, match.length, budget, batch)) == match.length:
            return None
        if self._states and not self._states.start(sequence, match.length):
            return None
        self._running.append(self._waiting.pop())
        batch.copies.extend(self.table.take(sequence, match))
        sequence.computed, sequence.indexed = match.length, len(match.shared) * self._size
        if self._states:
            self._states.promise(sequence, cached, self._waiting)
        self.counters["prefix_hit_tokens"] += match.length
        return self._span(sequence, stop)

    def _match(self, sequence: Sequence) -> tuple[Match, int] | None:
        """What it can start from, and how many of its tokens the blocks have. None: it gains by waiting a step."""
        window, threshold = sequence.window, self._paging.long_above
        if window and window.form == "tokens":
            sequence.dropped = window.dropped_at(sequence.first_output)  # No earlier segment matters.
        view = sequence.view
        sequence.long = bool(threshold and not window and len(view) > threshold)
        # Tokens whose outputs are wanted are always computed.
        known = view[: min(len(view) - 1, sequence.first_output - sequence.dropped)]
        cached = match = self.table.match(sequence.cache_scope, known)
        if window and sequence.carried and match.length < window.sinks + window.memory:
            sequence.dropped, sequence.carried = 0, None  # Its memory was evicted, so it starts again.
            return self._match(sequence)
        if (snapshots := self._states.usable_lengths(sequence, len(known)) if self._states else []) is None:
            return None
        while True:
            usable = max((each for each in snapshots if each <= match.length), default=match.length)
            if run := sequence.images and sequence.images.run_around(usable):
                if self.table.is_being_computed(match):
                    return None
                usable = run[0]
            if usable == match.length:
                return match, cached.length
            match = self.table.match(sequence.cache_scope, known[:usable])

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
        _forget_cache(sequence)
        if window.form == "keys":
            sequence.carried, sequence.computed = object(), window.sinks + window.memory
            if sequence.computed:
                self.table.extend(sequence.carried, sequence.blocks, sequence.computed)
                moves.append(Move(list(sources), list(sequence.blocks), window.sinks, shift, sequence.computed))

    def _span(self, sequence: Sequence, stop: int) -> Span:
        if self._states:
            stop = self._states.next_stop(sequence, stop)
            self._states.begin_span(sequence)
        self.table.extend(sequence.cache_scope, sequence.blocks, stop)
        # Hardly any other row wants a row's new tokens, so those are indexed only when it leaves.
        if sequence.computed + sequence.dropped < sequence.prompt_length or stop - sequence.computed > 1:
            self._index(sequence, stop - (sequence.view[stop - 1] < 0), ready=False)
        return sequence.span(stop)

    def _index(self, sequence: Sequence, stop: int, ready: bool) -> None:
        if stop > sequence.indexed:
            self.table.index(sequence.blocks, sequence.view, sequence.indexed, stop, ready)
            sequence.indexed = stop

    def _preempt(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=len(sequence.blocks), goes_on=True)
        self._waiting.resume([sequence])
        self.counters["preemptions"] += 1

    def _leave(self, sequence: Sequence, keep: int, goes_on: bool = False) -> None:
        if not sequence.blocks:
            return self._waiting.remove(sequence)  # It was preempted while its last result was on the way.
        self._running.remove(sequence)
        if self._states:
            self._states.leave(sequence, goes_on)
        self._index(sequence, min(sequence.computed, keep * self._size), ready=True)
        self.table.release(sequence.blocks, keep, sequence.passed)
        return _forget_cache(sequence)


def _forget_cache(sequence: Sequence) -> None:
    sequence.blocks, sequence.computed, sequence.indexed, sequence.passed = no_blocks(), 0, 0, 0


def _chunk_end(sequence: Sequence, start: int, budget: int, batch: Batch) -> int:
    """Never inside an image whose tokens see one another. For that, a step's first span may pass the budget."""
    stop = min(len(sequence.view), start + budget)
    if run := sequence.images and sequence.images.run_around(stop):
        return run[0] if run[0] > start or batch.spans else run[1]
    return stop
