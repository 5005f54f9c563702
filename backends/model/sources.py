"""Pins a model to exact files, and brings those files to a local folder."""

import hashlib
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from rowmill.backends.filesystems import cache_folder, file_version, open_filesystem, storage_error
from rowmill.backends.model.torchvision_models import TORCHVISION, weights_of
from rowmill.backends.types.route import ModelFiles
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.job import Job
from rowmill.schemas.keys import HUB_OR_PATH_KEYS
from rowmill.schemas.public import hider
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import FileStamp, ModelPin, Source, digest

# Which files decide results, by what they are part of. Others, such as a README, may change freely.
FILE_KINDS = {
    "chat template": ("chat_template.*",),
    "tokenizer": (
        "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken",
    ),
    "weights": (
        "*config.json", "*.index.json", "*.py", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin",
        "shard_*/*.npz", "modules.json", "config_sentence_transformers.json",
    ),
}  # fmt: skip
_TOKENIZER_FILES = (*FILE_KINDS["chat template"], *FILE_KINDS["tokenizer"], "config.json", "*.py")
_FOLDERS = ("shard_*", "[0-9]*_*")
_ADDRESS = {"uri", "revision", "subfolder"}
_TENSOR_FILES = ("*.safetensors", "*.bin", "*.npz")


def served_name(job: Job) -> str:
    return (job.hardware.server and job.hardware.server.model) or job.model.uri


def kind_of(name: str) -> str | None:
    return next((kind for kind, patterns in FILE_KINDS.items() if _matches(name, patterns)), None)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


class ModelSources:
    """The weights, the tokenizer and the adapter. What `earlier` pinned stays pinned, and costs no network call."""

    def __init__(self, job: Job, earlier: ModelPin | None) -> None:
        self._job, model = job, job.model
        own = Source(uri=model.uri, revision=model.revision, subfolder=model.subfolder)
        self._weights = self._tokenizer = self._pin(
            "model.uri", own, "config.json", earlier.weights if earlier else None
        )
        self._adapter = None
        if model.tokenizer:
            self._tokenizer = self._pin(
                "model.tokenizer", Source(uri=model.tokenizer), None, earlier.tokenizer if earlier else None
            )
        if model.adapter:
            source = Source(uri=model.adapter)
            self._adapter = self._pin(
                "model.adapter", source, "adapter_config.json", earlier.adapter if earlier else None
            )

    @property
    def pinned(self) -> tuple[Source, Source, Source | None]:
        """As they may be stored: without secrets."""
        return self._public(self._weights), self._public(self._tokenizer), self._adapter and self._public(self._adapter)

    def fetch(self, tensors: bool) -> ModelFiles:
        """Local folders. Without `tensors`, only the small files are downloaded."""
        model = self._job.model
        if model.uri.startswith(TORCHVISION):
            return ModelFiles(model.uri, None)
        patterns = tuple(pattern for group in FILE_KINDS.values() for pattern in group)
        own = vocabulary = _fetch("model.uri", self._weights, patterns, tensors, model.storage_options)
        if model.tokenizer:
            vocabulary = _fetch("model.tokenizer", self._tokenizer, _TOKENIZER_FILES, False, model.storage_options)
        adapter = self._adapter and _fetch("model.adapter", self._adapter, patterns, tensors, model.storage_options)
        # transformers would make up an empty tokenizer for a folder that has none.
        has_tokenizer = any(kind_of(file.name) == "tokenizer" for file in vocabulary.iterdir())
        return ModelFiles(
            str(own),
            str(vocabulary) if has_tokenizer else None,
            str(adapter) if adapter else None,
            model.trust_remote_code,
        )

    def _public(self, source: Source) -> Source:
        hide = hider(self._job, *HUB_OR_PATH_KEYS, "model.revision", "model.subfolder")
        return source.model_copy(update=hide(source.model_dump(include=_ADDRESS)))

    def _pin(self, key: str, source: Source, marker: str | None, earlier: Source | None) -> Source:
        # Two addresses that came from the environment look alike once redacted.
        address = digest(source.model_dump(include=_ADDRESS))
        source = source.model_copy(update={"address": address})
        if earlier and earlier.address != address:
            earlier = None
        return self._resolve(key, source, marker, earlier)

    def _resolve(self, key: str, source: Source, marker: str | None, earlier: Source | None) -> Source:
        if source.uri.startswith(TORCHVISION):
            if source.revision or source.subfolder or self._job.model.adapter or self._job.model.tokenizer:
                raise JobError("model: a torchvision model takes no revision, subfolder, adapter or tokenizer.")
            # The name of the weights' file holds their digest.
            return source.model_copy(update={"commit": weights_of(source.uri).url.rpartition("/")[2]})
        if _is_hub_name(source.uri):
            commit = (earlier and earlier.commit) or _resolve_commit(key, source, marker or "tokenizer_config.json")
            return source.model_copy(update={"commit": commit})
        try:
            return retried(lambda: _pin_folder(key, source, marker, self._job.model.storage_options, earlier))
        except Exception as error:
            raise storage_error(key, f"read {source.uri}", error) from None


