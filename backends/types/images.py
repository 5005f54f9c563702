"""Images in a prompt. Each stands there as virtual tokens made from its content."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# No vocabulary reaches this far.
FIRST_VIRTUAL_TOKEN = 1 << 62


@dataclass(frozen=True)
class PromptImage:
    data: bytes
    digest: str
    # How many embeddings the vision tower makes of it.
    length: int
    # The (height, width) of those, for a model whose rotary positions follow them.
    grid: tuple[int, int] | None = None

    @property
    def tokens(self) -> list[int]:
        bits = np.frombuffer(hashlib.shake_256(self.digest.encode()).digest(8 * self.length), "<u8")
        return (bits >> 2 | FIRST_VIRTUAL_TOKEN).tolist()


@dataclass(frozen=True, eq=False)
class PlacedImages:
    """Those of one sequence."""

    images: list[PromptImage]
    # For each, the positions of its tokens.
    places: list[np.ndarray]
    # [length, width] in float32. It is asked only for what a step computes. None: the model's own code runs its tower.
    features: Callable[[PromptImage], np.ndarray] | None
    # The (start, stop) of each run of tokens that see one another both ways.
    runs: list[tuple[int, int]]
    # [positions up to the last image's end, 3] for rotary positions with axes. Text goes on from the largest.
    coordinates: np.ndarray | None = None

    @property
    def end(self) -> int:
        """The position after the last image."""
        return int(self.places[-1][-1]) + 1

    @property
    def shift(self) -> int:
        """How far the rotary position of a token after the last image is from its index."""
        return 0 if self.coordinates is None else int(self.coordinates[-1].max()) + 1 - len(self.coordinates)

    def embeddings(self, start: int, stop: int) -> list[np.ndarray]:
        assert self.features is not None
        wanted = (slice(*np.searchsorted(own, [start, stop])) for own in self.places)
        return [
            self.features(image)[own] for image, own in zip(self.images, wanted, strict=True) if own.stop > own.start
        ]

    def run_around(self, position: int) -> tuple[int, int] | None:
        """The run that a cut before this position would part."""
        return next((run for run in self.runs if run[0] < position < run[1]), None)

    def coordinates_of(self, positions: np.ndarray) -> np.ndarray:
        if (known := self.coordinates) is None:
            return positions[:, None]
        later = positions[:, None] + self.shift
        return np.where(positions[:, None] < len(known), known[np.minimum(positions, len(known) - 1)], later)
