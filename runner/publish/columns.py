"""The types that an output's columns have in Delta and Iceberg. No value changes on the way."""

import pyarrow as pa

from rowmill.runner.publish.target import KEY, Target
from rowmill.schemas.errors import JobError, describe

_DECIMAL_DIGITS = 38
_FIX = "Leave it out of input.keep_columns, or change it in a last SQL step."
_NEAREST = {
    pa.bool_(): [],
    pa.int32(): [pa.int8(), pa.int16(), pa.uint8(), pa.uint16()],
    pa.int64(): [pa.uint32()],
    pa.decimal128(20, 0): [pa.uint64()],
    pa.float32(): [pa.float16()],
    pa.float64(): [],
    pa.string(): [pa.large_string(), pa.string_view()],
    pa.binary(): [pa.large_binary(), pa.binary_view()],
    pa.date32(): [pa.date64()],
}
_TABLE_TYPES = {kind: nearest for nearest, others in _NEAREST.items() for kind in (nearest, *others)}
_WIDENINGS = [(pa.int32(), pa.int64()), (pa.float32(), pa.float64())]


def table_schema(schema: pa.Schema, target: Target, stored: pa.Schema | None = None) -> pa.Schema:
    """`schema` in the types of the target's format. Raises JobError for a column that the format cannot hold.

    Where only nulls have been seen, the type is the one in `stored`, or else text.
    """
    return pa.schema(_table_type(pa.struct(schema), None if stored is None else pa.struct(stored), "", target))


def _table_type(kind: pa.DataType, stored: pa.DataType | None, path: str, target: Target) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _table_type(kind.storage_type, stored, path, target)
    if pa.types.is_dictionary(kind):
        return _table_type(kind.value_type, stored, path, target)
    if pa.types.is_null(kind):
        return pa.string() if stored is None else stored
    if pa.types.is_struct(kind):
        prefix, known = path and f"{path}.", _field_types(stored)
        _check_names([prefix + field.name for field in kind], target)
        return pa.struct(
            (field.name, _table_type(field.type, known.get(field.name), prefix + field.name, target)) for field in kind
        )
    if pa.types.is_map(kind):
        key, item = (getattr(stored, name, None) for name in ("key_type", "item_type"))
        return pa.map_(_table_type(kind.key_type, key, path, target), _table_type(kind.item_type, item, path, target))
    if hasattr(kind, "value_field"):
        return pa.list_(_table_type(kind.value_type, getattr(stored, "value_type", None), path, target))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_time(kind) and target.has_times_of_day:
        return pa.time64("us")
    if pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _DECIMAL_DIGITS:
        return pa.decimal128(kind.precision, kind.scale)
    if pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    if kind in _TABLE_TYPES:
        return _TABLE_TYPES[kind]
    raise JobError(f"{KEY}: the column {path!r} holds {kind}, for which {target.title} has no type. {_FIX}")


def _field_types(kind: pa.DataType | None) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in kind} if kind is not None and pa.types.is_struct(kind) else {}


def _check_names(names: list[str], target: Target) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if name.lower() in seen:
            raise JobError(
                f"{KEY}: the columns {seen[name.lower()]!r} and {name!r} have one name to readers of {target.title}, "
                "which ignore case. Leave one out of input.keep_columns, or rename it."
            )
        seen[name.lower()] = name


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` with exactly these columns, of which a missing one is null. Raises JobError if a value would change."""
    columns, present = [], set(table.column_names)
    for field in schema:
        try:
            column = table[field.name].cast(field.type) if field.name in present else pa.nulls(len(table), field.type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise JobError(
                f"{KEY}: the column {field.name!r} cannot be stored as {field.type}: {describe(error)}. {_FIX}"
            ) from None
        columns.append(column)
    return pa.table(columns, schema=schema)


def loses_values(values: pa.ChunkedArray, kind: pa.DataType | None) -> bool:
    """Whether a stored column has values that it has no place for once its type is `kind`. None drops the column."""
    old = values.type
    if old == kind or (old, kind) in _WIDENINGS or values.null_count == len(values):
        return False
    if kind is not None and pa.types.is_struct(old) and pa.types.is_struct(kind):
        children = zip(old, values.flatten(), strict=True)
        return any(loses_values(child, _field_types(kind).get(field.name)) for field, child in children)
    if kind is not None and pa.types.is_list(old) and pa.types.is_list(kind):
        return loses_values(
            pa.chunked_array([chunk.flatten() for chunk in values.chunks], old.value_type), kind.value_type
        )
    return True
