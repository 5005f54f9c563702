"""One sample while it is being generated: when it ends, and what its text is."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher

from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.output_processors.constraints import Guides
from rowmill.backends.output_processors.stops import Stops
from rowmill.backends.types.outputs import ALTERNATIVE
from rowmill.backends.types.requests import Constraint, Sample, SamplingParams
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, FinishReason, Generation


class Completion:
    def __init__(
        self, sample: Sample, prompt: Sequence[int], decoding: SamplingParams, stops: Stops,
        tokenizer: Tokenizer | None,
        guides: Guides,
    ) -> None:  # fmt: skip
        self.sample, self.key, self.decoding, self.limit = sample, sample.key, decoding, decoding.max_new_tokens
        self._prompt, self._stops, self._tokenizer, self._guides = prompt, stops, tokenizer, guides
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        # The bytes of each token's alternatives. They may run ahead of the tokens.
        self.top = bytearray()
        # The one that holds for its next token.
        self.constraint = decoding.constraint
        # These are made when they are first needed, so that waiting rows hold none.
        self._matcher: LLMatcher | None = None
        self._continuation: Continuation | None = None
        # How many of its tokens have been decoded. No stop string starts in the characters that have been searched.
        self._decoded = self._searched = 0

    def __copy__(self) -> Self:
        """A copy that can take other tokens without changing this one. It keeps no alternatives."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.tokens, other._logprobs, other.top = self.tokens.copy(), self._logprobs.copy(), bytearray()
        other._matcher, other._continuation = self._matcher and self._matcher.deep_copy(), copy(self._continuation)
        return other

    @property
    def matcher(self) -> LLMatcher | None:
        if self.constraint and self._matcher is None:
            self._matcher = self._guides.start(self.constraint)
        return self._matcher

    @property
    def is_masked(self) -> bool:
        """Whether its next draw needs a mask."""
        return self.constraint is not None

    @property
    def may_be_masked(self) -> bool:
        """Whether any of its draws might."""
        return self.decoding.constraint is not None

    @property
    def next_visit(self) -> int:
        """The index of the next token that must be pushed, whichever it is. Before it, only its `Stops`' must."""
        return len(self.tokens) if self.is_masked else self.limit - 1

    def amend_mask(self, mask: np.ndarray) -> None:
        """Restrict `mask` in place. It comes from this sample's grammar, or allows all tokens if there is none."""

    def extend(self, tokens: list[int], logprobs: list[float]) -> None:
        """Take tokens that need not be pushed."""
        self.tokens += tokens
        self._logprobs += logprobs

    def push(self, token: int, logprob: float) -> Generation | Failure | None:
        """Take the next token. Returns the result if it is the last."""
        if not math.isfinite(logprob):
            return Failure(self.key, NOT_A_NUMBER)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        return self._follow(token)

    def _constrain(self, constraint: Constraint | None) -> None:
        """From the next token on."""
        self.constraint, self._matcher = constraint, None

    def _follow(self, token: int) -> Generation | Failure | None:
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
        """Searches only the text that is new, and what a stop string could reach back into."""
        continuation, start = self._decode(len(self.tokens)), self._searched
        self._searched = max(start, continuation.settled - self._stops.longest + 1)
        found = self._stops.earliest_in(continuation.text_from(start))
        return None if found is None else continuation.text[: start + found]

    def _text(self, tokens: int) -> str | None:
        return self._decode(tokens).text if self._tokenizer else None

    def _decode(self, tokens: int) -> Continuation:
        continuation = self._continued()
        continuation.extend(self.tokens[self._decoded : tokens])
        self._decoded = tokens
        return continuation

    def _continued(self) -> Continuation:
        assert self._tokenizer is not None
        self._continuation = self._continuation or Continuation(self._tokenizer, self._prompt)
        return self._continuation

    def _finish(self, text: str | None, reason: FinishReason) -> Generation:
        shape = -1, self.decoding.top_logprobs
        top = np.frombuffer(self.top, ALTERNATIVE).reshape(shape)[: len(self.tokens)] if self.top else None
        return Generation(self.key, text, self.tokens, self._logprobs, reason, top=top)
