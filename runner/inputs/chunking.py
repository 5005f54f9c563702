"""Cuts a text into pieces of at most so many tokens, at the ends of paragraphs and sentences where it can."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import regex

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.sources import ModelSources, content_of
from rowmill.backends.model.text import load_tokenizer
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Chunk
from rowmill.schemas.job import Job, Model
from rowmill.schemas.stored import ModelPin

# Best first. A piece ends after the match, or where that is too far, after the part before the white space.
_BREAKS = [
    regex.compile(pattern)
    for pattern in (
        r"(?<!\s)[^\S\n]*\n[^\S\n]*\n\s*",
        # Unicode's ends of sentences. Those of Chinese and Japanese, and the danda, need no space after them.
        r"[\p{STerm}\u2026][\"')\]\u2019\u201d\u00bb]*\s+|[\u3002\uff01\uff1f\u0964\u0965][\u300d\u300f\uff09]*\s*",
        r"\n\s*",
        r"\s+",
    )
]
_SPACE, _NO_SPACE = re.compile(r"\s+"), re.compile(r"\S")
# A good break is worth a short piece, but no shorter than this share of the longest.
_MIN_SHARE = 0.25
# Only this much is tokenised at once, and more where that falls short.
_CHARACTERS_PER_TOKEN = 6
# A token depends on the few that follow it.
_MARGIN_TOKENS = 4
_MIN_TOKENS = 8


class Room(Protocol):
    """How many tokens of a prompt are left for a piece."""

    # The other columns that this depends on.
    columns: set[str]

    @property
    def version(self) -> str: ...

    def tokens(self, values: dict[str, Any]) -> int | None: ...


class _Size(NamedTuple):
    tokens: int
    overlap: int


class Chunker:
    def __init__(self, job: Job, earlier: ModelPin | None, room: Room | None = None) -> None:
        assert job.input.chunk is not None
        self.settings: Chunk = job.input.chunk
        self._room, self.columns = room, {self.settings.column, *(room.columns if room else ())}
        if name := self.settings.tokenizer:
            job = job.model_copy(update={"model": Model(uri=name, storage_options=job.model.storage_options)})
        elif not capabilities_of(job).loads_model:
            raise JobError("input.chunk.tokenizer: a server's tokenizer is not here. Name a model that has it.")
        self._sources = ModelSources(job, earlier)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @property
    def version(self) -> list[str]:
        """Changes with the tokenizer's files, and with the room for a piece."""
        files = [content_of(each, "tokenizer") for each in self._sources.pinned[1:] if each]
        return [*files, self._room.version] if self._room else files

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._sources.fetch(tensors=False))
        if not (tokenizer and tokenizer.is_compiled):
            raise JobError(
                "input.chunk.tokenizer: the model has no tokenizer that tells where its tokens lie. Name another."
            )
        tokenizer.encode("")  # Turns padding and truncation off.
        return tokenizer.inner.backend_tokenizer

    def check(self) -> None:
        self._encode("")

    def spans(self, text: str, values: dict[str, Any]) -> list[tuple[int, int]]:
        """At least one. Without overlap they join up to the text, but for pieces of white space alone.

        `values` are the row's, in `columns`.
        """
        size = self._size(values)
        # A tokenizer may put one token before the text, and has none for less than a byte.
        if len(text) < size.tokens and text.isascii():
            return [(0, len(text))]
        return list(self._spans(text, size)) or [(0, 0)]

    def _spans(self, text: str, size: _Size) -> Iterator[tuple[int, int]]:
        start = covered = 0
        while _NO_SPACE.search(text, covered):
            starts = self._token_starts(text, start, size)
            end = len(text) if len(starts) <= size.tokens else self._end(text, start, covered, starts, size)
            if _NO_SPACE.search(text, covered, end):
                yield start, end
            start, covered = self._next_start(text, start, end, starts, size), end

    def _token_starts(self, text: str, start: int, size: _Size) -> list[int]:
        """Of the text from there on: more than a piece can hold, or all."""
        wanted = size.tokens + _MARGIN_TOKENS
        reach = _CHARACTERS_PER_TOKEN * wanted
        while len(found := self._encode(text[start : start + reach])) <= wanted and start + reach < len(text):
            reach *= 2
        return [start + first for first, _ in found.offsets]

    def _end(self, text: str, start: int, covered: int, starts: list[int], size: _Size) -> int:
        limit = starts[size.tokens]
        # Alone, a piece's last word may take more tokens than within the text.
        while limit > covered + 1:
            for end in _best_break(text, covered, limit):
                if len(self._encode(text[start:end])) <= size.tokens:
                    return end
            limit = end - 1
        return covered + 1

    def _next_start(self, text: str, start: int, end: int, starts: list[int], size: _Size) -> int:
        """A word's start, where there is one."""
        if not size.overlap or end == len(text):
            return end
        at = bisect_left(starts, end) - size.overlap
        first = max(start + 1, starts[min(max(0, at), len(starts) - 1)])
        while first < end:
            space = _SPACE.search(text, first - 1, end)
            first = space.end() if space and space.end() < end else first
            if len(self._encode(text[first:end])) <= size.overlap:
                return first
            first += 1
        return end

    def _size(self, values: dict[str, Any]) -> _Size:
        most, overlap = self.settings.max_tokens, self.settings.overlap
        if self._room is None or (room := self._room.tokens(values)) is None or not _MIN_TOKENS <= room < most:
            return _Size(most, overlap)  # Where the rest of the prompt leaves next to nothing, `overflow` decides.
        return _Size(room, overlap * room // most)

    def _encode(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _best_break(text: str, covered: int, limit: int) -> list[int]:
    """Where a piece may end, by `limit`: after a break's white space, or else before it."""
    earliest = covered + max(1, int(_MIN_SHARE * (limit - covered)))
    for pattern in _BREAKS:
        found = [
            (each.end(), each.start() + len(each[0].rstrip())) for each in pattern.finditer(text, covered, limit + 2)
        ]
        if fitting := [(after, before) for after, before in found if earliest <= before <= limit]:
            return [end for end in dict.fromkeys(fitting[-1]) if end <= limit]
    return [limit]
