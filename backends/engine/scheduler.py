"""Continuous batching over a paged cache: running rows first, then as many new tokens as the budget allows."""

from collections import Counter, deque

from loguru import logger

from rowmill.backends.engine.blocks import BlockTable, Match
from rowmill.backends.types.paging import BLOCK, blocks_for
from rowmill.backends.types.route import Route
from rowmill.backends.types.sequence import Move, Sequence, Span, Step
from rowmill.backends.types.window import Window


def _in_starting_order(sequences: list[Sequence]) -> list[Sequence]:
    """Rows with a common prefix are neighbours, so that it is still cached when needed. Within that, those that may
    run longest go first: started last, they would end in a nearly empty batch."""

    def ordered(family: list[Sequence], depth: int) -> list[list[Sequence]]:
        branches: dict[tuple[int, ...], list[Sequence]] = {}
        for sequence in family:
            branches.setdefault(tuple(sequence.tokens[depth : depth + BLOCK]), []).append(sequence)
        return sorted(branches.values(), key=lambda branch: -max(each.max_length - len(each.tokens) for each in branch))

    found: list[Sequence] = []
    pending = [(sorted(sequences, key=lambda sequence: sequence.tokens), 0)]
    while pending:
        family, depth = pending.pop()
        if len(family) <= 1 or depth >= len(family[0].tokens) == len(family[-1].tokens):
            found += family
        else:
            pending += [(branch, depth + BLOCK) for branch in reversed(ordered(family, depth))]
    return found


class PagedScheduler:
    """Older sequences always win: when blocks run out the youngest is put back, so the oldest always finishes."""

    def __init__(
        self,
        blocks: int,
        max_rows: int,
        max_tokens: int,
        prefix_sharing: bool,
        mix_groups: bool,
        window: Window | None = None,
    ) -> None:
        self._window = window
        self.counters: Counter[str] = Counter()
        self.table = BlockTable(blocks, self.counters)
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._prefix_sharing, self._mix_groups = prefix_sharing, mix_groups
        self._limits = blocks, max_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._warned = False

    @classmethod
    def for_route(cls, route: Route, token_bytes: int, auto_tokens_per_row: int) -> "PagedScheduler":
        limits = route.limits
        tokens = limits.cache_bytes // token_bytes
        if route.cache_is_ceiling:
            tokens = min(tokens, limits.max_batch_rows * auto_tokens_per_row)
        sizes = max(1, tokens // BLOCK), limits.max_batch_rows, limits.max_batch_tokens
        return cls(*sizes, route.prefix_sharing, mix_groups=route.level == "row", window=route.window)

    @property
    def wants_more(self) -> bool:
        return self.idle or (self._mix_groups and not self._waiting and len(self._running) < self._max_rows)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, sequences: list[Sequence]) -> None:
        if not self._mix_groups:
            # What an earlier group left, or made the cache grow to, would change this group's batches.
            self.table.clear()
            self.table.capacity, self._max_tokens = self._limits
        for sequence in sequences:
            if self._window:
                sequence.window, sequence.max_length = self._window, min(sequence.max_length, self._window.reach)
            self._make_room_for(sequence)
            if not self._prefix_sharing:
                sequence.scope = object()
        self._waiting.extend(_in_starting_order(sequences))

    def schedule(self) -> Step:
        spans: list[Span] = []
        copies: list[tuple[int, int]] = []
        moves: list[Move] = []
        budget = self._max_tokens
        crowded = False
        while len(spans) < len(self._running) and budget:
            sequence = self._running[len(spans)]
            length = len(sequence.view)
            if sequence.computed == length:
                fits = self._cross_border(sequence, moves)
            else:
                stop = min(length, sequence.computed + budget)
                if fits := blocks_for(stop) - len(sequence.blocks) <= self.table.available:
                    spans.append(self._span(sequence, stop))
                    budget -= stop - sequence.computed
            if not fits:
                self._put_back(self._running[-1])
                crowded = True
        while self._waiting and budget and not crowded and len(self._running) < self._max_rows:
            sequence = self._waiting[0]
            if not self._admit(sequence, copies):
                break
            self._running.append(self._waiting.popleft())
            spans.append(self._span(sequence, min(len(sequence.view), sequence.computed + budget)))
            budget -= spans[-1].stop - spans[-1].start
        # Neighbours that hold the same blocks can read them once between them.
        spans.sort(key=lambda span: span.sequence.blocks)
        return Step(spans, copies, self.table.capacity, moves)

    def advance(self, step: Step) -> None:
        for span in step.spans:
            span.sequence.computed = span.stop
            self.table.mark_ready(span.sequence.blocks[span.start // BLOCK :])
        for move in step.moves:
            self.table.mark_ready(move.targets)

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        # The children go first in the queue and find the parent's blocks in the tree.
        self._leave(parent, keep=len(parent.blocks))
        self._waiting.extendleft(reversed(children))

    def release(self, sequence: Sequence) -> None:
        self._leave(sequence, keep=0 if sequence.dropped else blocks_for(sequence.prompt_length))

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
        match = self._match(sequence)
        needed = blocks_for(len(sequence.view)) - len(match.shared) + self.table.cost_of_holding(match.shared)
        # A spare block for each running row keeps a newcomer from being put back at once.
        if needed + len(self._running) > self.table.available:
            return False
        self.table.hold(match.shared)
        sequence.blocks, sequence.computed = list(match.shared), match.length
        if match.source is not None:
            self._write(sequence, match.length - 1, match.length)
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
        # Tokens whose logits are wanted are always computed.
        known = view[: min(len(view) - 1, sequence.first_output - sequence.dropped)]
        match = self.table.match(sequence.carried or sequence.scope, known)
        if window and sequence.carried and match.length < window.sinks + window.memory:
            sequence.dropped, sequence.carried = 0, None  # Its memory was evicted, so it starts again.
            return self._match(sequence)
        return match

    def _cross_border(self, sequence: Sequence, moves: list[Move]) -> bool:
        """Give a sequence that has computed its whole view the next one. False if there is no room for it."""
        window, sources = sequence.window, sequence.blocks
        assert window is not None
        if blocks_for(sequence.max_length) > self.table.available + self.table.gain_of_releasing(sources):
            return False
        shift = window.dropped_at(sequence.dropped + sequence.computed) - sequence.dropped
        self.table.release(sources, keep=0)
        sequence.dropped, sequence.blocks, sequence.computed = sequence.dropped + shift, [], 0
        if window.form == "keys":
            sequence.carried, sequence.computed = object(), window.sinks + window.memory
            if sequence.computed:
                self._write(sequence, 0, sequence.computed)
                moves.append(Move(sources, list(sequence.blocks), window.sinks, shift, sequence.computed))
        return True

    def _span(self, sequence: Sequence, stop: int) -> Span:
        self._write(sequence, sequence.computed, stop)
        return sequence.span(stop)

    def _write(self, sequence: Sequence, start: int, stop: int) -> None:
        self.table.write(sequence.carried or sequence.scope, sequence.blocks, sequence.view, start, stop)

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
