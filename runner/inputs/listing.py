"""Finds the files that an input URI names."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from glob import has_magic
from itertools import takewhile
from typing import IO, Any

from loguru import logger

from rowmill.backends.filesystems import file_version, info_of, open_filesystem, retried, storage_error
from rowmill.runner.inputs.readers import READERS, compression
from rowmill.runner.inputs.streams import Download, is_web, open_stream
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import FileStamp

_LESSER_FORMATS = {"images": 1, "json": 2, "text": 3, "": 4}


@dataclass(frozen=True)
class InputFile:
    filesystem: Any
    info: dict[str, Any]
    # Its address without secrets.
    name: str
    # The folders between the one that input.uri names and the file.
    folders: tuple[str, ...] = ()

    @cached_property
    def uri(self) -> str:
        return _uri_of(self.filesystem, self.info["name"])

    @cached_property
    def stamp(self) -> FileStamp:
        version = file_version(self.filesystem, self.info)
        if not version and is_web(self.filesystem):
            version = self._download.digest()
        return FileStamp(path=self.name, size=self.info.get("size"), version=version)

    @property
    def plain_path(self) -> str:
        """In lower case and without a link's query, to go by its extensions."""
        return (self.uri.partition("?")[0] if is_web(self.filesystem) else self.uri).lower()

    def open(self) -> IO[bytes]:
        if is_web(self.filesystem):
            return self._download.open()
        return open_stream(self.filesystem, self.info["name"], self.stamp.size)

    def has_changed(self) -> bool:
        if is_web(self.filesystem):
            return False  # Every read is of the one download.
        info = info_of(self.filesystem, self.info["name"])
        return info is None or (info["size"], file_version(self.filesystem, info)) != (
            self.stamp.size,
            self.stamp.version,
        )

    @cached_property
    def _download(self) -> Download:
        return Download(self.filesystem, self.info["name"])


def _uri_of(filesystem: Any, path: str) -> str:
    return path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)


def list_files(job: Job, output_uri: str) -> list[InputFile]:
    found: dict[str, InputFile] = {}
    for uri in job.input.uri:
        try:
            found |= {file.uri: file for file in _list(job, uri, output_uri) if file.stamp}
        except Exception as error:
            raise storage_error("input.uri", f"list {uri}", error) from None
    return [found[uri] for uri in sorted(found)]


def format_of(path: str) -> str:
    path = path.lower()
    if path.endswith(compression.EXTENSIONS):
        path = posixpath.splitext(path)[0]
    return next((name for name, reader in READERS.items() if path.endswith(reader.extensions)), "")


def _list(job: Job, uri: str, output_uri: str) -> list[InputFile]:
    filesystem, path = open_filesystem("input.uri", uri, job.input.storage_options)
    path = path.rstrip("/") or "/"
    # A name that exists is never a pattern, even with brackets in it.
    root = path.split("/")
    if info := info_of(filesystem, path):
        infos = [info] if info["type"] != "directory" else _list_folder(job, filesystem, path, uri)
    else:
        root = list(takewhile(lambda part: not has_magic(part), root))
        matches = (
            retried(lambda: filesystem.glob(path, detail=True)) if has_magic(path) and not is_web(filesystem) else {}
        )
        infos = [info for match, info in matches.items() if not _is_hidden(posixpath.basename(match))]
    infos = [filesystem.info(info["name"]) if info.get("islink") else info for info in infos]
    # The output may lie inside the input's folder; it is never input.
    names = redact(job, [_uri_of(filesystem, info["name"]) for info in infos])
    files = [
        InputFile(filesystem, info, name, tuple(info["name"].split("/")[len(root) : -1]))
        for info, name in zip(infos, names, strict=True)
        if info["type"] == "file" and not filesystem.unstrip_protocol(info["name"]).startswith(output_uri + "/")
    ]
    if not files:
        raise JobError(f"input.uri: {uri} matches no input file outside the output folder. Check the path or bucket.")
    return files


def _list_folder(job: Job, filesystem: Any, folder: str, uri: str) -> list[dict[str, Any]]:
    if info_of(filesystem, f"{folder}/_rowmill/plan.json"):
        if not info_of(filesystem, f"{folder}/_SUCCESS"):
            raise JobError(f"input.uri: {uri} is the output of a job that has not finished. Finish that job first.")
        folder += "/data"
    listing = retried(lambda: filesystem.find(folder, detail=True))
    outputs = tuple(path.removesuffix("_rowmill/plan.json") for path in listing if path.endswith("/_rowmill/plan.json"))
    paths = [
        path for path in listing if not (_is_hidden(path[len(folder) :]) or path.startswith(outputs) or path[-1] == "/")
    ]
    return [listing[path] for path in _data_among(paths, job.input.format)]


def _data_among(paths: list[str], asked: str) -> list[str]:
    """Images beside a table are what it points to, and JSON or text files beside either describe them."""
    formats = {path: format_of(path) for path in paths}
    if asked != "auto":
        return [path for path in paths if (formats[path] == "images") == (asked == "images")]
    ranks = {path: _LESSER_FORMATS.get(found, 0) for path, found in formats.items()}
    best = min([*ranks.values(), _LESSER_FORMATS["text"]])
    if skipped := [path for path in paths if ranks[path] != best and formats[path] != "images"]:
        example = posixpath.basename(min(skipped))
        logger.warning(
            "Skipping {} files of another or no known format in the input folder, such as {}", len(skipped), example
        )
    return [path for path in paths if ranks[path] == best]


def _is_hidden(relative_path: str) -> bool:
    return any(part.startswith(("_", ".", "~$")) for part in relative_path.split("/"))
