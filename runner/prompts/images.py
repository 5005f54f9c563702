"""Reads the images of rows, and turns those in a prompt into virtual tokens."""

import base64
import binascii
import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.backends.filesystems import file_version, info_of, is_object_store, open_filesystem, storage_error
from rowmill.backends.model.images import decode_image
from rowmill.backends.model.processor import Processor
from rowmill.backends.types.prompts import Conditions, Messages, PromptImage, image_parts
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.columns import is_text, nested, require_column
from rowmill.runner.inputs.hub import at_known_commit
from rowmill.runner.inputs.listing import input_folder
from rowmill.runner.inputs.readers.documents import LISTED
from rowmill.runner.inputs.readers.pdf import NOT_DRAWN
from rowmill.runner.inputs.snapshots import snapshots_of
from rowmill.runner.prompts.messages import image_sources
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, restore_environment
from rowmill.schemas.retries import fault_of, retried
from rowmill.schemas.steps import TableJob

MAX_BYTES = 256 << 20
_THREADS = 16
# Stands for the cell's name in the error of a file that was fetched ahead.
_CELL = "\0"
# A data URI, or in bare base64 the first bytes of a JPEG, PNG, GIF, WebP, BMP, TIFF or AVIF file.
_INLINE = re.compile(
    r"data:.{0,190};base64,"
    r"|\s*([/_]9j[/_]|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK|AAAA..Z0eXBhdmlm)[\w+/=\s-]{28,}\Z"
)
_SAME_STORE = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}


