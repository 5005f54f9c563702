"""One sample while it is being generated: when it ends, and what its text is."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from rowmill.backends.heads.shifts import SampleShifts
from rowmill.backends.heads.stops import Stops
from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.types.outputs import ALTERNATIVE, DrawSettings
from rowmill.backends.types.requests import Decoding, Sample
from rowmill.backends.types.results import NOT_A_NUMBER, Failure, FinishReason, Generation

RECORD = np.dtype([("settings", np.float64, len(DrawSettings._fields)), ("seed", np.uint64)])


class Completion:
    __slots__ = (
        "_continuation", "_decoded", "_history", "_logprobs", "_noted", "_prompt", "_searched", "_seen", "_shifts",
        "_stops", "_tokenizer", "constraint", "decoding", "key", "limit", "matcher", "record", "tokens", "top",
    )  # fmt: skip

    def __init__(
        self, sample: Sample, prompt: Sequence[int], decoding: Decoding, stops: Stops, tokenizer: Tokenizer | None
    ) -> None:
        self.key, self.decoding, self.limit = sample.key, decoding, decoding.max_new_tokens
        self._prompt, self._stops, self._tokenizer = prompt, stops, tokenizer
        settings = DrawSettings(sample.temperature, *(getattr(decoding, name) for name in DrawSettings._fields[1:]))
        # One RECORD as bytes, since every step joins those of all samples.
        self.record = np.array((settings, sample.seed), RECORD).tobytes()
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        # The one that holds for its next token.
        self.constraint = decoding.constraint
        # The bytes of each token's alternatives.
        self.top = bytearray()
        # These are made when they are first needed, so that waiting rows hold none.
        self.matcher: LLMatcher | None = None
        self._continuation: Continuation | None = None
        self._seen: set[int] = set()
        self._history = array("q")
        self._shifts: SampleShifts | None = None
        # How many of its tokens have been decoded, and how many are in the history. No stop string starts in the
        # characters that have been searched.
        self._decoded = self._noted = self._searched = 0

    @property
    def is_masked(self) -> bool:
        return self.constraint is not None

    def amend_mask(self, mask: np.ndarray) -> None:
        """It is its matcher's, or else allows every token."""

    def shifts(self) -> SampleShifts:
        self._shifts = self._shifts or SampleShifts(self.decoding)
        self._shifts.catch_up(self.tokens)
        return self._shifts

    def history(self) -> "array[int]":
        """The distinct ids that the repetition penalty applies to."""
        if self.decoding.repetition_penalty != 1:
            new = {*(() if self._seen else self._prompt), *self.tokens[self._noted :]} - self._seen
            self._seen |= new
            self._history.extend(new)
            self._noted = len(self.tokens)
        return self._history

    def push(self, token: int, logprob: float) -> Generation | Failure | None:
        """Take the next token. Returns the result if it is the last."""
        if not math.isfinite(logprob):
            return Failure(self.key, NOT_A_NUMBER)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        return self._follow(token)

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
        top = np.frombuffer(self.top, ALTERNATIVE).reshape(len(self.tokens), -1) if self.top else None
        return Generation(self.key, text, self.tokens, self._logprobs, reason, top=top)
