"""An object store in memory, and faults at a chosen storage call."""

import errno
import re
import threading
import traceback
from contextlib import contextmanager, suppress
from itertools import count

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from rowmill.runner.output import folder as folder_module

# A rename on a disk lies between two syncs, so a fault in those stands for one in the rename.
WRITES = ("pipe_file", "cp_file", "rm_file", "sync")
CALLS = (*WRITES, "info", "find", "cat_file", "makedirs")


class Bucket(MemoryFileSystem):
    """An object store: an upload lands whole or not at all."""

    protocol = ("bucket", "s3a")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))


class Store:
    """The output folder `out` under `folder`, on a disk or in a bucket."""

    def __init__(self, kind, folder):
        fsspec.register_implementation("bucket", Bucket)
        self.kind, self.filesystem, self.path = kind, kind(), f"{folder}/out"
        self.uri = self.path if kind is LocalFileSystem else f"bucket://{self.path[1:]}"
        self.filesystem.pipe_file(f"{folder}/marker", b"")

    def files(self):
        """The contents of all files, by their path within the folder."""
        paths = self.filesystem.find(self.path)
        return {path[len(self.path) + 1 :]: self.filesystem.cat_file(path) for path in paths}

    def restore(self, files):
        with suppress(FileNotFoundError):
            self.filesystem.rm(self.path, recursive=True)
        for name, data in files.items():
            self.filesystem.makedirs(f"{self.path}/{name}".rpartition("/")[0], exist_ok=True)
            self.filesystem.pipe_file(f"{self.path}/{name}", data)


class Killed(BaseException):
    """The whole run ends, and no later call reaches storage."""


class WorkerKilled(BaseException):
    """All other processes live on."""


class UnavailableError(Exception):
    """Like gcsfs's, it is no OSError."""

    code = 503


def full_disk():
    return OSError(errno.ENOSPC, "No space left on device")


class Saboteur:
    """Fails the call numbered `at`, before or after it takes effect. A kill or a full disk fails the later ones too.

    Only the `counted` calls have numbers, and only those on a path with `/out`.
    """

    def __init__(self, at, error, after, counted=CALLS):
        self._at, self._error, self._after, self._counted = at, error, after, counted
        self._calls, self._inside, self.fired = count(), threading.local(), False

    @contextmanager
    def attacking(self, kind):
        with pytest.MonkeyPatch.context() as patch:
            for name in set(CALLS) - {"sync"}:
                patch.setattr(kind, name, self._wrap(name, getattr(kind, name)))
            patch.setattr(folder_module, "_sync", self._wrap("sync", lambda *_, **__: None))
            yield

    def _is_chosen(self, name, arguments):
        return name in self._counted and next(self._calls) == self._at

    def _wrap(self, name, call):
        def sabotaged(*arguments, **options):
            if getattr(self._inside, "call", False) or not any("/out" in str(path) for path in arguments[:2]):
                return call(*arguments, **options)
            if isinstance(self._error, WorkerKilled) and threading.current_thread() is threading.main_thread():
                return call(*arguments, **options)
            is_full = getattr(self._error, "errno", None) == errno.ENOSPC
            lasting = isinstance(self._error, Killed) or (is_full and name == "pipe_file")
            hit = self._is_chosen(name, arguments) or (self.fired and lasting)
            self._inside.call = True
            try:
                if not hit:
                    return call(*arguments, **options)
                if name == "pipe_file" and isinstance(arguments[0], LocalFileSystem):
                    arguments = (*arguments[:2], arguments[2][:99])
                with suppress(OSError):
                    if self._after and not (self.fired and lasting):
                        call(*arguments, **options)
                self.fired = True
                raise self._error
            finally:
                self._inside.call = False

        return sabotaged


class RepeatingSaboteur(Saboteur):
    """Fails every `period`-th call from `at` on, so that `period` runs fail all. The error must be a passing one.

    A call from the same lines on the same file is counted once, or each retry would shift the later numbers.
    """

    def __init__(self, at, error, after, period):
        super().__init__(at, error, after)
        self._period, self._seen = period, set()

    def _is_chosen(self, name, arguments):
        path = re.sub("[0-9a-f]{32}", "", next(str(path) for path in arguments if "/out" in str(path)))
        call = name, path, *((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        if call in self._seen:
            return False
        self._seen.add(call)
        return next(self._calls) % self._period == self._at
