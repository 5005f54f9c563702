"""Decides when a generated sequence ends, and what its text is."""

from llguidance import LLMatcher

from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.types.requests import Decoding
from rowmill.backends.types.results import Failure, FinishReason, Generation


class Draft:
    """One sample while it is being generated."""

    def __init__(
        self,
        key: str,
        prompt: tuple[int, ...],
        decoding: Decoding,
        eos_ids: frozenset[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        self._key, self._decoding = key, decoding
        self._eos_ids = frozenset() if decoding.ignore_eos else eos_ids
        # Special tokens never appear in the text, so a stop string that is one is matched by its id.
        special = tokenizer.special_ids if tokenizer else {}
        self._stop_ids = {*decoding.stop_token_ids, *(special[stop] for stop in decoding.stop if stop in special)}
        self._continuation = Continuation(tokenizer, prompt) if tokenizer else None
        self._decoded = 0
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        # Made when the sample's first token is due, so that waiting rows hold none.
        self.matcher: LLMatcher | None = None

    def push(self, token: int, logprob: float) -> Generation | Failure | None:
        """Take the next token. Returns the result if it is the last."""
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self.matcher and not self.matcher.consume_token(token):
            reason = self.matcher.get_error().partition("\n")[0][:200]
            return Failure(self._key, f"constraint_failed: llguidance gave up ({reason}). Simplify the constraint.")
        if token in self._eos_ids or token in self._stop_ids:
            return self._finish(self._text(len(self.tokens) - 1), "eos" if token in self._eos_ids else "stop")
        if self.matcher and self.matcher.is_stopped():
            return self._finish(self._text(len(self.tokens)), "stop")  # Nothing may follow, so no step is spent on it.
        if self._decoding.stop and (text := self._text(len(self.tokens))):
            matches = [found for stop in self._decoding.stop if (found := text.find(stop)) >= 0]
            if matches:
                return self._finish(text[: min(matches)], "stop")
        if len(self.tokens) == self._decoding.max_new_tokens:
            return self._finish(self._text(len(self.tokens)), "length")
        return None

    def _text(self, tokens: int) -> str | None:
        if self._continuation is None:
            return None
        self._continuation.extend(self.tokens[self._decoded : tokens])
        self._decoded = tokens
        return self._continuation.text

    def _finish(self, text: str | None, reason: FinishReason) -> Generation:
        return Generation(self._key, text, self.tokens, self._logprobs, reason)
