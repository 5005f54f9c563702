"""Loads and calls a job's Python: FILE:NAME, or a function in its dict. It runs here, with the user's rights."""

import posixpath
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from functools import cached_property
from typing import Any

from rowmill.runner.user_code.callables import callable_version, is_installed
from rowmill.runner.user_code.scripts import USER_CODE_LOCK, current_script
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, describe, suggest
from rowmill.schemas.fields import CALLABLE
from rowmill.schemas.job import Job, redact


def may_run(job: Job, reference: str) -> bool:
    """False for Python that only an output folder names, since that folder may be a stranger's."""
    return reference in job._callables if reference.startswith(CALLABLE) else reference not in job._stored_python


def override_for(key: str, reference: str) -> str:
    """The `key=value` that lets a stored job's function run, for messages."""
    file, _, name = reference.rpartition(":")
    return f"{key}={'FILE.py' if file.startswith(CALLABLE) else posixpath.basename(file)}:{name}"


class UserFunction:
    """The function of a Python step or metric. Call it inside `with function.running():`."""

    def __init__(self, job: Job, key: str, reference: str) -> None:
        """`key` is the setting that holds `reference`, for messages."""
        self._job, self._key = job, key
        self._file, _, self._name = reference.rpartition(":")
        self._interruption: BaseException | None = None
        if not may_run(job, reference):
            raise JobError(
                f"{key}: an output folder names this Python, so it is not run. If you trust it, name it again: "
                f"add {override_for(key, reference)} to the command, with the file's path."
            )
        self._function: Any = job._callables.get(reference)
        try:
            self._script = None if reference in job._callables else current_script(self._file)
        except JobError as error:
            raise JobError(f"{key}: {error}") from None

    @cached_property
    def version(self) -> str:
        """A digest of the function's name, its file, and the user's files that it imports, directly or not."""
        if self._script is None:
            return callable_version(self._function, self._key)
        if any("sys.path" in source for source in (self._script.source, *self._script.imported.values())):
            self.load()  # Only running the file tells where its imports come from.
        return digest(self._script.source, self._name, *sorted(self._script.imported.items()))

    def load(self) -> Callable[[dict[str, Any]], Any]:
        """Run the file, unless that has been done, and return the function. Raises JobError."""
        if self._script is None:
            return self._function
        if self._script.module is None:
            with self._isolated():  # Another thread may have run it meanwhile.
                self._script.module = self._script.module or self._guarded(self._script.run, self._load_error)
        module = self._script.module
        if not callable(function := getattr(module, self._name, None)):
            names = [name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
            raise JobError(f"{self._key}: {self._file} has no function {self._name!r}. {suggest(self._name, names)}")
        return function

    def running(self) -> AbstractContextManager[None]:
        """Give the function its own imports, send what it prints to stderr, and watch for Ctrl-C and SIGTERM."""
        self._function = self.load()
        return self._isolated()

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with USER_CODE_LOCK, ExitStack() as stack:
            stack.enter_context(self._script.imports() if self._script else nullcontext())
            stack.enter_context(redirect_stdout(sys.stderr))
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(signal.getsignal(number)) and threading.current_thread() is threading.main_thread():
                    stack.enter_context(self._watching(number))
            yield

    def __call__(self, row: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
        """`convert(function(row))`. An exception in either is raised as a RowError that names the user's line."""
        return self._guarded(lambda: convert(self._function(row)), lambda text: RowError("python_error", f"{text}."))

    def _guarded(self, call: Callable[[], Any], error_for: Callable[[str], Exception]) -> Any:
        try:
            return call()
        except RowError:
            raise
        except (Exception, SystemExit) as error:
            raise error_for(self._describe(error)) from None
        finally:
            # A bare `except:` in the user's code may have caught it. Its fallback value must not be stored.
            if self._interruption:
                raise self._interruption

    @contextmanager
    def _watching(self, number: int) -> Iterator[None]:
        def watch(*arguments: Any) -> None:
            try:
                handler(*arguments)
            except BaseException as error:
                self._interruption = error
                raise

        handler: Any = signal.signal(number, watch)
        try:
            yield
        finally:
            if signal.getsignal(number) is watch:  # The handler may have replaced itself.
                signal.signal(number, handler)

    def _load_error(self, text: str) -> JobError:
        return JobError(f"{self._key}: {text}. Mend the file.")

    def _describe(self, error: BaseException) -> str:
        frames, file = list(traceback.walk_tb(error.__traceback__)), self._file
        if self._script is None:
            users = (frame for frame, _ in frames if not is_installed(frame.f_globals.get("__name__")))
            file = next((frame.f_code.co_filename for frame in users), self._name)
        lines = [line for frame, line in frames if frame.f_code.co_filename == file]
        if isinstance(error, SyntaxError) and error.filename == file:
            lines = [error.lineno or 1]
        location = posixpath.basename(file) + (f", line {lines[-1]}" if lines else "")
        text = f"in {location}: {type(error).__name__}: {describe(error)}"
        return redact(self._job, text.encode(errors="backslashreplace").decode())
