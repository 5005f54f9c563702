"""Reads one PDF: its text from the cache or from PDFium, and the pictures of its pages."""

import hashlib
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from loguru import logger

from rowmill.backends.devices import usable_cores
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.readers import pdfium
from rowmill.runner.inputs.readers.pdf_cache import TextCache
from rowmill.runner.inputs.readers.pdfium import Pdfium, PdfiumFailure, PdfText
from rowmill.schemas.errors import RunError
from rowmill.schemas.retries import temporary_space

# Stands for a picture that could not be drawn. A null would let a prompt go to the model without it.
NOT_DRAWN = b""
# Each failure may take the whole limit of time, so after these the file's other pages are not tried.
_MAX_FAILED_PICTURES = 3
_PIECE_BYTES = 1 << 20
_HEADER = re.compile(rb"%PDF-\d\.\d")


class PdfEntry(NamedTuple):
    """What the scan found in a PDF, so that a later pass gives the same rows even where PDFium fares otherwise."""

    pages: int
    error: str | None
    # The index of the page to begin at.
    start: int = 0


def is_named_pdf(name: str) -> bool:
    return name.partition("?")[0].lower().endswith(".pdf")


def starts_as_pdf(stream: Any) -> bool:
    if not stream.seekable():
        return bool(_HEADER.match(stream.peek(8)))
    start = stream.read(8)
    stream.seek(0)
    return bool(_HEADER.match(start))


class PdfFile:
    """A copy of a PDF that has no name on disk, so that nobody can change it and no kill leaves it behind."""

    def __init__(self, name: str, copy: IO[bytes], digest: str | None, pool: Pdfium, cache: TextCache) -> None:
        """`digest` is None for a file that was too large to copy."""
        self._name, self._copy, self._digest, self._pool, self._cache = name, copy, digest, pool, cache
        self._failed_pictures = 0

    def text(self, scanned: PdfEntry | None) -> PdfText:
        """Raises RunError if the pages that were `scanned` cannot be had here."""
        if self._digest is None:
            return PdfText([], f"the PDF has over {pdfium.LIMITS.size >> 30} GiB. Split it.")
        text = self._cache.get(self._digest)
        if text is None or (scanned and text.is_cut_off):
            self._cache.put(self._digest, text := self._pool.text(self._copy))
        if scanned and len(text.pages) != scanned.pages:
            now = text.error or f"it has {len(text.pages):,}."
            raise RunError(f"{self._name} had {scanned.pages:,} pages when they were counted, and now {now} Run again.")
        return text

    def pictures(self, indexes: Sequence[int]) -> list[bytes]:
        return in_parallel(self._picture, indexes, usable_cores())

    def _picture(self, index: int) -> bytes:
        try:
            if self._failed_pictures < _MAX_FAILED_PICTURES:
                return self._pool.picture(self._copy, index)
        except PdfiumFailure as failure:
            self._failed_pictures += 1
            logger.warning("{}: page {} cannot be drawn: {}.", self._name, index + 1, failure)
        return NOT_DRAWN


@contextmanager
def open_pdf(stream: IO[bytes], name: str, pool: Pdfium, cache: TextCache) -> Iterator[PdfFile]:
    with tempfile.TemporaryFile(buffering=_PIECE_BYTES) as copy:
        yield PdfFile(name, copy, _copy(stream, copy), pool, cache)


def _copy(stream: IO[bytes], copy: IO[bytes]) -> str | None:
    """Returns the digest of the bytes, or None as soon as they are known to be too many."""
    if stream.seekable():
        if stream.seek(0, io.SEEK_END) > pdfium.LIMITS.size:
            return None
        stream.seek(0)
    digest = hashlib.sha256()
    while piece := stream.read(_PIECE_BYTES):
        digest.update(piece)
        with temporary_space():
            copy.write(piece)
            copy.flush()
        if copy.tell() > pdfium.LIMITS.size:
            return None
    return digest.hexdigest()
