"""Pins a model on the Hugging Face hub to a commit, and downloads only the files that are loaded."""

import glob
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from rowmill.backends.model import file_kinds
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.keys import is_gguf
from rowmill.schemas.stored import Source

_SMALL_FILES = [pattern for pattern in file_kinds.PATTERNS if not file_kinds.holds_tensors(pattern)]


def is_hub_name(uri: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", uri) is not None and not (is_gguf(uri) or Path(uri).is_dir())


def pin(key: str, source: Source, markers: tuple[str, ...], earlier: Source | None) -> Source:
    """`source` with its commit. The repository must have one of the files in `markers`."""
    if earlier and earlier.commit and earlier.holds is not None:
        return source.model_copy(update=earlier.model_dump(include={"commit", "holds", "base"}))
    source = source.model_copy(update={"commit": (earlier and earlier.commit) or _resolve_commit(key, source, markers)})
    folder = _download(key, source, _SMALL_FILES)
    holds, base = file_kinds.contents_of([file.name for file in folder.iterdir()]), None
    if "adapter" in holds:
        # On the hub, transformers takes an adapter's base model from its config, whatever lies beside it.
        holds = tuple(kind for kind in holds if kind != "model")
        base = file_kinds.base_in((folder / file_kinds.ADAPTER_CONFIG).read_bytes())
    return source.model_copy(update={"holds": holds, "base": base})


def _resolve_commit(key: str, source: Source, markers: tuple[str, ...]) -> str:
    """The commit of the source's revision. The hub's cache files everything by commit, so this works offline."""
    from huggingface_hub import errors, hf_hub_download

    def commit_of(name: str) -> str:
        path = Path(hf_hub_download(source.uri, name, subfolder=source.subfolder, revision=source.revision))
        return path.parents[len(Path(source.subfolder or "").parts)].name

    with _hub_errors(key, source):
        for name in markers[:-1]:
            with suppress(errors.EntryNotFoundError):
                return commit_of(name)
        return commit_of(markers[-1])


def fetch(key: str, source: Source, tensors: bool, adapter: bool) -> Path:
    """The snapshot's local folder. `tensors` and `adapter` say whose tensors to download too."""
    folder = _download(key, source, _SMALL_FILES)
    _download(key, source, [f"{file_kinds.MORE_TEMPLATES}/*.jinja"], in_folders=True)
    # In each group, the first set of files that exists is the one that is loaded.
    groups = [[[name] for name in file_kinds.ADAPTER_TENSORS]] if adapter else []
    if tensors:
        groups.append(_checkpoints(folder))
        modules = [glob.escape(path.parent.name) for path in folder.glob("[0-9]*/config.json")]
        groups += [[[f"{module}/model.safetensors"], [f"{module}/pytorch_model.bin"]] for module in modules]
    for group in groups:
        for names in group:
            _download(key, source, names, in_folders=True, shows_bar=tensors)
            if any(next(folder.glob(name), None) for name in names):
                break
    return folder


def _checkpoints(folder: Path) -> list[list[str]]:
    """The sets of files that may hold the weights, as glob patterns, in the order in which they are tried."""
    names = ["model.safetensors", "model.bin", "pytorch_model.bin"]
    with suppress(OSError, ValueError, LookupError, TypeError):
        names = [json.loads((folder / "config.json").read_bytes())["transformers_weights"].removesuffix(".index.json")]
    candidates = []
    for name in names:
        index = folder / f"{Path(name).name}.index.json"
        candidates += [[name], *([file_kinds.shards_in(index.read_bytes())] if index.exists() else [])]
    return [[glob.escape(Path(name).name) for name in group] for group in candidates if group]


def _download(key: str, source: Source, patterns: list[str], in_folders: bool = False, shows_bar: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    inside = f"{source.subfolder}/" if source.subfolder else ""
    # A pattern's star also matches slashes, and repositories keep other exports in folders.
    ignored = None if in_folders else [f"{inside}[!0-9]*/*"]
    bars = nullcontext() if shows_bar and sys.stderr.isatty() else disable_progress_bars()
    with _hub_errors(key, source), bars, _without_no_match_warning(snapshot_download.__module__):
        allowed = [inside + pattern for pattern in patterns]
        root = snapshot_download(source.uri, revision=source.commit, allow_patterns=allowed, ignore_patterns=ignored)
    return Path(root) / inside


@contextmanager
def _without_no_match_warning(logger_name: str) -> Iterator[None]:
    """We ask for files that most repositories lack, and the library would warn about every such request."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    library_logger = logging.getLogger(logger_name)
    library_logger.addFilter(is_wanted)
    try:
        yield
    finally:
        library_logger.removeFilter(is_wanted)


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
                f"{key}: {source.uri!r} is neither a local folder nor a hub model that you have access to. "
                "Check the name and model.subfolder; for a private or gated model, run `hf auth login`."
            ) from None
        raise RunError(f"{key}: cannot download {source.uri}: {describe(error)}. Check the connection.") from None
