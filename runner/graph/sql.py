"""A step that is a DuckDB query."""

from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill.runner.graph.sources import RowSource
from rowmill.runner.graph.tables import Made, TableStep
from rowmill.runner.inputs.sql import connect, sql_errors, tables_read
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, RowmillError
from rowmill.schemas.inputs import Input
from rowmill.schemas.steps import INPUT, TableJob

_BATCH_ROWS = 2048


class SqlStep(TableStep):
    level = "row"

    def __init__(self, job: TableJob, tables: dict[str, Input]) -> None:
        """`tables` are all that it may read."""
        super().__init__(job)
        self._query = job.sql or ""
        self.tables = {name: tables[name] for name in tables_read("sql", self._query, tables)}

    @cached_property
    def sources(self) -> dict[str, RowSource]:
        return {name: RowSource(self.job, settings) for name, settings in self.tables.items()}

    def input_schema(self) -> pa.Schema:
        """Of the job's own input, which exists before any step has run."""
        return RowSource(self.job, self.tables[INPUT]).scan.schema

    def definition(self) -> str:
        return digest(self._query)

    def versions(self) -> dict[str, str]:
        return {"duckdb": version("duckdb")}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        if any(schemas[name] is None for name in self.tables):
            return None
        with connect() as connection, sql_errors("sql"):
            for name in self.tables:
                _create(connection, name, pa.Table.from_batches([], schemas[name]))
            schema = connection.sql(self._query).limit(0).to_arrow_table().schema
            names = [name.casefold() for name in connection.sql(self._query).columns]
        if doubled := [name for name in names if names.count(name) > 1]:
            raise JobError(f"sql: two of its columns are called {doubled[0]!r}. Rename one with `as`, or `exclude` it.")
        return schema

    def make(self, scratch: Path) -> Made:
        """Tables are copied in first: the order of a join's rows would otherwise follow the size of the parts."""
        connection = connect(str(scratch))
        for name, source in self.sources.items():
            failures: list[RowmillError] = []
            try:
                with sql_errors("sql"):
                    rows = pa.RecordBatchReader.from_batches(source.scan.schema, _batches_of(source, failures))
                    _create(connection, name, rows)
            finally:
                if failures:
                    raise failures[0] from None
        with sql_errors("sql"):
            reader = connection.sql(self._query).to_arrow_reader(_BATCH_ROWS)

        def batches() -> Iterator[pa.RecordBatch]:
            with connection, sql_errors("sql"):
                yield from reader

        return Made(reader.schema, batches())


def _create(connection: Any, name: str, rows: Any) -> None:
    """`name` is a step's, and so a plain word."""
    connection.register("_rows", rows)
    connection.execute(f'create table "{name}" as from _rows')
    connection.unregister("_rows")


def _batches_of(source: RowSource, failures: list[RowmillError]) -> Iterator[pa.RecordBatch]:
    """DuckDB would turn an error into one of its own, so it is left in `failures`."""
    schema = source.scan.schema
    try:
        for batch in source.batches(schema.names):
            if unread := [row for row in batch.values(()) if isinstance(row, RowError)]:
                raise JobError(f"input.uri: SQL cannot pass a bad line on: {unread[0].args[1]}")
            yield from pa.table(batch.arrays(schema), schema=schema).to_batches()
    except RowmillError as error:
        failures.append(error)
