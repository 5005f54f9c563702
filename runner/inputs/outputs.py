"""Output folders among the input files. One is read only if the job names it, and only if it is finished and sound."""

import os
import posixpath
import re
from functools import cache, partial
from typing import IO, Any, TypeVar

from rowmill.backends.filesystems import info_of
from rowmill.runner.part_format import NotAPartError, Part
from rowmill.schemas.errors import JobError
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import Manifest, Overview

_OUTPUT_FILE = re.compile(r"(.*?)/(?:_rowmill/.*|data/part-\d{5,}\.parquet)")
REPAIR = "Run the job that wrote it again, which repairs it."
StoredRecord = TypeVar("StoredRecord", Manifest, Overview)


class OutputFinder:
    """Tells which files of one file system lie in output folders, following symbolic links."""

    def __init__(self, filesystem: Any, output_uri: str) -> None:
        self._filesystem, self._is_local = filesystem, "file" in filesystem.protocol
        if self._is_local and ("://" not in output_uri or output_uri.startswith("file://")):
            output_uri = filesystem.unstrip_protocol(self.real(output_uri.removeprefix("file://")))
        self._output_uri = output_uri
        self._real_folder, self._is_output = cache(self.real), cache(partial(_is_output, filesystem))

    def real(self, path: str) -> str:
        return os.path.realpath(path) if self._is_local else path

    def is_in_job_output(self, path: str, is_link: bool = False) -> bool:
        """Whether the file lies in the folder that this job writes."""
        real = self.real(path) if is_link else self._in_real_folder(path)
        return self._filesystem.unstrip_protocol(real).startswith(self._output_uri + "/")

    def folder_of(self, path: str) -> str | None:
        """The output folder that the file is a part or a record of, if any."""
        match = _OUTPUT_FILE.fullmatch(self._in_real_folder(path))
        return match[1] if match and self._is_output(match[1]) else None

    def _in_real_folder(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(self._real_folder(folder), name)


def table_folder(filesystem: Any, folder: str, uri: str) -> str:
    """The folder of the last step if `folder` is the output of a job with steps, and else `folder` itself."""
    if not info_of(filesystem, f"{folder}/_rowmill/overview.json"):
        return folder
    overview = _read_record(Overview, filesystem, folder, uri)
    if overview.kind == "matrix":
        example = next((member for member in overview.members if not member.error), overview.members[0])
        raise JobError(
            f"input.uri: {uri} is the output of a matrix, with a table for each combination. "
            f"Name one, such as {uri.rstrip('/')}/{example.name}."
        )
    _check_finished(filesystem, folder, uri)
    return f"{folder}/{overview.members[-1].name}"


def finished_part_paths(filesystem: Any, folder: str, uri: str) -> list[str]:
    """The parts that an output folder's manifest lists. Empty for any other folder."""
    if not _is_output(filesystem, folder):
        return []
    _check_finished(filesystem, folder, uri)
    return [f"{folder}/{stamp.path}" for stamp in _read_record(Manifest, filesystem, folder, uri).parts]


def check_part(stream: IO[bytes], name: str) -> None:
    try:
        Part(stream, name)
    except NotAPartError:
        pass  # Another program has rewritten the file, so it is ordinary Parquet.
    except ValueError as error:
        raise JobError(f"input.uri: {name} is damaged: {error}. {REPAIR}") from None


def _is_output(filesystem: Any, folder: str) -> bool:
    return any(info_of(filesystem, f"{folder}/_rowmill/{name}.json") for name in ("plan", "manifest"))


def _check_finished(filesystem: Any, folder: str, uri: str) -> None:
    if not info_of(filesystem, f"{folder}/_SUCCESS"):
        raise JobError(f"input.uri: {uri} is the output of a job that has not finished. Finish that job first.")


def _read_record(kind: type[StoredRecord], filesystem: Any, folder: str, uri: str) -> StoredRecord:
    name = "manifest" if kind is Manifest else "overview"
    try:
        return kind.parse(retried(lambda: filesystem.cat_file(f"{folder}/_rowmill/{name}.json")), uri)
    except (ValueError, FileNotFoundError):
        raise JobError(f"input.uri: the {name} of {uri} is missing or damaged. {REPAIR}") from None
