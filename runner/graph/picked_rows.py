"""Some rows of a table, set aside so that they can be taken in any order and any number of times."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.inputs.readers.arrow import take_rows
from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.selection import positions_of

_PIECE_BYTES = 16 << 20


def with_positions(batch: Batch, schema: pa.Schema, first: int) -> pa.RecordBatch:
    """These columns of a batch, and then its rows' positions in the files. `first` counts the rows before it."""
    positions = np.fromiter(positions_of(batch, first), np.int64, len(batch))
    return pa.record_batch([*batch.arrays(schema), positions], schema=schema.append(pa.field("", pa.int64())))


def runs_of(sizes: np.ndarray) -> Iterator[slice]:
    """Cuts rows of these sizes in bytes into runs that each make a batch."""
    starts = np.flatnonzero(np.diff(np.cumsum(sizes) // _PIECE_BYTES, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


class PickedRows:
    """Rows in a spool, by their index among `batches`. The index -1 stands for a row of nulls."""

    def __init__(self, batches: Iterable[Batch], schema: pa.Schema, indexes: np.ndarray, first: int = 0) -> None:
        """Keeps the rows at `indexes`, with the columns of `schema`. `first` counts the table's rows before these."""
        self._indexes, spool = np.union1d(indexes, [-1]), Spool()
        columns = schema.append(pa.field("", pa.int64()))
        held, held_bytes = [pa.record_batch([pa.nulls(1, kind) for kind in columns.types], schema=columns)], 0
        self._pieces: list[Spooled] = []
        self._bounds, sizes = [0], [0]
        for rows in self._rows(batches, schema, first):
            if held_bytes >= _PIECE_BYTES:
                self._store(spool, held)
                held, held_bytes = [], 0
            held.append(rows)
            held_bytes += rows.nbytes
            sizes += [rows.nbytes // len(rows)] * len(rows)
        self._store(spool, held)
        self._sizes = np.array(sizes)

    def sizes(self, indexes: np.ndarray) -> np.ndarray:
        """Roughly the bytes of each of these rows."""
        return self._sizes[self._indexes.searchsorted(indexes)]

    def take(self, indexes: np.ndarray) -> list[pa.Array]:
        """The columns of one or more rows, and then their positions in the files."""
        places, order = np.unique(self._indexes.searchsorted(indexes), return_inverse=True)
        cuts, pieces = places.searchsorted(self._bounds), []
        for read, first, start, stop in zip(self._pieces, self._bounds, cuts, cuts[1:], strict=False):
            if start < stop:
                pieces.append(take_rows(read().to_batches()[0], places[start:stop] - first))
        return take_rows(pa.concat_batches(pieces), order).columns

    def _rows(self, batches: Iterable[Batch], schema: pa.Schema, first: int) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            if len(wanted := self._indexes[slice(*self._indexes.searchsorted([done, done + len(batch)]))]):
                yield take_rows(with_positions(batch, schema, first + done), wanted - done)
            if (done := done + len(batch)) > self._indexes[-1]:
                return

    def _store(self, spool: Spool, batches: list[pa.RecordBatch]) -> None:
        self._pieces.append(spool.put(pa.table(pa.concat_batches(batches))))
        self._bounds.append(self._bounds[-1] + sum(map(len, batches)))
