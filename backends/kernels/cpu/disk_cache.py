"""Where compiled kernels are kept between runs.

By itself, Numba ignores a cache that it cannot write to, and does not notice that a kernel's helper in another file has
changed. So the cache folder is named by a digest of all the kernels' sources, and a read-only one is copied to a
writable location, where the kernels that it lacks can be added.
"""

import hashlib
import os
import shutil
import sysconfig
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path

import llvmlite
import numba
from loguru import logger
from numba.core.caching import InTreeCacheLocator

_NAME, _SHARED_MEMORY = "rowmill-kernels", "/dev/shm"
# Each edit of the sources, and each upgrade, leaves a folder of a few megabytes behind.
MAX_VERSIONS = 16


class KernelLocator(InTreeCacheLocator):
    """Points Numba at `kernel_cache_folder`, through its documented setting NUMBA_CACHE_LOCATOR_CLASSES."""

    def get_cache_path(self) -> str:
        return str(kernel_cache_folder())

    def get_source_stamp(self) -> str:
        return _source_digest()


@contextmanager
def using_kernel_cache() -> Iterator[None]:
    """Functions that are decorated within this block use `KernelLocator`. Other code keeps its own Numba settings."""
    previous = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{KernelLocator.__name__}"
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous


@cache
def kernel_cache_folder() -> Path | None:
    """The first writable cache folder, or None. A new one starts as a copy of the first read-only one."""
    folders = [root / _source_digest() for root in _cache_roots()]
    read_only = next((path for path in folders if os.access(path, os.R_OK) and not os.access(path, os.W_OK)), None)
    for folder in chain(folders, _temporary_folders()):
        with suppress(OSError):
            if not folder.exists():
                if read_only:
                    _copy(read_only, folder)
                folder.mkdir(parents=True, exist_ok=True)
                _remove_old_versions(folder.parent)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    logger.warning(
        "No folder is writable, so every start compiles the CPU kernels. Set NUMBA_CACHE_DIR to one that is."
    )
    return None


@cache
def _source_digest() -> str:
    content = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        content.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return content.hexdigest()[:16]


def _cache_roots() -> list[Path]:
    """The locations to try, in order. One inside the Python environment is part of a container image, for any user."""
    roots = [Path(numba.config.CACHE_DIR).absolute() / _NAME] if numba.config.CACHE_DIR else []
    roots.append(Path(sysconfig.get_path("purelib"), "__pycache__", _NAME))
    with suppress(RuntimeError):  # A container's user may have no home.
        roots.append(Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), _NAME))
    return roots


def _temporary_folders() -> Iterator[Path]:
    """The last resorts. A read-only container usually has a writable /dev/shm, even without a temporary folder."""
    for parent in (os.environ.get("TMPDIR") or "/tmp", _SHARED_MEMORY):
        root = Path(parent, f"{_NAME}-{os.getuid()}").absolute()
        try:
            root.mkdir(mode=0o700, exist_ok=True)
            status = root.lstat()
        except OSError:
            continue
        # The cache holds code, so no other user may be able to write to it.
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield root / _source_digest()


def _copy(source: Path, folder: Path) -> None:
    """Create `folder` with the files of `source`, atomically, since several workers may start at once."""
    staging = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}")
    staging.mkdir(parents=True)
    # Whatever fails here costs only time: another worker may have been first, or the kernels are compiled again.
    with suppress(OSError):
        for path in source.glob("*.nb[ic]"):
            shutil.copyfile(path, staging / path.name)
        staging.rename(folder)
    shutil.rmtree(staging, ignore_errors=True)


def _remove_old_versions(root: Path) -> None:
    with suppress(OSError):
        for folder in sorted(root.iterdir(), key=os.path.getmtime)[:-MAX_VERSIONS]:
            shutil.rmtree(folder)
