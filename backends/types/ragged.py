"""Rows of different lengths in one array, so that one NumPy call reads or extends a thousand of them."""

from typing import Any

import numpy as np

# From this mean length on, copying each range whole is faster than indexing each value.
_LONG_RANGE = 48


def ragged_range(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` entries of each i in turn: that i, and the entry's place among those of its i."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class Ragged:
    """A growing row for each slot. A row that outgrows its place moves, so a view of one lasts only until a write."""

    def __init__(self, dtype: Any, spare: int = 0) -> None:
        """A row that is placed has room for `spare` more values."""
        self.values, self._spare, self._used = np.zeros(1, dtype), spare, 0
        self.starts, self.lengths, self._capacities = self._places = np.zeros((3, 0), np.int64)

    def __getitem__(self, slot: int) -> np.ndarray:
        start = self.starts.item(slot)
        return self.values[start : start + self.lengths.item(slot)]

    def __setitem__(self, slot: int, row: Any) -> None:
        """A slot must be set before any other use."""
        if slot >= len(self.starts):
            self.starts, self.lengths, self._capacities = self._places = np.pad(self._places, ((0, 0), (0, slot + 1)))
        if (size := len(row)) > (capacity := self._capacities.item(slot)):
            self.lengths[slot] = 0
            self._move(slot, size + self._spare)
        elif capacity > 2 * (size + self._spare):
            self._capacities[slot] = size + self._spare
        self.lengths[slot] = size
        if size:
            start = self.starts.item(slot)
            self.values[start : start + size] = row

    def resize(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        """New places hold any value."""
        short = lengths > self._capacities[slots]
        for slot, length in zip(slots[short].tolist(), lengths[short].tolist(), strict=True):
            self._move(slot, 2 * length + self._spare)
        self.lengths[slots] = lengths

    def extend(self, slots: np.ndarray, counts: np.ndarray, values: np.ndarray) -> None:
        """Append `counts[i]` of `values` to the row of `slots[i]`. No slot is named twice."""
        before = self.lengths[slots]
        self.resize(slots, before + counts)
        self.values[_indices(self.starts[slots] + before, counts)] = values

    def take(self, slots: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """A range of each slot's row, end to end."""
        firsts, counts = self.starts[slots] + starts, stops - starts
        if counts.sum() <= _LONG_RANGE * len(slots):
            return self.values[_indices(firsts, counts)]
        ranges = map(slice, firsts.tolist(), (firsts + counts).tolist())
        return np.concatenate(list(map(self.values.__getitem__, ranges)))

    def padded(self, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[slots, the largest count]: the first values of each row, and then zeros."""
        width, starts, size = int(counts.max()), self.starts[slots], self.values.itemsize
        if (missing := starts.max() + width - len(self.values)) > 0:
            self.values = np.pad(self.values, (0, missing))
        # Taken from a view with a row at each place, every row is copied whole.
        windows = np.ndarray((len(self.values) - width + 1, width), self.values.dtype, self.values, 0, (size, size))
        rows = windows[starts]
        rows *= np.arange(width, dtype=np.int32) < counts.astype(np.int32)[:, None]
        return rows

    def _move(self, slot: int, capacity: int) -> None:
        if self._used + capacity > len(self.values):
            self._compact(capacity)
        row = self[slot]
        self.values[self._used : self._used + len(row)] = row
        self.starts[slot], self._capacities[slot] = self._used, capacity
        self._used += capacity

    def _compact(self, wanted: int) -> None:
        """Close the holes that moved and shrunk rows have left. The new array is at most a third full."""
        held = np.flatnonzero(self.lengths)
        rows = list(map(self.__getitem__, held.tolist()))
        self.starts[:] = self._capacities.cumsum() - self._capacities
        self._used = int(self._capacities.sum())
        self.values = np.zeros(max(4096, 3 * (self._used + wanted)), self.values.dtype)
        for start, row in zip(self.starts[held].tolist(), rows, strict=True):
            self.values[start : start + len(row)] = row


def _indices(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    stops = counts.cumsum()
    return (firsts - stops + counts).repeat(counts) + np.arange(stops[-1] if len(stops) else 0)
