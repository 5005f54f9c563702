"""Reads a table's column of vectors, in tiles of a bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.graph.table_stage import RowSource
from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.search.cosines import Vectors
from rowmill.schemas.errors import JobError

_TILE_ROWS, _TILE_BYTES = 2048, 8 << 20


def holds_vectors(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def fixed_width(kind: pa.DataType) -> int | None:
    """The length of all vectors of a type, if the type says."""
    return getattr(getattr(kind, "storage_type", kind), "list_size", None)


class VectorColumn:
    """One column of a table. Rows that failed earlier, and those without a direction, give no vector."""

    def __init__(self, source: RowSource, name: str, key: str) -> None:
        """`key` is the setting that an error names."""
        self._source, self._field, self._key = source, source.scan.schema.field(name), key
        # None until a vector has been read.
        self.width = fixed_width(self._field.type)

    def batches(self) -> Iterator[Batch]:
        return self._source.logged_batches([self._field.name, *self._source.settings.error_columns])

    def tiles(self, batches: Iterable[Batch]) -> Iterator[Vectors]:
        """The vectors of these rows. Positions count from the first of them."""
        values: list[np.ndarray] = []
        positions: list[np.ndarray] = []
        first = 0
        for batch in batches:
            matrix, offsets = self._read(batch)
            if len(offsets):
                values.append(matrix)
                positions.append(first + offsets)
            first += len(batch)
            if sum(map(len, values)) >= _TILE_ROWS or sum(piece.nbytes for piece in values) >= _TILE_BYTES:
                yield Vectors.of(np.concatenate(values), np.concatenate(positions))
                values, positions = [], []
        if values:
            yield Vectors.of(np.concatenate(values), np.concatenate(positions))

    def _read(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """[vectors, width] in float32 or float64, and the offsets of their rows. A null among the numbers is NaN."""
        (lists,) = batch.arrays(pa.schema([self._field]))
        lists = getattr(lists, "storage", lists)
        lengths = np.zeros(len(lists), int)
        if not pa.types.is_null(lists.type):
            lengths[:] = pc.list_value_length(lists).fill_null(0).to_numpy()
        lengths[list(self._source.errors_in(batch))] = 0
        if not len(offsets := np.flatnonzero(lengths)):
            return np.empty((0, 0)), offsets
        self.width = self.width or int(lengths[offsets[0]])
        if len(others := offsets[lengths[offsets] != self.width]):
            raise JobError(
                f"{self._key}: {self._field.name!r} holds vectors of {self.width:,} and of {lengths[others[0]]:,} "
                "numbers. Make all of them with one model."
            )
        numbers = (lists.take(offsets) if len(offsets) < len(lists) else lists).flatten()
        kind = np.float32 if numbers.type in (pa.float16(), pa.float32()) else np.float64
        return numbers.to_numpy(zero_copy_only=False).astype(kind, copy=False).reshape(len(offsets), -1), offsets
