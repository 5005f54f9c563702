"""Opens fsspec file systems the one way that is safe for a long job."""

import os
from pathlib import Path
from typing import Any

import fsspec

from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.stored import digest

_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


def open_filesystem(key: str, uri: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system of the setting `key`, and the path on it. fsspec's listings never expire, so none is kept."""
    try:
        return fsspec.url_to_fs(uri, **{**options, "use_listings_cache": False})
    except ImportError as error:
        raise JobError(f"{key}: {uri} needs a package that is not installed: {describe(error)}.") from None
    except (TypeError, ValueError) as error:
        raise JobError(f"{key}: cannot open {uri}: {describe(error)}. Check the URI and storage_options.") from None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowmill"


def file_version(filesystem: Any, info: dict[str, Any]) -> str:
    """Changes when the file does."""
    if "file" in filesystem.protocol:
        # A copy can restore the modification time, but not the change time.
        status = Path(info["name"]).stat()
        return digest(status.st_mtime_ns, status.st_ctime_ns)
    return digest([info.get(name) for name in _VERSION_FIELDS])
