"""A step that is the user's function, from a row to a dict, a list of dicts or None."""

import pickle
import platform
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.runner.execute.spool import Spool
from rowmill.runner.graph.calls import CallLog, decode_rows, encode_rows
from rowmill.runner.graph.table_stage import Made, RowSource, TableStage
from rowmill.runner.graph.values import MISFIT, InputCells, PassedOn, Row, TypeFinder, cells_by_name, to_array, value_of
from rowmill.runner.inputs.columns import kept_columns
from rowmill.runner.inputs.identity import check_upstream
from rowmill.runner.inputs.readers.arrow import take_rows
from rowmill.runner.inputs.readers.base import Batch, TypedRow, Values
from rowmill.runner.inputs.selection import positions_of
from rowmill.runner.notices import counted
from rowmill.runner.user_code import UserFunction
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.steps import INPUT, TableJob

# Columns beyond those of the widest row. Each costs a null in every other row.
_MAX_SPARSE_COLUMNS = 1024


class OutputRow(NamedTuple):
    """A row that the function returned, or one that failed, which has its input's cells."""

    # Where its input row lies: in the batch, and in the whole input.
    offset: int
    position: int
    cells: Row
    error: str | None = None


class PythonStage(TableStage):
    """Calls the function for each row that has no stored result."""

    # Nothing says that the function gives the same result twice.
    level = "none"

    def __init__(self, job: TableJob) -> None:
        super().__init__(job)
        self._function = UserFunction(job, "python", job.python or "")
        self._result_fields = pa.schema(
            {f"{job.output.prefix}row": pa.int64(), f"{job.output.prefix}error": pa.string()}
        )
        self._reused = self._dropped = 0
        # Whether the input's files have types. A JSONL or CSV file has only values.
        self._is_typed = False

    @cached_property
    def sources(self) -> dict[str, RowSource]:
        return {INPUT: RowSource(self.job, self.job.input)}

    def definition(self) -> str:
        return self._function.version

    def versions(self) -> dict[str, str]:
        return {"python": platform.python_version()}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> None:
        """The columns are known only once the function has run."""
        self._function.load()
        if (schema := schemas[INPUT]) is not None and schema.names:
            kept_columns(self.job, schema, pa.schema([]))

    def make(self, scratch: Path) -> Made:
        """All rows are spooled first, since the last one may still widen a column's type."""
        columns, log, spool, spooled = _Columns(), CallLog(self.folder, self.shared_folders), Spool(), []
        try:
            for batch, positions in self.batches():
                rows = self.call(batch, positions, log)
                columns.add([row.cells for row in rows if not row.error])
                pickled = pa.table({"rows": [pickle.dumps(rows)]})
                spooled.append((spool.put(pickled), spool.put(self.passed_on(batch, rows))))
            if not self.is_limited:
                log.drop_earlier()
        finally:
            log.save()
        schema = self._schema(columns)
        batches = (to_batch(pickle.loads(rows()["rows"][0].as_py()), inputs(), schema) for rows, inputs in spooled)
        return Made(schema, batches, self._reused, counted({("dropped_rows", ""): self._dropped}))

    def batches(self) -> Iterator[tuple[Batch, list[int]]]:
        """The input's batches, each with the positions of its rows."""
        first = 0
        for batch in self.sources[INPUT].logged_batches([*self._input_schema.names, *self.job.input.error_columns]):
            yield batch, list(positions_of(batch, first))
            first += len(batch)

    def call(self, batch: Batch, positions: list[int], log: CallLog | None) -> list[OutputRow]:
        """The output rows of a batch. Results are looked up in `log`, and added to it."""
        inputs, errors = batch.values(self._input_schema.names), batch.values(self.job.input.error_columns)
        keys = [digest(self._function.version, repr(row)) for row in inputs]
        stored, rows = log.find(keys) if log else {}, []
        self._is_typed |= any(isinstance(row, TypedRow) for row in inputs)
        with self._function.running():
            for offset, (position, row, key) in enumerate(zip(positions, inputs, keys, strict=True)):
                try:
                    result, returned = self._call(row, errors[offset], stored.get(key))
                except RowError as error:
                    values = dict.fromkeys(self._input_schema.names) if isinstance(row, RowError) else row
                    cells = {name: PassedOn(name, value) for name, value in values.items()}
                    rows.append(OutputRow(offset, position, cells, str(error)))
                    continue
                if log:
                    log.add(key, result)
                rows += [OutputRow(offset, position, cells) for cells in returned]
                self._reused += len(returned) if key in stored else 0
                self._dropped += not returned
        return rows

    def passed_on(self, batch: Batch, rows: list[OutputRow]) -> pa.Table:
        """The columns of `batch` that `rows` take cells from."""
        names = {cell.column for row in rows for cell in row.cells.values() if isinstance(cell, PassedOn)}
        schema = pa.schema([field for field in self._input_schema if field.name in names])
        return pa.table(batch.arrays(schema), schema=schema)

    def _call(self, row: Values, errors: Values, result: bytes | None) -> tuple[bytes, list[Row]]:
        """The function's result for a row, encoded and decoded. `result` is the stored one. Raises RowError."""
        if isinstance(row, RowError):
            raise row
        check_upstream(errors, self.job.input)  # type: ignore[arg-type]
        cells = InputCells(row)
        result = result or self._function(dict(row), lambda value: encode_rows(list(map(cells.mark, _as_rows(value)))))
        return result, list(map(cells.mark, decode_rows(result, row)))

    @cached_property
    def _input_schema(self) -> pa.Schema:
        """The columns that the function is given."""
        schema = self.sources[INPUT].scan.schema
        return kept_columns(self.job, schema, pa.schema([])) if schema.names else schema

    def _schema(self, columns: "_Columns") -> pa.Schema:
        fields = [columns.field(name, self._input_schema, self._is_typed) for name in columns.types]
        if taken := [field.name for field in fields if field.name in self._result_fields.names]:
            raise JobError(
                f"python: the function returns {taken[0]!r}, a column that the step adds itself. "
                "Rename that key, or set the step's output.prefix."
            )
        # Where no row came out, the input's columns stand in, so that later steps find theirs.
        fields = fields or [field for field in self._input_schema if field.name not in self._result_fields.names]
        return pa.schema([*fields, *self._result_fields])


