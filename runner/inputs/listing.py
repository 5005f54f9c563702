"""Lists the files that `input.uri` names, and the columns that their folders give them."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from glob import has_magic
from itertools import takewhile
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.backends.filesystems import file_version, info_of, open_filesystem, storage_error
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.hub import is_in_repository, pinned
from rowmill.runner.inputs.iceberg_files import THREADS, data_files
from rowmill.runner.inputs.iceberg_tables import IN_CATALOG, IcebergTable, find_table
from rowmill.runner.inputs.outputs import REPAIR, OutputFinder, finished_part_paths, table_folder
from rowmill.runner.inputs.readers import LISTINGS, READERS, compression
from rowmill.runner.inputs.readers.documents import NOT_TEXT
from rowmill.runner.inputs.readers.pdf import is_named_pdf
from rowmill.runner.inputs.snapshots import Snapshots, snapshots_of
from rowmill.runner.inputs.streams import Download, is_web, open_stream
from rowmill.runner.inputs.tables import DATASET_RECORDS, NOT_IN_TABLE, ManagedTable, TableFile, TableFinder
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.public import hider
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import FileStamp

# The codes of the notices about skipped files.
SKIPPED = "skipped_outputs", "skipped_formats", "skipped_pdfs", "skipped_unlisted"
_IN_OUTPUTS, _OTHER_FORMAT, _PDFS, _UNLISTED = SKIPPED
# Only the lowest rank in a folder is data, and tables have rank 0. Images beside a table are what its rows point
# to, and JSON or text files beside either describe them. Recordings come last, unless the job transcribes.
_FORMAT_RANKS = {"images": 2, "json": 3, "text": 4, "audio": 5, "": 6}
_TRANSCRIBING_RANKS = _FORMAT_RANKS | {"audio": 1}
# The formats that take one kind of file from a folder, so that several steps can share it, and what they take.
FILE_KINDS = {"documents": "PDFs or text files", "audio": "recordings", "images": "images"}
_MAX_EXTENSIONS_NAMED = 5
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class InputFile:
    """One input file on an fsspec file system."""

    filesystem: Any
    info: dict[str, Any]
    # The URI without secrets, for messages and stored records.
    name: str
    # The folders between the one that input.uri names and the file.
    folders: tuple[str, ...] = ()
    # Whether the file is a part of another job's output.
    is_part: bool = False
    # The URI of the managed table that holds the file, and the file's entry in its index.
    table: str | None = None
    table_file: TableFile = NOT_IN_TABLE

    @cached_property
    def uri(self) -> str:
        return _uri_of(self.filesystem, self.info["name"])

    @cached_property
    def stamp(self) -> FileStamp:
        version = file_version(self.filesystem, self.info)
        if not version and is_web(self.filesystem):
            version = self._download.digest()
        if in_table := self.table_file.version:
            version = digest(version, *in_table)
        return FileStamp(path=self.name, size=self.info.get("size"), version=version)

    @property
    def plain_path(self) -> str:
        """The URI in lower case and without a link's query string, to read its extensions from."""
        return (self.uri.partition("?")[0] if is_web(self.filesystem) else self.uri).lower()

    def open(self) -> IO[bytes]:
        if is_web(self.filesystem):
            return self._download.open()
        return open_stream(self.filesystem, self.info["name"], self.stamp.size)

    def has_changed(self) -> bool:
        if is_web(self.filesystem):
            return False  # All reads use the same download.
        info = info_of(self.filesystem, self.info["name"])
        return info is None or replace(self, info=info).stamp != self.stamp

    @cached_property
    def _download(self) -> Download:
        return Download(self.filesystem, self.info["name"])


def list_files(job: Job, output_uri: str, snapshots: Snapshots) -> tuple[list[InputFile], dict[str, list[str]]]:
    """The input files in reading order, and the paths of skipped files by the code of their notice.

    A source that `snapshots` has is read in that version, and the versions of the others are added to it.
    There is no file only where a folder has none of a step's kind, and some of a sibling step's.
    """
    files: dict[str, InputFile] = {}
    skipped: dict[str, list[str]] = defaultdict(list)
    for uri in job.input.uri:
        try:
            table = find_table(job, snapshots, at_commit := pinned(job, snapshots, uri))
            found = _table_files(job, table) if table else _Lister(job, at_commit, output_uri, skipped).files()
            # Stamps are computed here, since that may fail on storage too.
            files |= {file.uri: file for file in found if file.stamp}
        except Exception as error:
            raise storage_error("input.uri", f"list {uri}", error) from None
    return sorted(files.values(), key=lambda file: (file.table or file.uri, file.table_file.order)), skipped


