"""Finds the Arrow type that holds all of a column's values without loss, from JSON-like values or from Arrow types.

Values that share no type, such as numbers among strings, are stored as text, with the non-strings as JSON.
"""

import json
from datetime import date
from itertools import combinations
from typing import Any

import pyarrow as pa

# An inferred type: None (only nulls so far), the name of a scalar, [the shape of a list's items], or {field: shape}.
Shape = Any
_SCALARS = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "wide int": pa.int64(),
    "float": pa.float64(),
    "int or float": pa.float64(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
}
_PROMOTIONS = {frozenset(["int", "wide int"]): "wide int"} | {
    frozenset(pair): "int or float" for pair in combinations(["int", "float", "int or float"], 2)
}
# The items of lists that had both integers and floats. The mark is part of the type, so it passes from step to step.
_NUMBERS = pa.field("item", pa.float64(), metadata={b"rowmill.integers": b"true"})
_MAX_EXACT_INTEGER = 2**53
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# An object with more distinct keys is a map in disguise; as a struct it would cost a column for each.
_MAX_FIELDS = 256
# The limit for the name of a column or field, since Arrow copies a name many times over.
MAX_NAME_LENGTH = 1 << 16


def widen(shape: Shape, value: Any) -> Shape:
    """The shape that also holds `value`. The order of the values does not change the types."""
    if value is None or shape == "text":
        return shape
    if isinstance(value, list) and (shape is None or isinstance(shape, list)):
        items = shape[0] if shape else None
        for item in value:
            items = widen(items, item)
        return [items]
    if isinstance(value, dict) and (shape is None or isinstance(shape, dict)):
        if max(map(len, value), default=0) > MAX_NAME_LENGTH:
            return "text"
        fields = widen_fields(shape or {}, value)
        return fields if len(fields) <= _MAX_FIELDS else "text"
    if isinstance(value, str | list | dict) or isinstance(shape, list | dict):
        return "text"
    scalar = type(value).__name__
    if scalar == "int" and abs(value) > _MAX_EXACT_INTEGER:  # a float64 would round it
        scalar = "wide int" if -(2**63) <= value < 2**63 else "text"
    return scalar if shape in (None, scalar) else _PROMOTIONS.get(frozenset([shape, scalar]), "text")


def merge(first: Shape, second: Shape) -> Shape:
    """The shape that holds the values of both."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [merge(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: merge(first.get(name), second.get(name)) for name in first | second}
    scalars = isinstance(first, str) and isinstance(second, str)
    return _PROMOTIONS.get(frozenset([first, second]), "text") if scalars else "text"


def widen_fields(fields: dict[str, Shape], record: dict[str, Any]) -> dict[str, Shape]:
    for name, value in record.items():
        if (shape := fields.get(name)) != "text":
            fields[name] = widen(shape, value)
    return fields


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_NUMBERS if shape == ["int or float"] else arrow_type(shape[0]))
    if isinstance(shape, dict):
        # Parquet has no struct without fields.
        return pa.struct({name: arrow_type(inner) for name, inner in shape.items()}) if shape else pa.string()
    return _SCALARS.get(shape, pa.string())


def fit(value: Any, kind: pa.DataType) -> Any:
    """Convert `value` so that Arrow takes it as `kind`, the type of a shape that holds it."""
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return str(value) if isinstance(value, date) else json.dumps(value, ensure_ascii=False)
    if pa.types.is_list(kind):
        return [fit(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: fit(value.get(field.name), field.type) for field in kind}
    return value


def python_values(array: pa.Array) -> list[Any]:
    """The cells of `array`, with integers again where a list had to store them as floats."""
    cells = array.to_pylist()
    return [_with_integers(cell, array.type) for cell in cells] if _has_numbers(array.type) else cells


def _has_numbers(kind: pa.DataType) -> bool:
    fields = map(kind.field, range(kind.num_fields))
    return any(field.metadata == _NUMBERS.metadata or _has_numbers(field.type) for field in fields)


def _with_integers(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _with_integers(value[field.name], field.type) for field in kind}
    if value is None or not hasattr(kind, "value_field"):
        return value
    if kind.value_field.metadata != _NUMBERS.metadata:
        return [_with_integers(item, kind.value_type) for item in value]
    return [int(x) if x is not None and x % 1 == 0 and abs(x) <= _MAX_EXACT_INTEGER else x for x in value]


def common_type(kinds: list[pa.DataType]) -> pa.DataType:
    """The type for a column that has these types in different files. Raises an Arrow error if there is none."""
    kinds = [kind for kind in kinds if not pa.types.is_null(kind)] or kinds
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    if not all(map(pa.types.is_dictionary, kinds)):
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for plain, large, view in (TEXT_TYPES, _BINARY_TYPES):
        if all(kind in (plain, large, view) for kind in kinds):
            return large if large in kinds else plain
    if needs_text(kinds):
        return pa.string()
    if all(map(pa.types.is_struct, kinds)):
        fields = [field for kind in kinds for field in kind]
        names = dict.fromkeys(field.name for field in fields)
        return pa.struct({name: common_type([field.type for field in fields if field.name == name]) for name in names})
    if all(pa.types.is_list(kind) or pa.types.is_large_list(kind) for kind in kinds):
        item = kinds[0].value_field.with_type(common_type([kind.value_type for kind in kinds])).with_nullable(True)
        return pa.large_list(item) if any(map(pa.types.is_large_list, kinds)) else pa.list_(item)
    return pa.unify_schemas([pa.schema({"column": kind}) for kind in kinds], promote_options="permissive").types[0]


def needs_text(kinds: list[pa.DataType]) -> bool:
    """Whether only text holds these types: a float would round the decimals, and a decimal the floats."""
    return any(map(pa.types.is_decimal, kinds)) and any(map(pa.types.is_floating, kinds))
