"""What publishing needs of a table format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

import pyarrow as pa

from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.publish import Publish

KEY = "output.publish"
# The name under which a table that rowmill has made records its identity columns.
MARK = "rowmill.identity"
READ_ROWS = 8192


class ConflictError(Exception):
    """Another commit has landed since the table was opened."""


class Target(ABC):
    """A table at the version that it had when it was opened. Opening writes nothing, and the table need not exist."""

    title: ClassVar[str]
    has_times_of_day: ClassVar[bool]

    def __init__(self, settings: Publish, identity: str) -> None:
        """`identity` names the columns that identify a row of the job's output."""
        self.settings, self.name, self.identity = settings, settings.name, identity
        # None if there is no table yet.
        self.schema: pa.Schema | None = None
        # Whether rowmill has made it, and for these identity columns.
        self.is_marked = self.has_identity = False
        # What the table has been given that rowmill's files would break, such as partitions.
        self.unsupported: str | None = None
        # Delta's version, or Iceberg's snapshot id.
        self.version: int | None = None
        # Text that changes with every commit, and when the table is made anew.
        self.state = ""
        # The paths of its data files.
        self.files: list[str] = []
        # The paths of the files that `commit` has written.
        self.written: list[str] = []
        with self._errors("open"):
            self._open()

    def read(self, path: str, columns: list[str]) -> Iterator[pa.Table]:
        """A data file in pieces. They lack the columns that are newer than the file."""
        with self._errors("read"):
            yield from self._read(path, columns)

    def commit(self, schema: pa.Schema | None, removed: Collection[str], added: Iterable[pa.Table]) -> None:
        """Replace the `removed` files by one for each of the `added` tables, and set `version` and `state`.

        With a `schema`, the table is created or gets these columns, and all its files must be among `removed`.
        Raises ConflictError, after which the table must be opened again.
        """
        with self._errors("write to"):
            try:
                self._begin(schema)
                for table in added:
                    self._write(table)
            except BaseException:
                self.discard(self.written)
                raise
            # A commit that fails may have landed all the same, so its files stay.
            self._commit(removed)

    def discard(self, paths: Iterable[str]) -> None:
        """Delete files that no commit names. One that stays does no harm."""
        for path in paths:
            with suppress(Exception):
                self._delete(path)

    def foreign(self) -> JobError:
        key, fix = ("uri", "folder") if self.settings.uri else ("table", "name")
        return JobError(f"{KEY}.{key}: rowmill did not make {self.name}, and will not touch it. Choose another {fix}.")

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (RowmillError, ConflictError):
            raise
        except Exception as error:
            raise self._error(f"{action} {self.name}", error) from None

    @abstractmethod
    def _error(self, action: str, error: Exception) -> RowmillError: ...

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _read(self, path: str, columns: list[str]) -> Iterator[pa.Table]: ...

    @abstractmethod
    def _begin(self, schema: pa.Schema | None) -> None: ...

    @abstractmethod
    def _write(self, table: pa.Table) -> None: ...

    @abstractmethod
    def _commit(self, removed: Collection[str]) -> None: ...

    @abstractmethod
    def _delete(self, path: str) -> None: ...