class NamedModel(ModelSources):
    """One whose files lie elsewhere, so that there is nothing to pin or fetch."""

    def fetch(self, tensors: bool) -> ModelFiles:
        return ModelFiles(served_name(self._job), None)

    def _resolve(self, key: str, source: Source, marker: str | None, earlier: Source | None) -> Source:
        return source


def _is_hub_name(uri: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", uri) is not None and not Path(uri).is_dir()


def _resolve_commit(key: str, source: Source, any_file: str) -> str:
    """The hub's cache keeps a file under its commit, so this also works offline."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(key, source):
        path = Path(hf_hub_download(source.uri, any_file, subfolder=source.subfolder, revision=source.revision))
    return path.parents[len(Path(source.subfolder or "").parts)].name


def _pin_folder(
    key: str, source: Source, marker: str | None, options: dict[str, Any], earlier: Source | None
) -> Source:
    if source.revision:
        raise JobError(f"model.revision: {source.uri} is a folder, and only hub models have revisions. Remove the key.")
    filesystem, folder = _open_folder(key, source, options)
    try:
        listing = {Path(path).name: filesystem.info(path) for path in filesystem.ls(folder, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
        listing = {}
    for name in [name for name, info in listing.items() if info["type"] == "directory" and _matches(name, _FOLDERS)]:
        inner = filesystem.ls(f"{folder}/{name}", detail=False)
        listing |= {f"{name}/{Path(path).name}": filesystem.info(path) for path in inner}
    if not listing or (marker and marker not in listing and "shard_0" not in listing):
        found = f"{folder} has no {marker}" if listing else f"there is no folder {folder}"
        raise JobError(f"{key}: {found}. Give a hub name, or a folder that save_pretrained wrote.")
    names = sorted(name for name, info in listing.items() if kind_of(name) and info["type"] != "directory")
    files = tuple(
        FileStamp(path=name, size=listing[name]["size"], version=file_version(filesystem, listing[name]))
        for name in names
    )
    digests = {}
    for file in files:
        if earlier and file.version and file in earlier.files:
            digests[file.path] = earlier.digests[file.path]
        else:
            with filesystem.open(f"{folder}/{file.path}") as stream:
                content = hashlib.sha256()
                while chunk := stream.read(1 << 24):
                    content.update(chunk)
                digests[file.path] = content.hexdigest()
    return source.model_copy(update={"files": files, "digests": digests})


def _open_folder(key: str, source: Source, options: dict[str, Any]) -> tuple[Any, str]:
    filesystem, path = open_filesystem(key, source.uri, options)
    return filesystem, "/".join(filter(None, [path.rstrip("/"), source.subfolder]))


def _fetch(key: str, source: Source, patterns: tuple[str, ...], tensors: bool, options: dict[str, Any]) -> Path:
    if source.commit:
        return _fetch_from_hub(key, source, patterns, tensors)
    filesystem, folder = _open_folder(key, source, options)
    if "file" in filesystem.protocol:
        return Path(folder)
    cache = cache_folder() / digest(source.digests)
    cache.mkdir(parents=True, exist_ok=True)
    for name in source.digests:
        (cache / name).parent.mkdir(exist_ok=True)
        if _matches(name, patterns) and (tensors or not _matches(name, _TENSOR_FILES)) and not (cache / name).exists():
            with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
                try:
                    retried(partial(filesystem.get_file, f"{folder}/{name}", f"{scratch}/file"))
                except Exception as error:
                    raise storage_error(key, f"download {source.uri}", error) from None
                with Path(scratch, "file").open("rb") as stream:
                    if hashlib.file_digest(stream, "sha256").hexdigest() != source.digests[name]:
                        raise RunError(f"{key}: {name} changed while the job was reading it. Run the command again.")
                Path(scratch, "file").replace(cache / name)
    return cache


def _fetch_from_hub(key: str, source: Source, patterns: tuple[str, ...], tensors: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    inside = f"{source.subfolder}/" if source.subfolder else ""

    def download(wanted: list[str]) -> Path:
        # Only weights take long enough for a bar, and only a terminal can show one.
        bars = nullcontext() if tensors and sys.stderr.isatty() else disable_progress_bars()
        with _hub_errors(key, source), bars:
            allowed = [inside + pattern for pattern in wanted]
            # A pattern's star also matches slashes, and repositories keep other exports in folders.
            root = snapshot_download(
                source.uri, revision=source.commit, allow_patterns=allowed, ignore_patterns=[f"{inside}[!0-9]*/*"]
            )
        return Path(root) / inside

    small = [pattern for pattern in patterns if not _matches(pattern, _TENSOR_FILES)]
    folder = download(
        [*small, "model*.safetensors", "[0-9]*/model.safetensors", "adapter_model.safetensors"] if tensors else small
    )
    if tensors and not any(folder.glob("*.safetensors")):
        download([pattern for pattern in patterns if pattern.endswith(".bin")])
    return folder


@contextmanager
def _hub_errors(key: str, source: Source) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise JobError(f"model.revision: {source.uri} has no revision {source.revision!r}. Check its name.") from None
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise JobError(
                f"{key}: {source.uri!r} is no folder here, and no model that the hub gives out to you. "
                "Check the name and model.subfolder; for a private or gated model, run `hf auth login`."
            ) from None
        raise RunError(f"{key}: cannot download {source.uri}: {describe(error)}. Check the connection.") from None
