"""Checks that a job may publish to its table, and brings that table up to date.

A data file stays if all its rows are in the output, unchanged. Every other file is removed, and the output's remaining
rows are written to new ones. So the table ends equal to the output, whoever has written to it before.
"""

import json
import random
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.inputs.sql import connect
from rowmill.runner.output.fencing import overtaken
from rowmill.runner.output.folder import PUBLISHED, OutputFolder, part_name
from rowmill.runner.publish.columns import conformed, loses_values, table_schema
from rowmill.runner.publish.comparison import Comparison
from rowmill.runner.publish.delta import DeltaTarget
from rowmill.runner.publish.iceberg import IcebergTarget
from rowmill.runner.publish.target import KEY, ConflictError, Target
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.publish import Publish
from rowmill.schemas.stored import Manifest, Publication

TARGETS: dict[str, type[Target]] = {"delta": DeltaTarget, "iceberg": IcebergTarget}
_ATTEMPTS = 5
# A table is cut into this many files, so that a change in one stretch of its rows rewrites a small share of them.
_FILES = 32
_MIN_FILE_ROWS, _MAX_FILE_BYTES = 10_000, 128 << 20
# Each night may add a small file. Once there are more than this, they are merged.
_MAX_SMALL_FILES = 16


@dataclass(frozen=True)
class Publisher:
    """Publishes the table of one job, or of the last of its steps."""

    job: Job
    settings: Publish
    # The columns that identify a row.
    identity: tuple[str, ...]
    # The columns of row numbers. They are left out: one new row would change them in every file.
    row_numbers: Collection[str]
    overwrite: bool

    def check(self, schema: pa.Schema | None = None) -> dict[str, Any]:
        """Make every check that needs no row of the output, whose `schema` may be known. Returns what `plan` shows."""
        target = self._open()
        if schema is not None:
            self._new_schema(target, schema)
        return self._named() | {"identity": list(self.identity), "exists": target.schema is not None}

    def withhold(self, folder: OutputFolder) -> Publication:
        """Note in the output folder which table is waiting for its rows, so that `status` can say so."""
        record, last = Publication(**self._named()), folder.publication()
        if last is None or last.unfinished() != record:
            folder.write_record(PUBLISHED, record)
        return record

    def publish(self, folder: OutputFolder, manifest: Manifest, scratch: str) -> Publication:
        """Make the table equal to the output that `manifest` describes. `scratch` is an empty temporary folder."""
        last, target = folder.publication(), self._open()
        if last and last.state == self._state(target, manifest):
            return Publication(**last.model_dump(include={"format", "table", "version", "files", "output", "state"}))
        self.withhold(folder)
        logger.info("Publishing to {}", target.name)
        for attempt in range(_ATTEMPTS):
            try:
                with connect(scratch) as connection:
                    counts = self._merge(target, folder, manifest, Comparison(connection, self.identity))
            except ConflictError:
                logger.info("Another program has written to {}; comparing it with the output again", target.name)
                time.sleep(random.uniform(0, 0.1 * 2**attempt))
                loser, target = target, self._open()
                loser.discard(set(loser.written).difference(target.files))
                continue
            versions = {"version": target.version, "output": manifest.digest, "state": self._state(target, manifest)}
            folder.write_record(PUBLISHED, record := Publication(**self._named(), **versions, **counts))
            return record
        raise RunError(f"{KEY}: another program keeps writing to {target.name}. Let it end, and run the command again.")

    def _named(self) -> dict[str, Any]:
        return {"format": self.settings.format, "table": redact(self.job, self.settings.name)}

    def _state(self, target: Target, manifest: Manifest) -> str:
        return digest(target.state, manifest.digest, sorted(self.row_numbers))

    def _open(self) -> Target:
        """The table as it is now. Raises JobError unless it is missing or ours."""
        identity = json.dumps(sorted(self.identity), ensure_ascii=False)
        target = TARGETS[self.settings.format](self.settings, identity)
        if target.schema is None:
            return target
        if not target.is_marked:
            raise target.foreign()
        if not target.has_identity:
            raise JobError(
                f"{KEY}: this job identifies a row by {', '.join(self.identity)}, and the one that made {target.name} "
                "by other columns. Check id_column, or publish to another table."
            )
        if target.unsupported:
            raise JobError(
                f"{KEY}: {target.name} has been given {target.unsupported}, which rowmill cannot write. "
                "Undo that, or publish to another table."
            )
        return target

    def _new_schema(self, target: Target, output: pa.Schema) -> pa.Schema | None:
        """The table's next columns, or None if it keeps those that it has. Refuses to drop or retype stored values."""
        stored = _stored_schema(target)
        schema = table_schema(
            pa.schema(field for field in output if field.name not in self.row_numbers), target, stored
        )
        if stored is None:
            return schema
        types = {field.name: field.type for field in schema}
        changed = pa.schema(field for field in stored if field.type != types.get(field.name))
        for path in target.files if changed.names and not self.overwrite else ():
            for rows in (conformed(piece, changed) for piece in target.read(path, changed.names)):
                for old in (field for field in changed if loses_values(rows[field.name], types.get(field.name))):
                    now = f"has it as {types[old.name]}" if old.name in types else "lacks it"
                    raise _needs_overwrite(
                        f"{target.name} has the column {old.name!r} as {old.type}, and this job {now}"
                    )
        return schema if changed.names or len(schema) != len(stored) else None

    def _merge(
        self, target: Target, folder: OutputFolder, manifest: Manifest, comparison: Comparison
    ) -> dict[str, int]:
        """Commit what differs, if anything does. Returns the counts of a `Publication`."""
        # An output without rows may lack columns that only a row would have shown.
        keeps_columns = not manifest.rows and target.schema is not None
        new_schema = None if keeps_columns else self._new_schema(target, next(_read_part(folder, manifest, 0)).schema)
        schema = _stored_schema(target) if new_schema is None else new_schema
        size = 0
        # The position of each part's first row.
        starts = []
        for index in range(len(manifest.parts)):
            starts.append(comparison.fresh_rows)
            for rows in (conformed(piece, schema) for piece in _read_part(folder, manifest, index)):
                comparison.add_fresh(rows)
                size += rows.nbytes
        if repeated := comparison.repeated():
            raise JobError(
                f"{KEY}: rows {repeated[0]} and {repeated[1]} (from 0) of {folder.name} have the same "
                f"{', '.join(self.identity)}. Make the ids unique, or list several columns in id_column."
            )
        self._add_stored(target, comparison, is_comparable=new_schema is None)
        changes = comparison.changes()
        if changes.rows_deleted > self.job.output.max_removed_fraction * comparison.stored_rows and not self.overwrite:
            raise _needs_overwrite(
                f"this output lacks {changes.rows_deleted:,} of the {comparison.stored_rows:,} rows of {target.name}, "
                "which is more than output.max_removed_fraction allows"
            )
        if new_schema is None and not (changes.rows_inserted or changes.rows_updated or changes.rows_deleted):
            return {"files": len(target.files)}
        file_rows = max(_MIN_FILE_ROWS, -(-manifest.rows // _FILES))
        file_rows = max(1, min(file_rows, _MAX_FILE_BYTES * manifest.rows // max(1, size)))
        small = {file for file, rows in changes.intact.items() if rows < file_rows // 4}
        kept = changes.intact.keys() - (small if len(small) > _MAX_SMALL_FILES else set())
        removed = [path for file, path in enumerate(target.files) if file not in kept]
        pieces = _rows_at(folder, manifest, schema, starts, comparison.positions_outside(kept))
        target.commit(new_schema, removed, _in_files(pieces, file_rows))
        return {
            "rows_inserted": changes.rows_inserted,
            "rows_updated": changes.rows_updated,
            "rows_deleted": changes.rows_deleted,
            "files_added": len(target.written),
            "files_removed": len(removed),
            "files": len(kept) + len(target.written),
            "committed": True,
        }

    def _add_stored(self, target: Target, comparison: Comparison, is_comparable: bool) -> None:
        """Add the table's rows. If its columns are about to change, only their identities are read."""
        if (schema := _stored_schema(target)) is None:
            return
        ids = (schema.field(name) if name in schema.names else pa.field(name, pa.string()) for name in self.identity)
        schema = schema if is_comparable else pa.schema(ids)
        for file, path in enumerate(target.files):
            for rows in target.read(path, schema.names):
                comparison.add_stored(conformed(rows, schema), file, is_comparable)


def _stored_schema(target: Target) -> pa.Schema | None:
    return None if target.schema is None else table_schema(target.schema, target)


def _needs_overwrite(cause: str) -> JobError:
    return JobError(f"{KEY}: {cause}. Publish to another table, or add --overwrite to change this one.")


def _read_part(folder: OutputFolder, manifest: Manifest, index: int) -> Iterator[pa.Table]:
    """One part as the manifest knows it, so that rows which another run has written since are never published."""
    try:
        with folder.open_part(part_name(index)) as part:
            if part.footer.data_digest != manifest.part_digests[index]:
                raise overtaken(folder)
            yield from part.tables()
    except ValueError as error:
        raise RunError(f"{folder.name}/{part_name(index)} is damaged: {error}. Run its job again to mend it.") from None


def _rows_at(
    folder: OutputFolder, manifest: Manifest, schema: pa.Schema, starts: list[int], positions: np.ndarray
) -> Iterator[pa.Table]:
    """The output's rows at these ascending positions. Parts without any are not read."""
    for index, wanted in enumerate(np.split(positions, np.searchsorted(positions, starts[1:]))):
        first = starts[index]
        for rows in _read_part(folder, manifest, index) if len(wanted) else ():
            yield conformed(rows, schema).take(wanted[(first <= wanted) & (wanted < first + len(rows))] - first)
            first += len(rows)


def _in_files(pieces: Iterable[pa.Table], file_rows: int) -> Iterator[pa.Table]:
    """The rows in tables of `file_rows` each, or of fewer where they are unusually large."""
    held: list[pa.Table] = []
    rows = size = 0
    for piece in pieces:
        while len(piece):
            held.append(head := piece.slice(0, file_rows - rows))
            piece, rows, size = piece.slice(len(head)), rows + len(head), size + head.nbytes
            if rows == file_rows or size >= _MAX_FILE_BYTES:
                yield pa.concat_tables(held)
                held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)
