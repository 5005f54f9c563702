"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
from loguru import logger

from rowmill.backends.engine.blocks import Match
from rowmill.backends.engine.budget import TokenBudget
from rowmill.backends.engine.drafts import Drafter, replayed_draft
from rowmill.backends.engine.paging import Paging
from rowmill.backends.engine.queue import WaitingQueue
from rowmill.backends.engine.states import StateTable
from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.batch import Move, ScheduledBatch, TokenSpan, columns_of
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.ragged import ragged_range
from rowmill.backends.types.sequence import Sequence, SequenceTable

# From slots, the most tokens for each, and the most for all: how many each is drafted, and those tokens end to end.
_DraftSource = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass
class _Plan:
    """A batch while it is being made."""

    # How many more tokens it may take.
    budget: int
    is_empty: bool = True
    # Whether a sequence had to be preempted for it.
    crowded: bool = False
    copies: list[tuple[int, int]] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    too_large: list[Sequence] = field(default_factory=list)

    def spend(self, tokens: int) -> None:
        self.budget -= tokens
        self.is_empty &= not tokens


class PagedScheduler:
    """Older sequences always win: when blocks run out the youngest is preempted, so the oldest always finishes."""

    def __init__(self, paging: Paging, reserve: Callable[[int], None], counters: Counter[str] | None = None) -> None:
        """`reserve` makes the cache hold so many blocks. If memory runs out, it leaves the cache as it was."""
        self._paging, self._size, self._reserve = paging, paging.block_size, reserve
        reserve(paging.blocks)
        self.counters: Counter[str] = Counter() if counters is None else counters
        self.sequences, self.block_table = SequenceTable(), paging.open_table(self.counters)
        self._states = StateTable(paging.states, self.counters) if paging.states else None
        self._budget = TokenBudget(paging.max_tokens)
        self._waiting = WaitingQueue(paging.block_size)
        # Slots, the oldest sequence's first.
        self._running = np.zeros(0, np.int64)
        # A recurrent state cannot be taken back to where a draft failed.
        self._drafter = (
            Drafter(self.sequences, paging.speculation) if paging.speculation and not paging.states else None
        )
        self._warned = False

    @property
    def wants_more(self) -> bool:
        paging = self._paging
        has_room = paging.backlog or len(self._running) < paging.max_rows
        return self.idle or bool(paging.mix_groups and has_room and len(self._waiting) <= paging.backlog)

    @property
    def idle(self) -> bool:
        return not self._waiting and not len(self._running)

    def add(self, sequences: list[Sequence]) -> None:
        paging = self._paging
        if not paging.mix_groups:
            # What an earlier group left, or made the cache grow to, would change this group's batches.
            self._clear_cache()
            self.block_table.capacity = paging.blocks
            self._budget.restore()
        for sequence in sequences:
            if paging.window:
                sequence.window, sequence.max_length = paging.window, min(sequence.max_length, paging.window.reach)
            if not paging.prefix_sharing:
                sequence.scope = object()
        self._waiting.add(sequences)

    def schedule(self) -> ScheduledBatch:
        if self._states:
            self._states.begin_step()
        if self._paging.long_above:
            self._restart_long_rows(self._paging.long_above)
        plan = _Plan(self._budget.tokens)
        # [4, spans]: slots, starts, stops and outputs
        spans = self._continue_running_rows(plan)
        if self._paging.mix_groups and self.sequences.replaying[spans[0]].any():
            self._add_drafts(spans, partial(replayed_draft, self.sequences), plan.budget, plan)
        if not plan.crowded and (started := self._start_waiting_rows(plan)):
            spans = np.concatenate([spans, columns_of(started)], axis=1)
        if self._drafter and not plan.crowded:
            idle = self._drafter.free_tokens - (self._budget.tokens - plan.budget)
            self._add_drafts(spans, self._drafter.draft, min(idle, plan.budget), plan)
        slots, starts, stops, outputs = spans[:, self._order_by_blocks(spans[0])]
        return ScheduledBatch(
            self.sequences, slots, starts, stops, outputs, plan.copies, plan.moves, plan.too_large,
            self.block_table.pages, self._states.sources if self._states else None,
        )  # fmt: skip

    def advance(self, batch: ScheduledBatch) -> None:
        self.sequences.computed[batch.slots] = batch.stops
        self.block_table.mark_ready()

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._leave(parent, keep=len(parent.blocks), goes_on=True)
        self._waiting.resume(children)

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=0 if sequence.dropped else blocks_for(sequence.prompt_length, self._size))
        self._budget.note_finished_row()

    def reject(self, slots: np.ndarray) -> None:
        """The blocks of the lost positions stay with their sequence, which soon reaches them again."""
        self.sequences.truncate(slots)
        self.sequences.replaying[slots] = 0
        if self._drafter:
            self._drafter.back_off(slots)
        for sequence in self._at(slots) if self._states else ():
            if sequence.blocks:  # Its recurrent state has taken in the wrong tokens, so it starts again.
                self._leave(sequence, keep=len(sequence.blocks))
                self._waiting.resume([sequence])

    def shrink(self, batch: ScheduledBatch) -> bool:
        # The failed step wrote some layers and not others, so nothing in the cache can be trusted.
        self.sequences.truncate(self._running)
        for sequence in (running := self._at(self._running)):
            _forget_cache(sequence)
        self._clear_cache()
        self._waiting.resume(running)
        self._running = self._running[:0]
        # Only an image that cannot be cut passes the budget.
        if batch.tokens == 1 or (len(batch) == 1 and batch.tokens > self._budget.tokens):
            self._budget.restore()  # One row was to blame, and no other needs small steps.
            return False
        self._budget.halve(batch.tokens)
        return True

    def _at(self, slots: np.ndarray) -> list[Sequence]:
        return list(map(self.sequences.sequences.__getitem__, slots.tolist()))

    def _continue_running_rows(self, plan: _Plan) -> np.ndarray:
        """Their spans, as columns. Rows that decode within a block, as most do, are taken all at once."""
        table, running, window = self.sequences, self._running, self._paging.window
        starts, dropped, is_ready = table.computed[running], table.dropped[running], table.blocked[running] == 0
        index = starts + dropped
        decodes = is_ready & (starts % self._size > 0) & (index + 1 == table.tokens.lengths[running])
        decodes &= index >= table.prompt_lengths[running]
        if window:
            decodes &= index < window.boundary(dropped)
        decoding, others = np.flatnonzero(decodes), np.flatnonzero(is_ready & ~decodes)
        spans, taken = [], 0

        def take_decoding_rows(count: int) -> None:
            nonlocal taken
            more = max(0, min(count - taken, plan.budget))
            plan.spend(more)
            taken += more

        for at, older in zip(others.tolist(), np.searchsorted(decoding, others).tolist(), strict=True):
            if at >= len(self._running):  # Preempting shortens the running rows, but only at their end.
                break
            take_decoding_rows(older)
            if plan.budget > 0 and (span := self._next_span(table.sequences[running[at]], plan)):
                spans.append(span)
        take_decoding_rows(int(np.searchsorted(decoding, len(self._running))))
        columns = np.ones((4, taken), np.int64)
        columns[0], columns[1] = running[decoding[:taken]], starts[decoding[:taken]]
        columns[2] += columns[1]
        return np.concatenate([columns, columns_of(spans)], axis=1) if spans else columns

    def _add_drafts(self, spans: np.ndarray, source: _DraftSource, room: int, plan: _Plan) -> None:
        """Lengthen, in place, spans that end at their sequence's last token. A draft never preempts a row."""
        if room <= 0:
            return
        table, paging, (slots, _, stops, _) = self.sequences, self._paging, spans
        lengths, dropped, limits = table.tokens.lengths[slots], table.dropped[slots], table.draft_limits[slots]
        # A sequence enters another segment, or takes other frequencies, only when all its drafts have been checked.
        if paging.window:
            limits = np.minimum(limits, paging.window.boundary(dropped) - 1)
        elif paging.long_above:
            limits = np.where(table.long[slots], limits, np.minimum(limits, paging.long_above - 1))
        rows = np.flatnonzero((stops + dropped == lengths) & (lengths < limits))
        if not len(rows):
            return
        slots, stops = slots[rows], stops[rows]
        counts, tokens = source(slots, (limits - lengths)[rows], room)
        if not len(tokens):
            return
        owners, places = ragged_range(counts)
        for at in np.flatnonzero(stops + counts > table.blocks.lengths[slots] * self._size).tolist():
            self.block_table.slide(sequence := table.sequences[slots[at]])
            spare = max(0, self.block_table.available - len(self._running))
            counts[at] = min(counts[at], (len(sequence.blocks) + spare) * self._size - stops[at])
            self.block_table.extend(sequence, stops[at] + counts[at])
        table.tokens.extend(slots, counts, tokens := tokens[places < counts[owners]])
        spans[2:, rows] += counts
        plan.spend(len(tokens))
        self.counters["drafted_tokens"] += len(tokens)

    def _order_by_blocks(self, slots: np.ndarray) -> np.ndarray:
        """Neighbours that hold the same blocks can read them once between them."""
        if len(slots) < 2:
            return np.arange(len(slots))
        blocks, lengths = self.sequences.blocks, self.sequences.blocks.lengths[slots]
        # As bytes, these sort as the lists of blocks do. Below level `row`, that order decides bits.
        tables = np.column_stack([blocks.padded(slots, lengths), lengths.astype(np.int32)]).astype(">u4")
        return tables.view(f"V{tables[0].nbytes}")[:, 0].argsort(kind="stable")

    def _clear_cache(self) -> None:
        self.block_table.clear()
        if self._states:
            self._states.clear()

    def _restart_long_rows(self, threshold: int) -> None:
        table, running = self.sequences, self._running
        is_grown = (table.tokens.lengths[running] > threshold) & (table.long[running] == 0)
        grown = [] if self._paging.window else self._at(running[is_grown])
        for sequence in grown:
            self._leave(sequence, keep=blocks_for(sequence.prompt_length, self._size))
        self._waiting.resume(grown)

    def _start_waiting_rows(self, plan: _Plan) -> list[TokenSpan]:
        spans: list[TokenSpan] = []
        # These share a prefix that this step computes, and can take it only afterwards.
        postponed: list[Sequence] = []
        room = self._paging.max_rows - len(self._running)
        if self._states and self._waiting:  # A fork's branches need slots at once, before its snapshot is lost.
            branches = sum(map(attrgetter("branches"), self._at(self._running)))
            room = min(self._paging.max_rows, self._states.max_running) - branches
        while self._waiting and plan.budget > 0 and room > 0:
            sequence = self._waiting.first
            if not self._cache_can_hold(sequence):
                plan.too_large.append(self._waiting.pop())
                continue
            if not (found := self._match(sequence)):
                postponed.append(self._waiting.pop())
            elif span := self._admit(sequence, *found, plan):
                spans.append(span)
            else:
                break
            room -= sequence.branches if self._states else 1
        self._waiting.resume(postponed)
        return spans

    def _next_span(self, sequence: Sequence, plan: _Plan) -> TokenSpan | None:
        """Of a running sequence, if it gets one. Younger sequences are preempted to make room for it."""
        preempted = None
        self.block_table.slide(sequence)
        while preempted is not sequence:
            start, length = sequence.computed, len(sequence.view)
            if start == length and self._can_enter_segment(sequence):
                self._enter_segment(sequence, plan.moves)
            elif start < length and self._has_room(sequence, stop := _chunk_end(sequence, start, plan)):
                return self._span(sequence, stop, plan) if stop > start else None
            else:
                self._preempt(preempted := self.sequences.sequences[self._running[-1]])
                plan.crowded = True
        return None

    def _cache_can_hold(self, sequence: Sequence) -> bool:
        """The cache grows for a row that would not fit into it alone, as far as the device allows."""
        most = self.block_table.needed_alone(sequence.max_length)
        needed = most if sequence.window else self.block_table.needed_alone(sequence.length)
        if needed <= self.block_table.capacity:
            return True
        if not self._warned:
            logger.warning(
                "The cache holds {} tokens and one row needs up to {}, so it grows to fit one row at a time. "
                "A larger hardware.cache_memory would be faster.",
                self.block_table.capacity * self._size,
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
        self.block_table.capacity = blocks
        return True

    def _admit(self, sequence: Sequence, match: Match, cached: int, plan: _Plan) -> TokenSpan | None:
        """Start the first waiting sequence, if there is room."""
        # A spare block for each running row keeps a newcomer from being preempted at once.
        fits = self.block_table.cost_of(match, len(sequence.view)) + len(self._running) <= self.block_table.available
        if not fits or (stop := _chunk_end(sequence, match.length, plan)) == match.length:
            return None
        if self._states and not self._states.start(sequence, match.length):
            return None
        self._running = np.concatenate([self._running, [self._waiting.pop().slot]])
        plan.copies += self.block_table.take(sequence, match)
        sequence.computed, sequence.indexed = match.length, len(match.shared) * self._size
        if self._states:
            self._states.promise(sequence, cached, self._waiting)
        self.counters["prefix_hit_tokens"] += match.length
        return self._span(sequence, stop, plan)

    def _match(self, sequence: Sequence) -> tuple[Match, int] | None:
        """What it can start from, and how many of its tokens the blocks have. None: it gains by waiting a step."""
        window, threshold = sequence.window, self._paging.long_above
        if window and window.form == "tokens":
            sequence.dropped = window.dropped_at(sequence.first_output)  # No earlier segment matters.
        view = sequence.view
        sequence.long = bool(threshold and not window and len(view) > threshold)
        # Tokens whose outputs are wanted are always computed.
        known = view[: min(len(view) - 1, sequence.first_output - sequence.dropped)]
        cached = match = self.block_table.match(sequence.cache_scope, known)
        if window and sequence.carried and match.length < window.sinks + window.memory:
            sequence.dropped, sequence.carried = 0, None  # Its memory was evicted, so it starts again.
            return self._match(sequence)
        if (snapshots := self._states.usable_lengths(sequence, len(known)) if self._states else []) is None:
            return None
        while True:
            usable = max((each for each in snapshots if each <= match.length), default=match.length)
            if run := sequence.images and sequence.images.run_around(usable):
                if self.block_table.is_being_computed(match):
                    return None
                usable = run[0]
            if usable == match.length:
                return match, cached.length
            match = self.block_table.match(sequence.cache_scope, known[:usable])

    def _has_room(self, sequence: Sequence, stop: int) -> bool:
        return blocks_for(stop, self._size) - len(sequence.blocks) <= self.block_table.available

    def _can_enter_segment(self, sequence: Sequence) -> bool:
        room = self.block_table.available + self.block_table.gain_of_releasing(sequence.blocks)
        return blocks_for(sequence.max_length, self._size) <= room

    def _enter_segment(self, sequence: Sequence, moves: list[Move]) -> None:
        """Give a sequence that has computed its whole view the next one."""
        window, sources = sequence.window, sequence.blocks
        assert window is not None
        shift = window.dropped_at(sequence.dropped + sequence.computed) - sequence.dropped
        self.block_table.release(sources, keep=0)
        sequence.dropped += shift
        _forget_cache(sequence)
        if window.form == "keys":
            sequence.carried, sequence.computed = object(), window.sinks + window.memory
            if sequence.computed:
                targets = self.block_table.extend(sequence, sequence.computed)
                moves.append(Move(sources, targets, window.sinks, shift, sequence.computed))

    def _span(self, sequence: Sequence, stop: int, plan: _Plan) -> TokenSpan:
        if self._states:
            stop = self._states.next_stop(sequence, stop)
            self._states.begin_span(sequence)
        blocks, span = self.block_table.extend(sequence, stop), TokenSpan.up_to(sequence, stop)
        # Hardly any other row wants a row's new tokens, so those are indexed only when it leaves.
        if span.start + sequence.dropped < sequence.prompt_length or stop - span.start > 1:
            self._index(sequence, blocks, stop, ready=False)
        plan.spend(stop - span.start)
        return span

    def _index(self, sequence: Sequence, blocks: list[int], stop: int, ready: bool) -> None:
        """Only final tokens: no drafted or pending one is ever taken for a prefix."""
        if (stop := min(stop, sequence.settled - sequence.dropped)) > sequence.indexed:
            self.block_table.index(blocks, sequence.view, sequence.indexed, stop, ready)
            sequence.indexed = stop

    def _preempt(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=len(sequence.blocks), goes_on=True)
        self._waiting.resume([sequence])
        self.counters["preemptions"] += 1

    def _leave(self, sequence: Sequence, keep: int, goes_on: bool = False) -> None:
        if not (blocks := sequence.blocks):
            return self._waiting.remove(sequence)  # It was preempted while its last result was on the way.
        self._running = self._running[self._running != sequence.slot]
        if self._states:
            self._states.leave(sequence, goes_on)
        self._index(sequence, blocks, min(sequence.computed, keep * self._size), ready=True)
        self.block_table.release(blocks, keep, sequence.passed)
        return _forget_cache(sequence)


def _forget_cache(sequence: Sequence) -> None:
    sequence.blocks, sequence.computed, sequence.indexed, sequence.passed = [], 0, 0, 0


def _chunk_end(sequence: Sequence, start: int, plan: _Plan) -> int:
    """Never inside an image whose tokens see one another. For that, a step's first span may pass the budget."""
    stop = min(len(sequence.view), start + plan.budget)
    if run := sequence.images and sequence.images.run_around(stop):
        return run[1] if run[0] <= start and plan.is_empty else run[0]
    return stop