def _table_files(job: Job, table: IcebergTable) -> list[InputFile]:
    storage, hide = table.storage, hider(job, "input.uri", "input.catalog")
    if not (listed := data_files(storage, table.metadata)):
        raise JobError(f"input.uri: the table {storage.name} has no rows in its latest version. Check the path.")
    infos, files = in_parallel(partial(info_of, storage.filesystem), list(listed), THREADS), []
    for (path, entry), info in zip(listed.items(), infos, strict=True):
        if info is None:
            raise storage.missing(path)
        name = hide(_uri_of(storage.filesystem, path))
        files.append(InputFile(storage.filesystem, info, name, table=storage.name, table_file=entry))
    return files


def input_folder(job: Job, uri: str) -> str:
    """The folder of an entry of `input.uri`. A pattern's folder is its part before the first wildcard."""
    if uri.startswith(IN_CATALOG) and (table := find_table(job, snapshots_of(job), uri)):
        return str(table.metadata.location)
    uri = pinned(job, snapshots_of(job), uri)
    if is_in_repository(uri):  # By its name alone, since a finished job does not ask the hub.
        info = None if has_magic(uri) else {"type": "file" if format_of(uri) else "directory"}
    else:
        info = info_of(*open_filesystem("input.uri", uri, job.input.storage_options))
    if info:
        return uri if info["type"] == "directory" else posixpath.dirname(uri.partition("?")[0])
    return "/".join(takewhile(lambda part: not has_magic(part), uri.split("/")))


def format_of(path: str) -> str:
    """The format that a file's extension stands for, or an empty string."""
    path = path.lower()
    if path.endswith(compression.EXTENSIONS):
        path = posixpath.splitext(path)[0]
    return next((name for name, reader in READERS.items() if path.endswith(reader.extensions)), "")


