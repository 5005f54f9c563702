"""What every reader provides."""

import codecs
import io
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any, ClassVar, Protocol

import pyarrow as pa

from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Input

BATCH_ROWS = 1024
# A row's own values by column, or why it could not be read. A column that the row lacks is None.
Values = dict[str, Any] | RowError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Batch(Protocol):
    """Consecutive rows of one file."""

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> "Batch": ...

    def values(self, columns: Collection[str]) -> list[Values]:
        """For prompts. They depend on no other row."""

    def arrays(self, schema: pa.Schema) -> list[pa.Array]:
        """For the output, in the types that the counting pass settled."""


class Reader(Protocol):
    extensions: ClassVar[tuple[str, ...]]
    # The keys of `input` that apply to this format.
    settings: ClassVar[tuple[str, ...]]

    def __init__(self, settings: Input) -> None: ...

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[Batch]:
        """The rows of one file, with at least `columns`."""

    def observe(self, batch: Any) -> None:
        """Take note of a batch's types."""

    def schema(self) -> pa.Schema:
        """The columns of all that has been read and observed."""


def open_text(stream: IO[bytes], encoding: str, errors: str, newline: str) -> IO[str]:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    start = buffered.peek(4)
    marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if encoding == "auto" or (marked and marked.startswith(codecs.lookup(encoding).name)):
        encoding = marked or "utf-8"
    return io.TextIOWrapper(buffered, encoding=encoding, errors=errors, newline=newline)


def check_unique(columns: Sequence[str], name: str) -> None:
    if doubled := [column for column, count in Counter(columns).items() if count > 1]:
        raise JobError(f"{name}: two columns are named {doubled[0]!r}. Rename one.")
