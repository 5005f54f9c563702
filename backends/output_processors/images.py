"""Image support for any output processor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowmill.backends.types.batch import OutputProcessor, ScheduledBatch, StepUpdates
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN, PromptImage, SequenceImages
from rowmill.backends.types.results import Result
from rowmill.backends.types.sequence import Sequence, SequenceTable


class ImageOutputProcessor:
    """Wraps an output processor, and records in each new sequence where its prompt's images are."""

    def __init__(
        self,
        inner: OutputProcessor,
        two_way: bool = False,
        features: Callable[[PromptImage], np.ndarray] | None = None,
        expect: Callable[[PromptImage], None] = lambda image: None,
    ) -> None:
        """`two_way` makes attention within an image bidirectional. `expect` hears of each image ahead of its use."""
        self._inner, self._two_way, self._features, self._expect = inner, two_way, features, expect

    def start(self, table: SequenceTable, group: int, request: Any) -> list[Sequence]:
        sequences = self._inner.start(table, group, request)
        for sequence in sequences if request.conditions else ():
            sequence.place_images(self._locate_images(sequence.tokens, request.conditions))
        return sequences

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        return self._inner.submit(batch, outputs)

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return self._inner.fail(sequence, error, retryable)

    def _locate_images(self, tokens: np.ndarray, by_first_token: dict[int, PromptImage]) -> SequenceImages | None:
        images, image_positions, remaining = [], [], np.flatnonzero(tokens >= FIRST_VIRTUAL_TOKEN)
        while len(remaining):
            images.append(image := by_first_token[int(tokens[remaining[0]])])
            image_positions.append(remaining[: image.length])
            remaining = remaining[image.length :]
            self._expect(image)
        if not images:
            return None
        pieces = (
            piece
            for positions in image_positions
            for piece in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        )
        runs = [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces] if self._two_way else []
        return SequenceImages(
            images,
            image_positions,
            self._features,
            runs,
            _coordinates(images, image_positions) if images[0].grid else None,
        )


def _coordinates(images: list[PromptImage], image_positions: list[np.ndarray]) -> np.ndarray:
    """Multi-axis rotary positions. An image counts rows and columns from its start; text resumes after the largest."""
    parts, position, coordinate = [], 0, 0
    for image, positions in zip(images, image_positions, strict=True):
        assert image.grid is not None
        text = positions[0] - position
        parts.append(np.arange(coordinate, coordinate + text).repeat(3).reshape(-1, 3))
        parts.append(np.indices((1, *image.grid)).reshape(3, -1).T + coordinate + text)
        position, coordinate = positions[-1] + 1, coordinate + text + max(image.grid)
    return np.concatenate(parts)
