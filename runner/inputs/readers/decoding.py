"""From a file's bytes to its lines, in whatever encoding it was saved."""

import codecs
import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO

from rowmill.runner.inputs.readers import limits
from rowmill.schemas.encodings import encoding_by_start, looks_like_cp1252, utf8_evidence
from rowmill.schemas.errors import JobError

_CHUNK_BYTES = 1 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "an xlsx workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\x00": "an Arrow file",
}


def text_chunks(stream: IO[bytes], name: str, encoding: str, notes: list[str]) -> Iterator[str]:
    """A byte that the encoding lacks becomes a lone surrogate, which spoils only its own row."""
    start = stream.read(_CHUNK_BYTES)
    if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None):
        raise JobError(f"{name}: it is {kind}, not text. Correct its extension or input.format.")
    chunks = chain([start], iter(partial(stream.read, _CHUNK_BYTES), b""))
    marked = encoding_by_start(start)
    if marked and (encoding == "auto" or marked.startswith(codecs.lookup(encoding).name)):
        encoding = marked
    if encoding == "auto":
        yield from _utf8_or_cp1252(chunks, name, notes)
        return
    try:
        yield from codecs.iterdecode(chunks, encoding, "surrogateescape")
    except UnicodeError:
        raise JobError(f"{name}: it is not {encoding} text, or it is cut short. Set input.encoding.") from None


def _utf8_or_cp1252(chunks: Iterable[bytes], name: str, notes: list[str]) -> Iterator[str]:
    """The first chunk that is not ASCII decides."""
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    western = None
    for chunk in chunks:
        if western is not False and not chunk.isascii():
            good, bad = utf8_evidence(chunk)
            if western and good > bad:
                raise JobError(f"{name}: parts of it are UTF-8, and parts are not. Set input.encoding.")
            if western is None and (western := bad > good):
                if not looks_like_cp1252(chunk):
                    raise JobError(
                        f"{name}: it is neither UTF-8 nor Western European text. "
                        "Set input.encoding, for example to cp1251, shift_jis or gbk."
                    )
                decoder = codecs.getincrementaldecoder("cp1252")("surrogateescape")
                notes.append(f"{name} is not UTF-8, and is read as Windows-1252; input.encoding names another")
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def split_lines(chunks: Iterable[str], name: str, separators: str = "") -> Iterator[list[str]]:
    """The lines of each chunk, with their ends. Only CR and LF end a line; U+2028 does not."""
    held: list[str] = []
    size = count = 0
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


def refuse_code_fence(start: str, name: str) -> None:
    if start.lstrip().startswith("```"):
        raise JobError(f"{name}: it starts with a Markdown code fence (```). Remove that line and the last.")


def has_bad_bytes(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
