"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
from loguru import logger

from rowmill.backends.engine.blocks import PrefixMatch
from rowmill.backends.engine.drafts import Drafter, replayed_draft
from rowmill.backends.engine.queue import WaitingQueue
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.engine.states import StateManager
from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.batch import CacheMove, ScheduledBatch, TokenSpan, columns_of
from rowmill.backends.types.sequence import Sequence, SequenceTable, blocks_for, ragged_range

# (slots, max tokens for each, max tokens in all) -> (each draft's length, the drafts end to end)
_DraftSource = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass
class _Plan:
    """A batch under construction."""

    # How many more tokens the batch may take.
    budget: int
    is_empty: bool = True
    # Whether a sequence had to be preempted for it.
    has_preempted: bool = False
    copies: list[tuple[int, int]] = field(default_factory=list)
    moves: list[CacheMove] = field(default_factory=list)
    too_large: list[Sequence] = field(default_factory=list)

    def spend(self, tokens: int) -> None:
        self.budget -= tokens
        self.is_empty &= not tokens


class PagedScheduler:
    """Schedules chunked prefill and decoding in one batch, with prefix caching and speculation.

    When blocks run out the youngest sequence is preempted, so the oldest always finishes.
    """

    def __init__(
        self, config: SchedulerConfig, reserve: Callable[[int], None], counters: Counter[str] | None = None
    ) -> None:
        """`reserve(n)` grows the cache to n blocks. If it runs out of memory, it must leave the cache as it was."""
        self._config, self._block_size, self._reserve = config, config.block_size, reserve
        reserve(config.num_blocks)
        self.counters: Counter[str] = Counter() if counters is None else counters
        self.sequences, self.block_manager = SequenceTable(), config.make_block_manager(self.counters)
        self._states = StateManager(config.num_states, self.counters) if config.num_states else None
        self._budget = TokenBudget(config.max_tokens)
        self._waiting = WaitingQueue(config.block_size)
        # The slots of the running sequences, oldest first.
        self._running = np.zeros(0, np.int64)
        # A recurrent state cannot be rolled back after a rejected draft.
        self._drafter = (
            Drafter(self.sequences, config.speculation) if config.speculation and not config.num_states else None
        )
        self._warned = False

    @property
    def wants_more(self) -> bool:
        config = self._config
        has_room = config.backlog or len(self._running) < config.max_rows
        return self.idle or bool(config.mix_groups and has_room and len(self._waiting) <= config.backlog)

    @property
    def idle(self) -> bool:
        return not self._waiting and not len(self._running)

    def add(self, sequences: list[Sequence]) -> None:
        config = self._config
        if not config.mix_groups:
            # An earlier group's cached blocks, or its growth of the cache, would change this group's batches.
            self._clear_cache()
            self.block_manager.capacity = config.num_blocks
            self._budget.restore()
        for sequence in sequences:
            if config.window:
                sequence.window, sequence.max_length = config.window, min(sequence.max_length, config.window.reach)
            if not config.prefix_sharing:
                sequence.scope = object()
        self._waiting.add(sequences)

    def schedule(self) -> ScheduledBatch:
        if self._states:
            self._states.begin_step()
        if self._config.long_above:
            self._restart_long_rows(self._config.long_above)
        plan = _Plan(self._budget.tokens)
        # [4, spans], as from `columns_of`
        spans = self._continue_running_rows(plan)
        if self._config.mix_groups and self.sequences.replaying[spans[0]].any():
            self._add_drafts(spans, partial(replayed_draft, self.sequences), plan.budget, plan)
        if not plan.has_preempted and (started := self._start_waiting_rows(plan)):
            spans = np.concatenate([spans, columns_of(started)], axis=1)
        if self._drafter and not plan.has_preempted:
            num_free = self._drafter.free_tokens - (self._budget.tokens - plan.budget)
            self._add_drafts(spans, self._drafter.draft, min(num_free, plan.budget), plan)
        slots, starts, stops, num_outputs = spans[:, self._order_by_blocks(spans[0])]
        return ScheduledBatch(
            self.sequences, slots, starts, stops, num_outputs, plan.copies, plan.moves, plan.too_large,
            self.block_manager.pages, self._states.sources if self._states else None,
        )  # fmt: skip

    def advance(self, batch: ScheduledBatch) -> None:
        self.sequences.num_computed[batch.slots] = batch.stops
        self.block_manager.mark_ready()

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._deallocate(parent, keep=len(parent.block_table), continues=True)
        self._waiting.resume(children)

    def release(self, sequence: Sequence) -> None:
        # The last token's position may hold the keys of a draft that it has replaced.
        num_computed = sequence.num_computed
        self.sequences.truncate(np.array([sequence.slot]))
        kept_tokens = sequence.num_computed if sequence.has_next_turn else sequence.prompt_length
        keep = 0 if sequence.num_dropped else blocks_for(kept_tokens, self._block_size)
        self._deallocate(sequence, keep, continues=sequence.has_next_turn and sequence.num_computed == num_computed)
        self._budget.note_finished_row()

    def reject(self, slots: np.ndarray) -> None:
        """Roll back rejected drafts. A sequence keeps the blocks of those positions, since it soon needs them again."""
        self.sequences.truncate(slots)
        self.sequences.replaying[slots] = 0
        if self._drafter:
            self._drafter.back_off(slots)
        for sequence in self._sequences_at(slots) if self._states else ():
            if sequence.block_table:  # A recurrent state cannot be rolled back, so the sequence restarts.
                self._deallocate(sequence, keep=len(sequence.block_table))
                self._waiting.resume([sequence])

    def shrink(self, batch: ScheduledBatch) -> bool:
        # The failed step wrote some layers and not others, so nothing in the cache can be trusted.
        self.sequences.truncate(self._running)
        for sequence in (running := self._sequences_at(self._running)):
            _forget_cache(sequence)
        self._clear_cache()
        self._waiting.resume(running)
        self._running = self._running[:0]
        # Only an image, which cannot be chunked, exceeds the budget.
        if batch.num_tokens == 1 or (len(batch) == 1 and batch.num_tokens > self._budget.tokens):
            self._budget.restore()  # One row is at fault, so the others need no smaller steps.
            return False
        self._budget.halve(batch.num_tokens)
        return True

    def _sequences_at(self, slots: np.ndarray) -> list[Sequence]:
        return list(map(self.sequences.sequences.__getitem__, slots.tolist()))

    def _continue_running_rows(self, plan: _Plan) -> np.ndarray:
        """The running rows' spans, as `columns_of`. Rows that decode within a block, as most do, are vectorised."""
        table, running, window = self.sequences, self._running, self._config.window
        starts, num_dropped, is_ready = (
            table.num_computed[running],
            table.num_dropped[running],
            table.blocked[running] == 0,
        )
        index = starts + num_dropped
        decodes = is_ready & (starts % self._block_size > 0) & (index + 1 == table.tokens.lengths[running])
        decodes &= index >= table.prompt_lengths[running]
        if window:
            decodes &= index < window.boundary(num_dropped)
        params, others = np.flatnonzero(decodes), np.flatnonzero(is_ready & ~decodes)
        spans, taken = [], 0

        def take_decoding_rows(count: int) -> None:
            nonlocal taken
            more = max(0, min(count - taken, plan.budget))
            plan.spend(more)
            taken += more

        for at, older in zip(others.tolist(), np.searchsorted(params, others).tolist(), strict=True):
            if at >= len(self._running):  # Preempting shortens the running rows, but only at their end.
                break
            take_decoding_rows(older)
            if plan.budget > 0 and (span := self._next_span(table.sequences[running[at]], plan)):
                spans.append(span)
        take_decoding_rows(int(np.searchsorted(params, len(self._running))))
        columns = np.ones((4, taken), np.int64)
        columns[0], columns[1] = running[params[:taken]], starts[params[:taken]]
        columns[2] += columns[1]
        return np.concatenate([columns, columns_of(spans)], axis=1) if spans else columns

    def _add_drafts(self, spans: np.ndarray, source: _DraftSource, room: int, plan: _Plan) -> None:
        """Extend, in place, the spans that end at their sequence's last token. A draft never preempts a row."""
        if room <= 0:
            return
        table, config, (slots, _, stops, _) = self.sequences, self._config, spans
        lengths, num_dropped, limits = table.tokens.lengths[slots], table.num_dropped[slots], table.draft_limits[slots]
        # No draft may cross into a new XL segment or LongRoPE's long frequencies.
        if config.window:
            limits = np.minimum(limits, config.window.boundary(num_dropped) - 1)
        elif config.long_above:
            limits = np.where(table.long[slots], limits, np.minimum(limits, config.long_above - 1))
        rows = np.flatnonzero((stops + num_dropped == lengths) & (lengths < limits))
        if not len(rows):
            return
        slots, stops = slots[rows], stops[rows]
        counts, tokens = source(slots, (limits - lengths)[rows], room)
        if not len(tokens):
            return
        owners, depths = ragged_range(counts)
        for at in np.flatnonzero(stops + counts > table.block_tables.lengths[slots] * self._block_size).tolist():
            self.block_manager.slide(sequence := table.sequences[slots[at]])
            spare = max(0, self.block_manager.available - len(self._running))
            counts[at] = min(counts[at], (len(sequence.block_table) + spare) * self._block_size - stops[at])
            self.block_manager.extend(sequence, stops[at] + counts[at])
        table.tokens.extend(slots, counts, tokens := tokens[depths < counts[owners]])
        spans[2:, rows] += counts
        plan.spend(len(tokens))
        self.counters["drafted_tokens"] += len(tokens)

    def _order_by_blocks(self, slots: np.ndarray) -> np.ndarray:
        """Sort by block table, so that neighbouring spans can share their reads of a common prefix."""
        if len(slots) < 2:
            return np.arange(len(slots))
        blocks, lengths = self.sequences.block_tables, self.sequences.block_tables.lengths[slots]
        # Big-endian bytes sort like the block tables. Below level `row`, this order affects the results' bits.
        tables = np.column_stack([blocks.padded(slots, lengths), lengths.astype(np.int32)]).astype(">u4")
        return tables.view(f"V{tables[0].nbytes}")[:, 0].argsort(kind="stable")

    def _clear_cache(self) -> None:
        self.block_manager.clear()
        if self._states:
            self._states.clear()

    def _restart_long_rows(self, threshold: int) -> None:
        table, running = self.sequences, self._running
        is_grown = (table.tokens.lengths[running] > threshold) & (table.long[running] == 0)
        grown = [] if self._config.window else self._sequences_at(running[is_grown])
        for sequence in grown:
            self._deallocate(sequence, keep=blocks_for(sequence.prompt_length, self._block_size))
        self._waiting.resume(grown)

    def _start_waiting_rows(self, plan: _Plan) -> list[TokenSpan]:
        spans: list[TokenSpan] = []
        # Sequences that wait a step for a prefix which this step computes.
        postponed: list[Sequence] = []
        room = self._config.max_rows - len(self._running)
        if self._states and self._waiting:  # A fork's branches need slots at once, before its snapshot is lost.
            branches = sum(map(attrgetter("branches"), self._sequences_at(self._running)))
            room = min(self._config.max_rows, self._states.max_running) - branches
        while self._waiting and plan.budget > 0 and room > 0:
            sequence = self._waiting.first
            if not self._cache_can_hold(sequence):
                plan.too_large.append(self._waiting.pop())
                continue
            if not (matched := self._match(sequence)):
                postponed.append(self._waiting.pop())
            elif span := self._admit(sequence, *matched, plan):
                spans.append(span)
            else:
                break
            room -= sequence.branches if self._states else 1
        self._waiting.resume(postponed)
        return spans

    def _next_span(self, sequence: Sequence, plan: _Plan) -> TokenSpan | None:
        """A running sequence's next span, if it gets one. Younger sequences are preempted to make room."""
        preempted = None
        self.block_manager.slide(sequence)
        while preempted is not sequence:
            start, length = sequence.num_computed, len(sequence.view)
            if start == length and self._can_enter_segment(sequence):
                self._enter_segment(sequence, plan.moves)
            elif start < length and self._has_room(sequence, stop := _chunk_end(sequence, start, plan)):
                return self._span(sequence, stop, plan) if stop > start else None
            else:
                self._preempt(preempted := self.sequences.sequences[self._running[-1]])
                plan.has_preempted = True
        return None

    def _cache_can_hold(self, sequence: Sequence) -> bool:
        """Whether the sequence fits in the cache alone, after growing the cache as far as the device allows."""
        wanted = self.block_manager.needed_alone(sequence.max_length)
        needed = wanted if sequence.window else self.block_manager.needed_alone(sequence.length)
        if needed <= self.block_manager.capacity:
            return True
        if not self._warned:
            logger.warning(
                "The cache holds {} tokens and one row needs up to {}, so it grows to fit one row at a time. "
                "A larger hardware.cache_memory would be faster.",
                self.block_manager.capacity * self._block_size,
                sequence.max_length,
            )
            self._warned = True
        while not if_it_fits(partial(self._grow, wanted)):
            if wanted == needed:
                return False
            wanted = (needed + wanted) // 2  # The sequence may well end before its limit.
        return True

    def _grow(self, blocks: int) -> bool:
        self._reserve(blocks)
        self.block_manager.capacity = blocks
        return True

    def _admit(self, sequence: Sequence, match: PrefixMatch, cached: int, plan: _Plan) -> TokenSpan | None:
        """Start the first waiting sequence, if there is room."""
        # A spare block for each running row keeps a newcomer from being preempted at once.
        fits = (
            self.block_manager.cost_of(match, len(sequence.view)) + len(self._running) <= self.block_manager.available
        )
        if not fits or (stop := _chunk_end(sequence, match.length, plan)) == match.length:
            return None
        if self._states and not self._states.start(sequence, match.length):
            return None
        self._running = np.concatenate([self._running, [self._waiting.pop().slot]])
        plan.copies += self.block_manager.take(sequence, match)
        sequence.num_computed, sequence.num_indexed = match.length, len(match.shared) * self._block_size
        if self._states:
            self._states.plan_snapshots(sequence, cached, self._waiting)
        self.counters["prefix_hit_tokens"] += match.length
        return self._span(sequence, stop, plan)

    def _match(self, sequence: Sequence) -> tuple[PrefixMatch, int] | None:
        """The prefix that the sequence can start from, and the length of its match in the blocks alone.

        None if it should wait a step for a prefix that is being computed.
        """
        window, threshold = sequence.window, self._config.long_above
        if window and window.form == "tokens":
            sequence.num_dropped = window.dropped_at(sequence.first_output)  # No earlier segment matters.
        view = sequence.view
        sequence.long = bool(threshold and not window and len(view) > threshold)
        # Tokens whose outputs are wanted are always computed.
        known = view[: min(len(view) - 1, sequence.first_output - sequence.num_dropped)]
        cached = match = self.block_manager.match(sequence.cache_scope, known)
        if window and sequence.carried and match.length < window.sinks + window.memory:
            sequence.num_dropped, sequence.carried = 0, None  # The XL memory was evicted: restart.
            return self._match(sequence)
        if (snapshots := self._states.usable_lengths(sequence, len(known)) if self._states else []) is None:
            return None
        while True:
            usable = max((length for length in snapshots if length <= match.length), default=match.length)
            if run := sequence.images and sequence.images.run_around(usable):
                if self.block_manager.is_being_computed(match):
                    return None
                usable = run[0]
            if usable == match.length:
                return match, cached.length
            match = self.block_manager.match(sequence.cache_scope, known[:usable])

    def _has_room(self, sequence: Sequence, stop: int) -> bool:
        return blocks_for(stop, self._block_size) - len(sequence.block_table) <= self.block_manager.available

    def _can_enter_segment(self, sequence: Sequence) -> bool:
        room = self.block_manager.available + self.block_manager.gain_of_releasing(sequence.block_table)
        return blocks_for(sequence.max_length, self._block_size) <= room

    def _enter_segment(self, sequence: Sequence, moves: list[CacheMove]) -> None:
        """Move a sequence that has computed its whole view on to the next XL segment."""
        window, sources = sequence.window, sequence.block_table
        assert window is not None
        shift = window.dropped_at(sequence.num_dropped + sequence.num_computed) - sequence.num_dropped
        self.block_manager.release(sources, keep=0)
        sequence.num_dropped += shift
        _forget_cache(sequence)
        if window.form == "keys":
            sequence.carried, sequence.num_computed = object(), window.sinks + window.memory
            if sequence.num_computed:
                targets = self.block_manager.extend(sequence, sequence.num_computed)
                moves.append(CacheMove(sources, targets, window.sinks, shift, sequence.num_computed))

    def _span(self, sequence: Sequence, stop: int, plan: _Plan) -> TokenSpan:
        if self._states:
            stop = self._states.next_stop(sequence, stop)
            self._states.begin_span(sequence)
        blocks, span = self.block_manager.extend(sequence, stop), TokenSpan.up_to(sequence, stop)
        # Other rows rarely share generated tokens, so those are indexed only when the sequence is deallocated.
        if span.start + sequence.num_dropped < sequence.prompt_length or stop - span.start > 1:
            self._index(sequence, blocks, stop, ready=False)
        plan.spend(stop - span.start)
        return span

    def _index(self, sequence: Sequence, blocks: list[int], stop: int, ready: bool) -> None:
        """Register tokens up to `stop` for prefix caching. Drafted and pending tokens are never registered."""
        if (stop := min(stop, sequence.num_final - sequence.num_dropped)) > sequence.num_indexed:
            self.block_manager.index(blocks, sequence.view, sequence.num_indexed, stop, ready)
            sequence.num_indexed = stop

    def _preempt(self, sequence: Sequence) -> None:
        self._deallocate(sequence, keep=len(sequence.block_table), continues=True)
        self._waiting.resume([sequence])
        self.counters["preemptions"] += 1

    def _deallocate(self, sequence: Sequence, keep: int, continues: bool = False) -> None:
        if not (blocks := sequence.block_table):
            return self._waiting.remove(sequence)  # Preempted while its last result was pending.
        self._running = self._running[self._running != sequence.slot]
        if self._states:
            self._states.leave(sequence, continues)
        self._index(sequence, blocks, min(sequence.num_computed, keep * self._block_size), ready=True)
        self.block_manager.release(blocks, keep, sequence.num_passed_blocks)
        return _forget_cache(sequence)


