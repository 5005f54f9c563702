"""Gives the columns that a query only passes on the name and Arrow type that they had, which DuckDB forgets."""

import uuid
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.inputs.sql import Node, arguments_of, readable_type
from rowmill.runner.inputs.sql_meaning import PICKING

_INTERVAL = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
_DAY_MICROSECONDS = 86_400 * 10**6


class Lineage:
    """What a query's syntax tree says of its columns. Columns are told apart by name, in any letter case."""

    def __init__(self, nodes: list[Node]) -> None:
        select_lists = [node["select_list"] for node in nodes if "select_list" in node]
        self._aliases = list(map(_aliases, reversed(select_lists)))  # The outermost SELECT first.
        plain = (item for items in select_lists for item in items if not item["alias"])
        self._used = set(Counter(map(_column_name, nodes)) - Counter(map(_column_name, plain)))
        self._used |= {name for aliases in self._aliases for pair in aliases.items() for name in pair}
        tables = (node for node in nodes if node.get("type") in ("BASE_TABLE", "SUBQUERY") and "alias" in node)
        rows = {(table["alias"] or table.get("table_name", "")).casefold() for table in tables}
        # These reach columns without naming them: `to_json(input)`, `columns(*)`, `t(a, b)`, `union`.
        self._named = set(map(_column_name, nodes))
        self.unites = any(node.get("setop_type") for node in nodes)
        takes_rows = bool(rows & self._named)
        self._uses_all = (takes_rows or self.unites) or any(
            node.get(key) for node in nodes for key in ("columns", "column_name_alias", "aliases")
        )
        self._reads_all = takes_rows or any(
            node.get("class") in ("STAR", "POSITIONAL_REFERENCE") or node.get("column_name_alias") for node in nodes
        )

    def may_read(self, column: str) -> bool:
        """Whether the query names a column, or reaches columns without naming them, as `*` does."""
        return self._reads_all or column.casefold() in self._named

    def is_used(self, column: str) -> bool:
        """Whether the query may do more with a column than select it under its own name."""
        return self._uses_all or column.casefold() in self._used

    def origin(self, column: str) -> str | None:
        """The input column, in lower case, that a column of the result passes on. None if it is computed."""
        name: str | None = column.casefold()
        for aliases in self._aliases:
            name = name and aliases.get(name, name)
        return name


def _aliases(items: list[Node]) -> dict[str, str | None]:
    """For each name that a SELECT gives: the column that it renames, or None for any other expression."""
    named = [(item["alias"], item) for item in items if item["alias"]]
    named += [(entry["key"], entry["value"]) for item in items for entry in item.get("replace_list", ())]
    renames = (entry for item in items for entry in item.get("rename_list", ()))
    renamed = {entry["value"].casefold(): entry["key"]["column"].casefold() for entry in renames}
    return renamed | {alias.casefold(): _picked_column(expression) for alias, expression in named}


def _column_name(node: Node) -> str | None:
    return node["column_names"][-1].casefold() if node.get("type") == "COLUMN_REF" else None


def _picked_column(node: Node) -> str | None:
    if node.get("function_name") in PICKING and (arguments := arguments_of(node)):
        return _picked_column(arguments[0])
    return _column_name(node)


def exact_type(kind: pa.DataType) -> pa.DataType:
    """A type in which DuckDB can carry every digit, though not compute with it."""
    if pa.types.is_duration(kind):
        return pa.int64()
    return pa.string() if pa.types.is_decimal(kind) and readable_type(kind) == pa.float64() else readable_type(kind)


def nearest_type(kind: pa.DataType) -> pa.DataType:
    """A type that DuckDB can compute with, though it may lose digits."""
    return pa.duration("us") if pa.types.is_duration(kind) else readable_type(kind)


def storable_type(zone: str, kind: pa.DataType) -> pa.DataType:
    """The type in which a computed column is stored. Parquet has no type for DuckDB's intervals."""
    if getattr(kind, "tz", None):  # DuckDB spells a fixed offset in a way that Arrow cannot read.
        return pa.timestamp(kind.unit, zone)
    return pa.duration("us") if pa.types.is_interval(kind) else kind


def converted(array: Any, kind: pa.DataType) -> pa.Array:
    """`array` as `kind`, also where Arrow has no cast. Raises ValueError or an Arrow error."""
    if array.type == kind:
        return array
    if kind == pa.uuid():
        return pa.array([text and uuid.UUID(text).bytes for text in array.to_pylist()], kind)
    if pa.types.is_interval(array.type):
        parts = np.frombuffer(array.buffers()[1] or b"", _INTERVAL, len(array), array.offset * _INTERVAL.itemsize)
        if parts["months"][~(nulls := np.asarray(array.is_null()))].any():
            raise ValueError("an interval of months has no fixed length")
        microseconds = parts["days"].astype(np.int64) * _DAY_MICROSECONDS + parts["nanoseconds"] // 1000
        return pa.array(microseconds, pa.duration("us"), mask=nulls).cast(kind)
    if pa.types.is_dictionary(kind):
        return converted(array, kind.value_type).dictionary_encode().cast(kind)
    if pa.types.is_struct(kind):
        children = [converted(array.field(index), field.type) for index, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if pa.types.is_fixed_size_list(kind):
        array = pa.concat_arrays([array]).cast(pa.list_(array.type.value_type, kind.list_size))  # Without an offset.
        items = converted(array.values, kind.value_type)
        return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=array.is_null())
    if pa.types.is_nested(kind):
        return _converted_lists(array, kind)
    return array.cast(kind, safe=not pa.types.is_duration(array.type))


def _converted_lists(array: Any, kind: pa.DataType) -> pa.Array:
    """A map, or a list of any length, converted to `kind`."""
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(array.type.field(0).type))
    items, sizes = converted(array.flatten(), kind.field(0).type), np.asarray(array.value_lengths().fill_null(0))
    is_large = pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind)
    offsets = np.cumsum([0, *sizes], dtype=np.int64 if is_large else np.int32)
    buffers = [array.is_valid().buffers()[1], pa.py_buffer(offsets), pa.py_buffer(sizes.astype(offsets.dtype))]
    return pa.Array.from_buffers(kind, len(array), buffers[: kind.num_buffers], children=[items])


def with_categories(array: pa.DictionaryArray, categories: list[Any]) -> pa.Array:
    """An ordered dictionary, as of a pandas category, whose values are `categories` in that order."""
    values = pa.array(dict.fromkeys([*categories, *array.dictionary.to_pylist()]), array.type.value_type)
    indices = pc.index_in(array.dictionary, values).cast(array.type.index_type).take(array.indices)
    return pa.DictionaryArray.from_arrays(indices, values, ordered=True)
