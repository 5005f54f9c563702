"""A DuckDB condition on rows, as `input.where` and `export --where` give it."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.sql import connect, readable, sql_errors, tables_read
from rowmill.schemas.errors import JobError

_TABLE = "rowmill_rows"


def check_condition(key: str, source: str) -> None:
    """The refusals that need no column."""
    # The line breaks end a comment. As a WHERE clause it can hold no aggregate or window, which would see a batch.
    tables_read(key, f"select 1 where (\n{source}\n)", ())


class RowFilter:
    def __init__(self, key: str, source: str, schema: pa.Schema) -> None:
        """Refuses one that does not fit these columns."""
        self._key, self._source = key, source
        check_condition(key, source)
        folded = source.casefold()
        named = [field for field in schema if field.name.casefold().replace('"', '""') in folded]
        # The columns that it may read.
        self.schema = schema if "columns" in folded else pa.schema(named)
        for query in (f"select 1 from {_TABLE} where (\n{source}\n)", self._query):
            found = self._run(query, pa.Table.from_batches([], schema))
        if found.num_columns != 1:
            raise JobError(f"{key}: it is not one condition. Join several with `and`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFilter, (self._key, self._source, self.schema)

    def holds(self, columns: list[Any], rows: int) -> np.ndarray:
        """For each row. `columns` are those of `schema`."""
        table = pa.table([*columns, pa.nulls(rows, pa.int8())], names=[*self.schema.names, _TABLE + "_count"])
        found = self._run(self._query, table)
        if found.shape != (rows, 1):
            raise JobError(f"{self._key}: it is not one condition on a row. Write one such as lang = 'en'.")
        return found.column(0).to_numpy()

    @property
    def _query(self) -> str:
        return f"select (\n{self._source}\n) is true from {_TABLE}"

    @cached_property
    def _connection(self) -> Any:
        return connect()

    def _run(self, query: str, table: pa.Table) -> pa.Table:
        with sql_errors(self._key):
            if not table.num_columns:
                table = pa.table({_TABLE + "_count": pa.nulls(0, pa.int8())})
            self._connection.register(_TABLE, readable(table))
            return self._connection.sql(query).to_arrow_table()