class ImageSource:
    """Reads the images in a column. A URI may point only under the input's location or one of `task.image_roots`."""

    # The word in the codes of errors and in the key of the roots, and the limit on a file.
    medium, max_bytes = "image", MAX_BYTES

    def __init__(self, job: Job, schema: pa.Schema, key: str, column: str | None) -> None:
        """`key` is the setting that names `column`."""
        self._job, self._key, self.column = job, key, column
        # The rows of a folder of images list the input's own files, so their paths are trusted.
        self._is_listing = schema.metadata == LISTED
        self._fetched: dict[str, bytes | RowError] = {}
        kind = require_column(key, column, schema) if column else pa.null()
        kind = getattr(kind, "value_type", kind)
        # Whether the column may hold URIs, whose files can change while the input does not.
        self.column_points_outside = not self._is_listing and (is_text(kind) or pa.types.is_struct(kind))

    def cells(self, values: dict[str, Any]) -> list[Any]:
        """One value for every image of the row."""
        return [values[self.column or ""]]

    def fetch_ahead(self, rows: list[dict[str, Any]]) -> None:
        uris = self._uris(rows)
        self._fetched = dict(zip(uris, in_parallel(self._fetch, uris, _THREADS), strict=True))

    def read(self, cell: Any, name: str) -> bytes:
        """The bytes of one image. `name` is what an error calls the cell."""
        if is_inline(cell := _content(cell)):
            try:
                return base64.b64decode(cell.rpartition(",")[2] + "==", altchars=b"-_")
            except (binascii.Error, ValueError):
                raise RowError(f"bad_{self.medium}", f"{name} is not valid base64.") from None
        data = self._fetched.get(cell) or self._fetch(cell) if isinstance(cell, str) else cell
        if isinstance(data, RowError):
            raise RowError(data.args[0], data.args[1].replace(_CELL, name))
        if data == NOT_DRAWN and self._job.input.page_images:
            raise RowError("bad_image", "PDFium crashed or passed a limit while drawing this PDF. Mend the file.")
        if not isinstance(data, bytes):
            code, what = ("null_value", "null") if data is None else ("bad_value", "no URI, bytes or {bytes, path}")
            raise RowError(code, f"{name} is {what}.")
        return data

    def version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        """A digest that changes when a file that these rows point to does."""
        return digest([digest(in_parallel(self._stamp, self._uris(rows), _THREADS)) for rows in shards])

    def _stamp(self, uri: str) -> Any:
        """The file's size and version, None if there is no such file, or the name of an error."""
        try:
            filesystem, path = self._open(uri)
            return (info := info_of(filesystem, path)) and (info["size"], file_version(filesystem, info))
        except Exception as error:
            return type(error).__name__

    def _uris(self, rows: list[dict[str, Any]]) -> list[str]:
        contents = (_content(cell) for values in rows for cell in self.cells(values))
        return list(dict.fromkeys(uri for uri in contents if isinstance(uri, str) and not is_inline(uri)))

    def _fetch(self, uri: str) -> bytes | RowError:
        try:
            filesystem, path = self._open(uri)
            info = info_of(filesystem, path)
            if info is None or info["type"] != "file":
                return RowError(f"missing_{self.medium}", f"{_CELL} names no file.")
            if (info["size"] or 0) > self.max_bytes:
                return RowError(f"{self.medium}_too_large", f"its file has more than {self.max_bytes >> 20} MiB.")
            return retried(lambda: filesystem.cat_file(path))
        except RowError as error:
            return error
        except Exception as error:
            if isinstance(error, JobError) or fault_of(error) == "passing":
                raise storage_error("input.uri", f"read an {self.medium} file", error) from None
            return RowError(f"missing_{self.medium}", f"its file cannot be read ({type(error).__name__}).")

    def _open(self, uri: str) -> tuple[Any, str]:
        if self._is_listing:
            uri = restore_environment(self._job, uri)
        else:
            uri = uri.strip().removeprefix("file://")
            if "\0" in uri or len(uri) > 2048 or any(len(part) > 250 for part in uri.partition("?")[0].split("/")):
                raise RowError("bad_value", f"{_CELL} is not a path.")
            if not ("://" in uri or uri.startswith("/")):
                return self._open_relative(uri)
            uri = at_known_commit(snapshots_of(self._job), _canonical(uri))
            climbs = "::" in uri or ".." in unquote(uri).replace("\\", "/").split("/")
            if climbs or not uri.startswith(tuple(f"{root}/" for root in self._roots)):
                raise RowError(
                    f"{self.medium}_outside_roots",
                    f"it lies outside the input's location. List its folder in task.{self.medium}_roots.",
                )
        is_input_store = _canonical(uri).partition("://")[0] == self._roots[0].partition("://")[0]
        # A listed path has lost the account that the input's address may name.
        if self._is_listing and is_input_store and is_object_store(store := self._input_filesystem):
            return store, store._strip_protocol(uri)
        options = self._job.input.storage_options if is_input_store else {}
        return open_filesystem(self._key, uri, options | ({"allow_redirects": False} if uri[:4] == "http" else {}))

    def _open_relative(self, path: str) -> tuple[Any, str]:
        """Resolve a path against the first root that has such a file."""
        for root in self._roots if len(self._roots) > 1 else ():
            with suppress(RowError):
                if info_of(*(opened := self._open(f"{root}/{path}"))):
                    return opened
        return self._open(f"{self._roots[0]}/{path}")

    @cached_property
    def _input_filesystem(self) -> Any:
        return open_filesystem("input.uri", self._job.input.uri[0], self._job.input.storage_options)[0]

    @cached_property
    def _roots(self) -> list[str]:
        roots = [*input_folders(self._job), *getattr(self._job.task, self._job.task.roots_key)]
        roots = [at_known_commit(snapshots_of(self._job), root) for root in roots]
        return list(dict.fromkeys(_canonical(root.removeprefix("file://")).rstrip("/") for root in roots))


def input_folders(job: Job) -> list[str]:
    return [input_folder(job, uri) for uri in job.input.uri]


def may_read_images(job: Job) -> bool:
    """Whether the settings allow images. Chats and a lone column `image` can have them without a setting."""
    prompt, task = job.prompt, job.task
    is_text = prompt.column or prompt.template or prompt.template_file or prompt.tokens_column
    takes_images = task.kind not in ("tag", "fill_mask") and not job.hardware.server and not isinstance(job, TableJob)
    return takes_images and bool(prompt.image_column or task.image_column or not is_text)


def with_image_roots(job: Job, roots: Iterable[str]) -> Job:
    """The job with more folders that its images, or its recordings, may lie in."""
    key = job.task.roots_key
    task = job.task.model_copy(update={key: tuple(dict.fromkeys([*getattr(job.task, key), *roots]))})
    return job.model_copy(update={"task": task})


