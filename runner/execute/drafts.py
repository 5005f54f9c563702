"""Gives each sample the tokens that it had under other settings or an earlier checkpoint, as a draft.

A draft changes no result, so a stored row needs no check, and a wrong or missing one costs only time.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.types.requests import GenerateRequest
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.output.folder import DATA, OutputFolder
from rowmill.runner.output.key_index import KeyIndex
from rowmill.runner.part_format import read_unchecked_columns
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.errors import RowError

# A row by its ids, if it has any, and by its position in the input.
RowName = tuple[tuple[str, ...], int]


@dataclass
class _DraftFile:
    folder: OutputFolder
    name: str
    prefix: str
    # For each of its rows: the hash of its ids or else of its position, with its sample's index.
    hashes: np.ndarray
    token_ids: Spooled | None = None


class StoredDrafts:
    """Finds drafts. Nothing is read until a row needs the model, and a part's tokens only when one of its rows does."""

    def __init__(self, assignment: Assignment) -> None:
        self._folders, self._fingerprint = assignment.draft_folders, assignment.plan.fingerprint.id
        settings, self._spool = assignment.builder.binding.job.input, Spool()
        self._id_columns = [*settings.id_column, *["chunk_index"] * bool(settings.id_column and settings.chunk)]

    def names_of(self, rows: list[Values], positions: Sequence[int]) -> list[RowName]:
        """The names under which these rows may be stored. Empty where there are no drafts to look for."""
        named = zip(rows, positions, strict=True) if self._folders else ()
        return [(() if isinstance(row, RowError) else self._ids_of(row), position) for row, position in named]

    def attach(self, rows: list[RowWork], names: list[RowName], reused: pa.Table | None) -> None:
        """Set the `stored_output` of each sample that has one, and whose result is not among the `reused`."""
        known = set(reused["key"].to_pylist()) if names and reused else set()
        wanted = [
            (sample, hash((ids, index)), hash((position, index)))
            for row, (ids, position) in zip(rows, names, strict=False)
            for index, sample in enumerate(row.request.samples if isinstance(row.request, GenerateRequest) else ())
            if sample.key not in known
        ]
        if not wanted:
            return
        files, index = self._index
        drafts: dict[int, list[int] | None] = {}
        for number, positions in index.find(np.array([hashes for _, *hashes in wanted], np.int64).ravel()).items():
            file = files[number]
            drafts = dict(zip(file.hashes[positions].tolist(), self._tokens(file, positions), strict=False)) | drafts
        for sample, by_ids, by_position in wanted:
            sample.stored_output = drafts.get(by_ids, drafts.get(by_position)) or ()

    def _ids_of(self, row: dict[str, Any]) -> tuple[str, ...]:
        return tuple(str(row[column]) for column in self._id_columns)

    @cached_property
    def _index(self) -> tuple[list[_DraftFile], KeyIndex]:
        files: list[_DraftFile] = []
        for folder in self._folders:
            names = [stamp.path for stamp in folder.listing(DATA)]
            files += filter(None, folder.for_each(partial(self._read_names, folder), names))
        index = KeyIndex()
        for number, file in enumerate(files):
            index.add(number, file.hashes)
        return files, index

    def _read_names(self, folder: OutputFolder, name: str) -> _DraftFile | None:
        with suppress(ValueError), folder.open_footer(name) as (footer, stream):
            if footer.fingerprint == self._fingerprint or not footer.generated_tokens:
                return None
            position, sample = f"{footer.prefix}row", f"{footer.prefix}sample_index"
            table = read_unchecked_columns(stream, [position, sample, *self._id_columns])
            has_ids = self._id_columns and set(self._id_columns) <= set(table.column_names)
            names = ((self._ids_of(row) if has_ids else row[position], row.get(sample)) for row in table.to_pylist())
            return _DraftFile(folder, name, footer.prefix, np.fromiter(map(hash, names), np.int64))
        return None

    def _tokens(self, file: _DraftFile, positions: np.ndarray) -> list[list[int] | None]:
        """The token ids of these rows. Empty if the part has gone, or has lost rows."""
        if file.token_ids is None:
            table = pa.table({})
            with suppress(ValueError), file.folder.open_footer(file.name) as (_, stream):
                table = read_unchecked_columns(stream, [f"{file.prefix}token_ids"])
            file.token_ids = self._spool.put(table)
        table = file.token_ids()
        return table[0].take(positions).to_pylist() if table.num_columns and positions.max() < len(table) else []
