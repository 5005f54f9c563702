"""The stop conditions of generation: token ids and stop strings."""

import numpy as np

from rowmill.backends.model.text import UNFINISHED, Tokenizer
from rowmill.backends.types.requests import SamplingParams


class StopConditions:
    """The stop tokens and strings of one set of sampling parameters, shared by all rows that have it."""

    def __init__(self, params: SamplingParams, eos_ids: frozenset[int], tokenizer: Tokenizer | None) -> None:
        self.strings, self._tokenizer = params.stop, tokenizer
        self.eos_ids = frozenset() if params.ignore_eos else eos_ids
        # Special tokens never appear in the text, so a stop string that is one is matched by its id.
        special = tokenizer.special_ids if tokenizer else {}
        self.ids = self.eos_ids | {*params.stop_token_ids, *(special[s] for s in self.strings if s in special)}
        self.longest = max(map(len, self.strings), default=0)
        self.last_characters = {UNFINISHED, *(stop[-1] for stop in self.strings)}
        # A stop string that contains U+FFFD can be completed by any token after a broken character.
        self.takes_any_token = any(UNFINISHED in stop for stop in self.strings)
        self._may_complete: dict[int, bool] = {}

    def may_complete_a_string(self, token: int) -> bool:
        """Whether the token has a stop string's last character, or a partial character. Saves most decoding."""
        if (known := self._may_complete.get(token)) is None:
            known = self.takes_any_token or _holds_any(self._tokenizer, token, self.last_characters)
            self._may_complete[token] = known
        return known

    def earliest_in(self, text: str) -> int | None:
        return min((offset for stop in self.strings if (offset := text.find(stop)) >= 0), default=None)


class StopTokenTable:
    """A lookup table of the tokens that may stop any sample, so that a step tests all its tokens at once."""

    def __init__(self, vocabulary: int, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._characters: set[str] = set()
        # By token id. A token that is neither has not been decoded yet.
        self._watched, self._harmless = np.zeros(vocabulary, bool), np.ones(vocabulary, bool)

    def add(self, stops: StopConditions) -> StopConditions:
        """Watch the tokens that may trigger `stops`, and return `stops`."""
        self._watched[[token for token in stops.ids if token < len(self._watched)]] = True
        self._watched |= stops.takes_any_token
        if stops.strings and not stops.last_characters <= self._characters:
            self._characters |= stops.last_characters
            self._harmless[:] = False
        return stops

    def may_stop(self, tokens: np.ndarray) -> np.ndarray:
        for token in set(tokens[~(self._watched[tokens] | self._harmless[tokens])].tolist()):
            self._watched[token] = _holds_any(self._tokenizer, token, self._characters)
            self._harmless[token] = not self._watched[token]
        return self._watched[tokens]


def _holds_any(tokenizer: Tokenizer | None, token: int, characters: set[str]) -> bool:
    assert tokenizer is not None
    # Decoded twice, since a text's first token may lose its leading space.
    return not characters.isdisjoint(tokenizer.decode([token, token]))
