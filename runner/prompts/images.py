"""The bytes of each row's images. A URI in a cell may point only under the input's location, or a listed root."""

import base64
import binascii
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from glob import has_magic
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.backends.filesystems import file_version, info_of, is_object_store, open_filesystem, storage_error
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.columns import is_text
from rowmill.runner.inputs.readers.documents import LISTED
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, restore_environment
from rowmill.schemas.retries import fault_of, retried
from rowmill.schemas.steps import TableJob

MAX_BYTES = 256 << 20
_THREADS = 16
# In an error, until it is known which cell names the file.
_CELL = "\0"
# A data URI, or in bare base64 the first bytes of a JPEG, PNG, GIF, WebP, BMP, TIFF or AVIF file.
_INLINE = re.compile(
    r"data:.{0,190};base64,"
    r"|\s*([/_]9j[/_]|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK|AAAA..Z0eXBhdmlm)[\w+/=\s-]{28,}\Z"
)
_SAME_STORE = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}


class ImageSource:
    def __init__(self, job: Job, schema: pa.Schema, key: str, cells: Callable[[dict[str, Any]], Iterable[Any]]) -> None:
        """`cells` gives those of a row, each of one image, and `key` is the setting that names them."""
        self._job, self._key, self._cells = job, key, cells
        # Rows that stand for the input's own files are not data that could point elsewhere.
        self._listed = schema.metadata == LISTED
        self._fetched: dict[str, bytes | RowError] = {}

    def may_point_outside(self, kind: pa.DataType) -> bool:
        """Of a column's cells."""
        kind = getattr(kind, "value_type", kind)
        return not self._listed and (is_text(kind) or pa.types.is_struct(kind))

    def fetch_ahead(self, rows: list[dict[str, Any]]) -> None:
        uris = self._uris(rows)
        self._fetched = dict(zip(uris, in_parallel(self._fetch, uris, _THREADS), strict=True))

    def read(self, cell: Any, name: str) -> bytes:
        """`name` is the cell's, for errors."""
        if _is_inline(cell := _content(cell)):
            try:
                return base64.b64decode(cell.rpartition(",")[2] + "==", altchars=b"-_")
            except (binascii.Error, ValueError):
                raise RowError("bad_image", f"{name} is not valid base64.") from None
        found = self._fetched.get(cell) or self._fetch(cell) if isinstance(cell, str) else cell
        if isinstance(found, RowError):
            raise RowError(found.args[0], found.args[1].replace(_CELL, name))
        if not isinstance(found, bytes):
            code, what = ("null_value", "null") if found is None else ("bad_value", "no URI, bytes or {bytes, path}")
            raise RowError(code, f"{name} is {what}.")
        return found

    def versions(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        """Changes when an image that a cell points to does."""

        def version(uri: str) -> Any:
            try:
                filesystem, path = self._open(uri)
                return (info := info_of(filesystem, path)) and (info["size"], file_version(filesystem, info))
            except Exception as error:
                return type(error).__name__

        return digest([digest(in_parallel(version, self._uris(rows), _THREADS)) for rows in shards])

    def _uris(self, rows: list[dict[str, Any]]) -> list[str]:
        contents = (_content(cell) for values in rows for cell in self._cells(values))
        return list({each: None for each in contents if isinstance(each, str) and not _is_inline(each)})

    def _fetch(self, uri: str) -> bytes | RowError:
        try:
            filesystem, path = self._open(uri)
            info = info_of(filesystem, path)
            if info is None or info["type"] != "file":
                return RowError("missing_image", f"{_CELL} names no file.")
            if (info["size"] or 0) > MAX_BYTES:
                return RowError("image_too_large", f"its file has more than {MAX_BYTES >> 20} MiB.")
            return retried(lambda: filesystem.cat_file(path))
        except RowError as error:
            return error
        except Exception as error:
            if isinstance(error, JobError) or fault_of(error) == "passing":
                raise storage_error("input.uri", "read an image", error) from None
            return RowError("missing_image", f"its file cannot be read ({type(error).__name__}).")

    def _open(self, uri: str) -> tuple[Any, str]:
        if self._listed:
            uri = restore_environment(self._job, uri)
        else:
            uri = uri.strip().removeprefix("file://")
            if "\0" in uri or len(uri) > 2048 or any(len(part) > 250 for part in uri.partition("?")[0].split("/")):
                raise RowError("bad_value", f"{_CELL} is not a path.")
            if not ("://" in uri or uri.startswith("/")):
                return self._open_relative(uri)
            uri = _canonical(uri)
            climbs = "::" in uri or ".." in unquote(uri).replace("\\", "/").split("/")
            if climbs or not uri.startswith(tuple(f"{root}/" for root in self._roots)):
                raise RowError(
                    "image_outside_roots", "it lies outside the input's location. List its folder in task.image_roots."
                )
        own = _canonical(uri).partition("://")[0] == self._roots[0].partition("://")[0]
        # A listed path has lost the account that the input's address may name.
        if self._listed and own and is_object_store(store := self._input_filesystem):
            return store, store._strip_protocol(uri)
        options = self._job.input.storage_options if own else {}
        return open_filesystem(self._key, uri, options | ({"allow_redirects": False} if uri[:4] == "http" else {}))

    def _open_relative(self, path: str) -> tuple[Any, str]:
        """From the first root under which there is such a file."""
        for root in self._roots if len(self._roots) > 1 else ():
            with suppress(RowError):
                if info_of(*(found := self._open(f"{root}/{path}"))):
                    return found
        return self._open(f"{self._roots[0]}/{path}")

    @cached_property
    def _input_filesystem(self) -> Any:
        return open_filesystem("input.uri", self._job.input.uri[0], self._job.input.storage_options)[0]

    @cached_property
    def _roots(self) -> list[str]:
        """The input's own folder comes first."""
        found = [*input_folders(self._job), *self._job.task.image_roots]
        return list(dict.fromkeys(_canonical(root.removeprefix("file://")).rstrip("/") for root in found))


def input_folders(job: Job) -> list[str]:
    """For each of `input.uri`: that folder, the one that holds that file, or a pattern's part before its wildcard."""

    def location(uri: str) -> str:
        filesystem, path = open_filesystem("input.uri", uri, job.input.storage_options)
        if info := info_of(filesystem, path):
            return uri if info["type"] == "directory" else posixpath.dirname(uri.partition("?")[0])
        return "/".join(takewhile(lambda part: not has_magic(part), uri.split("/")))

    return list(map(location, job.input.uri))


def may_read_images(job: Job) -> bool:
    """By its settings alone. Chats, and a lone column `image`, can have images without a setting that names them."""
    prompt, task = job.prompt, job.task
    is_text = prompt.column or prompt.template or prompt.template_file or prompt.tokens_column
    takes_images = task.kind not in ("tag", "fill_mask") and not job.hardware.server and not isinstance(job, TableJob)
    return takes_images and bool(prompt.image_column or task.image_column or not is_text)


def with_image_roots(job: Job, roots: Iterable[str]) -> Job:
    task = job.task.model_copy(update={"image_roots": tuple(dict.fromkeys([*job.task.image_roots, *roots]))})
    return job.model_copy(update={"task": task})


def _canonical(uri: str) -> str:
    scheme, separator, rest = uri.partition("://")
    return _SAME_STORE.get(scheme, scheme) + separator + rest if separator else str(Path(uri).resolve())


def _content(cell: Any) -> Any:
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _is_inline(content: Any) -> bool:
    return isinstance(content, str) and bool(_INLINE.match(content))
