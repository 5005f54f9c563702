"""The head that generates: turns logits into the next token of each sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rowmill.backends.heads.constraints import Guides
from rowmill.backends.heads.stops import Draft
from rowmill.backends.kernels.cpu.sampler import Draw, draw_tokens
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.conditions import embeddings_of
from rowmill.backends.types.requests import Decoding, GenerateRequest, Sample
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, Result
from rowmill.backends.types.sequence import LOGIT_ROWS, Outcome, Sequence, Span


@dataclass(frozen=True)
class _Work:
    decoding: Decoding
    # Samples share a sequence for as long as they draw the same tokens.
    samples: list[tuple[Sample, Draft]]


def _successors(sequence: Sequence, by_token: dict[int, list[tuple[Sample, Draft]]]) -> list[Sequence]:
    works = {token: _Work(sequence.work.decoding, samples) for token, samples in by_token.items()}
    if len(works) != 1:
        return [sequence.branch([token], work, len(work.samples)) for token, work in works.items()]
    token, sequence.work = works.popitem()
    sequence.tokens.append(token)
    return [sequence]


class GenerationHead:
    def __init__(
        self, tokenizer: Tokenizer | None, vocabulary: int, eos_ids: frozenset[int], codebooks: np.ndarray | None
    ) -> None:
        self._codebooks = codebooks
        self._tokenizer = tokenizer
        self._vocabulary = min(vocabulary, tokenizer.vocabulary) if tokenizer else vocabulary
        if not eos_ids and tokenizer and tokenizer.eos_id is not None:
            eos_ids = frozenset([tokenizer.eos_id])
        self._eos_ids = eos_ids
        # Compiles the sampler now, as part of loading.
        draw_tokens(np.zeros((1, 1), np.float32), [Draw(0, Sample(""), Decoding(1), (), 0)], 1)

    def start(self, group: int, request: GenerateRequest) -> list[Sequence]:
        prompt, decoding = request.prompt, request.decoding
        samples = [(s, Draft(s.key, prompt, decoding, self._eos_ids, self._tokenizer)) for s in request.samples]
        longest = len(prompt) + decoding.max_new_tokens - 1  # The last token is never fed back.
        work, embeddings = _Work(decoding, samples), embeddings_of(request.conditions, self._codebooks)
        return [Sequence(group, list(prompt), len(prompt), longest, work, branches=len(samples), embeddings=embeddings)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(sample.key, error, retryable) for sample, _ in sequence.work.samples]

    def consume(self, spans: list[Span], logits: Callable[[slice], np.ndarray]) -> list[Outcome]:
        sequences = [span.sequence for span in spans]
        chunks = (slice(start, start + LOGIT_ROWS) for start in range(0, len(spans), LOGIT_ROWS))
        return [outcome for chunk in chunks for outcome in self._extend(sequences[chunk], logits(chunk))]

    def _extend(self, sequences: list[Sequence], logits: np.ndarray) -> list[Outcome]:
        """`logits` has a row for the last token of each sequence."""
        draws = [
            Draw(row, sample, sequence.work.decoding, sequence.tokens, len(draft.tokens))
            for row, sequence in enumerate(sequences)
            for sample, draft in sequence.work.samples
        ]
        drawn = zip(*draw_tokens(logits, draws, self._vocabulary, self._masks(sequences)), strict=True)
        outcomes = []
        for sequence in sequences:
            results: list[Result] = []
            going_on: dict[int, list[tuple[Sample, Draft]]] = {}
            for sample, draft in sequence.work.samples:
                token, logprob = next(drawn)
                if not math.isfinite(logprob):
                    results.append(Failure(sample.key, NOT_A_NUMBER))
                elif result := draft.push(token, logprob):
                    results.append(result)
                else:
                    going_on.setdefault(token, []).append((sample, draft))
            generated = len(sequence.work.samples)
            outcomes.append(Outcome(sequence, results, _successors(sequence, going_on), generated))
        return outcomes

    def _masks(self, sequences: list[Sequence]) -> np.ndarray | None:
        if not any(sequence.work.decoding.constraint for sequence in sequences):
            return None
        matchers = []
        for sequence in sequences:
            for _, draft in sequence.work.samples:
                if draft.matcher is None and (constraint := sequence.work.decoding.constraint):
                    draft.matcher = self._guides.start(constraint)
                matchers.append(draft.matcher)
        return self._guides.masks(matchers)

    @cached_property
    def _guides(self) -> Guides:
        assert self._tokenizer is not None
        return Guides(self._tokenizer.to_json(), self._tokenizer.vocabulary, self._eos_ids)
