"""What the counting pass finds out. It holds no row, so the pass may run on another machine."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import pyarrow as pa

from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.inputs.splits import Mark
from rowmill.runner.notices import Notices
from rowmill.schemas.stored import FileContent


@dataclass
class FileScan:
    rows: int = 0
    # Of its rows. None where the pass reads only some of their columns.
    digest: str | None = None
    marks: list[Mark] = field(default_factory=lambda: [Mark(0, None)])
    # Whether it begins with all the rows that the earlier plan found in its place.
    continues: bool = False


@dataclass(frozen=True)
class InputScan:
    rows: int
    # Columns with types that hold all of the rows.
    schema: pa.Schema
    # Roughly the bytes of the rows.
    size: int
    # It ends with the file in which input.limit is reached.
    files: Sequence[FileScan]
    notices: Notices
    # As in the plan.
    lists_as_text: dict[str, bool]
    # With one, all of the above is of the rows that it gives.
    selection: Selection | None = None

    @property
    def page_bytes(self) -> int:
        """Roughly the most that a reader has to take at once. Parquet writers put up to 1,024 rows into a page."""
        starts = ([*(mark.row for mark in file.marks), file.rows] for file in self.files)
        longest = max((stop - start for own in starts for start, stop in pairwise(own)), default=0)
        return min(longest, 1024) * self.size // max(1, self.rows)

    @property
    def contents(self) -> tuple[FileContent, ...]:
        return tuple(FileContent(rows=file.rows, digest=file.digest) for file in self.files)


class FileCounter:
    def __init__(self, earlier: FileContent | None) -> None:
        self._earlier, self._hash = earlier, hashlib.sha256()
        self.found = FileScan()

    def add(self, batch: Batch, with_digest: bool) -> None:
        found = self.found
        if found.rows and batch.entry is not None:
            found.marks.append(Mark(found.rows, batch.entry))
        cut = self._earlier.rows - found.rows if self._earlier else 0
        for piece in (batch.slice(0, cut), batch.slice(cut, len(batch))) if 0 < cut < len(batch) else (batch,):
            found.rows += len(piece)
            if with_digest and (content := piece.content()) is not None:
                self._hash.update(content)
                found.digest = self._hash.hexdigest()[:32]
                if self._earlier and found.rows == self._earlier.rows:
                    found.continues = found.digest == self._earlier.digest
