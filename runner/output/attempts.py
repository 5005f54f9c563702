"""The stored attempts of a job with `errors.fallback`, and the rows that they make together.

Each attempt has a hidden folder, whose parts are cut as the table's are and hold only results. After the first, an
attempt has only the parts in which it tries a row, and the other rows there have the key `SKIPPED`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.output.folder import ATTEMPTS, DATA, SAVED, TEMPORARY, OutputFolder, attempt_folders, part_name
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.output.receipts import receipts_in, take_receipts, with_receipts
from rowmill.runner.output.saved import kept_saved_files
from rowmill.runner.part_format import read_unchecked_columns
from rowmill.runner.tasks.base import SKIPPED
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.stored import AttemptCount, FinishedAttempt, PartFooter, Plan

# The folder of the attempt that has the job's own settings.
FIRST = "first"


def folder_of_attempt(table: OutputFolder, name: str) -> OutputFolder:
    return table.member(f"{ATTEMPTS}/{name}")


class AttemptPart(NamedTuple):
    """One attempt's results for the output rows of a part."""

    footer: PartFooter
    # Without the prefix.
    results: pa.Table

    @property
    def tried(self) -> np.ndarray:
        return pc.not_equal(self.results["key"], SKIPPED).to_numpy()


@dataclass(frozen=True)
class StoredAttempt:
    """An attempt's folder and plan, and the error codes that it is for."""

    folder: OutputFolder
    plan: Plan
    when: tuple[str, ...]

    def read(self, index: int, whole: bool) -> AttemptPart:
        """A part, of which only the keys and errors unless `whole`. Raises RunError if it is not as it was written."""
        name, prefix = part_name(index), self.plan.job["output"]["prefix"]
        try:
            if whole:
                with self.folder.open_part(name) as part:
                    names = part.schema.names[part.schema.names.index(f"{prefix}row") :]
                    footer, table = part.footer, pa.concat_tables(part.tables(names))
            else:
                with self.folder.open_footer(name) as (footer, stream):
                    table = read_unchecked_columns(stream, [f"{prefix}key", f"{prefix}error"])
            if not self.plan.owns(footer, index):
                raise ValueError("it belongs to another plan")
        except ValueError as error:
            raise self.damaged(index, str(error)) from None
        return AttemptPart(footer, table.rename_columns([name.removeprefix(prefix) for name in table.column_names]))

    def damaged(self, index: int, how: str) -> RunError:
        return RunError(f"{self.folder.name}/{part_name(index)} is damaged: {how}. Run its job again to mend it.")


class PartHistory:
    """What some attempts have made of the rows of one part."""

    def __init__(self, attempts: Sequence[StoredAttempt], index: int, whole: bool = False) -> None:
        """Without `whole`, only keys and errors are read."""
        first = attempts[0].read(index, whole)
        # By the attempt's number, for those that have tried a row.
        self.parts = {0: first}
        # For each output row: the number of the last attempt that has tried it.
        self.latest = np.zeros(first.footer.rows, np.int32)
        self._index, self._whole = index, whole
        for number, attempt in enumerate(attempts[1:], 1):
            self.add(number, attempt)

    def add(self, number: int, attempt: StoredAttempt) -> None:
        """Take in the next attempt. Raises RunError unless it has stored the rows that it is for."""
        if (wanted := self.failed_with(attempt.when)).any():
            part = attempt.read(self._index, self._whole)
            if not np.array_equal(part.tried, wanted):
                raise attempt.damaged(self._index, "it does not hold the rows that had failed before it")
            self.parts[number], self.latest[wanted] = part, number

    def failed_with(self, codes: Sequence[str]) -> np.ndarray:
        """For each output row, whether its latest error has one of these codes."""
        named = np.zeros(len(self.latest), bool)
        for number, part in self.parts.items():
            for code in part.footer.errors.keys() & codes:
                has_code = pc.starts_with(part.results["error"], f"{code}: ").fill_null(False).to_numpy()
                named |= has_code & (self.latest == number)
        return named

    @property
    def digest(self) -> str:
        """A digest of all results, which is known without reading them."""
        return digest([(number, part.footer.data_digest) for number, part in self.parts.items()])

    def counts(self, attempts: int) -> list[AttemptCount]:
        counts = [AttemptCount(rows_tried=0, rows=0, engines=())] * attempts
        for number, part in self.parts.items():
            rows = int(np.sum(self.latest == number))
            counts[number] = AttemptCount(rows_tried=int(part.tried.sum()), rows=rows, engines=(part.footer.engine,))
        return counts

    def receipts(self) -> list[np.ndarray]:
        """Those of each attempt that has a price. The parts must have been read whole."""
        priced = (part for part in self.parts.values() if "cost" in part.results.column_names)
        return [take_receipts(with_receipts(part.results, receipts_in(part.footer)))[1] for part in priced]

    def merged(self, schema: pa.Schema) -> pa.Table:
        """Each row's latest result, with the cost of all its attempts. `schema` has no prefix."""
        size, tables = len(self.latest), {}
        for number, part in self.parts.items():
            columns = dict(zip(part.results.column_names, part.results.columns, strict=True))
            columns["attempt"] = np.full(size, number)
            tables[number] = pa.table({name: columns.get(name, pa.nulls(size)) for name in schema.names}).cast(schema)
        # Slices copy nothing, and work for every type and size.
        bounds = [0, *(np.flatnonzero(np.diff(self.latest)) + 1), size]
        runs = [tables[self.latest[start]].slice(start, stop - start) for start, stop in pairwise(bounds) if stop]
        table = pa.concat_tables(runs or [tables[0]])
        if "cost" in schema.names:
            costs = np.array([one["cost"].to_numpy() for one in tables.values()])  # [attempts, rows]; null is NaN
            total = pa.array(np.nansum(costs, axis=0), mask=np.isnan(costs).all(axis=0))
            table = table.set_column(schema.names.index("cost"), "cost", total)
        return table