def _canonical(uri: str) -> str:
    scheme, separator, rest = uri.partition("://")
    return _SAME_STORE.get(scheme, scheme) + separator + rest if separator else str(Path(uri).resolve())


def _content(cell: Any) -> Any:
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def is_inline(content: Any) -> bool:
    return isinstance(content, str) and bool(_INLINE.match(content))


class RowImages(ImageSource):
    """Reads the images of prompts: those in `prompt.image_column`, and the image parts of chats."""

    def __init__(self, job: Job, schema: pa.Schema, chat_columns: set[str]) -> None:
        super().__init__(job, schema, "prompt.image_column", job.prompt.image_column)
        self.chat_columns = chat_columns

    def in_column(self, values: dict[str, Any]) -> list[Any]:
        cell = nested(values.get(self.column)) if self.column else None
        return cell if isinstance(cell, list) else [] if cell in (None, "") else [cell]

    def cells(self, values: dict[str, Any]) -> list[Any]:
        in_chats = (source for column in self.chat_columns for source in image_sources(values.get(column)))
        return [*self.in_column(values), *in_chats]

    def version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        """As for a column, but empty if no row has an image."""
        has_image = False

        def watch(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
            nonlocal has_image
            has_image = has_image or any(map(self.cells, rows))
            return rows

        version = super().version(map(watch, shards))
        return version if has_image else ""


class PromptImages:
    """Puts images into prompts for one model. Within a chat, an image is the part {type: image, id: its digest}."""

    def __init__(self, source: RowImages, processor: Processor) -> None:
        self._source, self.processor = source, processor
        # The images of the current rows by digest, each with the text that the processor expands it to.
        self._decoded: dict[str, tuple[PromptImage, str]] = {}

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        self._decoded = {}
        self._source.fetch_ahead(rows)

    def parts_in_column(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        return [self._part(cell, self._source.column or "") for cell in self._source.in_column(values)]

    def attach(self, messages: Messages, values: dict[str, Any]) -> Messages:
        """Load a chat's images. The column's fill the parts without a source, or go before the user's first text."""
        spare = self.parts_in_column(values)

        def load(part: dict[str, Any]) -> dict[str, Any]:
            if part["type"] != "image" or part["source"] is not None:
                return self._part(part["source"], "an image part") if part["type"] == "image" else part
            if not spare:
                key = "prompt.image_column"
                raise RowError("bad_messages", f"an image part names no image, and {key} has none left for it.")
            return spare.pop(0)

        messages = [m | {"content": list(map(load, m["content"]))} if image_parts([m]) else m for m in messages]
        if spare:
            at = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            content = messages[at]["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            messages[at] = messages[at] | {"content": spare + parts}
        return messages

    def expand(self, parts: list[dict[str, Any]], text: str) -> str:
        """Replace every image placeholder in the text by the processor's expansion of its image."""
        return self.processor.expand(text, [self._decoded[part["id"]][1] for part in parts])

    def with_virtual_tokens(self, parts: list[dict[str, Any]], tokens: list[int]) -> list[int]:
        """Replace the model's image token by ids that depend on the image, so that caches and keys tell them apart."""
        virtual = [token for part in parts for token in self._decoded[part["id"]][0].tokens]
        if tokens.count(marker := self.processor.image_token) != len(virtual):
            raise RowError("bad_messages", "the model's chat template leaves out an image. Put it in a user's message.")
        replacements = iter(virtual)
        return [next(replacements) if token == marker else token for token in tokens]

    def conditions(self, parts: list[dict[str, Any]]) -> Conditions:
        return {image.tokens[0]: image for image, _ in (self._decoded[part["id"]] for part in parts)}

    def _part(self, cell: Any, name: str) -> dict[str, Any]:
        data = self._source.read(cell, name)
        if (key := hashlib.sha256(data).hexdigest()) not in self._decoded:
            # Decoded in full, so that a damaged file fails here, with its row alone.
            text, length, grid = self.processor.expansion(decode_image(data).size)
            self._decoded[key] = PromptImage(data, key, length, grid), text
        return {"type": "image", "id": key}
