"""What a column's type says and DuckDB does not see: the zone of a timestamp, and the order of categories."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.columns import ORDER
from rowmill.runner.inputs.sql import Node, arguments_of, map_leaves
from rowmill.schemas.errors import JobError

# Functions that return one of the values of their first argument.
PICKING = ("any_value", "arg_max", "arg_min", "first", "last", "max", "max_by", "min", "min_by", "mode", "lag", "lead")
# Functions whose result is, or holds, the value of any argument.
_HOLDING = (
    "array_agg", "first_value", "if", "ifnull", "last_value", "list", "list_distinct", "list_value", "nth_value",
    "nullif", "row", "struct_pack", "unnest",
)  # fmt: skip
# Functions that compare values, with the arguments that they compare.
_ORDERING = {
    **dict.fromkeys(("greatest", "least", "max", "median", "min", "quantile", "quantile_disc"), slice(None)),
    **dict.fromkeys(("array_sort", "list_max", "list_min", "list_reverse_sort", "list_sort"), slice(1)),
    **dict.fromkeys(("arg_max", "arg_min", "argmax", "argmin", "max_by", "min_by"), slice(1, 2)),
}
_ANY_COLUMN = "*"
_SHOWN_CATEGORIES = 12


def time_zone(nodes: list[Node], fields: Iterable[pa.Field]) -> str:
    """The one zone of the columns that a query reads, else UTC. Columns that are only selected count last."""
    references = [node for node in nodes if node.get("type") == "COLUMN_REF"]
    selected = {id(item) for node in nodes for item in node.get("select_list", ()) if not item["alias"]}
    named = {name.casefold() for node in references for name in node["column_names"]}
    used = {name.casefold() for node in references if id(node) not in selected for name in node["column_names"]}
    tables = {(node["alias"] or node["table_name"]).casefold() for node in nodes if node.get("type") == "BASE_TABLE"}
    # These reach columns without naming them: `*`, `t(a, b)`, `to_json(input)`.
    reads_all = any(node.get("type") == "STAR" or node.get("column_name_alias") for node in nodes) or any(
        node["column_names"][-1].casefold() in tables for node in references
    )
    zoned = [(field.name.casefold(), zone) for field in fields for zone in _zones(field.type)]
    zones = {zone for name, zone in zoned if name in used} or {
        zone for name, zone in zoned if reads_all or name in named
    }
    return zones.pop() if len(zones) == 1 else "UTC"


def _zones(kind: pa.DataType) -> list[str]:
    leaves: list[pa.DataType] = []
    map_leaves(kind, lambda leaf: leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return [leaf.tz for leaf in leaves if getattr(leaf, "tz", None)]


class OrderCheck:
    """Refuses a query that sorts or compares ordered categories, which DuckDB would do by their values.

    DuckDB's ENUM is no remedy, since it too turns into text beside a literal, as in `level >= 'mid'`.
    """

    def __init__(self, key: str, nodes: list[Node]) -> None:
        """`key` is the setting that holds the query. Columns are told apart by name, through any aliases."""
        self._key = key
        self._ordered = _sources(operand for node in nodes for operand in _ordered_operands(node))
        aliases = [alias for node in nodes for alias in _aliases(node)]
        while more := _sources(value for name, value in aliases if name.casefold() in self._ordered) - self._ordered:
            self._ordered |= more

    def check_fields(self, fields: Iterable[pa.Field]) -> None:
        """Raises JobError if the query relies on the order that a field's metadata gives its values."""
        for field in fields:
            if order := (field.metadata or {}).get(ORDER):
                self._refuse_if_used(field.name, json.loads(order), are_text=False)

    def check(self, column: str, categories: list[Any]) -> None:
        """Raises JobError if the query relies on the order of the column, and that is not the order of its values."""
        if (categories := [value for value in categories if value is not None]) != sorted(categories):
            self._refuse_if_used(column, categories, are_text=isinstance(categories[0], str))

    def _refuse_if_used(self, column: str, categories: list[Any], are_text: bool) -> None:
        if not self._ordered & {column.casefold(), _ANY_COLUMN}:
            return
        are_numbers = isinstance(categories[0], int | float)
        shown = [str(value) if are_numbers else "'{}'".format(str(value).replace("'", "''")) for value in categories]
        listed = ", ".join(shown[:_SHOWN_CATEGORIES] + ["..."] * (len(shown) > _SHOWN_CATEGORIES))
        name = column if column.isidentifier() else f'"{column}"'
        values = f"[{listed}]" if are_text or are_numbers else f"cast_to_type([{listed}], [{name}])"
        rank = f"list_position({values}, {name})"
        how, plain_type = ("numerical", "double") if are_numbers else ("alphabetical", "varchar")
        unnamed = "" if column.casefold() in self._ordered else " Or name the columns that are sorted or compared."
        raise JobError(
            f"{self._key}: {column!r} has ordered categories, which SQL would sort and compare {how}ly. "
            f"Use their rank from 1, as in {rank} >= 2, order by {rank}, or arg_max({name}, {rank}). "
            f"For {how} order, write {name}::{plain_type}.{unnamed}"
        )


