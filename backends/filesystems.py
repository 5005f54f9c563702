"""Opens fsspec file systems without listing caches, and turns their failures into rowmill's errors."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

import fsspec

from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.retries import fault_of, is_full, retried

_EXTRAS = {
    "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure",
}  # fmt: skip
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


def open_filesystem(key: str, uri: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system for `uri`, and the path on it. `key` names the setting in errors.

    fsspec's cached listings never expire, so the cache is turned off.
    """
    protocol = uri.partition("://")[0]
    # The HTTP file system would pass the option on to each request.
    uncached = {} if protocol in ("http", "https") else {"use_listings_cache": False}
    try:
        return fsspec.url_to_fs(uri, **options | uncached)
    except ImportError as error:
        fix = f"Install rowmill with its `{_EXTRAS[protocol]}` extra" if protocol in _EXTRAS else describe(error)
        raise JobError(f"{key}: {protocol}:// needs a package that is not installed. {fix}.") from None
    except (TypeError, ValueError) as error:
        raise JobError(f"{key}: cannot open {uri}: {describe(error)}. Check the URI and storage_options.") from None


def protocols_of(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


def is_object_store(filesystem: Any) -> bool:
    return not protocols_of(filesystem).isdisjoint(_EXTRAS)


def storage_error(key: str, action: str, error: Exception) -> RowmillError:
    """The error to report when `action` failed: a RunError if running again may help, else a JobError."""
    if isinstance(error, RowmillError):
        return error
    if is_full(error):
        return RunError(f"Cannot {action}: {describe(error)}. Finished work is kept; make room, and run it again.")
    if fault_of(error) == "passing":
        return RunError(f"Cannot {action}: {describe(error)}. Finished work is kept; run the command again.")
    section = key.partition(".")[0]
    return JobError(
        f"{key}: cannot {action}: {describe(error)}. Check the path, permissions and {section}.storage_options."
    )


def info_of(filesystem: Any, path: str) -> dict[str, Any] | None:
    """The file's info, or None if it is missing. fsspec's `exists` would take any failure for a missing file."""
    try:
        return retried(lambda: filesystem.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowmill"


def file_version(filesystem: Any, info: dict[str, Any]) -> str:
    """A string that changes when the file does. Empty if the storage gives nothing to tell by."""
    if "file" in filesystem.protocol:
        # A copy can restore the modification time, but not the change time.
        status = Path(info["name"]).stat()
        return digest(status.st_mtime_ns, status.st_ctime_ns)
    if isinstance(created := info.get("created"), datetime):
        info = info | {"created": created.timestamp()}  # As a listing of memory:// gives it.
    # Only the best field counts, without quotes: a listing and a lookup of one file differ in the others.
    stamp = next((info[name] for name in _VERSION_FIELDS if info.get(name)), None)
    return "" if stamp is None else digest(str(stamp).strip('"'))
