"""The head that scores: has the log-probabilities of given tokens computed, and gathers them."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch, TokenSpan
from rowmill.backends.types.conditions import embeddings_of
from rowmill.backends.types.outputs import Outputs, Pending, Scored
from rowmill.backends.types.protocols import Collected, SequenceUpdate
from rowmill.backends.types.requests import ScoreRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, Result, Scores
from rowmill.backends.types.sequence import Sequence, SequenceTable


@dataclass
class _Tally:
    """What has been found of one request, which may be spread over several sequences."""

    request: ScoreRequest
    logprobs: list[list[float]]
    greedy: list[bool]
    missing: int
    failed: bool = False
    # By passage: its tokens' alternatives, a step at a time.
    top: dict[int, list[np.ndarray]] = field(default_factory=dict)

    def scores(self) -> Scores:
        top = np.concatenate([step for _, steps in sorted(self.top.items()) for step in steps]) if self.top else None
        return Scores(self.request.key, self.logprobs, self.greedy, top)


@dataclass(frozen=True)
class _Work:
    tally: _Tally
    # The passages that its logits score. Several: it is their common context.
    passages: list[int] = field(default_factory=list)


class ScoringProcessor:
    def __init__(self, share_up_to: int | None, codebooks: np.ndarray | None) -> None:
        """A passage longer than `share_up_to` is computed in one piece, since its length decides its positions."""
        self._share_up_to, self._codebooks = share_up_to, codebooks

    def start(self, table: SequenceTable, group: int, request: ScoreRequest) -> list[Sequence]:
        passages = request.passages
        tally = _Tally(request, [[] for _ in passages], [True] * len(passages), sum(p.scored for p in passages))
        by_context: dict[object, list[int]] = {}
        for index, passage in enumerate(passages):
            shares = self._share_up_to is None or len(passage.tokens) <= self._share_up_to
            by_context.setdefault(passage.tokens[: -passage.scored] if shares else index, []).append(index)
        sequences, embeddings = [], embeddings_of(request.conditions, self._codebooks)
        for members in by_context.values():
            first = passages[members[0]]
            context = len(first.tokens) - first.scored
            tokens = first.tokens[: context if len(members) > 1 else -1]
            longest = max(len(passages[index].tokens) for index in members) - 1
            branches = max(1, sum(passages[index].scored > 1 for index in members))
            fields = {"work": _Work(tally, members), "branches": branches, "consumed": context - 1}
            sequences.append(table.add(group, tokens, context, longest, embeddings=embeddings, **fields))
        return sequences

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        tally = sequence.work.tally
        already, tally.failed = tally.failed, True
        return [] if already else [Failure(tally.request.key, error, retryable)]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[Collected]:
        spans = batch.with_outputs
        live: list[TokenSpan] = []
        rows: list[np.ndarray] = []
        tokens: list[np.ndarray] = []
        for span, row in zip(spans, np.cumsum([0, *(span.outputs for span in spans)]), strict=False):
            if not span.sequence.ended:
                work, first = span.sequence.work, span.sequence.first_output + 1
                passages = (work.tally.request.passages[index] for index in work.passages)
                live.append(span)
                rows.append(np.arange(row, row + span.outputs).repeat(len(work.passages)))
                tokens.append(np.array([each.tokens[first : first + span.outputs] for each in passages]).T.ravel())
        if not live:
            return lambda: Collected([])
        top = max(span.sequence.work.tally.request.top_logprobs for span in live)
        scored = outputs.score(np.concatenate(rows), np.concatenate(tokens), top)
        for sequence, _, _, count in live:
            sequence.consumed = sequence.first_output + count
            sequence.blocked = sequence.consumed == sequence.length
        return partial(self._collect, live, scored)

    def _collect(self, spans: list[TokenSpan], scored: Pending[Scored]) -> Collected:
        offsets = np.cumsum([span.outputs * len(span.sequence.work.passages) for span in spans])[:-1]
        by_span = (np.split(values, offsets) for values in scored() if values is not None)
        return Collected(list(map(self._record, spans, *by_span)))

    def _record(
        self, span: TokenSpan, logprobs: np.ndarray, greedy: np.ndarray, top: np.ndarray | None = None
    ) -> SequenceUpdate:
        sequence = span.sequence
        tally, members = sequence.work.tally, sequence.work.passages
        if tally.failed or np.isnan(logprobs).any():
            return SequenceUpdate(sequence, self.fail(sequence, NOT_A_NUMBER, False), [])
        shape = (span.outputs, len(members))
        for index, own, best in zip(members, logprobs.reshape(shape).T, greedy.reshape(shape).T, strict=True):
            tally.logprobs[index] += own.tolist()
            tally.greedy[index] &= bool(best.all())
        if top is not None and (count := tally.request.top_logprobs):
            for at, index in enumerate(members):
                tally.top.setdefault(index, []).append(top[at :: len(members), :count].copy())
        tally.missing -= len(logprobs)
        successors = [] if sequence.blocked else [sequence]
        if len(members) > 1:
            rests = {index: tally.request.passages[index].tokens[sequence.length : -1] for index in members}
            successors = [sequence.branch(list(rest), _Work(tally, [index])) for index, rest in rests.items() if rest]
        results: list[Result] = [] if tally.missing else [tally.scores()]
        return SequenceUpdate(sequence, results, successors)
