"""What every reader provides."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any, ClassVar, Protocol

import pyarrow as pa

from rowmill.runner.inputs.readers.names import ColumnNames
from rowmill.runner.notices import Note
from rowmill.schemas.errors import RowError
from rowmill.schemas.inputs import Input

# A batch ends at whichever comes first.
BATCH_ROWS, BATCH_BYTES = 1024, 4 << 20
# A row's own values by column, or why it could not be read. A column that the row lacks is None.
Values = dict[str, Any] | RowError


class TypedRow(dict[str, Any]):
    """A row of an Arrow table, where each struct has the keys of all rows: a null in one may be only padding."""


class Batch(Protocol):
    """Consecutive rows of one file."""

    @property
    def size(self) -> int:
        """Roughly the bytes of its rows, with all their columns."""

    @property
    def entry(self) -> Any:
        """What its reader needs to begin at its first row, or None if it cannot."""

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> "Batch": ...

    def take(self, rows: Sequence[int], columns: dict[str, list[Any]]) -> "Batch":
        """These rows, with these columns added or replaced."""

    def only(self, columns: Collection[str]) -> "Batch":
        """Lets go of the other columns."""

    def content(self) -> bytes | None:
        """Equal only for equal rows, and joins up over slices. None where that would take reading more."""

    def in_file(self, name: str, constants: dict[str, Any]) -> "Batch":
        """With those of these columns that it lacks, and with the file's name in its errors."""

    def values(self, columns: Collection[str]) -> list[Values]:
        """For prompts. They depend on no other row."""

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        """For the output, in the types that the counting pass settled."""


class Reader:
    """Makes one pass over the files of an input."""

    extensions: ClassVar[tuple[str, ...]] = ()
    # The keys of `input` that apply to this format.
    settings: ClassVar[tuple[str, ...]] = ()
    # Whether it needs a stream that can seek.
    seeks: ClassVar[bool] = False

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        self._settings, self.names = settings, names
        # How it took what a file left open. The counting pass logs these.
        self.notes: list[str] = []
        # What it changed or may have misread. These become notices.
        self.noted: Counter[Note] = Counter()

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[Batch]:
        """The rows of one file, with at least `columns`, from its start or from the `entry` of a batch."""
        raise NotImplementedError

    def observe(self, batch: Any) -> None:
        """Take note of a batch's types, where no header or footer states them."""

    def schema(self) -> pa.Schema:
        """The columns of all that has been read and observed."""
        raise NotImplementedError

    def lists_as_text(self) -> dict[str, bool]:
        """The text columns that hold lists as JSON, each with whether it also has texts that only look like lists."""
        return {}
