"""A function that a job names as FILE:NAME. It runs in this process, with the user's rights."""

import posixpath
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, describe, suggest
from rowmill.schemas.job import Job, redact
from rowmill.schemas.layers import read_text


def may_run(job: Job, reference: str) -> bool:
    return reference not in job._stored_python


class UserFunction:
    def __init__(self, job: Job, key: str, reference: str) -> None:
        """Reads its file, and runs nothing yet."""
        self._job, self._key = job, key
        self._file, _, self._name = reference.rpartition(":")
        if not may_run(job, reference):
            raise JobError(
                f"{key}: an output folder names this Python, so it is not run. If you trust it, name it again: "
                f"add {key}={posixpath.basename(reference)} to the command, with the file's path."
            )
        try:
            self._source = read_text(self._file)
        except JobError as error:
            raise JobError(f"{key}: {error}") from None
        # Of its own file alone, not of what that imports or reads.
        self.version = digest(self._source, self._name)

    @cached_property
    def function(self) -> Callable[[dict[str, Any]], Any]:
        """Runs the file."""
        try:
            with redirect_stdout(sys.stderr):
                module = _module(self._file, self._source)
        except (Exception, SystemExit) as error:
            raise JobError(f"{self._key}: {self._describe(error)}. Mend the file.") from None
        if not callable(found := getattr(module, self._name, None)):
            own = [name for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__]
            raise JobError(f"{self._key}: {self._file} has no function {self._name!r}. {suggest(self._name, own)}")
        return found

    def __call__(self, row: dict[str, Any], settle: Callable[[Any], Any]) -> Any:
        """`settle` checks what it returns. Raises RowError."""
        function = self.function
        try:
            with redirect_stdout(sys.stderr):  # Ours holds only the result.
                return settle(function(row))
        except RowError:
            raise
        except (Exception, SystemExit) as error:
            raise RowError("python_error", f"{self._describe(error)}.") from None

    def _describe(self, error: BaseException) -> str:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == self._file
        ]
        if isinstance(error, SyntaxError) and error.filename == self._file:
            lines = [error.lineno or 1]
        place = posixpath.basename(self._file) + (f", line {lines[-1]}" if lines else "")
        text = f"in {place}: {type(error).__name__}: {describe(error)}"
        return redact(self._job, text.encode(errors="backslashreplace").decode())


@lru_cache(32)
def _module(file: str, source: str) -> ModuleType:
    """It can import the files beside it."""
    module = ModuleType(f"rowmill_user_{digest(file, source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    if "://" not in file and posixpath.dirname(file) not in sys.path:
        sys.path.append(posixpath.dirname(file))
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
