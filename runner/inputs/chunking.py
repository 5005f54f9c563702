"""`input.chunk`: cuts a text into pieces within a token limit, preferably between paragraphs or sentences."""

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

# The places to cut, best first. A piece ends after the match, or before its white space if that does not fit.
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
# A first guess at how much text to tokenise for one piece. It doubles until it is enough.
_CHARACTERS_PER_TOKEN = 6
# The last few tokens of a slice may differ from those of the whole text.
_MARGIN_TOKENS = 4
_MIN_TOKENS = 8


class PromptBudget(Protocol):
    """Tells how many tokens a row's prompt leaves for its piece."""

    # The other columns that the prompt reads.
    columns: set[str]

    @property
    def version(self) -> str: ...

    def tokens(self, values: dict[str, Any]) -> int | None: ...


class _PieceSize(NamedTuple):
    tokens: int
    overlap: int


class Chunker:
    """Cuts texts with the tokenizer of the job's model, or the one that `input.chunk.tokenizer` names."""

    def __init__(self, job: Job, earlier: ModelPin | None, budget: PromptBudget | None = None) -> None:
        assert job.input.chunk is not None
        self.settings: Chunk = job.input.chunk
        self._budget, self.columns = budget, {self.settings.column, *(budget.columns if budget else ())}
        if name := self.settings.tokenizer:
            job = job.model_copy(update={"model": Model(uri=name, storage_options=job.model.storage_options)})
        elif not capabilities_of(job).loads_model:
            raise JobError(
                "input.chunk.tokenizer: a server's tokenizer cannot be loaded here. Name a model that has it."
            )
        self._sources = ModelSources(job, earlier)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @property
    def version(self) -> list[str]:
        """Digests of the tokenizer's files and of the prompt, which decide the pieces."""
        files = [content_of(pin, "tokenizer") for pin in self._sources.pinned[1:] if pin]
        return [*files, self._budget.version] if self._budget else files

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
        """The (start, end) of each piece, and at least one. `values` are the row's cells in `columns`.

        Without overlap the pieces add up to the text, except that white space alone makes no piece.
        """
        size = self._size(values)
        # An ASCII text has at most one token for each character, and one before it.
        if len(text) < size.tokens and text.isascii():
            return [(0, len(text))]
        return list(self._spans(text, size)) or [(0, 0)]

    def _spans(self, text: str, size: _PieceSize) -> Iterator[tuple[int, int]]:
        start = covered = 0
        while _NO_SPACE.search(text, covered):
            starts = self._token_starts(text, start, size)
            end = len(text) if len(starts) <= size.tokens else self._end(text, start, covered, starts, size)
            if _NO_SPACE.search(text, covered, end):
                yield start, end
            start, covered = self._next_start(text, start, end, starts, size), end

    def _token_starts(self, text: str, start: int, size: _PieceSize) -> list[int]:
        """The offsets of the tokens from `start` on: more than a piece can hold, unless the text ends first."""
        wanted = size.tokens + _MARGIN_TOKENS
        reach = _CHARACTERS_PER_TOKEN * wanted
        while len(encoded := self._encode(text[start : start + reach])) <= wanted and start + reach < len(text):
            reach *= 2
        return [start + first for first, _ in encoded.offsets]

    def _end(self, text: str, start: int, covered: int, starts: list[int], size: _PieceSize) -> int:
        limit = starts[size.tokens]
        # Alone, a piece's last word may take more tokens than within the text.
        while limit > covered + 1:
            for end in _best_break(text, covered, limit):
                if len(self._encode(text[start:end])) <= size.tokens:
                    return end
            limit = end - 1
        return covered + 1

    def _next_start(self, text: str, start: int, end: int, starts: list[int], size: _PieceSize) -> int:
        """Where the next piece starts: at a word within the overlap, if there is one."""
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

    def _size(self, values: dict[str, Any]) -> _PieceSize:
        limit, overlap = self.settings.max_tokens, self.settings.overlap
        if self._budget is None or not _MIN_TOKENS <= (left := self._budget.tokens(values) or 0) < limit:
            return _PieceSize(limit, overlap)  # If the prompt leaves almost no room, prompt.overflow decides.
        return _PieceSize(left, overlap * left // limit)

    def _encode(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _best_break(text: str, covered: int, limit: int) -> list[int]:
    """The ends to try for a piece, up to `limit`: after the best break's white space, then before it."""
    earliest = covered + max(1, int(_MIN_SHARE * (limit - covered)))
    for pattern in _BREAKS:
        breaks = ((m.end(), m.start() + len(m[0].rstrip())) for m in pattern.finditer(text, covered, limit + 2))
        if fitting := [(after, before) for after, before in breaks if earliest <= before <= limit]:
            return [end for end in dict.fromkeys(fitting[-1]) if end <= limit]
    return [limit]
