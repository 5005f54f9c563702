"""What ends a generated sequence: token ids and stop strings."""

from rowmill.backends.model.text import UNFINISHED, Tokenizer
from rowmill.backends.types.requests import Decoding


class Stops:
    """Shared by all rows with the same settings."""

    def __init__(self, decoding: Decoding, eos_ids: frozenset[int], tokenizer: Tokenizer | None) -> None:
        self.strings, self._tokenizer = decoding.stop, tokenizer
        self.eos_ids = frozenset() if decoding.ignore_eos else eos_ids
        # Special tokens never appear in the text, so a stop string that is one is matched by its id.
        special = tokenizer.special_ids if tokenizer else {}
        self.ids = self.eos_ids | {*decoding.stop_token_ids, *(special[s] for s in self.strings if s in special)}
        self.longest = max(map(len, self.strings), default=0)
        self._last_characters = {UNFINISHED, *(stop[-1] for stop in self.strings)}
        self._may_complete: dict[int, bool] = {}

    def may_complete_a_string(self, token: int) -> bool:
        """Decoding is slow, and most tokens hold no stop string's last character, nor a part of any character."""
        if (known := self._may_complete.get(token)) is None:
            assert self._tokenizer is not None
            # Twice, since the first of a text may lose its space.
            text = self._tokenizer.decode([token, token])
            known = not self._last_characters.isdisjoint(text) or any(UNFINISHED in stop for stop in self.strings)
            self._may_complete[token] = known
        return known

    def earliest_in(self, text: str) -> int | None:
        return min((found for stop in self.strings if (found := text.find(stop)) >= 0), default=None)
