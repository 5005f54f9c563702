"""Finds the input files, counts their rows, and streams them as shards."""

import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from glob import has_magic
from typing import Any

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression
from loguru import logger

from rowmill.backends.filesystems import file_version, open_filesystem
from rowmill.runner.identity import IdCheck
from rowmill.runner.readers import READERS
from rowmill.runner.readers.base import Batch, Reader, Values
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.job import Job, redact
from rowmill.schemas.stored import FileStamp

_READER_SETTINGS = ("encoding", "delimiter", "header_row")


@dataclass(frozen=True)
class InputFile:
    filesystem: Any
    path: str
    stamp: FileStamp


@dataclass(frozen=True)
class Shard:
    """The input rows of one part."""

    index: int
    first_row: int
    batches: list[Batch]

    def values(self, columns: Collection[str]) -> list[Values]:
        return [row for batch in self.batches for row in batch.values(columns)]

    def arrays(self, schema: pa.Schema) -> list[pa.ChunkedArray]:
        pieces = [batch.arrays(schema) for batch in self.batches]
        return [pa.chunked_array([piece[i] for piece in pieces], field.type) for i, field in enumerate(schema)]


class Inputs:
    def __init__(self, job: Job, output_uri: str) -> None:
        self._job, self._settings = job, job.input
        found = {file.stamp.path: file for uri in job.input.uri for file in self._list(uri, output_uri)}
        self._files = [found[path] for path in sorted(found)]
        self.stamps = tuple(file.stamp for file in self._files)
        self._reader = self._choose_reader()

    def survey(self) -> tuple[int, pa.Schema]:
        """The counting pass: the number of rows, and columns with types that hold all of them."""
        reader, ids = self._reader(self._settings), IdCheck(self._settings.id_column)
        count = 0
        for batch in self._batches(reader, ids.columns):
            reader.observe(batch)
            ids.add(batch)
            count += len(batch)
        schema = reader.schema()
        if count:
            ids.finish(schema, self._batches(self._reader(self._settings), ids.columns))
        return count, schema

    def shards(self, rows_per_part: int, rows: int, columns: Collection[str]) -> Iterator[Shard]:
        index = filled = 0
        batches: list[Batch] = []
        for batch in self._batches(self._reader(self._settings), columns):
            start = 0
            while start < len(batch):
                if filled == rows_per_part:
                    yield Shard(index, index * rows_per_part, batches)
                    index, filled, batches = index + 1, 0, []
                batches.append(batch.slice(start, start + rows_per_part - filled))
                start += len(batches[-1])
                filled += len(batches[-1])
                if index * rows_per_part + filled > rows:
                    raise _changed("The input")
        if index * rows_per_part + filled != rows:
            raise _changed("The input")
        yield Shard(index, index * rows_per_part, batches)

    def _batches(self, reader: Reader, columns: Collection[str]) -> Iterator[Batch]:
        left = self._settings.limit
        for file in self._files:
            for batch in self._read(file, reader, columns):
                if left is not None and len(batch) >= left:
                    yield batch.slice(0, left)
                    return
                left = None if left is None else left - len(batch)
                yield batch

    def _read(self, file: InputFile, reader: Reader, columns: Collection[str]) -> Iterator[Batch]:
        name, local = file.stamp.path, "file" in file.filesystem.protocol
        codec = infer_compression(file.path.lower())
        try:
            with file.filesystem.open(file.path, "rb") as raw, compr[codec](raw, mode="rb") as stream:
                for batch in reader.read(stream, name, columns):
                    # Rows of a file that is being rewritten must not be stored under the old listing.
                    if local and self._stamp(file.filesystem, file.filesystem.info(file.path)) != file.stamp:
                        raise _changed(name)
                    yield batch
        except PermissionError:
            raise JobError(f"{name}: no permission to read it. Check its owner or input.storage_options.") from None
        except (JobError, RunError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and (error.errno or not codec):
                raise RunError(f"{name}: reading failed: {describe(error)}. Run the command again.") from None
            if not (codec or isinstance(error, UnicodeError)):
                raise
            raise JobError(f"{name}: the file is damaged or cut short: {describe(error)}. Copy it again.") from None

    def _list(self, uri: str, output_uri: str) -> list[InputFile]:
        filesystem, path = open_filesystem("input.uri", uri, self._settings.storage_options)
        path = path.rstrip("/") or "/"
        try:
            # A name that exists is never a pattern, even with brackets in it.
            if filesystem.isfile(path):
                infos = [filesystem.info(path)]
            elif filesystem.isdir(path):
                infos = self._list_folder(filesystem, path, uri)
            else:
                matches = filesystem.glob(path) if has_magic(path) else []
                infos = [filesystem.info(match) for match in matches if not _is_hidden(posixpath.basename(match))]
        except PermissionError:
            raise JobError(f"input.uri: no permission to list {uri}. Check input.storage_options.") from None
        # The output may lie inside the input's folder; it is never input.
        infos = [
            info
            for info in infos
            if info["type"] == "file" and not filesystem.unstrip_protocol(info["name"]).startswith(output_uri + "/")
        ]
        if not infos:
            raise JobError(f"input.uri: {uri} matches no input file outside the output folder. Check the path.")
        return [InputFile(filesystem, info["name"], self._stamp(filesystem, info)) for info in infos]

    def _list_folder(self, filesystem: Any, folder: str, uri: str) -> list[dict[str, Any]]:
        if filesystem.exists(f"{folder}/_rowmill/plan.json"):
            if not filesystem.exists(f"{folder}/_SUCCESS"):
                raise JobError(f"input.uri: {uri} is the output of a job that has not finished. Finish that job first.")
            folder += "/data"
        listing = filesystem.find(folder, detail=True)
        outputs = tuple(
            path.removesuffix("_rowmill/plan.json") for path in listing if path.endswith("/_rowmill/plan.json")
        )
        paths = [path for path in listing if not _is_hidden(path[len(folder) :]) and not path.startswith(outputs)]
        if self._settings.format == "auto" and (unknown := {path for path in paths if not _format_of(path)}):
            example = posixpath.basename(min(unknown))
            logger.warning(
                "Skipping {} files of no known format in the input folder, such as {}", len(unknown), example
            )
            paths = [path for path in paths if path not in unknown]
        return [filesystem.info(path) if listing[path].get("islink") else listing[path] for path in paths]

    def _stamp(self, filesystem: Any, info: dict[str, Any]) -> FileStamp:
        path = info["name"] if "file" in filesystem.protocol else filesystem.unstrip_protocol(info["name"])
        return FileStamp(path=redact(self._job, path), size=info.get("size"), version=file_version(filesystem, info))

    def _choose_reader(self) -> type[Reader]:
        chosen: str = self._settings.format
        if chosen == "auto":
            formats = {_format_of(file.path): file.stamp.path for file in self._files}
            if "" in formats:
                raise JobError(f"{formats['']}: unknown extension. Set input.format to one of {', '.join(READERS)}.")
            if len(formats) > 1:
                raise JobError(f"input.uri: it matches {' and '.join(formats.values())}. Narrow it to one format.")
            (chosen,) = formats
        for key in _READER_SETTINGS:
            if getattr(self._settings, key) != "auto" and key not in READERS[chosen].settings:
                raise JobError(f"input.{key}: it does not apply to {chosen} files. Remove it.")
        return READERS[chosen]


def _changed(what: str) -> RunError:
    return RunError(f"{what} changed while the job was reading it. Run the command again; finished rows are reused.")


def _is_hidden(relative_path: str) -> bool:
    return any(part.startswith(("_", ".", "~$")) for part in relative_path.split("/"))


def _format_of(path: str) -> str:
    path = path.lower()
    if infer_compression(path):
        path = posixpath.splitext(path)[0]
    return next((name for name, reader in READERS.items() if path.endswith(reader.extensions)), "")
