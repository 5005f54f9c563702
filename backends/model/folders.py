"""Pins and fetches a model in a folder or a GGUF file, local or in storage. The pin is a digest of each file."""

import hashlib
import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rowmill.backends.filesystems import cache_folder, file_version, open_filesystem, storage_error
from rowmill.backends.model import file_kinds
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.keys import is_gguf
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import FileStamp, Source


def pin(key: str, source: Source, markers: tuple[str, ...], options: dict[str, Any], earlier: Source | None) -> Source:
    """`source` with the digests of its files. A folder must have one of the files in `markers`, if any are given.

    Files that have not changed since `earlier` are not read again.
    """
    if source.revision:
        raise JobError(f"model.revision: {source.uri} is a folder, and only hub models have revisions. Remove the key.")
    filesystem, folder = _open(key, source, options)
    is_file = is_gguf(source.uri)
    listing = _list_file(key, filesystem, folder, Path(source.uri).name) if is_file else _list(filesystem, folder)
    if not is_file and (not listing or (markers and listing.keys().isdisjoint([*markers, "shard_0"]))):
        cause = f"{folder} has no {markers[0]}" if listing else f"there is no folder {folder}"
        raise JobError(f"{key}: {cause}. Give a hub name, a folder that save_pretrained wrote, or a GGUF file.")
    indexes = [filesystem.cat_file(f"{folder}/{name}") for name in listing if name.endswith(".bin.index.json")]
    shards = {name for index in indexes for name in file_kinds.shards_in(index)}
    files = tuple(
        FileStamp(path=name, size=info["size"], version=file_version(filesystem, info))
        for name, info in sorted(listing.items())
        if (is_file or file_kinds.kind_of(name) or name in shards) and info["type"] != "directory"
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
    holds, adopted = file_kinds.contents_of(digests), earlier.adopted if earlier else {}
    if earlier and earlier.covers:
        adopted = {name: file_digest for name, file_digest in digests.items() if not re.match(earlier.covers, name)}
    config = f"{folder}/{file_kinds.ADAPTER_CONFIG}"
    base = file_kinds.base_in(filesystem.cat_file(config)) if "adapter" in holds else None
    return source.model_copy(
        update={"files": files, "digests": digests, "adopted": adopted, "holds": holds, "base": base}
    )


def _list_file(key: str, filesystem: Any, folder: str, name: str) -> dict[str, Any]:
    if not filesystem.isfile(f"{folder}/{name}"):
        raise JobError(f"{key}: there is no file {folder}/{name}. Check the path.")
    return {name: filesystem.info(f"{folder}/{name}")}


def _list(filesystem: Any, folder: str) -> dict[str, Any]:
    try:
        listing = {Path(path).name: filesystem.info(path) for path in filesystem.ls(folder, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for name, info in list(listing.items()):
        if info["type"] == "directory" and file_kinds.matches(name, file_kinds.FOLDERS):
            inner = filesystem.ls(f"{folder}/{name}", detail=False)
            listing |= {f"{name}/{Path(path).name}": filesystem.info(path) for path in inner}
    return listing


def _open(key: str, source: Source, options: dict[str, Any]) -> tuple[Any, str]:
    filesystem, path = open_filesystem(key, source.uri, options)
    if is_gguf(source.uri):
        if source.subfolder:
            raise JobError(f"model.subfolder: {source.uri} is a file. Remove the key.")
        return filesystem, path.rpartition("/")[0]
    return filesystem, "/".join(filter(None, [path.rstrip("/"), source.subfolder]))


def fetch(key: str, source: Source, tensors: bool, adapter: bool, options: dict[str, Any]) -> Path:
    """A local folder with the pinned files, downloaded into the cache if need be.

    The model's tensors are downloaded only with `tensors`, and an adapter's also with `adapter`.
    """
    filesystem, folder = _open(key, source, options)
    if "file" in filesystem.protocol:
        return Path(folder)
    cache = cache_folder() / digest(source.digests)
    cache.mkdir(parents=True, exist_ok=True)
    for name in source.digests:
        (cache / name).parent.mkdir(exist_ok=True)
        is_wanted = tensors or not file_kinds.holds_tensors(name) or (adapter and name in file_kinds.ADAPTER_TENSORS)
        if is_wanted and not (cache / name).exists():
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


def without_adapter(folder: Path) -> Path:
    """A folder of links to all but the adapter's files, so that transformers does not apply it a second time."""
    folder = folder.resolve()
    view = cache_folder() / "views" / digest(str(folder))
    view.mkdir(parents=True, exist_ok=True)
    names = {file.name for file in folder.iterdir()} - {file_kinds.ADAPTER_CONFIG, *file_kinds.ADAPTER_TENSORS}
    for link in view.iterdir():
        if link.name not in names:
            link.unlink(missing_ok=True)
    for name in names:
        with suppress(FileExistsError):
            (view / name).symlink_to(folder / name)
    return view
