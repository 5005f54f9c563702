"""Opens a file as a stream that survives a dropped connection."""

import hashlib
import io
import tempfile
from typing import IO, Any

from rowmill.backends.filesystems import protocols_of
from rowmill.schemas.retries import retried

# After a seek the requests start small, and grow while the reading goes on.
_FIRST_REQUEST_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 23


class _RangeReader(io.RawIOBase):
    """Makes a range request for each read, so that a failed one can be retried."""

    def __init__(self, filesystem: Any, path: str, size: int) -> None:
        self._filesystem, self._path, self._size, self._position = filesystem, path, size, 0
        self._request_bytes = _FIRST_REQUEST_BYTES
        # The hub's file system would fetch 5 MiB beyond each range, and throw them away.
        self._options = {"cache_type": "none"} if "hf" in protocols_of(filesystem) else {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) != self._position:
            self._position, self._request_bytes = position, _FIRST_REQUEST_BYTES
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._size, self._position + min(len(buffer), self._request_bytes))
        if start >= stop:
            return 0
        data = retried(lambda: self._filesystem.cat_file(self._path, start=start, end=stop, **self._options))
        buffer[: len(data)] = data
        self._position += len(data)
        self._request_bytes = min(_BLOCK_BYTES, 16 * self._request_bytes)
        return len(data)


class Download:
    """A temporary copy of a file from a web server, which may support neither ranges nor versions."""

    def __init__(self, filesystem: Any, url: str) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="rowmill-")  # noqa: SIM115  It lives as long as this object.
        retried(lambda: filesystem.get_file(url, self._file.name))

    def open(self) -> IO[bytes]:
        return open(self._file.name, "rb")  # noqa: PTH123

    def digest(self) -> str:
        with self.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def is_web(filesystem: Any) -> bool:
    return "https" in protocols_of(filesystem) or "http" in protocols_of(filesystem)


def open_stream(filesystem: Any, path: str, size: int | None) -> IO[bytes]:
    if "file" in filesystem.protocol or size is None:
        return retried(lambda: filesystem.open(path, "rb"))
    return open_ranges(filesystem, path, size)


def open_ranges(filesystem: Any, path: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_RangeReader(filesystem, path, size), min(_BLOCK_BYTES, max(size, 1)))