class _Lister:
    """Lists one URI, and adds the files that it leaves out to `skipped`."""

    def __init__(self, job: Job, uri: str, output_uri: str, skipped: dict[str, list[str]]) -> None:
        self._format, self._uri, self._skipped, self._hide = job.input.format, uri, skipped, hider(job, "input.uri")
        self._filesystem, path = open_filesystem("input.uri", uri, job.input.storage_options)
        self._path, self._outputs = path.rstrip("/") or "/", OutputFinder(self._filesystem, output_uri)
        self._has_catalog, self._transcribes = job.input.catalog is not None, job.task.kind == "transcribe"
        self._sibling_formats = job._sibling_formats

    def files(self) -> list[InputFile]:
        # A name that exists is never a pattern, even with brackets in it.
        if not (info := info_of(self._filesystem, self._path)):
            root = "/".join(takewhile(lambda part: not has_magic(part), self._path.split("/")))
            files = self._without_unlisted(self._input_files(self._glob(root), root), root, is_folder=False)
        elif info["type"] == "directory":
            root = table_folder(self._filesystem, self._path, self._uri)
            if (infos := self._list_folder(root)) is None:
                return self._finished([])
            files = self._without_unlisted(self._input_files(infos, root), root, is_folder=True)
        else:
            files = self._input_files([info], self._path)
        if self._format == "delta" and not all(file.table for file in files):
            raise JobError(f"input.format: {self._uri} has no _delta_log, so it is no Delta table. Remove the key.")
        if not files and self._skipped[_UNLISTED]:
            raise JobError(f"input.uri: the table {self._uri} has no rows in its latest version. Check the path.")
        if not files:
            fix = "the output folder. Check the path or bucket."
            fix = "output folders. To read another job's, name its folder." if self._skipped[_IN_OUTPUTS] else fix
            fix += f" A table in input.catalog is {IN_CATALOG}NAMESPACE.TABLE." if self._has_catalog else ""
            raise JobError(f"input.uri: {self._uri} matches no input file outside {fix}")
        return self._finished(files)

    def _finished(self, files: list[InputFile]) -> list[InputFile]:
        # Skipping the job's own output needs no notice.
        self._skipped[_IN_OUTPUTS] = [p for p in self._skipped[_IN_OUTPUTS] if not self._outputs.is_in_job_output(p)]
        return files

    def _input_files(self, infos: list[dict[str, Any]], root: str) -> list[InputFile]:
        files = []
        for info in infos:
            path, is_link = info["name"], bool(info.get("islink"))
            if (info := self._filesystem.info(path) if is_link else info)["type"] != "file":
                continue
            # A job never reads its own output, except for the few-shot examples saved with its job file.
            if self._outputs.is_in_job_output(path, is_link) and not (path == self._path and "/_rowmill/" in path):
                self._skipped[_IN_OUTPUTS].append(path)
                continue
            name, folders = self._hide(_uri_of(self._filesystem, path)), path.split("/")[root.count("/") + 1 : -1]
            is_part = "/data/part-" in path and bool(self._outputs.folder_of(path))
            files.append(InputFile(self._filesystem, info, name, tuple(folders), is_part))
        return files

    def _without_unlisted(self, files: list[InputFile], root: str, is_folder: bool) -> list[InputFile]:
        """Drop the files that their managed table's index does not list."""
        finder = TableFinder(self._filesystem, root, self._hide(self._uri))
        kept: dict[str, InputFile] = {}
        tables: dict[str, ManagedTable] = {}
        for file in files:
            path = file.info["name"]
            if table := None if file.is_part else finder.table_of(path):
                tables[table.folder] = table
            if (table and path not in table.files) or finder.is_cache(path):
                self._skipped[_UNLISTED].append(path)
            elif table:
                kept[path] = replace(file, table=_uri_of(self._filesystem, table.folder), table_file=table.files[path])
            else:
                kept[path] = file
        listed = (path for table in tables.values() for path in table.files if path.startswith(f"{root}/"))
        if is_folder and (lost := [posixpath.basename(path) for path in listed if path not in kept]):
            raise JobError(f"input.uri: the table's index lists {lost[0]}, which is missing. Copy the table again.")
        return list(kept.values())

    def _glob(self, root: str) -> list[dict[str, Any]]:
        """`root` is the pattern up to its first wildcard."""
        if not has_magic(self._path) or is_web(self._filesystem):
            return []
        matches = retried(lambda: self._filesystem.glob(self._path, detail=True))
        outputs = {
            path: self._outputs.folder_of(path)
            for path, info in matches.items()
            if info["type"] != "directory" and not _is_hidden(posixpath.basename(path))
        }
        # As the pattern runs/*/data/*.parquet does.
        asks_for_parts = all(outputs.values()) and posixpath.dirname(self._path).endswith("/data")
        wanted, real_root = [], self._outputs.real(root) + "/"
        for path, output in outputs.items():
            if not output or ("/_rowmill/" not in path and (asks_for_parts or real_root.startswith(output + "/"))):
                wanted.append(matches[path])
            else:
                self._skipped[_IN_OUTPUTS].append(path)
        return wanted

    def _list_folder(self, folder: str) -> list[dict[str, Any]] | None:
        """The folder's data files. None if it has files only for sibling steps."""
        if parts := finished_part_paths(self._filesystem, folder, self._uri):
            folder += "/data"
        infos = retried(lambda: self._filesystem.find(folder, detail=True))
        if lost := set(parts).difference(infos):
            raise JobError(f"input.uri: {self._uri} has lost {posixpath.basename(min(lost))}. {REPAIR}")
        outputs = tuple(
            {path.partition("/_rowmill/")[0] + "/" for path in infos if "/_rowmill/" in path[len(folder) :]}
        )
        paths: list[str] = []
        for path in infos:
            if not (_is_hidden(path[len(folder) :]) or path[-1] == "/"):
                (self._skipped[_IN_OUTPUTS] if path.startswith(outputs) else paths).append(path)
        data, others = _choose_data(paths, self._format, self._transcribes)
        of_siblings = {path for name in self._sibling_formats for path in _choose_data(paths, name, False)[0]}
        for path in set(others) - of_siblings:
            self._skipped[_PDFS if is_named_pdf(path) else _OTHER_FORMAT].append(path)
        if not data and of_siblings:
            return None
        if not data and others and self._format in FILE_KINDS:
            raise self._other_kinds_only(others)
        if not data and any(map(is_named_pdf, others)):
            raise JobError(
                f"input.format: {self._uri} has PDFs, and no table. "
                "To read a row from each of their pages, set input.format: documents."
            )
        return [infos[path] for path in data]

    def _other_kinds_only(self, paths: list[str]) -> JobError:
        wanted = " and no ".join(FILE_KINDS[name] for name in [self._format, *sorted(self._sibling_formats)])
        counts = Counter(posixpath.splitext(path)[1].lower() for path in sorted(paths))
        held = [f"{count:,} of {'*' + suffix!r:.24}" for suffix, count in counts.most_common(_MAX_EXTENSIONS_NAMED)]
        held += ["others"] * (len(counts) > len(held))
        formats = {format_of(path) for path in paths if format_of(path) or _is_document(path)}
        formats = {"documents" if name in ("", "text") else name for name in formats}
        fix = f", or set input.format to {' or '.join(sorted(formats))}" if formats else ""
        return JobError(
            f"input.format: {self._uri} has no {wanted}. Its files are {', '.join(held)}. Check input.uri{fix}."
        )


