"""The lines of a text file, and where it can be entered in the middle."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.decoding import Coding, text_chunks, text_chunks_from
from rowmill.schemas.encodings import without_code_fence
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Input


@dataclass(frozen=True)
class LineEntry:
    """Line `number` begins at byte `offset`, and the line that is wanted comes at most a chunk later."""

    coding: Coding
    offset: int
    number: int
    wanted: int


@dataclass(frozen=True)
class Block:
    """Consecutive lines, from line `number` on."""

    lines: list[str]
    number: int
    # None in a compressed file, and in an encoding that has to be read from the start.
    start: LineEntry | None

    def entry(self, number: int) -> LineEntry | None:
        return self.start and replace(self.start, wanted=number)


class TextFile:
    def __init__(
        self, stream: IO[bytes], name: str, settings: Input, notes: list[str], entry: LineEntry | None
    ) -> None:
        self._name, self._seekable = name, stream.seekable()
        if entry is None:
            self._chunks = text_chunks(stream, name, settings.encoding, coding := Coding(), notes)
            entry = LineEntry(coding, coding.start, 1, 1)
        else:
            self._chunks = text_chunks_from(stream, name, entry.coding, entry.offset)
        self._entry = entry
        self.first_chunk = next(self._chunks, "")

    def drop_code_fence(self) -> None:
        """What people paste fits into one chunk. Its lines are then no longer at their offsets."""
        if self._entry.wanted > 1 or not self.first_chunk.lstrip().startswith("```"):
            return
        bare = without_code_fence(self.first_chunk)
        if bare == self.first_chunk or any(self._chunks):
            raise JobError(f"{self._name}: it starts with a Markdown code fence (```). Remove the fence's lines.")
        self.first_chunk, self._seekable = bare, False

    def drop_start(self, length: int) -> None:
        """Of the first chunk. Lines keep their numbers, but are no longer at their offsets."""
        self.first_chunk = re.sub(r"[^\r\n]", "", self.first_chunk[:length]) + self.first_chunk[length:]
        self._seekable = False

    def chunks(self) -> Iterator[str]:
        return chain([self.first_chunk], self._chunks)

    def blocks(self, separators: str = "") -> Iterator[Block]:
        coding, offset, number = self._entry.coding, self._entry.offset, self._entry.number
        can_enter = self._seekable and coding.is_stateless
        for lines in split_lines(self.chunks(), self._name, separators, number - 1):
            if (skipped := max(0, self._entry.wanted - number)) < len(lines):
                start = LineEntry(coding, offset, number, number) if can_enter else None
                yield Block(lines[skipped:], number + skipped, start)
            number += len(lines)
            offset += len("".join(lines).encode(coding.name, "surrogateescape")) if can_enter else 0


def split_lines(chunks: Iterable[str], name: str, separators: str = "", count: int = 0) -> Iterator[list[str]]:
    """The lines of each chunk, with their ends. Only CR and LF end a line; U+2028 does not.

    `count` lines came before.
    """
    held: list[str] = []
    size = 0
    for chunk in chunks:
        # A last CR may be the first half of CRLF.
        end = max(chunk.rfind("\n"), chunk.rfind("\r", 0, -1)) + 1
        if end:
            first, *others = io.StringIO(chunk[:end], newline="")
            # A CR that was held back, and that no LF followed, ends a line of its own.
            lines = [*_split_held(held, first), *others]
            limits.check_values(lines[0], separators, name, count + 1)
            held, size, count = [], 0, count + len(lines)
            yield lines
        held.append(chunk[end:])
        if (size := size + len(held[-1])) > limits.ROW_BYTES:
            raise limits.row_too_large(name, f"line {count + 1:,}")
    if size:
        lines = _split_held(held, "")
        limits.check_values(lines[-1], separators, name, count + 1)
        yield lines


def _split_held(held: list[str], rest: str) -> list[str]:
    text = "".join([*held, rest])
    return list(io.StringIO(text, newline="")) if "\r" in text.rstrip("\n")[:-1] else [text]
