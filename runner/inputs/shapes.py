"""The Arrow types that hold a set of JSON-like values without loss.

Values that share no type, such as numbers among strings, are stored as text, with the others as JSON.
"""

import json
from datetime import date
from typing import Any

import pyarrow as pa

# None (only nulls so far), the name of a scalar, [the shape of a list's items], or {field: shape}.
Shape = Any
_SCALARS = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "wide int": pa.int64(),
    "float": pa.float64(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
}
_PROMOTIONS = {frozenset(["int", "wide int"]): "wide int", frozenset(["int", "float"]): "float"}
# An object with more distinct keys is a map in disguise; as a struct it would cost a column for each.
_MAX_FIELDS = 256
# Of a column or field. Arrow copies a name many times over.
LONGEST_NAME = 1 << 16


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
        if max(map(len, value), default=0) > LONGEST_NAME:
            return "text"
        fields = widen_fields(shape or {}, value)
        return fields if len(fields) <= _MAX_FIELDS else "text"
    if isinstance(value, str | list | dict) or isinstance(shape, list | dict):
        return "text"
    own = type(value).__name__
    if own == "int" and abs(value) > 2**53:  # a float64 would round it
        own = "wide int" if -(2**63) <= value < 2**63 else "text"
    return own if shape in (None, own) else _PROMOTIONS.get(frozenset([shape, own]), "text")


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
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict):
        # Parquet has no struct without fields.
        return pa.struct({name: arrow_type(inner) for name, inner in shape.items()}) if shape else pa.string()
    return _SCALARS.get(shape, pa.string())


def fit(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return str(value) if isinstance(value, date) else json.dumps(value, ensure_ascii=False)
    if pa.types.is_list(kind):
        return [fit(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: fit(value.get(field.name), field.type) for field in kind}
    return value
