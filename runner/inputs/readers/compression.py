"""Decompresses a file by its first bytes and not its name, since browsers unpack files without renaming them."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa

from rowmill.runner.inputs.readers import limits
from rowmill.schemas.errors import JobError, describe

EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
}
_DAMAGE = (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_PIECE_BYTES = 1 << 20


def is_damage(error: Exception) -> bool:
    """Whether an error means corrupt data. bz2 and Arrow raise a bare OSError, and the system one with an errno."""
    return isinstance(error, (*_DAMAGE, pa.ArrowException)) or (type(error) is OSError and not error.errno)


def _damaged(name: str, error: Exception) -> JobError:
    return JobError(f"{name}: the file is damaged or cut short: {describe(error)}. Copy it again.")


@contextmanager
def open_plain(reopen: Callable[[], IO[bytes]], name: str, zipped: bool, seekable: bool) -> Iterator[IO[bytes]]:
    """Open a file decompressed. If it must be `seekable`, it is first unpacked into a temporary file."""
    with ExitStack() as stack:
        raw = stack.enter_context(reopen())
        start, size = raw.read(10), raw.seek(0, io.SEEK_END)
        raw.seek(0)
        codec = next((codec for magic, codec in _CODECS.items() if re.match(magic, start)), None)
        if zipped and start.startswith(b"PK"):
            codec = partial(_only_member, name=name)
        if codec is None:
            yield raw
            return

        def look_ahead() -> None:
            with reopen() as again:
                stream = _Decompressor(again, codec, name, size, None)
                while stream.read(_PIECE_BYTES):
                    pass

        plain: IO[bytes] = io.BufferedReader(_Decompressor(raw, codec, name, size, look_ahead), _PIECE_BYTES)
        if seekable:
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(plain, spool)
            spool.seek(0)
            plain = spool
        yield plain


class _Decompressor(io.RawIOBase):
    """Decompresses within the limit. Parsing is slow, so at a suspicious ratio `look_ahead` checks the rest first."""

    def __init__(
        self, raw: IO[bytes], codec: Callable[..., Any], name: str, size: int, look_ahead: Callable[[], None] | None
    ) -> None:
        self._raw, self._name, self._size, self._look_ahead = raw, name, size, look_ahead
        self._plain, self._unpacked = codec(raw), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._plain.read(len(buffer))
        except Exception as error:
            raise _damaged(self._name, error) if is_damage(error) else error from None
        buffer[: len(data)] = data
        self._unpacked += len(data)
        limits.check_expansion(self._name, self._size, self._unpacked)
        if self._look_ahead and self._unpacked > limits.MAX_EXPANSION * self._raw.tell():
            look_ahead, self._look_ahead = self._look_ahead, None
            look_ahead()
        return len(data)


def _only_member(raw: IO[bytes], name: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(raw)
        members = [
            member for member in archive.infolist() if not (member.is_dir() or member.filename.startswith("__MACOSX/"))
        ]
        if len(members) != 1:
            raise JobError(f"{name}: the archive holds {len(members)} files, not one. Unpack it, and name the folder.")
        return archive.open(members[0])
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise _damaged(name, error) from None
