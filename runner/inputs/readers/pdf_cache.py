"""Keeps the text of PDFs by their digest, in a folder that only the user can read.

The output folder would reach other machines, but also other people, who are not to see the pages that a job left out.
"""

import gzip
import json
import os
import tempfile
import time
import zlib
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from loguru import logger

from rowmill.backends.filesystems import cache_folder
from rowmill.runner.inputs.readers import pdfium
from rowmill.runner.inputs.readers.pdfium import PdfText
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import describe

_DAY = 24 * 3600
# A text goes when it has not been used for this long. A failure that may not recur is believed for a day.
_MAX_UNUSED_SECONDS = 30 * _DAY
_SWEPT = "swept"


class TextCache:
    """The cache only saves time: an entry that is damaged, or cannot be written, is extracted again."""

    def get(self, file_digest: str) -> PdfText | None:
        if path := self._path(file_digest):
            with suppress(OSError, EOFError, zlib.error, ValueError, TypeError):
                text = PdfText(*json.loads(gzip.decompress(path.read_bytes())))
                if text.is_cut_off:
                    return text if _age(path) < _DAY else None
                with suppress(OSError):
                    os.utime(path)
                return text
        return None

    def put(self, file_digest: str, text: PdfText) -> None:
        if path := self._path(file_digest):
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent) as file:
                file.write(gzip.compress(json.dumps(text, ensure_ascii=False).encode(), 1))
                file.flush()
                path.unlink(missing_ok=True)
                os.link(file.name, path)

    def _path(self, file_digest: str) -> Path | None:
        return self._folder and self._folder / digest(file_digest, self._version, list(pdfium.LIMITS))

    @cached_property
    def _version(self) -> str:
        return version("pypdfium2")

    @cached_property
    def _folder(self) -> Path | None:
        try:
            (folder := cache_folder() / "pdf-text").mkdir(0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another user")
            folder.chmod(0o700)
            _sweep(folder)
        except (OSError, RuntimeError) as error:
            logger.warning("The text of PDFs is not cached: {}. Set XDG_CACHE_HOME.", describe(error))
            return None
        return folder


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _sweep(folder: Path) -> None:
    """Remove the entries that are no longer used, at most once a day."""
    if (folder / _SWEPT).exists() and _age(folder / _SWEPT) < _DAY:
        return
    (folder / _SWEPT).touch()
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if _age(path) > _MAX_UNUSED_SECONDS:
                path.unlink()
