"""Gives each sample the tokens that it had under other settings or an earlier checkpoint, as a draft.

A draft changes no result, so a stored row needs no check, and a wrong or missing one costs only time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.types.requests import GenerateRequest, Sample
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.output.folder import DATA, OutputFolder
from rowmill.runner.part_format import read_footer, read_unchecked_columns
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.errors import RowError

# A row by its ids, if it has any, and by its position in the input.
RowName = tuple[tuple[str, ...], int]


@dataclass
class _Source:
    folder: OutputFolder
    name: str
    prefix: str
    # For each of its rows: the hash of its ids or else of its position, with its sample's index.
    hashes: np.ndarray
    token_ids: Spooled | None = None


class StoredDrafts:
    """It reads nothing until a row needs the model, and a part's tokens only when one of its rows does."""

    def __init__(self, assignment: Assignment) -> None:
        self._folders, self._fingerprint = assignment.draft_folders, assignment.plan.fingerprint.id
        settings, self._spool = assignment.preparer.binding.job.input, Spool()
        self._id_columns = [*settings.id_column, *["chunk_index"] * bool(settings.id_column and settings.chunk)]

    def names_of(self, rows: list[Values], positions: Sequence[int]) -> list[RowName]:
        """Empty where there are no drafts to look for."""
        if not self._folders:
            return []
        return [
            (() if isinstance(row, RowError) else self._ids_of(row), position)
            for row, position in zip(rows, positions, strict=True)
        ]

    def attach(self, rows: list[RowWork], names: list[RowName], reused: pa.Table | None) -> None:
        """Set the `stored_output` of each sample that has one, and whose result is not among the `reused`."""
        known = set(reused["key"].to_pylist()) if names and reused else set()
        wanted = [each for row, name in zip(rows, names, strict=False) for each in _samples_of(row, name, known)]
        if not wanted or not self._sources:
            return
        hashes, order, stops = self._index
        # [samples, 2]: by its ids, and by its position
        own = np.array([each[1:] for each in wanted], np.int64)
        places = np.minimum(np.searchsorted(hashes, own), len(hashes) - 1)
        is_found = hashes[places] == own
        samples = np.flatnonzero(is_found.any(axis=1))
        found = order[places[samples, is_found[samples].argmax(axis=1)]]
        numbers = np.searchsorted(stops, found, "right")
        for number in np.unique(numbers).tolist():
            source, is_own = self._sources[number], numbers == number
            outputs = self._outputs(source, found[is_own] - stops[number] + len(source.hashes))
            for sample, output in zip(samples[is_own].tolist(), outputs, strict=False):
                wanted[sample][0].stored_output = output or ()

    def _ids_of(self, row: dict[str, Any]) -> tuple[str, ...]:
        return tuple(str(row[column]) for column in self._id_columns)

    @cached_property
    def _sources(self) -> list[_Source]:
        found: list[_Source | None] = []
        for folder in self._folders:
            found += folder.for_each(partial(self._read_names, folder), [stamp.path for stamp in folder.listing(DATA)])
        return [source for source in found if source and len(source.hashes)]

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The hashes of all sources' rows, sorted; the number of each one's row; and where each source's rows stop."""
        hashes = np.concatenate([source.hashes for source in self._sources])
        order = hashes.argsort(kind="stable")
        return hashes[order], order, np.cumsum([len(source.hashes) for source in self._sources])

    def _read_names(self, folder: OutputFolder, name: str) -> _Source | None:
        with suppress(ValueError), folder.open_ranges(name) as stream:
            footer = read_footer(stream, name)
            if footer.fingerprint == self._fingerprint or not footer.generated_tokens:
                return None
            position, sample = f"{footer.prefix}row", f"{footer.prefix}sample_index"
            table = read_unchecked_columns(stream, [position, sample, *self._id_columns])
            has_ids = self._id_columns and set(self._id_columns) <= set(table.column_names)
            names = ((self._ids_of(row) if has_ids else row[position], row.get(sample)) for row in table.to_pylist())
            return _Source(folder, name, footer.prefix, np.fromiter(map(hash, names), np.int64))
        return None

    def _outputs(self, source: _Source, positions: np.ndarray) -> list[list[int] | None]:
        """Empty if the part has gone, or has lost rows."""
        if source.token_ids is None:
            table = pa.table({})
            with suppress(ValueError), source.folder.open_ranges(source.name) as stream:
                table = read_unchecked_columns(stream, [f"{source.prefix}token_ids"])
            source.token_ids = self._spool.put(table)
        table = source.token_ids()
        return table[0].take(positions).to_pylist() if table.num_columns and positions.max() < len(table) else []


def _samples_of(row: RowWork, name: RowName, known: set[str]) -> Iterator[tuple[Sample, int, int]]:
    """Each with the hashes under which it may be stored. Greedy samples are all one."""
    for index, sample in enumerate(row.request.samples if isinstance(row.request, GenerateRequest) else ()):
        if sample.key not in known:
            yield sample, hash((name[0], index)), hash((name[1], index))