def _ordered_operands(node: Node) -> list[Node]:
    """The expressions whose values this node sorts, or compares by order."""
    kind = str(node.get("type"))
    if kind.startswith(("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN")):
        return [node["left"], node["right"]]
    if kind.endswith("_BETWEEN"):
        return [node["input"], node["lower"], node["upper"]]
    if "null_order" in node:
        return [] if node["expression"]["type"] == "STAR" else [node["expression"]]
    if "modifiers" in node:  # `order by all` and `order by 2` stand for selected columns.
        keys = [order["expression"] for modifier in node["modifiers"] for order in modifier.get("orders", ())]
        return [item for key in keys for items in _select_lists(node) for item in _items_at(key, items)]
    return arguments_of(node)[_ORDERING.get(node.get("function_name", ""), slice(0))]


def _items_at(key: Node, items: list[Node]) -> list[Node]:
    if key["type"] != "VALUE_CONSTANT":
        return items if key["type"] == "STAR" else []
    text = key["literal"]["text"]
    before = items[: int(text)] if text.isdecimal() else []
    return before if any(item["type"] == "STAR" for item in before) else before[-1:]


def _select_lists(query: Node) -> list[list[Node]]:
    """The select list of a query, or those of the queries that it unites."""
    if "select_list" in query:
        return [query["select_list"]]
    parts = query.get("children") or [query[side] for side in ("left", "right") if query.get(side)]
    return [items for part in parts for items in _select_lists(part)]


def _aliases(node: Node) -> list[tuple[str, Node]]:
    """The names that this node gives, each with an expression that it may stand for."""
    pairs = [(node["alias"], node)] if node.get("alias") and "class" in node else []
    pairs += [(entry["key"], entry["value"]) for entry in node.get("replace_list", ())]
    for entry in node.get("rename_list", ()):
        pairs.append((entry["value"], {"type": "COLUMN_REF", "column_names": [entry["key"]["column"]]}))
    # `t(a, b)` names columns by position, so each may be any, unless `t` is a table function or a list of VALUES.
    source = node.get("subquery", {}).get("node", {}).get("from_table", {})
    if source.get("type") != "EXPRESSION_LIST":
        names = node.get("column_name_alias") or node.get("aliases") or ()
        pairs += [(name, node.get("function", {"type": "STAR"})) for name in names]
    if node.get("setop_type"):  # A union's columns have the names of its first query.
        for first, *others in zip(*_select_lists(node), strict=False):
            pairs += [(first["alias"] or first.get("column_names", [""])[-1], other) for other in others]
    return pairs


def _sources(expressions: Iterable[Node]) -> set[str]:
    """The columns, in lower case, whose values these expressions may give unchanged."""
    return {name for expression in expressions for name in _source_columns(expression)}


def _source_columns(node: Node) -> set[str]:
    match node["type"], node.get("function_name"):
        case "COLUMN_REF", _:
            return {node["column_names"][-1].casefold()}
        case "STAR" | "POSITIONAL_REFERENCE", _:
            return {_ANY_COLUMN}
        case "CASE_EXPR", _:
            return _sources([node["else_expr"], *(check["then_expr"] for check in node["case_checks"])])
        case "SUBQUERY", _ if node["subquery_type"] == "SCALAR":
            return _sources(items[0] for items in _select_lists(node["subquery"]["node"]))
        case kind, name if kind == "OPERATOR_COALESCE" or name in _HOLDING:
            return _sources(arguments_of(node))
        case _, name if name in PICKING:
            return _sources(arguments_of(node)[:1])
    return set()
