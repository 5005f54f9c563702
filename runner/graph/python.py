"""A step that is the user's own function, from a row to a dict, a list of dicts or None."""

import pickle
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
from loguru import logger

from rowmill.runner.execute.progress import LOG_SECONDS
from rowmill.runner.graph import values
from rowmill.runner.graph.calls import CallLog
from rowmill.runner.graph.sources import RowSource
from rowmill.runner.graph.tables import Made, TableStep
from rowmill.runner.inputs.column_types import common_type
from rowmill.runner.inputs.columns import kept_columns
from rowmill.runner.inputs.identity import check_upstream
from rowmill.runner.inputs.readers.base import Batch
from rowmill.runner.inputs.selection import positions_of
from rowmill.runner.notices import counted
from rowmill.runner.user_code import UserFunction
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.steps import INPUT, TableJob

Row = dict[str, Any]


class Outcome(NamedTuple):
    """One output row."""

    position: int
    # Of a row that failed: the input's.
    cells: Row
    error: str | None = None


class PythonStep(TableStep):
    # The function may give anything.
    level = "none"

    def __init__(self, job: TableJob) -> None:
        super().__init__(job)
        self._function = UserFunction(job, "python", job.python or "")
        self._own = pa.schema({f"{job.output.prefix}row": pa.int64(), f"{job.output.prefix}error": pa.string()})
        self._reused = self._dropped = 0

    @cached_property
    def sources(self) -> dict[str, RowSource]:
        return {INPUT: RowSource(self.job, self.job.input)}

    def definition(self) -> str:
        return self._function.version

    def versions(self) -> dict[str, str]:
        return {"python": platform.python_version()}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> None:
        """Its columns are known only once it has run."""
        self._function.function  # noqa: B018
        if (schema := schemas[INPUT]) is not None and schema.names:
            kept_columns(self.job, schema, pa.schema([]))

    def make(self, scratch: Path) -> Made:
        kinds: dict[str, list[pa.DataType]] = {}
        spool, logged, done = (scratch / "outcomes").open("w+b"), time.monotonic(), 0
        with closing(CallLog(self.folder, scratch)) as log:
            for batch, positions in self.batches():
                outcomes = self.outcomes(batch, positions, log)
                for name, kind in _types_of([each.cells for each in outcomes if not each.error]).items():
                    kinds[name] = [_common(name, [*kinds.get(name, ()), kind])]
                pickle.dump(outcomes, spool)
                done += len(batch)
                if time.monotonic() - logged >= LOG_SECONDS:
                    logged = time.monotonic()
                    logger.info("{:,}/{:,} rows", done, self.sources[INPUT].scan.rows)
            log.drop_earlier()
        # Where no row came out, the input's columns stand in, so that later steps find theirs.
        fields = [pa.field(name, _storable(kind)) for name, (kind,) in kinds.items()] or self._passed
        schema = pa.schema([*(field for field in fields if field.name not in self._own.names), *self._own])
        return Made(schema, _read_back(spool, schema), self._reused, counted({("dropped_rows", ""): self._dropped}))

    @cached_property
    def _passed(self) -> pa.Schema:
        """The columns that the function is given."""
        schema = self.sources[INPUT].scan.schema
        return kept_columns(self.job, schema, pa.schema([])) if schema.names else schema

    def batches(self) -> Iterator[tuple[Batch, list[int]]]:
        first = 0
        for batch in self.sources[INPUT].batches([*self._passed.names, *filter(None, [self.job.input.error_column])]):
            yield batch, list(positions_of(batch, first))
            first += len(batch)

    def outcomes(self, batch: Batch, positions: list[int], log: CallLog | None) -> list[Outcome]:
        found: list[Outcome] = []
        checked = batch.values([column] if (column := self.job.input.error_column) else [])
        for position, row, flags in zip(positions, batch.values(self._passed.names), checked, strict=True):
            try:
                if isinstance(row, RowError):
                    raise row
                check_upstream(flags, self.job.input)  # type: ignore[arg-type]
                rows = self._call(row, log)
            except RowError as error:
                found.append(Outcome(position, {} if isinstance(row, RowError) else dict(row), str(error)))
            else:
                found += [Outcome(position, cells) for cells in rows]
                self._dropped += not rows
        return found

    def _call(self, row: Row, log: CallLog | None) -> list[Row]:
        key = digest(self._function.version, repr(row))
        stored = log.find(key) if log else None
        result = stored or self._function(dict(row), _encoded)
        if log:
            log.add(key, result)
        rows = values.decode(result)
        self._reused += len(rows) if stored else 0
        return rows


def _encoded(returned: Any) -> bytes:
    rows = [] if returned is None else [returned] if isinstance(returned, Mapping) else returned
    rows = list(rows) if isinstance(rows, list | tuple | Iterator) else [rows]
    if wrong := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
        raise RowError("python_error", f"it returned a {wrong[0]}. Return a dict, a list of dicts or None.")
    return values.encode(list(map(dict, rows)))


def _types_of(rows: list[Row]) -> dict[str, pa.DataType]:
    kinds = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            kinds[name] = pa.array([row.get(name) for row in rows]).type
        except (pa.ArrowException, OverflowError) as error:
            raise _mixed(name, describe(error)) from None
    return kinds


def _common(name: str, kinds: list[pa.DataType]) -> pa.DataType:
    try:
        return common_type(kinds)
    except pa.ArrowException:
        raise _mixed(name, " and ".join(map(str, kinds))) from None


def _mixed(name: str, detail: str) -> JobError:
    return JobError(f"python: its values for {name!r} fit no one type ({detail}). Return one type for each key.")


def _storable(kind: pa.DataType) -> pa.DataType:
    """Later steps take a column of nulls alone for text."""
    return pa.string() if pa.types.is_null(kind) else kind


def _read_back(spool: IO[bytes], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    with spool:
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            yield batch_of(pickle.load(spool), schema)


def batch_of(outcomes: list[Outcome], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for field in list(schema)[:-2]:
        cells = [
            _if_it_fits(own.cells.get(field.name), field.type) if own.error else own.cells.get(field.name)
            for own in outcomes
        ]
        try:
            columns.append(pa.array(cells, field.type))
        except (pa.ArrowException, OverflowError) as error:
            raise _mixed(field.name, describe(error)) from None
    return pa.record_batch(
        [*columns, [own.position for own in outcomes], [own.error for own in outcomes]], schema=schema
    )


def _if_it_fits(value: Any, kind: pa.DataType) -> Any:
    """A row that failed keeps those of its input's values that the table has a column for."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return value if pa.array([value], kind).to_pylist() == [value] else None
    return None
