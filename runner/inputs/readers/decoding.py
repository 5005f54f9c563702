"""From a file's bytes to its text, in whatever encoding it was saved."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO

from rowmill.schemas.encodings import encoding_by_start, looks_like_cp1252, utf8_evidence
from rowmill.schemas.errors import JobError

_CHUNK_BYTES = 1 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "an xlsx workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\x00": "an Arrow file",
}


@dataclass
class Coding:
    """A file's encoding. Under `auto` it is UTF-8 for as long as the file is ASCII, so it is final only at the end."""

    name: str = "utf-8"
    # The length of its byte-order mark.
    start: int = 0

    @property
    def is_stateless(self) -> bool:
        """Whether reading can begin at any line, and a line's text tells how many bytes it had."""
        return codecs.lookup(self.name).name.startswith(("utf-8", "ascii", "iso8859", "cp125"))


def text_chunks(stream: IO[bytes], name: str, asked: str, coding: Coding, guesses: list[str]) -> Iterator[str]:
    """From the start of a file, which settles `coding`."""
    start = stream.read(_CHUNK_BYTES)
    if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None):
        raise JobError(f"{name}: it is {kind}, not text. Correct its extension or input.format.")
    marked = encoding_by_start(start)
    if marked and (asked == "auto" or marked.startswith(codecs.lookup(asked).name)):
        asked = marked
    if asked == "auto":
        return _utf8_or_cp1252(chain([start], _chunks(stream)), name, coding, guesses)
    if codecs.lookup(asked).name == "utf-8-sig":
        asked, coding.start = "utf-8", len(codecs.BOM_UTF8) if marked == "utf-8-sig" else 0
    coding.name = asked
    return _decoded(chain([start[coding.start :]], _chunks(stream)), name, coding)


def text_chunks_from(stream: IO[bytes], name: str, coding: Coding, offset: int) -> Iterator[str]:
    stream.seek(offset)
    return _decoded(_chunks(stream), name, coding)


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK_BYTES), b"")


def _decoded(chunks: Iterable[bytes], name: str, coding: Coding) -> Iterator[str]:
    """A byte that the encoding lacks becomes a lone surrogate, which spoils only its own row."""
    try:
        yield from codecs.iterdecode(chunks, coding.name, "surrogateescape")
    except UnicodeError:
        raise JobError(f"{name}: it is not {coding.name} text, or it is cut short. Set input.encoding.") from None


def _utf8_or_cp1252(chunks: Iterable[bytes], name: str, coding: Coding, guesses: list[str]) -> Iterator[str]:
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
                decoder, coding.name = codecs.getincrementaldecoder("cp1252")("surrogateescape"), "cp1252"
                guesses.append(f"{name} is not UTF-8, and is read as Windows-1252; input.encoding names another")
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def has_bad_bytes(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
