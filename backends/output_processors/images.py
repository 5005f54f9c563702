"""Tells each sequence of another head where its prompt's images stand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.images import FIRST_VIRTUAL_TOKEN, PlacedImages, PromptImage
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.protocols import Collected, OutputProcessor
from rowmill.backends.types.results import Result
from rowmill.backends.types.sequence import Sequence, SequenceTable


class ImageOutputProcessor:
    def __init__(
        self,
        inner: OutputProcessor,
        two_way: bool = False,
        features: Callable[[PromptImage], np.ndarray] | None = None,
        expect: Callable[[PromptImage], None] = lambda image: None,
    ) -> None:
        """`expect` is told of each image whose features may be asked for."""
        self._inner, self._two_way, self._features, self._expect = inner, two_way, features, expect

    def start(self, table: SequenceTable, group: int, request: Any) -> list[Sequence]:
        sequences = self._inner.start(table, group, request)
        for sequence in sequences if request.conditions else ():
            sequence.place_images(self._placed(sequence.tokens, request.conditions))
        return sequences

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[Collected]:
        return self._inner.submit(batch, outputs)

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return self._inner.fail(sequence, error, retryable)

    def _placed(self, tokens: np.ndarray, known: dict[int, PromptImage]) -> PlacedImages | None:
        images, places, left = [], [], np.flatnonzero(tokens >= FIRST_VIRTUAL_TOKEN)
        while len(left):
            images.append(image := known[int(tokens[left[0]])])
            places.append(left[: image.length])
            left = left[image.length :]
            self._expect(image)
        if not images:
            return None
        pieces = (piece for own in places for piece in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1))
        runs = [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces] if self._two_way else []
        return PlacedImages(
            images, places, self._features, runs, _coordinates(images, places) if images[0].grid else None
        )


def _coordinates(images: list[PromptImage], places: list[np.ndarray]) -> np.ndarray:
    """An image's tokens count its rows and columns on from its start, and text goes on from the largest of those."""
    parts, position, coordinate = [], 0, 0
    for image, own in zip(images, places, strict=True):
        assert image.grid is not None
        text = own[0] - position
        parts.append(np.arange(coordinate, coordinate + text).repeat(3).reshape(-1, 3))
        parts.append(np.indices((1, *image.grid)).reshape(3, -1).T + coordinate + text)
        position, coordinate = own[-1] + 1, coordinate + text + max(image.grid)
    return np.concatenate(parts)
