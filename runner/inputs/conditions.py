"""A DuckDB condition on rows, as `input.where` and `export --where` give it."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.sql import Node, parse_query, readable, session, sql_errors
from rowmill.runner.inputs.sql_meaning import OrderCheck, time_zone
from rowmill.schemas.errors import JobError

_TABLE = "rowmill_rows"


def check_condition(key: str, source: str) -> list[Node]:
    """The nodes of its syntax tree. Refuses a condition that is malformed or not repeatable, whatever the columns."""
    # The line breaks end a comment. A WHERE clause allows no aggregate or window, which would see one batch.
    return parse_query(key, f"select 1 where (\n{source}\n)", ())


class RowFilter:
    """The condition `source` of the setting `key`. Raises JobError if it does not fit `schema`."""

    def __init__(self, key: str, source: str, schema: pa.Schema) -> None:
        self._key, self._source = key, source
        nodes = check_condition(key, source)
        self._zone, self._order = time_zone(nodes, schema), OrderCheck(key, nodes)
        self._order.check_fields(schema)
        references = {node["column_names"][-1].casefold() for node in nodes if node.get("type") == "COLUMN_REF"}
        self.reads_only_path = references == {"path"} and all(node.get("type") != "STAR" for node in nodes)
        folded = source.casefold()
        named = [field for field in schema if field.name.casefold().replace('"', '""') in folded]
        # The columns that the condition may read.
        self.schema = schema if "columns" in folded else pa.schema(named)
        for query in (f"select 1 from {_TABLE} where (\n{source}\n)", self._query):
            result = self._run(query, pa.Table.from_batches([], schema))
        if result.num_columns != 1:
            raise JobError(f"{key}: it is not one condition. Join several with `and`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFilter, (self._key, self._source, self.schema)

    def holds(self, columns: list[Any], rows: int) -> np.ndarray:
        """A boolean for each row. `columns` are the arrays of `self.schema`."""
        table = pa.table([*columns, pa.nulls(rows, pa.int8())], names=[*self.schema.names, _TABLE + "_count"])
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in column.chunks if getattr(column.type, "ordered", False) else ():
                self._order.check(name, chunk.dictionary.to_pylist())
        result = self._run(self._query, table)
        if result.shape != (rows, 1):
            raise JobError(f"{self._key}: it is not one condition on a row. Write one such as lang = 'en'.")
        return result.column(0).to_numpy()

    @property
    def _query(self) -> str:
        return f"select (\n{self._source}\n) is true from {_TABLE}"

    @cached_property
    def _connection(self) -> Any:
        return session(self._zone)

    def _run(self, query: str, table: pa.Table) -> pa.Table:
        with sql_errors(self._key):
            if not table.num_columns:
                table = pa.table({_TABLE + "_count": pa.nulls(0, pa.int8())})
            self._connection.register(_TABLE, readable(table))
            return self._connection.sql(query).to_arrow_table()