def _choose_data(paths: list[str], input_format: str, transcribes: bool) -> tuple[list[str], list[str]]:
    """Pick a folder's data files. Also returns the skipped files that deserve a notice."""
    formats = {path: format_of(path) for path in paths}
    # The files that a table's rows may point to.
    media = {path for path in paths if formats[path] == "images" or (transcribes and formats[path] == "audio")}
    records = {path for path in paths if posixpath.basename(path) in DATASET_RECORDS}
    expected: set[str] = set()
    if input_format == "documents":
        data = list(filter(_is_document, paths))
    elif input_format in LISTINGS:
        data = [path for path in paths if formats[path] == input_format]
    elif input_format in ("auto", "delta"):
        ranks = {path: (_TRANSCRIBING_RANKS if transcribes else _FORMAT_RANKS).get(formats[path], 0) for path in paths}
        best = min([*ranks.values(), _FORMAT_RANKS["audio"]])
        data, expected = [path for path in paths if ranks[path] == best], media | records
    else:
        is_dataset = input_format == "arrow" and any(path.endswith("/dataset_info.json") for path in paths)
        expected = media | records if is_dataset else media
        data = [path for path in paths if path not in expected]
    return data, list(set(paths).difference(data, expected))


def _is_document(path: str) -> bool:
    return format_of(path) not in ("parquet", "arrow", "xlsx", *LISTINGS) and not path.lower().endswith(NOT_TEXT)


def _is_hidden(relative_path: str) -> bool:
    """A folder such as `_day=1` is not hidden but a partition, as in Spark."""
    *folders, name = relative_path.split("/")
    return any(part.startswith(("_", ".", "~$")) for part in [*(part for part in folders if "=" not in part), name])


def _uri_of(filesystem: Any, path: str) -> str:
    return path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)


def partitions_of(files: list[InputFile]) -> tuple[list[dict[str, Any]], dict[str, pa.DataType]]:
    """The partition values of each file, from `key=value` folders or a table's index, and their columns' types."""
    partitions: list[dict[str, Any]] = []
    for file in files:
        pairs = (folder.partition("=") for folder in file.folders if file.table_file.partition is None)
        texts = {unquote(key): text for key, equals, text in pairs if key and equals}
        partitions.append({name: None if text == _HIVE_NULL else unquote(text) for name, text in texts.items()})
    types = {}
    for name in dict.fromkeys(name for values in partitions for name in values):
        filled = [values for values in partitions if values.get(name) is not None]
        # A column holds integers only if that loses nothing: `01` stays text.
        is_integer = filled and all(_INTEGER.fullmatch(values[name]) for values in filled)
        types[name] = pa.int64() if is_integer else pa.string()
        for values in filled if is_integer else ():
            values[name] = int(values[name])
    for values, file in zip(partitions, files, strict=True):
        for name, scalar in (file.table_file.partition or {}).items():
            values[name], types[name] = scalar.as_py(), scalar.type
    # A table's column that no file has yet is all nulls.
    return partitions, types | {field.name: field.type for schema in table_schemas(files) for field in schema}


def table_schemas(files: list[InputFile]) -> list[pa.Schema]:
    return list(dict.fromkeys(file.table_file.schema for file in files if file.table_file.schema))


def relative_paths(files: list[InputFile]) -> list[str]:
    """The files' paths from the folder that input.uri names, or from the folder that all of its URIs share."""
    names = [(file.name.partition("?")[0] if "://" in file.name else file.name).split("/") for file in files]
    roots = [name[: len(name) - 1 - len(file.folders)] for name, file in zip(names, files, strict=True)]
    shared = len(os.path.commonprefix(roots))  # noqa: RUF071  Compares lists of names, not characters.
    return ["/".join(name[shared:]) for name in names]
