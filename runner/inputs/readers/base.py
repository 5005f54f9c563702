"""The interface of a reader, and of the batches that it yields."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any, ClassVar, Protocol, Self

import pyarrow as pa

from rowmill.runner.inputs.columns import ColumnNames
from rowmill.runner.inputs.tables import NOT_IN_TABLE
from rowmill.runner.notices import Note
from rowmill.schemas.errors import RowError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job

# A batch ends at whichever comes first.
BATCH_ROWS, BATCH_BYTES = 1024, 4 << 20
# One row: its values by column, or the error that kept it from being read. A column that the row lacks is None.
Values = dict[str, Any] | RowError


class TypedRow(dict[str, Any]):
    """A row of an Arrow table. A struct there has the keys of all rows, so a null inside it may be mere padding."""


class Batch(Protocol):
    """Consecutive rows of one file."""

    @property
    def size(self) -> int:
        """Roughly the bytes of the rows, counting all columns."""

    @property
    def entry(self) -> Any:
        """What `Reader.read` needs to begin at the first row, or None if reading cannot begin there."""

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> "Batch": ...

    def take(self, rows: Sequence[int], columns: dict[str, list[Any]]) -> "Batch":
        """The rows at these indexes, with `columns` added or replaced."""

    def only(self, columns: Collection[str]) -> "Batch":
        """The batch without the other columns, to save memory."""

    def content(self) -> bytes | None:
        """Bytes to digest, which do not depend on how rows are batched. None if some columns were not read."""

    def in_file(self, name: str, constants: dict[str, Any]) -> "Batch":
        """The batch with `constants` for the columns that it lacks, and with the file's name in its row errors."""

    def values(self, columns: Collection[str]) -> list[Values]:
        """The rows as Python values, for prompts. A row's values never depend on another row."""

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        """The columns as Arrow arrays of the scan's types, for the output."""


class Reader:
    """Reads the files of one format, and gathers their schema on the way."""

    extensions: ClassVar[tuple[str, ...]] = ()
    # The keys of `input` that apply to this format.
    settings: ClassVar[tuple[str, ...]] = ()
    # Whether `read` needs a stream that can seek.
    seeks: ClassVar[bool] = False
    # Whether a row only names its file, whose bytes the task reads.
    lists_files: ClassVar[bool] = False
    # Whether each row gets its file's path in the column `path`, in place of the columns of Hive partitions.
    has_path_column: ClassVar[bool] = False
    # Whether a file's first `entry` holds what the scan found, which later passes need even at the file's start.
    replays_scan: ClassVar[bool] = False

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        self._settings, self.names = settings, names
        # The index entry of the file that is being read, if a managed table holds it.
        self.table_file = NOT_IN_TABLE
        # Log lines that say how an ambiguous file was read.
        self.guesses: list[str] = []
        # Counts of what was changed or may have been misread.
        self.notices: Counter[Note] = Counter()
        # By a file's name: the code page that was guessed for it.
        self.guessed_encodings: dict[str, str] = {}
        # Whether another scan of the same files may count other rows, as where a parser ran out of time.
        self.may_vary = False

    @classmethod
    def for_job(cls, job: Job, names: ColumnNames) -> Self:
        return cls(job.input, names)

    @classmethod
    def version(cls, job: Job) -> list[str]:
        """What decides the rows of the files, beside their bytes and the keys of `input`."""
        return []

    def reads_ahead(self, name: str) -> bool:
        """Whether the scan should read this file in a thread, beside others, since that is slow and thread-safe."""
        return False

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[Batch]:
        """The rows of one file, with at least `columns`, from its start or from the `entry` of a batch."""
        raise NotImplementedError

    def observe(self, batch: Any) -> None:
        """Infer types from a batch, for formats that store no schema."""

    def schema(self) -> pa.Schema:
        """The columns of all files that have been read and observed."""
        raise NotImplementedError

    def lists_as_text(self) -> dict[str, bool]:
        """The text columns that hold lists as JSON, each with whether it also has strings that look like lists."""
        return {}
