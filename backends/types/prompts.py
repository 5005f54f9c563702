"""What a prompt can hold besides token ids: chat messages, images and conditioning vectors.

Images and vectors appear in a prompt as virtual tokens: ids beyond any vocabulary, hashed from their content. Prefix
caching and row keys therefore tell such rows apart with no special case.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

Messages = list[dict[str, Any]]
# The key of an assistant's message that holds `Generation.blocks`. No input has such a key.
SERVER_BLOCKS = "\0blocks"
_NO_OPTIONS: dict[str, Any] = {}


class Chat(Messages):
    """A list of messages, each with a text or a list of text and image parts as its content."""

    # Chat template variables for this chat, such as `tools`.
    options = _NO_OPTIONS
    # (code, detail) of each notice about content that the template drops, or that was converted for it.
    notes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, messages: Messages, options: dict[str, Any]) -> Self:
        chat = cls(messages)
        if options:
            chat.options = options
        return chat


def options_of(content: Any) -> dict[str, Any]:
    """The template variables of a `Chat`, or none for any other content."""
    return getattr(content, "options", _NO_OPTIONS)


def is_continued(messages: Messages) -> bool:
    """Whether the chat ends in an assistant message that the model should continue."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def text_of(content: str | list[dict[str, str]]) -> str:
    """A message's text. Parts are joined by line breaks, as in vLLM and llama.cpp."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def image_parts(messages: Messages) -> list[dict[str, Any]]:
    lists = (message["content"] for message in messages if not isinstance(message["content"], str))
    return [part for parts in lists for part in parts if part["type"] == "image"]


def with_text(message: dict[str, Any], text: str) -> dict[str, Any]:
    """A copy of `message` whose content is its images, if any, followed by `text`."""
    images = image_parts([message])
    return message | {"content": [*images, {"type": "text", "text": text}] if images else text}


# No vocabulary reaches this far.
FIRST_VIRTUAL_TOKEN = 1 << 62


@dataclass(frozen=True)
class PromptImage:
    """An encoded image in a prompt."""

    data: bytes
    digest: str
    # The number of embeddings that the vision tower produces, and so of virtual tokens.
    length: int
    # (height, width) of those embeddings, for models with multi-axis rotary positions.
    grid: tuple[int, int] | None = None

    @property
    def tokens(self) -> list[int]:
        bits = np.frombuffer(hashlib.shake_256(self.digest.encode()).digest(8 * self.length), "<u8")
        return (bits >> 2 | FIRST_VIRTUAL_TOKEN).tolist()


@dataclass(frozen=True, eq=False)
class SequenceImages:
    """The images of one sequence, and where their tokens are."""

    images: list[PromptImage]
    # The token positions of each image.
    positions: list[np.ndarray]
    # Computes an image's [length, width] float32 embeddings on demand. None if the model runs its own vision tower.
    features: Callable[[PromptImage], np.ndarray] | None
    # (start, stop) of each run of tokens with bidirectional attention.
    runs: list[tuple[int, int]]
    # Multi-axis rotary positions, [positions up to the last image's end, 3]. Later text continues from the largest.
    coordinates: np.ndarray | None = None

    @property
    def end(self) -> int:
        """The position after the last image."""
        return int(self.positions[-1][-1]) + 1

    @property
    def shift(self) -> int:
        """The rotary position of a token after the last image, minus its index."""
        return 0 if self.coordinates is None else int(self.coordinates[-1].max()) + 1 - len(self.coordinates)

    def embeddings(self, start: int, stop: int) -> list[np.ndarray]:
        """The embeddings of the image tokens at positions `start` to `stop`, one array per image."""
        assert self.features is not None
        parts = (slice(*np.searchsorted(positions, [start, stop])) for positions in self.positions)
        return [
            self.features(image)[part] for image, part in zip(self.images, parts, strict=True) if part.stop > part.start
        ]

    def run_around(self, position: int) -> tuple[int, int] | None:
        """The bidirectional run that a chunk boundary before `position` would split, if any."""
        return next((run for run in self.runs if run[0] < position < run[1]), None)

    def coordinates_of(self, positions: np.ndarray) -> np.ndarray:
        if (known := self.coordinates) is None:
            return positions[:, None]
        later = positions[:, None] + self.shift
        return np.where(positions[:, None] < len(known), known[np.minimum(positions, len(known) - 1)], later)


# By virtual token: a float32 vector, one frame's code for each codebook, or the image whose first token it is.
Conditions = dict[int, np.ndarray | PromptImage]


def virtual_token(values: np.ndarray) -> int:
    content = hashlib.sha256(values.dtype.str.encode() + values.tobytes()).digest()
    return FIRST_VIRTUAL_TOKEN | int.from_bytes(content[:8]) >> 2


def embeddings_of(conditions: Conditions | None, codebooks: np.ndarray | None) -> dict[int, np.ndarray]:
    """The vector of each non-image virtual token. `codebooks` is [codebooks, codes, width]."""
    return {
        token: values
        if codebooks is None or values.dtype == np.float32
        else codebooks[range(len(values)), values].sum(0)
        for token, values in (conditions or {}).items()
        if isinstance(values, np.ndarray)
    }
