"""XL memory: which earlier tokens a position sees."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rowmill.backends.types.paging import Integers


@dataclass(frozen=True)
class Window:
    """Segments are counted from a row's first token. Each sees the `memory` tokens before it, and the first `sinks`.

    A sequence's view is what its current segment sees, followed by the segment: its tokens without the `dropped`
    ones after the sinks. Positions count within the view, so they never grow past `reach`.
    """

    segment: int
    memory: int
    sinks: int
    # What the memory holds: each layer's input states, keys and values, or only tokens to encode again.
    form: Literal["states", "keys", "tokens"]

    @property
    def reach(self) -> int:
        return self.sinks + self.memory + self.segment

    def dropped_at(self, position: int) -> int:
        return max(0, position // self.segment * self.segment - self.memory - self.sinks)

    def boundary(self, dropped: Integers) -> Integers:
        """The index of the first token for which more than so many are dropped."""
        return ((dropped + self.memory + self.sinks) // self.segment + 1) * self.segment

    def view(self, tokens: np.ndarray, dropped: int) -> np.ndarray:
        return np.concatenate([tokens[: self.sinks], tokens[self.sinks + dropped : self.boundary(dropped)]])
