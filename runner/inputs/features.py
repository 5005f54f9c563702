"""What pandas, `datasets` and rowmill say about a table's columns in its Arrow metadata."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

_CLASS_NAMES = b"rowmill.class_names"
# On a text column whose values had several types.
MIXED = {b"rowmill.mixed": b"true"}


def _entry(schema: pa.Schema, key: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads((schema.metadata or {}).get(key, b"null"))
    return None


def with_class_names(schema: pa.Schema) -> pa.Schema:
    """Moves the names of each `ClassLabel` of `datasets` onto its field, where they stay through steps."""
    match _entry(schema, b"huggingface"):
        case {"info": {"features": dict(features)}}:
            return pa.schema([_named(field, features.get(field.name)) for field in schema], schema.metadata)
    return schema


def _named(field: pa.Field, feature: Any) -> pa.Field:
    match feature:
        case {"_type": "ClassLabel", "names": list(names)} | {"feature": {"_type": "ClassLabel", "names": list(names)}}:
            return field.with_metadata({_CLASS_NAMES: json.dumps(list(map(str, names)))})
    return field


def class_names(field: pa.Field) -> list[str]:
    """By their numbers. Empty for any other column."""
    return json.loads((field.metadata or {}).get(_CLASS_NAMES, b"[]"))


def named_range_index(schema: pa.Schema) -> tuple[str, range] | None:
    """pandas stores an index of evenly spaced numbers as no column, but as these three numbers."""
    match _entry(schema, b"pandas"):
        case {"index_columns": [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]}:
            return (name, range(start, stop, step)) if step and name not in schema.names else None
    return None