class _Columns:
    """What is known of the table's columns from the rows so far."""

    def __init__(self) -> None:
        self.types: defaultdict[str, TypeFinder] = defaultdict(TypeFinder)
        # The input columns that each takes cells from. None stands for cells that the function made.
        self._origins: defaultdict[str, set[str | None]] = defaultdict(set)
        self._widest_row = 0

    def add(self, rows: list[Row]) -> None:
        for name, cells in cells_by_name(rows).items():
            self.types[name].add(list(map(value_of, cells)))
            self._origins[name] |= _origins(cells)
        self._widest_row = max([self._widest_row, *map(len, rows)])
        if len(self.types) > self._widest_row + _MAX_SPARSE_COLUMNS:
            raise JobError(
                f"python: the function returns other keys for each row, {len(self.types):,} so far, and each would be "
                "a column. Put them under one key, as in {'counts': counts}, or return a list with a row for each."
            )

    def field(self, name: str, inputs: pa.Schema, is_typed: bool) -> pa.Field:
        """A column that is only passed on keeps the input's type, if it has one or its values fit no other."""
        origin, *others = self._origins[name] or {name}
        passed = inputs.field(origin).with_name(name) if not others and origin in inputs.names else None
        if passed is not None and is_typed:
            return passed
        try:
            kind = self.types[name].arrow_type(inputs.field(name).type if name in inputs.names else None)
        except MISFIT as error:
            if passed is None:
                raise _mixed(name, error) from None
            return passed
        if passed is not None and passed.type == kind:  # Equal types may differ in the metadata of their items.
            return passed
        # Later steps take a column of nulls alone for text.
        return pa.field(name, pa.string() if pa.types.is_null(kind) else kind)


def to_batch(rows: list[OutputRow], inputs: pa.Table, schema: pa.Schema) -> pa.RecordBatch:
    """`inputs` are the columns that `PythonStage.passed_on` gives for these rows."""
    columns = [_column(rows, inputs, field) for field in list(schema)[:-2]]
    return pa.record_batch([*columns, [row.position for row in rows], [row.error for row in rows]], schema=schema)


def _column(rows: list[OutputRow], inputs: pa.Table, field: pa.Field) -> pa.Array:
    cells = [row.cells.get(field.name) for row in rows]
    origin, *others = _origins(cells) or {None}
    if origin is not None and not others and inputs[origin].type == field.type:
        padded = pa.concat_arrays([*inputs[origin].chunks, pa.nulls(1, field.type)])
        offsets = [len(inputs) if cell is None else row.offset for row, cell in zip(rows, cells, strict=True)]
        return take_rows(pa.record_batch({"": padded}), offsets)[0]
    values = (
        _if_it_fits(value_of(cell), field.type) if row.error else value_of(cell)
        for row, cell in zip(rows, cells, strict=True)
    )
    try:
        return to_array(list(values), field.type)
    except MISFIT as error:
        raise _mixed(field.name, error) from None


def _origins(cells: list[Any]) -> set[str | None]:
    return {cell.column if isinstance(cell, PassedOn) else None for cell in cells if cell is not None}


def _if_it_fits(value: Any, kind: pa.DataType) -> Any:
    """A failed row keeps an input's value only where the table's column holds it as it is."""
    with suppress(*MISFIT):
        return value if pa.array([value], kind).to_pylist() == [value] else None
    return None


def _as_rows(returned: Any) -> list[Row]:
    rows = [] if returned is None else [returned] if isinstance(returned, Mapping) else returned
    rows = list(rows) if isinstance(rows, list | tuple | Iterator) else [rows]
    if wrong := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
        raise RowError("python_error", f"it returned a {wrong[0]}. Return a dict, a list of dicts or None.")
    return list(map(dict, rows))


def _mixed(name: str, error: Exception) -> JobError:
    return JobError(
        f"python: the function's values for {name!r} fit no one type ({describe(error)}). Return one type for each key."
    )
