"""Output folders among the input files. One is read only if the job names it, and then only if it is sound."""

import os
import posixpath
import re
from functools import cache, partial
from typing import IO, Any

from rowmill.backends.filesystems import info_of
from rowmill.runner.part_format import NotAPartError, Part
from rowmill.schemas.errors import JobError
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import Manifest, Overview

_OURS = re.compile(r"(.*?)/(?:_rowmill/.*|data/part-\d{5,}\.parquet)")
_MEND = "Run the job that wrote it again, which mends it."


class OutputFinder:
    """On one file system, and through symbolic links."""

    def __init__(self, filesystem: Any, own_uri: str) -> None:
        self._filesystem, self._local = filesystem, "file" in filesystem.protocol
        is_local = self._local and ("://" not in own_uri or own_uri.startswith("file://"))
        self._own = filesystem.unstrip_protocol(self.real(own_uri.removeprefix("file://"))) if is_local else own_uri
        self._real_folder, self._is_output = cache(self.real), cache(partial(_is_output, filesystem))

    def real(self, path: str) -> str:
        return os.path.realpath(path) if self._local else path

    def is_own(self, path: str, is_link: bool) -> bool:
        """Whether it lies in the folder that this job writes."""
        real = self.real(path) if is_link else self._in_real_folder(path)
        return self._filesystem.unstrip_protocol(real).startswith(self._own + "/")

    def folder_of(self, path: str) -> str | None:
        """The output folder that rowmill wrote this file for."""
        found = _OURS.fullmatch(self._in_real_folder(path))
        return found[1] if found and self._is_output(found[1]) else None

    def _in_real_folder(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(self._real_folder(folder), name)


def _is_output(filesystem: Any, folder: str) -> bool:
    return any(info_of(filesystem, f"{folder}/_rowmill/{name}.json") for name in ("plan", "manifest"))


def table_folder(filesystem: Any, folder: str, uri: str) -> str:
    """The folder of the last step if `folder` is the output of a job with steps, and else `folder` itself."""
    if not info_of(filesystem, path := f"{folder}/_rowmill/overview.json"):
        return folder
    try:
        overview = Overview.parse(retried(lambda: filesystem.cat_file(path)), uri)
    except ValueError:
        raise JobError(f"input.uri: the overview.json of {uri} is damaged. {_MEND}") from None
    if overview.kind == "matrix":
        example = next((member for member in overview.members if not member.error), overview.members[0])
        raise JobError(
            f"input.uri: {uri} is the output of a matrix, with a table for each combination. "
            f"Name one, such as {uri.rstrip('/')}/{example.name}."
        )
    _check_finished(filesystem, folder, uri)
    return f"{folder}/{overview.members[-1].name}"


def _check_finished(filesystem: Any, folder: str, uri: str) -> None:
    if not info_of(filesystem, f"{folder}/_SUCCESS"):
        raise JobError(f"input.uri: {uri} is the output of a job that has not finished. Finish that job first.")


def finished_part_paths(filesystem: Any, folder: str, uri: str) -> list[str] | None:
    """Those that its manifest lists. None if it is no output folder."""
    if not _is_output(filesystem, folder):
        return None
    _check_finished(filesystem, folder, uri)
    try:
        manifest = Manifest.parse(retried(lambda: filesystem.cat_file(f"{folder}/_rowmill/manifest.json")), uri)
    except (ValueError, FileNotFoundError):
        raise JobError(f"input.uri: the manifest of {uri} is missing or damaged. {_MEND}") from None
    return [f"{folder}/{stamp.path}" for stamp in manifest.parts]


def missing_part(uri: str, path: str) -> JobError:
    return JobError(f"input.uri: {uri} has lost {posixpath.basename(path)}. {_MEND}")


def check_part(stream: IO[bytes], name: str) -> None:
    try:
        Part(stream, name)
    except NotAPartError:
        pass  # Another program has written it anew, so it is ordinary Parquet.
    except ValueError as error:
        raise JobError(f"input.uri: {name} is damaged: {error}. {_MEND}") from None
