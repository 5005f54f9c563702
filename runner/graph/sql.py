"""A step that is a DuckDB query."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill.runner.graph.sql_columns import (
    Lineage,
    converted,
    exact_type,
    nearest_type,
    storable_type,
    with_categories,
)
from rowmill.runner.graph.table_stage import Made, NamedTablesStage, RowSource
from rowmill.runner.inputs.columns import is_text
from rowmill.runner.inputs.identity import upstream_error
from rowmill.runner.inputs.readers.records import is_blank_row
from rowmill.runner.inputs.sql import connect, map_leaves, parse_query, session, sql_errors, table_names
from rowmill.runner.inputs.sql_meaning import OrderCheck, time_zone
from rowmill.runner.notices import Note, Notices, counted
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, RowmillError, describe
from rowmill.schemas.inputs import Input
from rowmill.schemas.steps import TableJob

_BATCH_ROWS = 2048
_MISSING_COLUMN = re.compile(r'[Cc]olumn (?:named )?"([^"]+)"')


class SqlStage(NamedTablesStage):
    """Copies the tables that the query names into DuckDB, and runs the query on them."""

    level = "row"

    def __init__(self, job: TableJob, tables: dict[str, Input]) -> None:
        """`tables` are all that the query may name."""
        super().__init__(job)
        self._query = job.sql or ""
        self._nodes = nodes = parse_query("sql", self._query, tables)
        named = {name.casefold() for name in table_names(nodes)}
        self.tables = {name: settings for name, settings in tables.items() if name.casefold() in named}
        self._lineage, self._order = Lineage(nodes), OrderCheck("sql", nodes)
        # The values of each ordered dictionary column, in their order.
        self._categories: defaultdict[str | None, dict[Any, None]] = defaultdict(dict)

    def definition(self) -> str:
        return digest(self._query)

    def versions(self) -> dict[str, str]:
        return {"duckdb": version("duckdb")}

    def output_schema(self, schemas: dict[str, pa.Schema | None]) -> pa.Schema | None:
        if any(schemas[name] is None for name in self.tables):
            return None
        return self._bind(schemas)[0]

    def make(self, scratch: Path) -> Made:
        """Tables are copied in first, since the order of a join's rows would otherwise follow the size of the parts."""
        schemas = self._completed_schemas()
        schema, origins = self._bind(schemas)
        with sql_errors("sql"):
            connection = connect(str(scratch), self._zone(schemas))
        for name, loaded in self._loaded(schemas).items():
            failures: list[RowmillError] = []
            try:
                with sql_errors("sql"):
                    rows = self._batches_of(self.sources[name], loaded, origins, failures)
                    _create(connection, name, pa.RecordBatchReader.from_batches(loaded, rows))
            finally:
                if failures:
                    raise failures[0] from None

        def batches() -> Iterator[pa.RecordBatch]:
            with sql_errors("sql"), connection:
                for batch in connection.sql(self._query).to_arrow_reader(_BATCH_ROWS):
                    yield pa.record_batch(list(map(self._restored, batch.columns, schema, origins)), schema=schema)

        return Made(schema, batches())

    def failures(self, rows: pa.Table, first: int, upstream_errors: Sequence[str]) -> list[dict[str, Any]]:
        """A query fails no row, but may keep rows that failed earlier."""
        columns = [field.name for field in rows.schema if field.name in upstream_errors and is_text(field.type)]
        errors = (upstream_error(row, columns) for row in rows.select(columns).to_pylist())
        return [{"row": position, "error": str(error)} for position, error in enumerate(errors, first) if error]

    def unmarked_failures(self, schema: pa.Schema, upstream_errors: Sequence[str]) -> Notices:
        if any(name in schema.names or name.casefold() in self._query.casefold() for name in upstream_errors):
            return {}
        counts: Counter[Note] = Counter()
        for source in self.sources.values():
            if columns := [name for name in upstream_errors if name in source.scan.schema.names]:
                rows = (row for batch in source.batches(columns) for row in batch.values(columns))
                counts["unmarked_failures", columns[-1]] += sum(
                    isinstance(row, dict) and any(row.values()) for row in rows
                )
        return counted(counts)

    def _completed_schemas(self) -> dict[str, pa.Schema]:
        """The tables' columns. An empty table gets those that the query misses, in a type that fits any use."""
        schemas = {name: source.scan.schema for name, source in self.sources.items()}
        while empty := [name for name, source in self.sources.items() if source.known_schema is None]:
            try:
                self._bind(schemas)
                break
            except JobError as error:
                missing = _MISSING_COLUMN.findall(str(error))[:1]
                widened = {name: dict.fromkeys(schemas[name].names + missing or ["empty"], pa.null()) for name in empty}
                if not (changed := [name for name in empty if pa.schema(widened[name]) != schemas[name]]):
                    raise
                schemas[changed[0]] = pa.schema(widened[changed[0]])
        return schemas

    def _bind(self, schemas: dict[str, pa.Schema]) -> tuple[pa.Schema, list[str | None]]:
        """The result's columns, and for each the name of the input column that it passes on, if it does."""
        self._order.check_fields(field for name in self.tables for field in schemas[name])
        # The input fields by the name and type that DuckDB sees. DuckDB renames `ID` beside `id` to `ID_1`.
        inputs: defaultdict[tuple[str, pa.DataType], list[tuple[str, pa.Field]]] = defaultdict(list)
        with sql_errors("sql"), session(zone := self._zone(schemas)) as connection:
            for name, loaded in self._loaded(schemas).items():
                _create(connection, name, pa.Table.from_batches([], loaded), "temporary table")
                for seen, field in zip(_schema_of(connection.table(name)), schemas[name], strict=False):
                    inputs[seen.name.casefold(), seen.type].append((seen.name, field))
            relation = connection.sql(self._query)
            result, names = _schema_of(relation), [name.casefold() for name in relation.columns]
        if doubled := [name for name in names if names.count(name) > 1]:
            raise JobError(f"sql: two of its columns are called {doubled[0]!r}. Rename one with `as`, or `exclude` it.")
        fields, origins = [], []
        for column in result:
            candidates = inputs[self._lineage.origin(column.name) or "", column.type]
            if len({field.type for _, field in candidates}) == 1:
                duckdb_name, field = candidates[0]
                fields.append(field if column.name == duckdb_name else field.with_name(column.name))
                origins.append(field.name)
            else:
                fields.append(column.with_type(map_leaves(column.type, partial(storable_type, zone))))
                origins.append(None)
        return pa.schema(fields), origins

    def _zone(self, schemas: dict[str, pa.Schema]) -> str:
        return time_zone(self._nodes, (field for name in self.tables for field in schemas[name]))

    def _loaded(self, schemas: dict[str, pa.Schema]) -> dict[str, pa.Schema]:
        """The types in which DuckDB gets the tables. Only a column whose type can be restored gets an `exact_type`."""
        columns = {(field.name.casefold(), field.type) for schema in schemas.values() for field in schema}
        type_counts = Counter(name for name, _ in columns)

        def loaded(field: pa.Field) -> pa.Field:
            is_carried = type_counts[field.name.casefold()] == 1 and not self._lineage.is_used(field.name)
            return field.with_type(map_leaves(field.type, exact_type if is_carried else nearest_type))

        return {name: pa.schema(map(loaded, schema)) for name, schema in schemas.items()}

    def _batches_of(
        self, source: RowSource, loaded: pa.Schema, passed_on: list[str | None], failures: list[RowmillError]
    ) -> Iterator[pa.RecordBatch]:
        """An error is left in `failures`, since DuckDB would raise one of its own in its place."""
        try:
            for batch in source.batches(loaded.names):
                if unread := [row for row in batch.values(()) if isinstance(row, RowError)]:
                    place = " For SQL, `input` is at the top of the file." if is_blank_row(unread[0]) else ""
                    raise JobError(f"input.uri: SQL cannot pass a bad line on: {unread[0].reason}{place}")
                pairs = zip(batch.arrays(source.scan.schema), loaded, strict=True)
                arrays = [self._load(array, field, field.name in passed_on) for array, field in pairs]
                yield pa.record_batch(arrays, schema=loaded)
        except RowmillError as error:
            failures.append(error)

    def _load(self, array: pa.Array, field: pa.Field, is_passed_on: bool) -> pa.Array:
        """`array` in the type of `field`. A column that the query passes on must lose nothing by that."""
        if getattr(array.type, "ordered", False):
            self._categories[field.name] |= dict.fromkeys(array.dictionary.to_pylist())
            self._order.check(field.name, list(self._categories[field.name]))
        with _conversion_errors(field.name):
            loaded = converted(array, field.type)
            may_lose = is_passed_on and field.type != map_leaves(array.type, exact_type)
            if may_lose and not converted(loaded, array.type).equals(array):
                raise ValueError("DuckDB would drop its last digits")
            if may_lose and pa.types.is_duration(field.type):
                loaded.cast(pa.duration("ns"))  # Refuses over 292 years, which would wrap around on the way out.
        return loaded

    def _restored(self, array: pa.Array, field: pa.Field, origin: str | None) -> pa.Array:
        with _conversion_errors(field.name):
            array = converted(array, field.type)
            return with_categories(array, list(self._categories[origin])) if origin in self._categories else array


@contextmanager
def _conversion_errors(column: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError) as error:
        raise JobError(
            f"sql: cannot store {column!r}: {describe(error)}. Cast it in the query, or leave it out."
        ) from None


def _schema_of(relation: Any) -> pa.Schema:
    return relation.limit(0).to_arrow_table().schema


def _create(connection: Any, name: str, rows: Any, kind: str = "table") -> None:
    """`name` needs no escaping, since a step's name is a plain word."""
    connection.register("_rows", rows)
    connection.execute(f'create {kind} "{name}" as from _rows')
    connection.unregister("_rows")