@dataclass
class AttemptProgress:
    """How far an attempt of an unfinished table has come, in output rows."""

    # The rows in its finished parts.
    rows_tried: int = 0
    # For a later attempt, by the index of each part that it has yet to write: whether each row is for it.
    waiting: dict[int, np.ndarray] = field(default_factory=dict)
    # The most rows that may still come to it from unfinished attempts before it.
    rows_undecided: int = 0

    @property
    def rows_waiting(self) -> int:
        return sum(int(wanted.sum()) for wanted in self.waiting.values())


def progress_of(attempts: Sequence[StoredAttempt]) -> list[AttemptProgress]:
    """Each attempt's progress, from its own folder."""
    first, named = attempts[0], {code for attempt in attempts for code in attempt.when}
    finished = finished_parts(first.plan, first.folder.footers())
    rows = sum(footer.rows for footer in finished.values())
    progress = [AttemptProgress(rows), *(AttemptProgress(rows_undecided=first.plan.rows - rows) for _ in attempts[1:])]
    for index in (index for index, footer in finished.items() if named & footer.errors.keys()):
        with suppress(RunError):  # A running job has just replaced the part.
            history, is_decided = PartHistory([first], index), True
            for number, attempt in enumerate(attempts[1:], 1):
                if not is_decided:
                    progress[number].rows_undecided += int(history.failed_with(list(named)).sum())
                    continue
                wanted = history.failed_with(attempt.when)
                try:
                    history.add(number, attempt)
                    progress[number].rows_tried += int(wanted.sum())
                except RunError:
                    progress[number].waiting[index], is_decided = wanted, False
    return progress


def merged_schema(schemas: Sequence[pa.Schema], prefix: str) -> pa.Schema:
    """The result columns of all attempts, and `attempt`. None has the `prefix`. Raises JobError if types clash."""
    types: dict[str, pa.DataType] = {}
    for number, column in ((number, column) for number, schema in enumerate(schemas) for column in schema):
        if types.setdefault(column.name, column.type) != column.type:
            raise JobError(
                f"errors.fallback.{number - 1}: it would make {prefix}{column.name} {column.type}, and an earlier "
                f"attempt {types[column.name]}. Give them one shape, or retry the rows in a step of its own."
            )
    return pa.schema(types | {"attempt": pa.int32()})


def total_counts(plan: Plan, footers: Sequence[PartFooter]) -> list[AttemptCount]:
    """Each attempt's share of these merged parts."""
    return [
        AttemptCount(
            rows_tried=sum(count.rows_tried for count in counts),
            rows=sum(count.rows for count in counts),
            engines=tuple(sorted({engine for count in counts for engine in count.engines})),
        )
        for counts in ([footer.attempts[number] for footer in footers] for number in range(len(plan.attempts)))
    ]


def settle_attempts(table: OutputFolder, plan: Plan, footers: Sequence[PartFooter]) -> tuple[FinishedAttempt, ...]:
    """Remove what the attempts' folders hold beside the results that all `footers` are merged from, and list those."""
    folders, finished = [folder_of_attempt(table, attempt.name) for attempt in plan.attempts], []
    # While a limit hides rows, a dropped attempt may have the only copy of their results.
    for folder in () if plan.set_aside else attempt_folders(table):
        if folder.uri not in (one.uri for one in folders):
            folder.remove_all()
    for number, (folder, count) in enumerate(zip(folders, total_counts(plan, footers), strict=True)):
        saved, listing = [stamp.path for stamp in folder.listing(SAVED)], folder.listing(DATA)
        has_upstream_errors = any("upstream" in footer.errors for footer in footers)
        kept = kept_saved_files(folder, folder.require_plan(), saved, has_upstream_errors)
        kept |= {part_name(footer.index) for footer in footers if footer.attempts[number].engines}
        for name in {*saved, *(stamp.path for stamp in listing + folder.listing(TEMPORARY))} - kept:
            folder.remove(name)
        parts = tuple(stamp for stamp in listing if stamp.path in kept)
        finished.append(FinishedAttempt(**dict(plan.attempts[number]), **dict(count), parts=parts))
    return tuple(finished)
