"""DuckDB for a job's `where` and `sql`: it sees only the tables handed to it, and always gives the same rows."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyarrow as pa

from rowmill.schemas.errors import JobError, RunError, describe, suggest

# The order in which a large result spills decides the order of its rows, so this never follows the machine.
_MEMORY = "1GB"
_DECIMAL_DIGITS = 38
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Sums of floats differ on more.
    "threads": 1,
    "memory_limit": _MEMORY,
}
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
# Beside those that DuckDB calls volatile.
_UNREPEATABLE = re.compile(r"now|today|ago|(get_)?current_\w+|transaction_timestamp|txid_current|pg_\w+|getenv")
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree", "repeat", "repeat_row")


def connect(scratch: str | None = None) -> Any:
    """With a `scratch` folder, tables and large results lie on disk."""
    import duckdb

    database = f"{scratch}/tables.duckdb" if scratch else ":memory:"
    connection = duckdb.connect(database, config=_SETTINGS)
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false; set lock_configuration = true")
    return connection


def readable(table: pa.Table) -> pa.Table:
    """With the numbers that DuckDB has no type for in the nearest one that it has."""
    return table.cast(pa.schema([field.with_type(_readable_type(field.type)) for field in table.schema]))


def _readable_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_decimal256(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= _DECIMAL_DIGITS else pa.float64()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_field, kind.item_field.with_type(_readable_type(kind.item_type)))
    is_list = hasattr(kind, "value_field") and (item := _readable_type(kind.value_type)) != kind.value_type
    return pa.large_list(item) if is_list else kind


@contextmanager
def sql_errors(key: str) -> Iterator[None]:
    import duckdb

    try:
        yield
    except (duckdb.InterruptException, RuntimeError) as error:
        if "interrupt" not in str(error).lower():
            raise
        raise KeyboardInterrupt from None
    except duckdb.IOException as error:
        raise RunError(f"{key}: {describe(error)}. Make room in the temporary folder, or set TMPDIR.") from None
    except (duckdb.Error, OSError) as error:  # Arrow passes those of a running query on as OSError.
        reason, fix = describe(type(error)(str(error).partition("\n\nLINE")[0])), "Mend the SQL."
        if "Out of Memory" in reason:
            fix = f"It has {_MEMORY}, and cannot spill this. Select fewer columns, or make smaller groups."
        elif "VARCHAR" in reason:
            fix = "Text needs a cast, as in score::double; in a CSV file every cell is text."
        raise JobError(f"{key}: {reason}. {fix}") from None


def tables_read(key: str, query: str, known: Collection[str]) -> list[str]:
    """Those of `known` that it names. Refuses all but one query whose result follows from those tables."""
    with connect() as connection:
        parsed = connection.execute("select json_serialize_sql(?)", [query]).fetchone()[0]
    try:
        nodes: list[dict[str, Any]] = []
        tree = json.loads(parsed, object_hook=lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
    except RecursionError:
        raise JobError(f"{key}: it is nested too deeply. Simplify it.") from None
    if tree["error"] and tree["error_type"] == "parser":
        raise JobError(f"{key}: {describe(ValueError(tree['error_message']))}. Mend the SQL.")
    if tree["error"] or len(tree["statements"]) != 1:
        raise JobError(f"{key}: only one SELECT is allowed, and a PIVOT needs its IN list. Remove the rest.")
    by_folded = {name.casefold(): name for name in known}
    own = {each["key"].casefold() for node in nodes for each in node.get("cte_map", {}).get("map", ())}
    for node in nodes:
        _check(key, node)
    named = [node for node in nodes if node.get("type") == "BASE_TABLE"]
    for name in (node["table_name"] for node in named):
        if name.casefold() not in own | by_folded.keys():
            raise JobError(f"{key}: it reads no file, and has no table {name!r:.200}. {suggest(name, known)}")
    return [name for folded, name in by_folded.items() if any(n["table_name"].casefold() == folded for n in named)]


def _check(key: str, node: dict[str, Any]) -> None:
    name = node.get("function_name", "").casefold()
    if len(path := node.get("column_names", ())) == 1 and path[0].casefold() in _CLOCK_WORDS:
        name = "now"
    is_age_today = name == "age" and len(node.get("arguments", node.get("children", ()))) == 1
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
    with connect() as connection:
        found = connection.execute("select function_name from duckdb_functions() where stability = 'VOLATILE'")
        return frozenset(name for (name,) in found.fetchall()) - {"error"}
