"""Where earlier results lie. A file is fetched only when one of its rows is wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.assignment import Assignment, ReuseSource
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.output.folder import DATA, SAVED, OutputFolder, displaced_name
from rowmill.runner.output.key_index import KeyIndex, key_hashes
from rowmill.runner.output.migrations import with_added_columns
from rowmill.runner.output.parts import notes_column
from rowmill.runner.output.receipts import receipts_in, with_receipts
from rowmill.runner.part_format import Part, read_unchecked_columns
from rowmill.schemas.stored import PartFooter


@dataclass
class ResultFile:
    """A stored part, or a file of saved rows."""

    folder: OutputFolder
    name: str
    footer: PartFooter
    has_same_limit: bool
    # The file's row groups, once they have been fetched and checked. Empty if it is damaged.
    tables: list[Spooled] | None = None


class ResultIndex:
    """The stored results of all of a job's reuse sources, by key."""

    def __init__(self, assignment: Assignment, schema: pa.Schema) -> None:
        """`schema` names the result columns that are reused, without the prefix."""
        self._assignment, self._schema, self._spool, self._keys = assignment, schema, Spool(), KeyIndex()
        self.files: list[ResultFile] = []
        self._add(assignment.reuse_sources[0], list(assignment.old_parts))
        # Listed only now: another worker saves a part there before it replaces that part.
        self.add_saved()
        for source in assignment.reuse_sources[1:]:
            self._add(source, [stamp.path for stamp in source.folder.listing(DATA) + source.folder.listing(SAVED)])

    def add_saved(self) -> None:
        """Index the rows that were saved in the job's own folder since the last call."""
        source = self._assignment.reuse_sources[0]
        known = {file.name for file in self.files if file.folder is source.folder}
        self._add(source, [stamp.path for stamp in source.folder.listing(SAVED) if stamp.path not in known])

    def candidates(self, keys: Sequence[str], whole_files: Sequence[int] = ()) -> Iterator[tuple[int, pa.Table]]:
        """The rows that may have one of these keys, and all rows of `whole_files`, with the number of their file."""
        wanted = self._keys.find(key_hashes(keys)) | {n: np.arange(self.files[n].footer.rows) for n in whole_files}
        for number, positions in wanted.items():
            file, start = self.files[number], 0
            file.tables = self._fetch(file) if file.tables is None else file.tables
            positions = np.setdiff1d(positions, np.array(file.footer.retryable, np.int64))
            for table in (spooled() for spooled in file.tables):
                yield number, table.take(positions[(positions >= start) & (positions < start + len(table))] - start)
                start += len(table)

    def _add(self, source: ReuseSource, names: list[str]) -> None:
        for name, footer, hashes in filter(None, source.folder.for_each(partial(self._read_keys, source), names)):
            self._keys.add(len(self.files), hashes, footer.retryable)
            self.files.append(ResultFile(source.folder, name, footer, source.fingerprints[footer.fingerprint]))

    def _read_keys(self, source: ReuseSource, name: str) -> tuple[str, PartFooter, np.ndarray] | None:
        try:
            with source.folder.open_footer(name) as (footer, stream):
                if source.offers(footer, self._assignment.plan.fingerprint.id):
                    return (
                        name,
                        footer,
                        key_hashes(read_unchecked_columns(stream, [f"{footer.prefix}key"])[0].to_pylist()),
                    )
        except ValueError as error:
            if not name.startswith(SAVED) or source.folder.exists(name):  # Saved rows go when their part is written.
                logger.warning("The rows of {} are computed again: {}", name, error)
        return None

    def _fetch(self, file: ResultFile) -> list[Spooled]:
        """A part may have been replaced since it was listed: by one of the same rows, or else after it was saved."""
        expected, problem = file.footer, ValueError("it has been replaced")
        for name in (file.name, displaced_name(expected)):
            try:
                with file.folder.open_part(name) as part:
                    if (part.footer.fingerprint, part.footer.input_digest) == (
                        expected.fingerprint,
                        expected.input_digest,
                    ):
                        file.footer = part.footer
                        return list(map(self._spool.put, self._result_tables(part)))
            except ValueError as error:
                problem = error if name == file.name else problem
        logger.warning("The rows of {} are computed again: {}", file.name, problem)
        return []

    def _result_tables(self, part: Part) -> Iterator[pa.Table]:
        """A part's result columns without their prefix, its notes, and with a price its replies' ids."""
        prefix, notes, start = part.footer.prefix, notes_column(part.footer), 0
        stored = part.schema.names[part.schema.names.index(f"{prefix}row") :]
        names = [name for name in self._schema.names if prefix + name in stored]
        receipts = receipts_in(part.footer)
        for table in part.tables([prefix + name for name in names]):
            table = with_added_columns(table.rename_columns(names), self._schema)
            table = with_receipts(table, receipts, start) if "cost" in table.column_names else table
            yield table.append_column("notes", notes.slice(start, len(table)))
            start += len(table)
