"""Turns the values that a Python step's function returns into Arrow columns, with none changed."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.column_types import common_type

Row = dict[str, Any]
# What Arrow raises for a Python value that does not fit a type.
MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)
# Dicts with more distinct keys become JSON text, as in a JSONL input. As a struct, each key would cost a column.
_MAX_FIELDS = 256


@dataclass(eq=False)
class PassedOn:
    """A returned cell that is the input row's, unchanged. The table takes it from the input's Arrow column."""

    column: str
    value: Any


class InputCells:
    """A row as it was before the function got it, which may change it in place."""

    def __init__(self, row: Row) -> None:
        self._texts = {name: repr(cell) for name, cell in row.items()}
        # Python shares equal numbers and texts, so their identity does not tell which column they came from.
        self._columns = {
            id(cell): name for name, cell in row.items() if not isinstance(cell, int | float | str | bytes)
        }

    def mark(self, returned: Row) -> Row:
        """`returned`, with a PassedOn for each cell that is the input's, under its old name or a new one."""
        marked = dict(returned)
        for name, cell in returned.items():
            if cell is None or type(cell) is PassedOn:
                continue
            if self._texts.get(name) == (text := repr(cell)):
                marked[name] = PassedOn(name, cell)
            elif (column := self._columns.get(id(cell))) and self._texts[column] == text:
                marked[name] = PassedOn(column, cell)
        return marked


def value_of(cell: Any) -> Any:
    return cell.value if isinstance(cell, PassedOn) else cell


class TypeFinder:
    """Finds the Arrow type that holds all values added. Arrow's own inference cuts nanoseconds and times of day."""

    def __init__(self) -> None:
        self._scalars: dict[pa.DataType, None] = {}
        self._items: TypeFinder | None = None
        self._fields: defaultdict[str, TypeFinder] | None = None
        self._error: Exception | None = None
        self._has_nan = False

    def add(self, values: list[Any]) -> None:
        groups = defaultdict(list)
        for value in values:
            groups[type(value), getattr(value, "tzinfo", None) is None].append(value)
        for (kind, _), group in groups.items():
            if issubclass(kind, dict):
                self._add_dicts(group)
            elif issubclass(kind, list | tuple):
                self._items = self._items or TypeFinder()
                self._items.add([item for items in group for item in items])
            elif all(map(_is_nan, group)):
                self._has_nan = True
            else:
                try:
                    self._scalars[scalar_type(group)] = None
                except MISFIT as error:
                    self._error = error

    def _add_dicts(self, dicts: list[Row]) -> None:
        self._fields = self._fields or defaultdict(TypeFinder)
        for name, values in cells_by_name(dicts if len(self._fields) <= _MAX_FIELDS else []).items():
            self._fields[name].add(values)

    def arrow_type(self, hint: pa.DataType | None = None) -> pa.DataType:
        """`hint` is the input's type for the same name, which tells a map from a list of pairs. Raises a MISFIT."""
        if self._error:
            raise self._error
        kinds = list(self._scalars)
        if pa.uint64() in kinds:
            kinds = [kind for kind in kinds if kind != pa.int64()]
        if zones := [kind.tz for kind in kinds if getattr(kind, "tz", None)]:
            kinds = [pa.timestamp(kind.unit, zones[0]) if getattr(kind, "tz", None) else kind for kind in kinds]
        if self._items:
            is_map = hint is not None and pa.types.is_map(hint) and self._items._items
            kinds.append(hint if is_map else pa.list_(self._items.arrow_type()))
        if self._fields is not None:
            fields = self._fields if len(self._fields) <= _MAX_FIELDS else {}
            # Parquet has no struct without fields.
            kinds.append(pa.struct({name: fields[name].arrow_type() for name in fields}) if fields else pa.string())
        # As in pandas, NaN is a float among numbers, and a missing value among anything else.
        if self._has_nan and all(pa.types.is_integer(kind) or pa.types.is_null(kind) for kind in kinds):
            kinds.append(pa.float64())
        return common_type(kinds or [pa.null()])


def cells_by_name(rows: list[Row]) -> dict[str, list[Any]]:
    """The cells under each key, in time that grows with the cells alone, however many keys there are."""
    columns = defaultdict(list)
    for row in rows:
        for name, cell in row.items():
            columns[name].append(cell)
    return columns


def scalar_type(values: list[Any]) -> pa.DataType:
    """The Arrow type for values of one Python type."""
    if isinstance(values[0], datetime | timedelta):
        is_fine = any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in values)
        unit = "ns" if is_fine else "us"
        return (
            pa.duration(unit) if isinstance(values[0], timedelta) else pa.timestamp(unit, pa.scalar(values[0]).type.tz)
        )
    return pa.uint64() if type(values[0]) is int and max(values) >= 2**63 else pa.array(values).type


def to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Raises a MISFIT."""
    return pa.array([_fitted(value, kind) for value in values], kind)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if _is_nan(value) and not pa.types.is_floating(kind):
        return None
    if isinstance(value, dict):
        if pa.types.is_struct(kind):
            return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
        return json.dumps(value, ensure_ascii=False, default=str) if pa.types.is_string(kind) else value
    if isinstance(value, list | tuple) and pa.types.is_map(kind):
        return list(map(tuple, value))
    if isinstance(value, list | tuple) and pa.types.is_list(kind):
        is_numeric = pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        return value if is_numeric else [_fitted(item, kind.value_type) for item in value]
    return value
