"""Opens fsspec file systems the one way that is safe for a long job, and retries their passing faults."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import fsspec
import tenacity
from loguru import logger

from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.stored import digest

# Waits double from the first up to the longest, so these attempts span about half a minute.
ATTEMPTS, FIRST_WAIT, _LONGEST_WAIT = 7, 0.5, 30.0

_EXTRAS = {
    "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure",
}  # fmt: skip
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")
_NO_CREDENTIALS = ("NoCredentialsError", "DefaultCredentialsError", "ClientAuthenticationError", "RefreshError")

Value = TypeVar("Value")


def open_filesystem(key: str, uri: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system of the setting `key`, and the path on it. fsspec's listings never expire, so none is kept."""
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


def fault_of(error: BaseException) -> Literal["missing", "refused", "passing", "ours"]:
    """Each storage library has errors of its own, and not all of them are OSErrors."""
    if isinstance(error, RowmillError) or not isinstance(error, Exception):
        return "ours"
    # Some report any failure as a missing file, with the real one as its cause.
    source = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = next(
        (found for name in ("status_code", "status", "code") if isinstance(found := getattr(source, name, None), int)),
        None,
    )
    if status is not None and status >= 400:
        return "missing" if status in (404, 410) else "passing" if status in (408, 429) or status >= 500 else "refused"
    if isinstance(error, FileNotFoundError):
        return "passing" if isinstance(source, OSError) and not isinstance(source, FileNotFoundError) else "missing"
    refusals = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError | ValueError | TypeError
    forbidden = type(error).__name__ in _NO_CREDENTIALS or str(error).startswith("Forbidden")
    return "refused" if forbidden or isinstance(error, refusals) else "passing"


def retried(call: Callable[[], Value], patience: int = 1) -> Value:
    """A missing file is always FileNotFoundError. `patience` multiplies the attempts."""

    def announce(state: Any) -> None:
        # An error's own text may hold a signed address.
        fault = type(state.outcome.exception()).__name__
        logger.warning("Storage failed with {}; trying again in {:.1f} s", fault, state.upcoming_sleep)

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: fault_of(error) == "passing"),
            stop=tenacity.stop_after_attempt(ATTEMPTS * patience),
            wait=tenacity.wait_exponential(FIRST_WAIT, _LONGEST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
            before_sleep=announce,
            reraise=True,
        )(call)
    except Exception as error:
        if fault_of(error) == "missing" and not isinstance(error, FileNotFoundError):
            raise FileNotFoundError(describe(error)) from None
        raise


def storage_error(key: str, action: str, error: Exception) -> RowmillError:
    if isinstance(error, RowmillError):
        return error
    if fault_of(error) == "passing":
        return RunError(f"Cannot {action}: {describe(error)}. Finished work is kept; run the command again.")
    section = key.partition(".")[0]
    return JobError(
        f"{key}: cannot {action}: {describe(error)}. Check the path, permissions and {section}.storage_options."
    )


def info_of(filesystem: Any, path: str) -> dict[str, Any] | None:
    """fsspec's own `exists` takes any failure for a missing file."""
    try:
        return retried(lambda: filesystem.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowmill"


def file_version(filesystem: Any, info: dict[str, Any]) -> str:
    """Changes when the file does. Empty if the storage does not say."""
    if "file" in filesystem.protocol:
        # A copy can restore the modification time, but not the change time.
        status = Path(info["name"]).stat()
        return digest(status.st_mtime_ns, status.st_ctime_ns)
    # Only the best field counts, without quotes: a listing and a lookup of one file differ in the others.
    found = next((info[name] for name in _VERSION_FIELDS if info.get(name)), None)
    return "" if found is None else digest(str(found).strip('"'))
