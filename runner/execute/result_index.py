"""Where earlier results lie. It keeps 16 bytes for each, and fetches a file only when a row of it is wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.assignment import Assignment, ReuseSource
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.output.folder import DATA, SAVED, OutputFolder, displaced_name
from rowmill.runner.output.parts import notes_column
from rowmill.runner.part_format import read_footer, read_unchecked_columns
from rowmill.schemas.stored import PartFooter

# Equal rows may lie in every part of a table.
_MAX_CANDIDATES = 4
_POSITION_BITS = 32


@dataclass
class ResultFile:
    """A file of results."""

    folder: OutputFolder
    name: str
    footer: PartFooter
    has_same_limit: bool
    # Its row groups, once they have been fetched and checked. Empty if it is damaged.
    tables: list[Spooled] | None = None


class ResultIndex:
    def __init__(self, assignment: Assignment, schema: pa.Schema) -> None:
        """`schema` names the result columns that are reused, without the prefix."""
        self._assignment, self._schema, self._spool = assignment, schema, Spool()
        self.origins: list[ResultFile] = []
        # Sorted by the first: the leading 64 bits of each key, and its origin's number above its position there.
        self._hashes, self._locations = np.empty(0, np.uint64), np.empty(0, np.uint64)
        own, *others = assignment.donors
        self._add(own, list(assignment.old_parts))
        # Listed only now: another worker saves a part there before it replaces that part.
        self.add_saved()
        for donor in others:
            self._add(donor, [stamp.path for stamp in donor.folder.listing(DATA) + donor.folder.listing(SAVED)])

    def add_saved(self) -> None:
        own = self._assignment.donors[0]
        known = {origin.name for origin in self.origins if origin.folder is own.folder}
        self._add(own, [stamp.path for stamp in own.folder.listing(SAVED) if stamp.path not in known])

    def candidates(self, keys: Sequence[str], whole: Sequence[int] = ()) -> Iterator[tuple[int, pa.Table]]:
        """By the number of their origin: rows that may have one of these keys. Those of `whole` are all taken."""
        hashes = _hashes_of(keys)
        first, stop = (np.searchsorted(self._hashes, hashes, side) for side in ("left", "right"))
        places = first[:, None] + np.arange(_MAX_CANDIDATES)  # [keys, candidates]
        locations = np.unique(self._locations[places[places < stop[:, None]]]).astype(np.int64)
        numbers, starts = np.unique(locations >> _POSITION_BITS, return_index=True)
        wanted = dict(zip(numbers.tolist(), np.split(locations % 2**_POSITION_BITS, starts[1:]), strict=False))
        for number, positions in (wanted | {n: np.arange(self.origins[n].footer.rows) for n in whole}).items():
            origin, start = self.origins[number], 0
            origin.tables = self._fetch(origin) if origin.tables is None else origin.tables
            positions = np.setdiff1d(positions, np.array(origin.footer.retryable, np.int64))
            for table in (spooled() for spooled in origin.tables):
                yield number, table.take(positions[(positions >= start) & (positions < start + len(table))] - start)
                start += len(table)

    def _add(self, donor: ReuseSource, names: list[str]) -> None:
        hashes, locations = [self._hashes], [self._locations]
        for name, found in zip(names, donor.folder.for_each(partial(self._read_keys, donor), names), strict=True):
            if found:
                footer, own, positions = found
                hashes.append(own)
                locations.append((positions + (len(self.origins) << _POSITION_BITS)).astype(np.uint64))
                self.origins.append(ResultFile(donor.folder, name, footer, donor.fingerprints[footer.fingerprint]))
        order = np.argsort(joined := np.concatenate(hashes), kind="stable")
        self._hashes, self._locations = joined[order], np.concatenate(locations)[order]

    def _read_keys(self, donor: ReuseSource, name: str) -> tuple[PartFooter, np.ndarray, np.ndarray] | None:
        """The hashes of its distinct keys, and their positions."""
        try:
            with donor.folder.open_ranges(name) as stream:
                footer = read_footer(stream, f"{donor.folder.name}/{name}")
                if not donor.offers(footer, self._assignment.plan.fingerprint.id):
                    return None
                hashes = _hashes_of(read_unchecked_columns(stream, [f"{footer.prefix}key"])[0].to_pylist())
        except ValueError as error:
            _warn(name, error)
            return None
        sound = np.setdiff1d(np.arange(len(hashes)), np.array(footer.retryable, np.int64))
        distinct, first = np.unique(hashes[sound], return_index=True)
        return footer, distinct, sound[first]

    def _fetch(self, origin: ResultFile) -> list[Spooled]:
        """A part may have been replaced since it was listed: by one of the same rows, or else after it was saved."""
        expected, problem = origin.footer, ValueError("it has been replaced")
        for name in (origin.name, displaced_name(expected)):
            try:
                with origin.folder.open_part(name) as part:
                    footer = part.footer
                    if (footer.fingerprint, footer.input_digest) == (expected.fingerprint, expected.input_digest):
                        origin.footer, has = footer, part.schema.names[part.schema.names.index(f"{footer.prefix}row") :]
                        names = [name for name in self._schema.names if footer.prefix + name in has]
                        tables = part.tables([footer.prefix + column for column in names])
                        named = (self._completed(each.rename_columns(names)) for each in tables)
                        return list(map(self._spool.put, _with_notes(named, footer)))
            except ValueError as error:
                problem = error if name == origin.name else problem
        _warn(origin.name, problem)
        return []

    def _completed(self, stored: pa.Table) -> pa.Table:
        """A column that an earlier release did not write is derived, or null."""
        columns = dict(zip(stored.column_names, stored.columns, strict=True))
        if len(columns) < len(self._schema):
            nulls = {field.name: pa.nulls(len(stored), field.type) for field in self._schema}
            columns = nulls | self._assignment.preparer.binding.task.derive(stored) | columns
        return pa.table(columns).cast(self._schema)


def _with_notes(tables: Iterator[pa.Table], footer: PartFooter) -> Iterator[pa.Table]:
    notes, start = notes_column(footer), 0
    for table in tables:
        yield table.append_column("notes", notes.slice(start, len(table)))
        start += len(table)


def _hashes_of(keys: Sequence[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(keys)), np.uint64)[::2]


def _warn(name: str, error: ValueError) -> None:
    logger.warning("The rows of {} are computed again: {}", name, error)
