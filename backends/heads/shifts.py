"""What a logit bias and the presence and frequency penalties add to one sample's logits."""

from array import array
from collections import Counter

from rowmill.backends.types.requests import Decoding


class SampleShifts:
    def __init__(self, decoding: Decoding) -> None:
        self._decoding, self._biases = decoding, dict(decoding.logit_bias)
        self.tokens, self.amounts = array("q", self._biases), array("f", self._biases.values())
        self._places = {token: place for place, token in enumerate(self._biases)}
        self._counts: Counter[int] = Counter()
        self._noted = 0

    def catch_up(self, generated: list[int]) -> None:
        decoding = self._decoding
        for token in generated[self._noted :] if decoding.presence_penalty or decoding.frequency_penalty else ():
            if (place := self._places.setdefault(token, len(self.tokens))) == len(self.tokens):
                self.tokens.append(token)
                self.amounts.append(0)
            self._counts[token] += 1
            penalty = decoding.presence_penalty + decoding.frequency_penalty * self._counts[token]
            self.amounts[place] = self._biases.get(token, 0) - penalty
        self._noted = len(generated)
