"""The output processor for scoring supplied tokens."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch, SequenceUpdate, StepUpdates, TokenSpan
from rowmill.backends.types.outputs import Outputs, Pending, ScoredTokens
from rowmill.backends.types.prompts import embeddings_of
from rowmill.backends.types.requests import ScoreRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, Result, Scores
from rowmill.backends.types.sequence import Sequence, SequenceTable


@dataclass
class _PartialScores:
    """The scores so far of one request, which may be spread over several sequences."""

    request: ScoreRequest
    logprobs: list[list[float]]
    greedy: list[bool]
    num_missing: int
    failed: bool = False
    # By passage: the top log-probabilities from each step.
    top: dict[int, list[np.ndarray]] = field(default_factory=dict)

    def result(self) -> Scores:
        top = np.concatenate([step for _, steps in sorted(self.top.items()) for step in steps]) if self.top else None
        return Scores(self.request.key, self.logprobs, self.greedy, top)


@dataclass(frozen=True)
class _SequencePassages:
    scores: _PartialScores
    # Indices of the passages that this sequence scores. With several, the sequence is their common context.
    passages: list[int] = field(default_factory=list)


class ScoringProcessor:
    """Computes the log-probabilities of each passage. Passages with one context share it, and then fork."""

    def __init__(self, share_up_to: int | None, codebooks: np.ndarray | None) -> None:
        """A passage longer than `share_up_to` shares no context, since its length decides its rotary frequencies."""
        self._share_up_to, self._codebooks = share_up_to, codebooks

    def start(self, table: SequenceTable, group: int, request: ScoreRequest) -> list[Sequence]:
        passages = request.passages
        scores = _PartialScores(
            request, [[] for _ in passages], [True] * len(passages), sum(p.scored for p in passages)
        )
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
            fields = {"work": _SequencePassages(scores, members), "branches": branches, "num_consumed": context - 1}
            sequences.append(table.add(group, tokens, context, longest, embeddings=embeddings, **fields))
        return sequences

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        scores = sequence.work.scores
        already, scores.failed = scores.failed, True
        return [] if already else [Failure(scores.request.key, error, retryable)]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        spans = batch.with_outputs
        live: list[TokenSpan] = []
        rows: list[np.ndarray] = []
        tokens: list[np.ndarray] = []
        for span, row in zip(spans, np.cumsum([0, *(span.num_outputs for span in spans)]), strict=False):
            if not span.sequence.ended:
                work, first = span.sequence.work, span.sequence.first_output + 1
                passages = (work.scores.request.passages[index] for index in work.passages)
                live.append(span)
                rows.append(np.arange(row, row + span.num_outputs).repeat(len(work.passages)))
                tokens.append(
                    np.array([passage.tokens[first : first + span.num_outputs] for passage in passages]).T.ravel()
                )
        if not live:
            return lambda: StepUpdates([])
        top = max(span.sequence.work.scores.request.top_logprobs for span in live)
        scored = outputs.score(np.concatenate(rows), np.concatenate(tokens), top)
        for sequence, _, _, count in live:
            sequence.num_consumed = sequence.first_output + count
            sequence.blocked = sequence.num_consumed == sequence.length
        return partial(self._collect, live, scored)

    def _collect(self, spans: list[TokenSpan], scored: Pending[ScoredTokens]) -> StepUpdates:
        offsets = np.cumsum([span.num_outputs * len(span.sequence.work.passages) for span in spans])[:-1]
        by_span = (np.split(values, offsets) for values in scored() if values is not None)
        return StepUpdates(list(map(self._record, spans, *by_span)))

    def _record(
        self, span: TokenSpan, logprobs: np.ndarray, greedy: np.ndarray, top: np.ndarray | None = None
    ) -> SequenceUpdate:
        sequence = span.sequence
        scores, members = sequence.work.scores, sequence.work.passages
        if scores.failed or np.isnan(logprobs).any():
            return SequenceUpdate(sequence, self.fail(sequence, NOT_A_NUMBER, False), [])
        shape = (span.num_outputs, len(members))
        for index, passage_logprobs, is_greedy in zip(
            members, logprobs.reshape(shape).T, greedy.reshape(shape).T, strict=True
        ):
            scores.logprobs[index] += passage_logprobs.tolist()
            scores.greedy[index] &= bool(is_greedy.all())
        if top is not None and (count := scores.request.top_logprobs):
            for at, index in enumerate(members):
                scores.top.setdefault(index, []).append(top[at :: len(members), :count].copy())
        scores.num_missing -= len(logprobs)
        successors = [] if sequence.blocked else [sequence]
        if len(members) > 1:
            rests = {index: scores.request.passages[index].tokens[sequence.length : -1] for index in members}
            successors = [
                sequence.branch(list(rest), _SequencePassages(scores, [index])) for index, rest in rests.items() if rest
            ]
        results: list[Result] = [] if scores.num_missing else [scores.result()]
        return SequenceUpdate(sequence, results, successors)
