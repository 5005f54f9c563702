"""Preparing only some output rows, as the later attempts of `errors.fallback` do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.runner.tasks.base import SKIPPED, RowWork, Slot
from rowmill.schemas.errors import RowError

_CHUNK_BITS = 24


def row_numbers(positions: Any, chunk_indexes: Any) -> np.ndarray:
    """A number for each of a job's input rows, which grows with their order."""
    return (np.asarray(positions, np.int64) << _CHUNK_BITS) + np.asarray(chunk_indexes, np.int64)


def only_samples(work: RowWork | None, wanted: Sequence[bool]) -> RowWork:
    """A prepared row in which the output rows that are not `wanted` are skipped. If none is, `work` may be None."""
    slots = [work.slots[at] if work and is_wanted else Slot(SKIPPED, {}) for at, is_wanted in enumerate(wanted)]
    if not (work and any(wanted)):
        return RowWork(slots)
    return RowWork(slots, work.request and work.request.only({slot.key for slot in slots}), work.notes)


class SkippingBuilder(RequestBuilder):
    """Prepares the wanted samples with another builder. A row that has none is neither rendered nor tokenised."""

    def __init__(self, inner: RequestBuilder, numbers: np.ndarray, wanted: np.ndarray) -> None:
        """`numbers` are the sorted `row_numbers` of at least one row. `wanted` is [those rows, samples]."""
        self.binding, self.sources, self.model = inner.binding, inner.sources, inner.model
        self._inner, self._numbers, self._wanted = inner, numbers, wanted

    def __reduce__(self) -> tuple[Any, ...]:
        return SkippingBuilder, (self._inner, self._numbers, self._wanted)

    def prepare(self, rows: list[Values], positions: Sequence[int]) -> list[RowWork]:
        wanted, chosen = self._choose(rows, positions)
        works = self._inner.prepare([rows[at] for at in chosen], [positions[at] for at in chosen])
        by_offset = dict(zip(chosen, works, strict=True))
        return [only_samples(by_offset.get(at), samples) for at, samples in enumerate(wanted.tolist())]

    def keys_under(self, fingerprint: str, rows: list[Values], positions: Sequence[int]) -> Sequence[str]:
        wanted, chosen = self._choose(rows, positions)
        keys = np.full(wanted.shape, SKIPPED, object)
        others = self._inner.keys_under(fingerprint, [rows[at] for at in chosen], [positions[at] for at in chosen])
        keys[chosen] = np.array(others, object).reshape(-1, wanted.shape[1])
        return np.where(wanted, keys, SKIPPED).ravel().tolist()

    def _choose(self, rows: list[Values], positions: Sequence[int]) -> tuple[np.ndarray, list[int]]:
        """[rows, samples]: whether each is wanted; and the offsets of the rows that have a wanted sample."""
        has_chunks = bool(self.binding.job.input.chunk)
        chunks = [row["chunk_index"] if has_chunks and not isinstance(row, RowError) else 0 for row in rows]
        numbers = row_numbers(positions, chunks)
        nearest = np.searchsorted(self._numbers, numbers).clip(max=len(self._numbers) - 1)
        is_listed = self._numbers[nearest] == numbers
        return self._wanted[nearest] & is_listed[:, None], np.flatnonzero(is_listed).tolist()
