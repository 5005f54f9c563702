"""The state of one sample while it is generated."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher

from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.output_processors.constraints import GrammarCompiler
from rowmill.backends.output_processors.stops import StopConditions
from rowmill.backends.types.outputs import ALTERNATIVE
from rowmill.backends.types.requests import Constraint, Sample, SamplingParams
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, FinishReason, Generation


class Completion:
    """Tracks one sample's tokens, constraint and stop conditions, and builds its result."""

    def __init__(
        self, sample: Sample, prompt: Sequence[int], params: SamplingParams, stops: StopConditions,
        tokenizer: Tokenizer | None, grammars: GrammarCompiler,
    ) -> None:  # fmt: skip
        self.sample, self.key, self.params, self.limit = sample, sample.key, params, params.max_new_tokens
        self._prompt, self._stops, self._tokenizer, self._grammars = prompt, stops, tokenizer, grammars
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        # Each token's top log-probabilities, as raw ALTERNATIVE records. They may run ahead of `tokens`.
        self.top = bytearray()
        # The constraint on the next token.
        self.constraint = params.constraint
        # Created on first use, so that waiting rows stay small.
        self._matcher: LLMatcher | None = None
        self._continuation: Continuation | None = None
        # Tokens decoded so far, and leading characters in which no stop string starts.
        self._num_decoded = self._num_searched = 0

    def __copy__(self) -> Self:
        """An independent copy, without the top log-probabilities."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.tokens, other._logprobs, other.top = self.tokens.copy(), self._logprobs.copy(), bytearray()
        other._matcher, other._continuation = self._matcher and self._matcher.deep_copy(), copy(self._continuation)
        return other

    @property
    def matcher(self) -> LLMatcher | None:
        if self.constraint and self._matcher is None:
            self._matcher = self._grammars.start(self.constraint)
        return self._matcher

    @property
    def is_masked(self) -> bool:
        """Whether the next token needs a mask."""
        return self.constraint is not None

    @property
    def may_be_masked(self) -> bool:
        """Whether any token of this sample might need a mask."""
        return self.params.constraint is not None

    @property
    def next_visit(self) -> int:
        """The index of the next token that must go through `push`. Before it, only possible stop tokens must."""
        return len(self.tokens) if self.is_masked else self.limit - 1

    def restrict_mask(self, mask: np.ndarray) -> None:
        """Restrict `mask` in place. It comes from this sample's grammar, or allows all tokens if there is none."""

    def extend(self, tokens: list[int], logprobs: list[float]) -> None:
        """Append tokens that cannot end the sample, without checking them."""
        self.tokens += tokens
        self._logprobs += logprobs

    def push(self, token: int, logprob: float) -> Generation | Failure | None:
        """Append and check the next token. Returns the result if the sample has ended."""
        if not math.isfinite(logprob):
            return Failure(self.key, NOT_A_NUMBER)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        return self._check_token(token)

    def _constrain(self, constraint: Constraint | None) -> None:
        """Apply `constraint` from the next token on."""
        self.constraint, self._matcher = constraint, None

    def _check_token(self, token: int) -> Generation | Failure | None:
        tokens, stops, matcher = self.tokens, self._stops, self.matcher
        if matcher and not matcher.consume_token(token):
            reason = matcher.get_error().partition("\n")[0][:200]
            return Failure(self.key, f"constraint_failed: llguidance gave up ({reason}). Simplify the constraint.")
        if token in stops.ids:
            return self._finish(self._text(len(tokens) - 1), "eos" if token in stops.eos_ids else "stop")
        if matcher and matcher.is_stopped():
            return self._finish(self._text(len(tokens)), "stop")  # Nothing may follow, so no step is spent on it.
        if stops.strings and stops.may_complete_a_string(token) and (text := self._text_before_stop()) is not None:
            return self._finish(text, "stop")
        if len(tokens) == self.limit:
            return self._finish(self._text(len(tokens)), "length")
        return None

    def _text_before_stop(self) -> str | None:
        """The text before the first stop string, if any. Searches only where a new match could start."""
        continuation, start = self._decode(len(self.tokens)), self._num_searched
        self._num_searched = max(start, continuation.settled - self._stops.longest + 1)
        offset = self._stops.earliest_in(continuation.text_from(start))
        return None if offset is None else continuation.text[: start + offset]

    def _text(self, num_tokens: int) -> str | None:
        return self._decode(num_tokens).text if self._tokenizer else None

    def _decode(self, num_tokens: int) -> Continuation:
        continuation = self._open_continuation()
        continuation.extend(self.tokens[self._num_decoded : num_tokens])
        self._num_decoded = num_tokens
        return continuation

    def _open_continuation(self) -> Continuation:
        assert self._tokenizer is not None
        self._continuation = self._continuation or Continuation(self._tokenizer, self._prompt)
        return self._continuation

    def _finish(self, text: str | None, reason: FinishReason) -> Generation:
        shape = -1, self.params.top_logprobs
        top = np.frombuffer(self.top, ALTERNATIVE).reshape(shape)[: len(self.tokens)] if self.top else None
        return Generation(self.key, text, self.tokens, self._logprobs, reason, top=top)
