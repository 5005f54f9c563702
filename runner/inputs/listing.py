"""Finds the files that an input URI names."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from glob import has_magic
from itertools import takewhile
from typing import IO, Any

from rowmill.backends.filesystems import file_version, info_of, open_filesystem, storage_error
from rowmill.runner.inputs.delta import TableFile
from rowmill.runner.inputs.outputs import OutputFinder, finished_part_paths, missing_part, table_folder
from rowmill.runner.inputs.readers import READERS, compression
from rowmill.runner.inputs.readers.documents import NOT_TEXT
from rowmill.runner.inputs.streams import Download, is_web, open_stream
from rowmill.runner.inputs.tables import DATASET_RECORDS, Table, TableFinder
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.public import hider
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import FileStamp

_LESSER_FORMATS = {"images": 1, "json": 2, "text": 3, "": 4}
SKIPPED = _IN_OUTPUTS, _OTHER_FORMAT, _UNLISTED = "skipped_outputs", "skipped_formats", "skipped_unlisted"


@dataclass(frozen=True)
class InputFile:
    filesystem: Any
    info: dict[str, Any]
    # Its address without secrets.
    name: str
    # The folders between the one that input.uri names and the file.
    folders: tuple[str, ...] = ()
    # Whether it is a part of another job's output.
    is_part: bool = False
    # For a file of a managed table: that table's address, and what its index says of the file.
    table: str | None = None
    member: TableFile | None = None

    @cached_property
    def uri(self) -> str:
        return _uri_of(self.filesystem, self.info["name"])

    @cached_property
    def stamp(self) -> FileStamp:
        version = file_version(self.filesystem, self.info)
        if not version and is_web(self.filesystem):
            version = self._download.digest()
        if view := self.member and self.member.view:  # The table deletes rows of a file that stays as it is.
            version = digest(version, view.mapping, view.deleted.hex())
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
        return info is None or replace(self, info=info).stamp != self.stamp

    @cached_property
    def _download(self) -> Download:
        return Download(self.filesystem, self.info["name"])


def _uri_of(filesystem: Any, path: str) -> str:
    return path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    # The names of the files that were left out, by the code of the notice.
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def list_files(job: Job, output_uri: str) -> Listing:
    listing = Listing()
    found: dict[str, InputFile] = {}
    for uri in job.input.uri:
        try:
            found |= {file.uri: file for file in _list(job, uri, output_uri, listing.skipped) if file.stamp}
        except Exception as error:
            raise storage_error("input.uri", f"list {uri}", error) from None
    listing.files = sorted(found.values(), key=lambda file: (file.table or file.uri, file.member and file.member.order))
    return listing


def format_of(path: str) -> str:
    path = path.lower()
    if path.endswith(compression.EXTENSIONS):
        path = posixpath.splitext(path)[0]
    return next((name for name, reader in READERS.items() if path.endswith(reader.extensions)), "")


def _list(job: Job, uri: str, output_uri: str, skipped: dict[str, list[str]]) -> list[InputFile]:
    filesystem, path = open_filesystem("input.uri", uri, job.input.storage_options)
    path, outputs = path.rstrip("/") or "/", OutputFinder(filesystem, output_uri)
    # A name that exists is never a pattern, even with brackets in it.
    if (info := info_of(filesystem, path)) and info["type"] == "directory":
        path = table_folder(filesystem, path, uri)
    root = path.split("/")
    if info:
        infos = [info] if info["type"] != "directory" else _list_folder(job, filesystem, path, uri, skipped)
    else:
        root = list(takewhile(lambda part: not has_magic(part), root))
        infos = _match(filesystem, path, "/".join(root), outputs, skipped)
    files, hide = [], hider(job, "input.uri")
    for found in infos:
        name, is_link = found["name"], bool(found.get("islink"))
        if (found := filesystem.info(name) if is_link else found)["type"] != "file":
            continue
        # The output may lie inside the input's folder. It is never input, but for the examples of its own job file.
        if outputs.is_own(name, is_link) and not (name == path and "/_rowmill/" in name):
            skipped[_IN_OUTPUTS].append(name)
            continue
        folders, is_part = tuple(name.split("/")[len(root) : -1]), "/data/part-" in name and outputs.folder_of(name)
        files.append(InputFile(filesystem, found, hide(_uri_of(filesystem, name)), folders, bool(is_part)))
    if not info or info["type"] == "directory":
        tables = TableFinder(filesystem, "/".join(root), hide(uri))
        files = _as_indexed(files, tables, "/".join(root) if info else None, skipped)
    if job.input.format == "delta" and not all(file.member for file in files):
        raise JobError(f"input.format: {uri} has no _delta_log, so it is no Delta table. Remove the key.")
    if not files and skipped.get(_UNLISTED):
        raise JobError(f"input.uri: the table {uri} has no rows in its latest version. Check the path.")
    if not files and skipped.get(_IN_OUTPUTS):
        raise JobError(
            f"input.uri: {uri} matches no input file outside output folders. To read another job's, name its folder."
        )
    if not files:
        raise JobError(f"input.uri: {uri} matches no input file outside the output folder. Check the path or bucket.")
    skipped[_IN_OUTPUTS] = [name for name in skipped[_IN_OUTPUTS] if not outputs.is_own(name, False)]
    return files


def _as_indexed(
    files: list[InputFile], finder: TableFinder, folder: str | None, skipped: dict[str, list[str]]
) -> list[InputFile]:
    """Without the files that their tables no longer hold. `folder` is given if all that it holds has been listed."""
    kept: dict[str, InputFile] = {}
    tables: dict[str, Table] = {}
    for file in files:
        if table := None if file.is_part else finder.table_of(file.info["name"]):
            tables[table.folder] = table
            file = replace(
                file, table=_uri_of(file.filesystem, table.folder), member=table.members.get(file.info["name"])
            )
        if (table and not file.member) or finder.is_cache(file.info["name"]):
            skipped[_UNLISTED].append(file.info["name"])
        else:
            kept[file.info["name"]] = file
    for table in tables.values() if folder else ():
        if lost := [path for path in table.members if path.startswith(f"{folder}/") and path not in kept]:
            raise JobError(
                f"input.uri: its table lists {posixpath.basename(lost[0])}, which is missing. Copy the table again."
            )
    return list(kept.values())


def _match(
    filesystem: Any, pattern: str, root: str, outputs: OutputFinder, skipped: dict[str, list[str]]
) -> list[dict[str, Any]]:
    """`root` is the pattern up to its first wildcard."""
    if not has_magic(pattern) or is_web(filesystem):
        return []
    matches = retried(lambda: filesystem.glob(pattern, detail=True))
    folders = {
        path: outputs.folder_of(path)
        for path, info in matches.items()
        if info["type"] != "directory" and not _is_hidden(posixpath.basename(path))
    }
    # As runs/*/data/*.parquet does.
    asks_for_parts = all(folders.values()) and posixpath.dirname(pattern).endswith("/data")
    wanted, real_root = [], outputs.real(root) + "/"
    for path, folder in folders.items():
        if not folder or ("/_rowmill/" not in path and (asks_for_parts or real_root.startswith(folder + "/"))):
            wanted.append(matches[path])
        else:
            skipped[_IN_OUTPUTS].append(path)
    return wanted


def _list_folder(
    job: Job, filesystem: Any, folder: str, uri: str, skipped: dict[str, list[str]]
) -> list[dict[str, Any]]:
    if parts := finished_part_paths(filesystem, folder, uri):
        folder += "/data"
    listing = retried(lambda: filesystem.find(folder, detail=True))
    for path in sorted(set(parts or ()).difference(listing)):
        raise missing_part(uri, path)
    outputs = tuple({path.partition("/_rowmill/")[0] + "/" for path in listing if "/_rowmill/" in path[len(folder) :]})
    paths: list[str] = []
    for path in listing:
        if not (_is_hidden(path[len(folder) :]) or path[-1] == "/"):
            (skipped[_IN_OUTPUTS] if path.startswith(outputs) else paths).append(path)
    return [listing[path] for path in _data_among(paths, job.input.format, skipped)]


def _data_among(paths: list[str], asked: str, skipped: dict[str, list[str]]) -> list[str]:
    """Images beside a table are what it points to, and JSON or text files beside either describe them."""
    formats = {path: format_of(path) for path in paths}
    if asked == "documents":
        binary = ("parquet", "arrow", "xlsx", "images")
        texts = dict.fromkeys(p for p in paths if formats[p] not in binary and not p.lower().endswith(NOT_TEXT))
        skipped[_OTHER_FORMAT] += [path for path in paths if path not in texts]
        return list(texts)
    if asked not in ("auto", "delta"):
        is_dataset = asked == "arrow" and any(path.endswith("/dataset_info.json") for path in paths)
        paths = [path for path in paths if not (is_dataset and posixpath.basename(path) in DATASET_RECORDS)]
        skipped[_OTHER_FORMAT] += [path for path in paths if asked == "images" != formats[path]]
        return [path for path in paths if (formats[path] == "images") == (asked == "images")]
    ranks = {path: _LESSER_FORMATS.get(found, 0) for path, found in formats.items()}
    best = min([*ranks.values(), _LESSER_FORMATS["text"]])
    others = [path for path in paths if ranks[path] != best and formats[path] != "images"]
    skipped[_OTHER_FORMAT] += [path for path in others if posixpath.basename(path) not in DATASET_RECORDS]
    return [path for path in paths if ranks[path] == best]


def _is_hidden(relative_path: str) -> bool:
    """A folder such as `_day=1` is a partition, as in Spark."""
    *folders, name = relative_path.split("/")
    return any(part.startswith(("_", ".", "~$")) for part in [*(each for each in folders if "=" not in each), name])
