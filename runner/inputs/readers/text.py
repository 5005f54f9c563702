"""Decodes a text file and reads it in blocks of lines, from its start or from a line in the middle."""

import codecs
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, Any

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Values
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, bad_encoding
from rowmill.schemas.encodings import WESTERN, detect_encoding, is_garbled_as_western, without_code_fence
from rowmill.schemas.errors import JobError

_CHUNK_BYTES = 1 << 20
_MAX_ODD_BYTES = 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "an xlsx workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\x00": "an Arrow file",
}
_NAME_ENCODING = "Set input.encoding. With utf-8, only rows with bad bytes fail."
_ONE_BYTE_ENCODINGS = ("iso8859", "cp125")
# In these, reading can begin at any line, and a line's text tells how many bytes it had.
_SEEKABLE_ENCODINGS = ("utf-8", "ascii", *_ONE_BYTE_ENCODINGS)


@dataclass
class _Encoding:
    """Shared by a file's entries, since `auto` stays open for as long as the file is ASCII."""

    name: str


@dataclass(frozen=True)
class LineEntry:
    """Where to resume reading: line `number` begins at byte `offset`, and line `wanted` at most a chunk later."""

    encoding: _Encoding
    offset: int = 0
    number: int = 1
    wanted: int = 1


@dataclass(frozen=True)
class Block:
    """Consecutive lines, from line `number` on."""

    lines: list[str]
    number: int
    # None in a compressed file, and in an encoding that has to be read from the start.
    start: LineEntry | None

    def entry(self, number: int) -> LineEntry | None:
        return self.start and replace(self.start, wanted=number)


class _Decoder:
    """Decodes a file, and settles its encoding on the way.

    As a method of `TextFile`, the generator would form a cycle with it, which keeps a half-read file and its buffers.
    """

    def __init__(self, name: str, encoding: _Encoding, guessed: dict[str, str]) -> None:
        self._name, self._encoding, self._guessed = name, encoding, guessed

    def chunks(self, stream: IO[bytes], detect: bool, is_first: bool) -> Iterator[str]:
        encoding, chunk = self._encoding, stream.read(_CHUNK_BYTES)
        if is_first and (kind := next((kind for magic, kind in _OTHER_FORMATS.items() if chunk.startswith(magic)), "")):
            raise JobError(f"{self._name}: it is {kind}, not text. Correct its extension or input.format.")
        # A file without a byte-order mark does not say which UTF-16 it has.
        if encoding.name == "utf-16" and (detected := detect_encoding(chunk)).startswith("utf-16"):
            encoding.name = detected
        decoder = codecs.getincrementaldecoder(encoding.name)("surrogateescape")
        try:
            while chunk:
                if detect and (not chunk.isascii() or (is_first and b"\0" in chunk)):
                    chunk += stream.read(1024)  # So that the word which decides is not cut off.
                    encoding.name = self._detect(chunk, is_first)
                    decoder = codecs.getincrementaldecoder(encoding.name)("surrogateescape")
                    detect = encoding.name.startswith(_ONE_BYTE_ENCODINGS)  # The rest may yet be something else.
                yield decoder.decode(chunk)
                chunk, is_first = stream.read(_CHUNK_BYTES), False
            yield decoder.decode(b"", final=True)
        except UnicodeError:
            raise JobError(
                f"{self._name}: it is not {encoding.name} text, or it is cut short. Set input.encoding."
            ) from None

    def _detect(self, chunk: bytes, is_first: bool) -> str:
        """The encoding from `chunk` on. Raises JobError if the chunk contradicts the guess for the earlier ones."""
        earlier = self._encoding.name
        # Only at the start of a file can zero bytes mean UTF-16.
        detected = detect_encoding(chunk if is_first else chunk.replace(b"\0", b" "))
        if earlier == "utf-8":
            if detected == WESTERN and is_garbled_as_western(chunk):
                raise JobError(
                    f"{self._name}: it is neither UTF-8 nor Windows-1252. Set input.encoding, "
                    "such as mac_roman for an export from a Mac, or cp850 for one from DOS."
                )
            if not detected.startswith("utf"):
                self._guessed[self._name] = detected
            return detected
        if detected == "utf-8":
            raise JobError(f"{self._name}: parts of it are UTF-8, and parts are not. {_NAME_ENCODING}")
        # A few accents are taken for Western. They cannot overturn a guess, but a Western start may have had too few.
        if earlier == WESTERN != detected and len(chunk) - len(chunk.decode("ascii", "ignore")) > _MAX_ODD_BYTES:
            raise JobError(
                f"{self._name}: its start looks like {earlier}, and a later part like {detected}. {_NAME_ENCODING}"
            )
        return earlier


class TextFile:
    """A text file, from its start or from `entry`. An invalid byte becomes a lone surrogate: see `has_bad_bytes`.

    A code page that had to be guessed is entered in `guessed`, under the file's name.
    """

    def __init__(
        self, stream: IO[bytes], name: str, encoding: str, guessed: dict[str, str], entry: LineEntry | None = None
    ) -> None:
        self._name, self._seekable = name, stream.seekable()
        codec = "utf-8" if encoding == "auto" else codecs.lookup(encoding).name.removesuffix("-sig")
        self._entry = entry or LineEntry(_Encoding(codec))
        if entry:
            stream.seek(entry.offset)
        decoder = _Decoder(name, self._entry.encoding, guessed)
        self._chunks = decoder.chunks(stream, detect=encoding == "auto" and not entry, is_first=not self._entry.offset)
        self.first_chunk = next(self._chunks, "")
        if not entry and self.first_chunk.startswith("\ufeff"):
            self.first_chunk, self._entry = self.first_chunk[1:], replace(self._entry, offset=len(codecs.BOM_UTF8))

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
        encoding, offset, number = self._entry.encoding, self._entry.offset, self._entry.number
        for lines in split_lines(self.chunks(), self._name, separators, number - 1):
            can_enter = self._seekable and encoding.name.startswith(_SEEKABLE_ENCODINGS)
            if (skipped := max(0, self._entry.wanted - number)) < len(lines):
                start = LineEntry(encoding, offset, number, number) if can_enter else None
                yield Block(lines[skipped:], number + skipped, start)
            number += len(lines)
            offset += len("".join(lines).encode(encoding.name, "surrogateescape")) if can_enter else 0


def has_bad_bytes(text: str) -> bool:
    """Whether `text` has a lone surrogate, which stands for a byte that its file's encoding lacks."""
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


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

        file = TextFile(stream, name, self._settings.encoding, self.guessed_encodings, entry)
        return line_batches(file.blocks(), row)
