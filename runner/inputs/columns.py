"""Checks the columns that a job names against the input's."""

import json
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.features import class_names
from rowmill.runner.inputs.readers.names import NO_HEADER, look_like_data
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.inputs import CHUNK_COLUMNS
from rowmill.schemas.job import Job


def require_column(key: str, column: str, schema: pa.Schema) -> pa.DataType:
    if column not in schema.names:
        raise JobError(
            f"{key}: the input has no column {column!r}. {suggest(column, schema.names)}{header_hint(schema)}"
        )
    return schema.field(column).type


def split_path(name: str, columns: Collection[str]) -> tuple[str, list[str]]:
    """The column that `a.b.c` begins with, and the fields that follow. A column's own name may have dots."""
    parts = name.split(".")
    length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in columns), len(parts))
    return ".".join(parts[:length]), parts[length:]


def require_path(key: str, name: str, schema: pa.Schema) -> None:
    column, fields = split_path(name, schema.names)
    kind = require_column(key, column, schema)
    for field in fields:
        if is_text(kind) or pa.types.is_null(kind):
            return  # It may hold JSON.
        if not pa.types.is_struct(kind) or field not in kind.names:
            known = kind.names if pa.types.is_struct(kind) else ()
            raise JobError(f"{key}: {column!r} has no field {field!r}. {suggest(field, known)}")
        kind = kind.field(field).type


def follow_path(value: Any, fields: list[str]) -> Any:
    for field in fields:
        value = value.get(field) if isinstance(value := nested(value, "{"), dict) else None
    return value


def header_hint(schema: pa.Schema) -> str:
    return f" {NO_HEADER}" if look_like_data(schema.names) else ""


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return getattr(kind, "storage_type", kind) in (pa.string(), pa.large_string(), pa.string_view())


def nested(value: Any, openers: str = "[") -> Any:
    """A cell that should hold a list, or with other `openers` an object. CSV can only hold it as JSON text."""
    return json_or_text(value) if isinstance(value, str) and value.lstrip().startswith(tuple(openers)) else value


def json_or_text(text: str) -> Any:
    try:
        parsed = json.loads(text)
        json.dumps(parsed, ensure_ascii=False).encode()  # Refuses half of a surrogate pair.
    except (ValueError, RecursionError):
        return text
    return parsed


def kept_columns(job: Job, schema: pa.Schema, results: pa.Schema) -> pa.Schema:
    """The input columns that are copied to the output."""
    names = schema.names if job.input.keep_columns == "all" else list(dict.fromkeys(job.input.keep_columns))
    names += [name for name in CHUNK_COLUMNS if job.input.chunk and name not in names]
    kinds = {name: require_column("input.keep_columns", name, schema) for name in names}
    # The names of a dataset's classes go along, for a later step to grade by.
    kept = pa.schema(
        [schema.field(name) if class_names(schema.field(name)) else (name, kind) for name, kind in kinds.items()]
    )
    # Spark and DuckDB ignore the case of column names.
    taken = {(job.output.prefix + name).casefold() for name in results.names}
    if collisions := [name for name in names if name.casefold() in taken]:
        raise JobError(
            f"output.prefix: the input column {collisions[0]!r} collides with a result column. "
            "Choose another prefix, or leave the column out of input.keep_columns."
        )
    return kept
