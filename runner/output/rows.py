"""The rows of a table, with their grades, a piece at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.inputs.conditions import RowFilter
from rowmill.runner.inputs.readers.arrow import take_rows
from rowmill.runner.metrics import grade
from rowmill.runner.output.folder import MATRIX_RESULTS, STALE, OutputFolder
from rowmill.runner.output.results import Results
from rowmill.runner.part_format import read_parquet
from rowmill.schemas.errors import JobError, suggest


def finished(folder: OutputFolder) -> Results:
    """The folder's table, or its last step's. Raises JobError unless that is complete and current."""
    if (overview := folder.overview()) and overview.kind == "steps" and not folder.has_current(overview):
        raise unfinished(folder)
    results = Results.open(folder)
    if results.folder.manifest() is None:
        raise unfinished(results.folder)
    return results


def unfinished(folder: OutputFolder) -> JobError:
    if folder.exists(STALE):
        state = "out of date, since its job, its input or an earlier step has changed"
    else:
        overview = folder.overview()
        failed = [member.name for member in overview.members if member.error] if overview else []
        state = f"unfinished: {failed[0]} failed, and `rowmill status` says why" if failed else "unfinished"
    return JobError(f"{folder.name} is {state}. Run its job to the end first.")


def matrix_results(folder: OutputFolder) -> pa.Table | None:
    """A matrix's table of results. None for any other folder."""
    if not ((overview := folder.overview()) and overview.kind == "matrix"):
        return None
    with suppress(pa.ArrowException, OSError):
        if overview.digest == folder.members_digest(overview):
            return read_parquet(folder.read(MATRIX_RESULTS) or b"")
    raise unfinished(folder)


def advice_without_metrics(folder: OutputFolder) -> str:
    """What to tell someone who asks for the results of a matrix that has none."""
    return (
        f"{folder.name} has no metrics, so its table of results is empty. "
        "For the rows, use `rowmill export --rows`, or name a combination's folder."
    )


def plain_tables(results: Results) -> Iterator[pa.Table]:
    """The table without grades, in at least one piece."""
    return (table for index in range(results.plan.parts) for table in results.tables(index))


class GradedTable:
    """A finished table, with an answer and a verdict for each metric that grades rows."""

    def __init__(self, results: Results) -> None:
        self._results = results
        graders = dict.fromkeys(graded.grader for graded in grade(results, results.job.metrics))
        self._graders = [grader for grader in graders if grader.grade_fields()]
        taken, fields = set(results.schema.names), []
        for name, kind in (field for grader in self._graders for field in grader.grade_fields().items()):
            while name in taken:
                name = f"_{name}"
            fields.append(pa.field(name, kind))
        # The columns that the grades add.
        self.added = pa.schema(fields)

    def tables(self) -> Iterator[pa.Table]:
        grades = self._grades()
        for table in plain_tables(self._results):
            rows = list(islice(grades, len(table))) if self._graders else []
            for at, field in enumerate(self.added):
                table = table.append_column(field, pa.array([row[at] for row in rows], field.type))
            yield table

    def wrong(self) -> Iterator[pa.Table]:
        """The rows with a verdict that is false, or 0."""
        verdicts = [name for name in self.added.names if name.endswith("_verdict")]
        for table in self.tables():
            zeros = [pc.equal(table[name].cast(pa.float64()), 0).fill_null(False).to_numpy() for name in verdicts]
            yield rows_where_any(table, zeros)

    def _grades(self) -> Iterator[tuple[object, ...]]:
        columns = {column for grader in self._graders for column in grader.columns()}
        for position, samples in enumerate(self._results.rows(columns)):
            for by_grader in zip(*(grader.grades(samples, position) for grader in self._graders), strict=True):
                yield tuple(cell for cells in by_grader for cell in cells)


def rows_where(table: pa.Table, mask: np.ndarray) -> pa.Table:
    batches, start = [], 0
    for batch in table.to_batches():
        batches.append(take_rows(batch, np.flatnonzero(mask[start : start + len(batch)]).tolist()))
        start += len(batch)
    return pa.Table.from_batches(batches, table.schema)


def rows_where_any(table: pa.Table, masks: list[np.ndarray]) -> pa.Table:
    """The rows that at least one mask picks. Without masks there are none."""
    return rows_where(table, np.any([np.zeros(len(table), bool), *masks], axis=0))


def narrowed(
    tables: Iterable[pa.Table], columns: Sequence[str], where: str | None, flag: str = ""
) -> Iterator[pa.Table]:
    """The tables with only these columns, and rows that meet `where`. Errors put `flag` before the two names."""
    condition = None
    for table in tables:
        for name in set(columns).difference(table.column_names):
            raise JobError(f"{flag}columns: the table has no column {name!r}. {suggest(name, table.column_names)}")
        if where:
            condition = condition or RowFilter(f"{flag}where", where, table.schema)
            table = rows_where(table, condition.holds(table.select(condition.schema.names).columns, len(table)))
        yield table.select(list(dict.fromkeys(columns))) if columns else table
