"""The head that scores: turns logits into the log-probabilities of given tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import ONE_CALLER, parallel_kernel
from rowmill.backends.kernels.cpu.sampler import log_probability
from rowmill.backends.types.conditions import embeddings_of
from rowmill.backends.types.requests import ScoreRequest
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, Result, Scores
from rowmill.backends.types.sequence import LOGIT_ROWS, Outcome, Sequence, Span


@dataclass
class _Tally:
    """What has been found of one request, which may be spread over several sequences."""

    request: ScoreRequest
    logprobs: list[list[float]]
    greedy: list[bool]
    missing: int
    failed: bool = False


@dataclass(frozen=True)
class _Work:
    tally: _Tally
    # The passages that its logits score. Several: it is their common context.
    passages: list[int] = field(default_factory=list)


class ScoringHead:
    def __init__(self, share_up_to: int | None, codebooks: np.ndarray | None) -> None:
        """A passage longer than `share_up_to` is computed in one piece, since its length decides its positions."""
        self._share_up_to, self._codebooks = share_up_to, codebooks
        _score_all(np.zeros((1, 1), np.float32), np.zeros(1, np.int64), np.zeros(1, np.int64))

    def start(self, group: int, request: ScoreRequest) -> list[Sequence]:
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
            tokens = list(first.tokens[: context if len(members) > 1 else -1])
            longest = max(len(passages[index].tokens) for index in members) - 1
            branches = max(1, sum(passages[index].scored > 1 for index in members))
            work = _Work(tally, members)
            sequences.append(
                Sequence(
                    group, tokens, context, longest, work, branches=branches, scored=context - 1, embeddings=embeddings
                )
            )
        return sequences

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        tally = sequence.work.tally
        already, tally.failed = tally.failed, True
        return [] if already else [Failure(tally.request.key, error, retryable)]

    def consume(self, spans: list[Span], logits: Callable[[slice], np.ndarray]) -> list[Outcome]:
        targets: list[tuple[int, int]] = []  # (row of the logits, token)
        row = 0
        for span in spans:
            work = span.sequence.work
            first = span.sequence.first_output + 1
            for index in work.passages:
                targets += enumerate(work.tally.request.passages[index].tokens[first : first + span.outputs], row)
            row += span.outputs
        rows, tokens = np.array(targets).T
        logprobs, greedy = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
        for start in range(0, row, LOGIT_ROWS):
            inside = (rows >= start) & (rows < start + LOGIT_ROWS)
            chunk = logits(slice(start, start + LOGIT_ROWS))
            with ONE_CALLER:
                logprobs[inside], greedy[inside] = _score_all(chunk, rows[inside] - start, tokens[inside])
        borders = np.cumsum([span.outputs * len(span.sequence.work.passages) for span in spans])[:-1]
        return list(map(self._record, spans, np.split(logprobs, borders), np.split(greedy, borders)))

    def _record(self, span: Span, logprobs: np.ndarray, greedy: np.ndarray) -> Outcome:
        sequence = span.sequence
        tally, members = sequence.work.tally, sequence.work.passages
        if tally.failed or np.isnan(logprobs).any():
            return Outcome(sequence, self.fail(sequence, NOT_A_NUMBER, False), [])
        shape = (len(members), span.outputs)
        for index, own, best in zip(members, logprobs.reshape(shape), greedy.reshape(shape), strict=True):
            tally.logprobs[index] += own.tolist()
            tally.greedy[index] &= bool(best.all())
        tally.missing -= len(logprobs)
        sequence.scored = sequence.first_output + span.outputs
        successors = [sequence] if sequence.scored < len(sequence.tokens) else []
        if len(members) > 1:
            rests = {index: tally.request.passages[index].tokens[len(sequence.tokens) : -1] for index in members}
            successors = [sequence.branch(list(rest), _Work(tally, [index])) for index, rest in rests.items() if rest]
        results: list[Result] = [] if tally.missing else [Scores(tally.request.key, tally.logprobs, tally.greedy)]
        return Outcome(sequence, results, successors)


@parallel_kernel
def _score_all(logits: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's log-probability under its row of the logits, and whether greedy decoding would choose it."""
    logprobs, greedy = np.empty(len(rows), np.float32), np.empty(len(rows), np.bool_)
    for index in prange(len(rows)):
        row, token = logits[rows[index]], tokens[index]
        logprobs[index] = log_probability(row, token)
        better = 0
        for other in range(len(row)):
            better += (row[other] > row[token]) | ((row[other] == row[token]) & (other < token))
        greedy[index] = better == 0
    return logprobs, greedy
