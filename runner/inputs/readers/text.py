"""Reads a text file in blocks of lines, from its start or from a line in the middle."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, Any

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Values
from rowmill.runner.inputs.readers.decoding import Coding, has_bad_bytes, text_chunks, text_chunks_from
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, bad_encoding
from rowmill.schemas.encodings import without_code_fence
from rowmill.schemas.errors import JobError
from rowmill.schemas.inputs import Input


@dataclass(frozen=True)
class LineEntry:
    """Where to resume reading: line `number` begins at byte `offset`, and line `wanted` at most a chunk later."""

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
    """A decoded text file, from its start or from `entry`."""

    def __init__(
        self, stream: IO[bytes], name: str, settings: Input, guesses: list[str], entry: LineEntry | None
    ) -> None:
        self._name, self._seekable = name, stream.seekable()
        if entry is None:
            self._chunks = text_chunks(stream, name, settings.encoding, coding := Coding(), guesses)
            entry = LineEntry(coding, coding.start, 1, 1)
        else:
            self._chunks = text_chunks_from(stream, name, entry.coding, entry.offset)
        self._entry = entry
        self.first_chunk = next(self._chunks, "")

    def drop_code_fence(self) -> None:
        """Remove a Markdown code fence around a file of one chunk. That shifts offsets, so it ends seeking."""
        if self._entry.wanted > 1 or not self.first_chunk.lstrip().startswith("```"):
            return
        bare = without_code_fence(self.first_chunk)
        if bare == self.first_chunk or any(self._chunks):
            raise JobError(f"{self._name}: it starts with a Markdown code fence (```). Remove the fence's lines.")
        self.first_chunk, self._seekable = bare, False

    def drop_start(self, length: int) -> None:
        """Blank out the first `length` characters. Line numbers stay, but offsets shift, so it ends seeking."""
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

    `separators` are counted against the limit of values in a row, and `count` is the number of earlier lines.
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


def line_batches(blocks: Iterable[Block], parse: Callable[[str, int], Values]) -> Iterator[RecordBatch]:
    """A row for each line that is not blank. `parse` is given a line and its number."""
    for block in blocks:
        for at in range(0, len(block.lines), BATCH_ROWS):
            lines = block.lines[at : at + BATCH_ROWS]
            numbered = enumerate(lines, block.number + at)
            if rows := [parse(line, number) for number, line in numbered if not line.isspace()]:
                yield RecordBatch(rows, sum(map(len, lines)), block.entry(block.number + at))


class TextReader(RecordReader):
    """Plain text: each line that is not blank is a row, in the column `text`."""

    extensions = (".txt", ".text")
    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        (column,) = self.names.settle(["text"], name)
        self._shapes[column] = "text"

        def row(line: str, number: int) -> Values:
            return bad_encoding(number) if has_bad_bytes(line) else {column: line.rstrip("\r\n")}

        return line_batches(TextFile(stream, name, self._settings, self.guesses, entry).blocks(), row)
