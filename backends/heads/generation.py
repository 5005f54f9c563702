"""The head that generates: has the next token of each sample drawn, and ends or forks its sequence."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from operator import attrgetter

import numpy as np

from rowmill.backends.heads.completion import RECORD, Completion
from rowmill.backends.heads.constraints import Guides
from rowmill.backends.heads.stops import Stops
from rowmill.backends.heads.thinking import ThinkingCompletion
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.conditions import embeddings_of
from rowmill.backends.types.outputs import Drawn, Draws, Outputs, Pending, Shifts
from rowmill.backends.types.protocols import Collected, Outcome
from rowmill.backends.types.requests import Decoding, GenerateRequest
from rowmill.backends.types.results import Failure, Result
from rowmill.backends.types.sequence import Sequence, Span, pending_token

_CACHED_STOPS = 256
# A GPU's step has a thousand samples, so these are gathered without a loop in Python.
_TOKENS, _LIMIT, _RECORD = map(attrgetter, ("tokens", "limit", "record"))


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


def _shifts_of(completions: list[Completion]) -> Shifts:
    own = [each.shifts() for each in completions]
    tokens = np.frombuffer(bytearray().join(each.tokens for each in own), np.int64)
    amounts = np.frombuffer(bytearray().join(each.amounts for each in own), np.float32)
    return Shifts(tokens, amounts, np.cumsum([0, *(len(each.tokens) for each in own)]))


class GenerationHead:
    """A sequence's `work` is the list of the completions that share it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        eos_ids: frozenset[int],
        codebooks: np.ndarray | None = None,
        fork_at_once: bool = False,
        threads: int = 1,
    ) -> None:
        """Samples share a sequence for as long as they draw the same tokens, or with `fork_at_once` only the prompt.

        That is for an engine which plans ahead: there a shared sequence would wait for each of its tokens.
        """
        self._tokenizer, self._codebooks = tokenizer, codebooks
        self._fork_at_once, self._threads = fork_at_once, threads
        # Until a request needs them, no step looks for masks, shifts or alternatives.
        self._any_masks = self._any_shifts = self._any_top = False
        self._vocabulary = min(vocabulary, tokenizer.vocabulary) if tokenizer else vocabulary
        self._eos_ids = eos_ids
        self._stops = lru_cache(_CACHED_STOPS)(partial(Stops, eos_ids=eos_ids, tokenizer=tokenizer))

    def start(self, group: int, request: GenerateRequest) -> list[Sequence]:
        prompt, decoding = request.prompt, request.decoding
        self._any_masks |= bool(decoding.constraint or decoding.thinking)
        self._any_shifts |= bool(decoding.logit_bias or decoding.presence_penalty or decoding.frequency_penalty)
        self._any_top |= bool(decoding.top_logprobs)
        stops = self._stops(
            Decoding(0, stop=decoding.stop, stop_token_ids=decoding.stop_token_ids, ignore_eos=decoding.ignore_eos)
        )
        kind: Callable[..., Completion] = Completion
        if thinking := decoding.thinking:
            markers = self._stops(Decoding(0, stop=tuple(filter(None, [thinking.end, thinking.header_end]))))
            kind = partial(ThinkingCompletion, markers=markers)
        work = [kind(sample, prompt, decoding, stops, self._tokenizer) for sample in request.samples]
        longest = len(prompt) + decoding.max_new_tokens - 1  # The last token is never fed back.
        embeddings = embeddings_of(request.conditions, self._codebooks)
        return [Sequence(group, list(prompt), len(prompt), longest, work, branches=len(work), embeddings=embeddings)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(completion.key, error, retryable) for completion in sequence.work]

    def submit(self, spans: list[Span], outputs: Outputs) -> Pending[Collected]:
        live = [output for output, span in enumerate(spans) if not span.sequence.ended]
        if not live:
            return lambda: Collected([])
        sequences = [spans[output].sequence for output in live]
        works: list[list[Completion]] = [sequence.work for sequence in sequences]
        completions, sizes = list(chain.from_iterable(works)), _integers(map(len, works))
        indices, steps = _integers(live), _integers(map(len, map(_TOKENS, completions)))
        drawn = outputs.draw(self._draws(completions, indices.repeat(sizes), steps))
        # Only a lone sample with tokens left to draw can take its next step before this one's result is back.
        goes_on = (sizes == 1) & (steps + 1 < _integers(map(_LIMIT, completions)))[sizes.cumsum() - 1]
        for sequence, token in zip(sequences, (pending_token(indices) * goes_on).tolist(), strict=True):
            if token:
                sequence.tokens.append(token)
            else:
                sequence.blocked = True
        return partial(self._collect, sequences, completions, drawn)

    def _draws(self, completions: list[Completion], outputs: np.ndarray, steps: np.ndarray) -> Draws:
        records = np.frombuffer(b"".join(map(_RECORD, completions)), RECORD)
        draws = Draws(
            outputs=outputs,
            settings=records["settings"].copy(),
            counters=np.stack([records["seed"], steps.astype(np.uint64)], axis=1),
            histories=np.zeros(0, np.int64),
            history_offsets=np.zeros(len(outputs) + 1, np.int64),
            masks=self._masks(completions),
            vocabulary=self._vocabulary,
            shifts=_shifts_of(completions) if self._any_shifts else None,
            top=max(each.decoding.top_logprobs for each in completions) if self._any_top else 0,
        )
        if (draws.setting("repetition_penalty") == 1).all():
            return draws
        histories = [each.history() for each in completions]
        joined = np.frombuffer(bytearray().join(histories), np.int64)
        return replace(draws, histories=joined, history_offsets=np.cumsum([0, *map(len, histories)]))

    def _collect(self, sequences: list[Sequence], completions: list[Completion], pending: Pending[Drawn]) -> Collected:
        tokens, logprobs, top = pending()
        if top is not None:
            for completion, own in zip(completions, top, strict=True):
                completion.top += own[: completion.decoding.top_logprobs].tobytes()
        drawn, outcomes = zip(tokens.tolist(), logprobs.tolist(), strict=True), []
        for sequence in sequences:
            if sequence.blocked:
                outcomes += self._unblock(sequence, drawn)
                continue
            token, logprob = next(drawn)
            sequence.tokens[-1] = token
            if result := sequence.work[0].push(token, logprob):
                outcomes.append(Outcome(sequence, [result], []))
        return Collected(outcomes, len(tokens))

    def _unblock(self, sequence: Sequence, drawn: Iterator[tuple[int, float]]) -> list[Outcome]:
        """Its samples end, part ways, or go on together."""
        results: list[Result] = []
        going_on: dict[object, list[Completion]] = {}
        for completion in sequence.work:
            token, logprob = next(drawn)
            if result := completion.push(token, logprob):
                results.append(result)
            else:
                going_on.setdefault(completion if self._fork_at_once else token, []).append(completion)
        if len(going_on) != 1:
            branches = [sequence.branch(work[0].tokens[-1:], work, len(work)) for work in going_on.values()]
            return [Outcome(sequence, results, branches)]
        sequence.work, sequence.blocked = going_on.popitem()[1], False
        sequence.tokens.append(sequence.work[0].tokens[-1])
        return [Outcome(sequence, results, [sequence])] if results else []

    def _masks(self, completions: list[Completion]) -> np.ndarray:
        if not (self._any_masks and any(each.is_masked for each in completions)):
            return np.zeros((len(completions), 0), np.int32)
        for each in completions:
            if each.matcher is None and each.constraint:
                each.matcher = self._guides.start(each.constraint)
        if any(matchers := [each.matcher for each in completions]):
            masks = self._guides.masks(matchers)
        else:
            masks = np.full((len(completions), -(-self._vocabulary // 32)), -1, np.int32)
        for each, mask in zip(completions, masks, strict=True):
            each.amend_mask(mask)
        return masks

    @cached_property
    def _guides(self) -> Guides:
        assert self._tokenizer is not None
        return Guides(self._tokenizer.to_json(), self._tokenizer.vocabulary, self._eos_ids, self._threads)
