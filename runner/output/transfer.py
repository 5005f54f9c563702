"""Moves whole files to and from storage. A large one goes through a temporary file that no crash can leave behind."""

import io
import tempfile
from typing import IO, Any

from rowmill.runner.part_format import MAX_BYTES_IN_MEMORY
from rowmill.schemas.retries import retried

Content = bytes | IO[bytes]


def put(filesystem: Any, path: str, data: Content) -> None:
    if not isinstance(data, bytes):
        size = data.seek(0, io.SEEK_END)
        data.seek(0)
        if size > MAX_BYTES_IN_MEMORY and not isinstance(data, io.BytesIO):
            return filesystem.put_file(_path_of(data), path)
        data = data.read()
    return filesystem.pipe_file(path, data)


def open_snapshot(filesystem: Any, path: str) -> IO[bytes]:
    """One version of a file, which stays readable if the file is replaced."""
    if retried(lambda: filesystem.size(path)) <= MAX_BYTES_IN_MEMORY:
        return io.BytesIO(retried(lambda: filesystem.cat_file(path)))
    if "file" in filesystem.protocol:
        return open(path, "rb")  # noqa: PTH123  Renaming another over it leaves it as it is.
    copy = tempfile.TemporaryFile()  # noqa: SIM115  The caller closes it.

    def download() -> None:
        copy.seek(0)
        filesystem.get_file(path, _path_of(copy))

    retried(download)
    return copy


def _path_of(file: IO[bytes]) -> str:
    file.flush()
    return f"/dev/fd/{file.fileno()}"
