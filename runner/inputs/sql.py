"""DuckDB for a job's `where` and `sql`, set up to see only the job's tables and always to give the same rows."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import pyarrow as pa

from rowmill.schemas.errors import JobError, RunError, describe, suggest

# Fixed, since the point at which a large result spills to disk decides the order of its rows.
_MEMORY = "1GB"
_DECIMAL_DIGITS = 38
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # With more threads, sums of floats vary from run to run.
    "threads": 1,
    "memory_limit": _MEMORY,
}
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
# Functions whose result varies between runs, though DuckDB does not list them as volatile.
_UNREPEATABLE = re.compile(r"now|today|ago|(get_)?current_\w+|transaction_timestamp|txid_current|pg_\w+|getenv")
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree", "repeat", "repeat_row")
# DuckDB raises many kinds of error for a full disk, and Arrow passes some on as OSError, so the text must tell.
_DISK_FAULT = re.compile("IO Error|Could not (write|truncate|fsync) file|No space left|max_temp_directory_size")

# A node of a query's syntax tree, as `json_serialize_sql` gives it.
Node = dict[str, Any]


def connect(scratch: str | None = None, zone: str = "UTC") -> Any:
    """A new connection in Arrow's time `zone`. With a `scratch` folder, its tables and large results are kept there."""
    import duckdb

    database = f"{scratch}/tables.duckdb" if scratch else ":memory:"
    connection = duckdb.connect(database, config=_SETTINGS)
    connection.execute("set global TimeZone = ?", [f"GMT{zone}" if zone.startswith(("+", "-")) else zone])
    connection.execute("set enable_progress_bar = false; set lock_configuration = true")
    return connection


def session(zone: str = "UTC") -> Any:
    """A connection for temporary tables and views, which no other sees. Unlike a new database, it opens at once."""
    return _shared_database(zone).cursor()


@lru_cache(maxsize=4)
def _shared_database(zone: str) -> Any:
    return connect(zone=zone)


def readable(table: pa.Table) -> pa.Table:
    """`table` in types that DuckDB can read."""
    return table.cast(pa.schema([field.with_type(map_leaves(field.type, readable_type)) for field in table.schema]))


def readable_type(kind: pa.DataType) -> pa.DataType:
    """The nearest type that DuckDB has, for one that is not nested."""
    if pa.types.is_dictionary(kind):  # In a list of fixed size, DuckDB would take its indices for its values.
        return readable_type(kind.value_type)
    if pa.types.is_decimal256(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= _DECIMAL_DIGITS else pa.float64()
    return pa.float32() if pa.types.is_float16(kind) else kind


def map_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`kind` with `change` applied to the types inside its structs, maps and lists."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(map_leaves(field.type, change)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(
            *(field.with_type(map_leaves(field.type, change)) for field in (kind.key_field, kind.item_field))
        )
    if hasattr(kind, "value_field"):
        return kind if (item := map_leaves(kind.value_type, change)) == kind.value_type else pa.large_list(item)
    return change(kind)


@contextmanager
def sql_errors(key: str) -> Iterator[None]:
    """Turn DuckDB's errors into ours. `key` is the setting that holds the SQL."""
    import duckdb

    try:
        yield
    except (duckdb.InterruptException, RuntimeError) as error:
        if "interrupt" not in str(error).lower():
            raise
        raise KeyboardInterrupt from None
    except (duckdb.Error, OSError) as error:  # Arrow raises the errors of a running query as OSError.
        _shared_database.cache_clear()  # After some errors, DuckDB refuses all further queries.
        if _DISK_FAULT.search(str(error)):
            raise RunError(f"{key}: {describe(error)}. Make room in the temporary folder, or set TMPDIR.") from None
        reason, fix = describe(type(error)(str(error).partition("\n\nLINE")[0])), "Mend the SQL."
        if "Out of Memory" in reason:
            fix = f"SQL has {_MEMORY}, and cannot move this to disk. Select fewer columns, or make smaller groups."
        elif "VARCHAR" in reason:
            fix = "Text needs a cast, as in score::double; in a CSV file every cell is text."
        raise JobError(f"{key}: {reason}. {fix}") from None


def parse_query(key: str, query: str, tables: Collection[str]) -> list[Node]:
    """All nodes of the syntax tree. Raises JobError unless the query is one SELECT over `tables` alone."""
    try:
        nodes: list[Node] = []
        tree = json.loads(_syntax_tree(query), object_hook=lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
    except RecursionError:
        raise JobError(f"{key}: it is nested too deeply. Simplify it.") from None
    if tree["error"] and tree["error_type"] == "parser":
        raise JobError(f"{key}: {describe(ValueError(tree['error_message']))}. Mend the SQL.")
    if tree["error"] or len(tree["statements"]) != 1:
        raise JobError(f"{key}: only one SELECT is allowed, and a PIVOT needs its IN list. Remove the rest.")
    subqueries = [entry["key"] for node in nodes for entry in node.get("cte_map", {}).get("map", ())]
    known = {name.casefold() for name in (*tables, *subqueries)}
    for node in nodes:
        _check(key, node)
    if unknown := [name for name in table_names(nodes) if name.casefold() not in known]:
        raise JobError(f"{key}: it reads no file, and has no table {unknown[0]!r:.200}. {suggest(unknown[0], tables)}")
    return nodes


def _syntax_tree(query: str) -> str:
    """DuckDB's parse of a query, as JSON."""
    with session() as connection:
        return connection.execute("select json_serialize_sql(?)", [query]).fetchone()[0]


def table_names(nodes: list[Node]) -> list[str]:
    return [node["table_name"] for node in nodes if node.get("type") == "BASE_TABLE"]


def arguments_of(node: Node) -> list[Node]:
    """The operands of a function or an operator."""
    return [argument["expression"] for argument in node.get("arguments", ())] or node.get("children", [])


def _check(key: str, node: Node) -> None:
    """Refuse what would read anything but the tables, or give other rows on another run."""
    name = node.get("function_name", "").casefold()
    if len(path := node.get("column_names", ())) == 1 and path[0].casefold() in _CLOCK_WORDS:
        name = "now"
    is_age_today = name == "age" and len(arguments_of(node)) == 1
    if name and (is_age_today or _UNREPEATABLE.fullmatch(name) or name in _volatile()):
        raise JobError(
            f"{key}: {name}() would give other rows each time. Pass a value in through params, or shuffle by hash(id)."
        )
    if node.get("sample") and node["sample"]["seed"] < 0:
        raise JobError(
            f"{key}: a sample without a seed would give other rows each time. "
            "Write it as USING SAMPLE reservoir(10 ROWS) REPEATABLE (1)."
        )
    if node.get("type") == "SHOW_REF":
        raise JobError(f"{key}: it describes the database, not the rows. Use a SELECT.")
    if node.get("type") == "TABLE_FUNCTION" and (name := node["function"].get("function_name")) not in _TABLE_FUNCTIONS:
        raise JobError(f"{key}: {name}() would read something other than the job's tables. Make that a step's input.")


@cache
def _volatile() -> frozenset[str]:
    with session() as connection:
        names = connection.execute("select function_name from duckdb_functions() where stability = 'VOLATILE'")
        return frozenset(name for (name,) in names.fetchall()) - {"error"}
