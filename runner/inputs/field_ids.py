"""Gives the columns of an Iceberg table's data file the table's present names and types, by their field ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class Column:
    """A column of the table, a field of a struct, a list's element, or a map's key or value."""

    id: int
    field: pa.Field
    children: tuple["Column", ...] = ()
    # Its names in files without ids, from the table's name mapping.
    aliases: tuple[str, ...] = ()
    # Its value in files that are older than it.
    default: pa.Scalar | None = None

    @cached_property
    def version(self) -> str:
        """A digest that changes when the same file would give the column other values."""
        kind = "" if self.children else str(self.field.type)
        inner = [child.version for child in self.children]
        return digest(self.id, self.field.name, kind, inner, self.aliases, str(self.default))


@dataclass(frozen=True)
class Projection:
    """How one data file becomes the table's columns."""

    columns: tuple[Column, ...]
    # By id: the values of the columns that the file is partitioned by, which it need not hold itself.
    partition: Mapping[int, pa.Scalar] = field(default_factory=dict)

    @property
    def version(self) -> list[Any]:
        return [[column.version for column in self.columns], {at: str(value) for at, value in self.partition.items()}]

    def sources(self, stored: pa.Schema, name: str) -> list[pa.Field | None]:
        """For each of the table's columns, the file's field that holds it."""
        if not any(map(_id_of, stored)) and not any(column.aliases for column in self.columns):
            raise JobError(
                f"{name}: the file has no field ids, and its Iceberg table no name mapping, so its columns cannot be "
                "told apart. Set the table's schema.name-mapping.default, or rewrite the file."
            )
        return [_source(column, stored) for column in self.columns]

    def values(self, column: Column, stored: pa.Array | None, kind: pa.DataType | None, rows: int) -> pa.Array:
        """The column's values from the file's array, if it has one. `kind` is its type there, which has the ids."""
        wanted = column.field.type
        if stored is None or kind is None:
            value = self.partition.get(column.id, column.default)
            return pa.repeat(value, rows) if value is not None and value.is_valid else pa.nulls(rows, wanted)
        if not column.children:
            # Nanoseconds in a column of microseconds are cut off, as by other readers.
            return stored.cast(options=pc.CastOptions(wanted, allow_time_truncate=True))
        # Arrow cannot add a mask to the offsets of a slice.
        stored, mask = pa.concat_arrays([stored]) if stored.offset else stored, stored.is_null()
        if pa.types.is_struct(wanted):
            sources = ((child, _source(child, kind)) for child in column.children)
            arrays = [
                self.values(child, stored.field(old.name) if old else None, old.type if old else None, rows)
                for child, old in sources
            ]
            return pa.StructArray.from_arrays(arrays, fields=list(wanted), mask=mask)
        if pa.types.is_map(wanted):
            keys = self.values(column.children[0], stored.keys, kind.key_type, len(stored.keys))
            items = self.values(column.children[1], stored.items, kind.item_type, len(stored.items))
            return pa.MapArray.from_arrays(stored.offsets, keys, items, wanted, mask=mask)
        stored = stored.cast(pa.list_(stored.type.value_field))
        elements = self.values(column.children[0], stored.values, kind.value_type, len(stored.values))
        return pa.ListArray.from_arrays(stored.offsets, elements, wanted, mask=mask)


def _source(column: Column, stored: Iterable[pa.Field]) -> pa.Field | None:
    """A name never decides where there is an id: a dropped column's name may have gone to a new one."""
    matches = (old for old in stored if (_id_of(old) == column.id if _id_of(old) else old.name in column.aliases))
    return next(matches, None)


def _id_of(stored: pa.Field) -> int:
    """0 for a field without an id."""
    return max(0, int((stored.metadata or {}).get(_FIELD_ID, 0)))