def _forget_cache(sequence: Sequence) -> None:
    sequence.block_table, sequence.num_computed, sequence.num_indexed, sequence.num_passed_blocks = [], 0, 0, 0


def _chunk_end(sequence: Sequence, start: int, plan: _Plan) -> int:
    """Where the next chunk ends: never inside a bidirectional image, even if a step's first span overspends."""
    stop = min(len(sequence.view), start + plan.budget)
    if run := sequence.images and sequence.images.run_around(stop):
        return run[1] if run[0] <= start and plan.is_empty else run[0]
    return stop


class TokenBudget:
    """The token limit of a step: halved after running out of memory, and doubled again as rows finish."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.restore()

    def restore(self) -> None:
        self.tokens = self._max_tokens
        # A failed step loses the whole cache, so each failed raise doubles the rows to wait for before the next.
        self._patience, self._finished, self._raised = 1, 0, False

    def halve(self, failed_tokens: int) -> None:
        self._patience *= 2 if self._raised else 1
        self.tokens, self._finished, self._raised = failed_tokens // 2, 0, False

    def note_finished_row(self) -> None:
        self._finished += 1
        if self._finished < self._patience:
            return
        self._finished = 0
        if self.tokens < self._max_tokens:
            self.tokens, self._raised = min(self._max_tokens, 2 * self.tokens), True
