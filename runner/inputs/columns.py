"""The input's columns: their names, the checks of those that a job refers to, and cells that hold JSON."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.column_types import MAX_NAME_LENGTH, TEXT_TYPES
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.inputs import CHUNK_COLUMNS
from rowmill.schemas.job import Job

# Field metadata: the names of a column's classes, and the mark of a text column whose values had several types.
CLASS_NAMES, MIXED = b"rowmill.class_names", {b"rowmill.mixed": b"true"}
# Field metadata: the frequency of the pandas Periods that a text column was read from.
PERIOD = b"rowmill.period"
# Field metadata: ordered categories that are not text, as a JSON list. Parquet stores such a column as plain values.
ORDER = b"rowmill.order"
_DATA = re.compile(r"^-?[0-9]+(\.[0-9]+)?$|\s\S{1,40}[.?!]$|.{80}|(\S+ ){5}|.{4}[\u3002\uff1f\uff01\u0964\u061f]$")
_NO_HEADER = "If the first row is data, set input.column_names."


def fold(name: str) -> str:
    """A name without differences of letter case, white space or Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class ColumnNames:
    """Gives names that differ only in letter case or spaces one spelling, unless a file has both as columns.

    A column takes its first spelling in `preferred`, else that of the first file which has it.
    """

    def __init__(self, preferred: Sequence[str], header_hints: Iterable[str] = ()) -> None:
        self._kept = set(preferred)
        self._by_fold = {fold(name): name for name in reversed(preferred)}
        self._renamed: set[str] = set()
        # Folded names that tell a header from a title above it.
        self.hints = frozenset(map(fold, header_hints))

    def settle(self, header: Sequence[str], file: str) -> list[str]:
        """The spelling of each name in a file's header."""
        if max(map(len, header), default=0) > MAX_NAME_LENGTH:
            raise JobError(f"{file}: a column's name has over {MAX_NAME_LENGTH:,} characters. Shorten it. {_NO_HEADER}")
        if doubled := [name for name, count in Counter(header).items() if count > 1]:
            raise JobError(f"{file}: two columns are named {doubled[0]!r}. Rename one. {_NO_HEADER}")
        spellings = Counter(map(fold, header))
        return [self._settle(name, spellings[fold(name)] > 1, file) for name in header]

    def rename(self, record: dict[str, Any], file: str) -> dict[str, Any]:
        if record.keys() <= self._kept:
            return record
        return dict(zip(self.settle(list(record), file), record.values(), strict=True))

    def _settle(self, name: str, has_twin: bool, file: str) -> str:
        known = self._by_fold.setdefault(fold(name), name)
        if has_twin and name in self._renamed:
            raise JobError(f"{file}: {name!r} and {known!r} are two columns here, and one in earlier rows. Rename one.")
        if has_twin or name == known or name in self._kept:
            self._kept.add(name)
            return name
        self._renamed.add(name)
        return known


def look_like_data(names: Iterable[str]) -> bool:
    """Whether a header has a sentence or a number among its names."""
    return any(map(_DATA.search, names))


def header_hint(schema: pa.Schema) -> str:
    """A sentence to add to an error about a column, if the file may have no header."""
    return f" {_NO_HEADER}" if look_like_data(schema.names) else ""


def require_column(key: str, column: str, schema: pa.Schema) -> pa.DataType:
    """The type of the column that the setting `key` names. Raises JobError if there is no such column."""
    if column not in schema.names:
        raise JobError(
            f"{key}: the input has no column {column!r}. {suggest(column, schema.names)}{header_hint(schema)}"
        )
    return schema.field(column).type


def split_path(name: str, columns: Collection[str]) -> tuple[str, list[str]]:
    """Split `a.b.c` into a column, whose name may have dots, and the fields inside it."""
    parts = name.split(".")
    length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in columns), len(parts))
    return ".".join(parts[:length]), parts[length:]


def require_path(key: str, name: str, schema: pa.Schema) -> None:
    column, fields = split_path(name, schema.names)
    kind = require_column(key, column, schema)
    for field in fields:
        if is_text(kind) or pa.types.is_null(kind):
            return  # Text may hold JSON, whose fields the schema does not show.
        if not pa.types.is_struct(kind) or field not in kind.names:
            known = kind.names if pa.types.is_struct(kind) else ()
            raise JobError(f"{key}: {column!r} has no field {field!r}. {suggest(field, known)}")
        kind = kind.field(field).type


def follow_path(value: Any, fields: list[str]) -> Any:
    for field in fields:
        value = value.get(field) if isinstance(value := nested(value, "{"), dict) else None
    return value


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "storage_type", kind) in TEXT_TYPES


def nested(value: Any, openers: str = "[") -> Any:
    """Parse a cell that is JSON text starting with one of `openers`, as a list in CSV is. Other cells are unchanged."""
    return json_or_text(value) if isinstance(value, str) and value.lstrip().startswith(tuple(openers)) else value


def json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        json.dumps(parsed := json.loads(text), ensure_ascii=False).encode()  # Refuses half of a surrogate pair.
        return parsed
    return text


def class_names(field: pa.Field) -> list[str]:
    """The class names of a column that `datasets` wrote as a ClassLabel, by class number. Empty for other columns."""
    return json.loads((field.metadata or {}).get(CLASS_NAMES, b"[]"))


def kept_columns(job: Job, schema: pa.Schema, results: pa.Schema) -> pa.Schema:
    """The input columns that are copied to the output. Raises JobError if one collides with a result column."""
    names = schema.names if job.input.keep_columns == "all" else list(dict.fromkeys(job.input.keep_columns))
    names += [name for name in CHUNK_COLUMNS if job.input.chunk and name not in names]
    kinds = {name: require_column("input.keep_columns", name, schema) for name in names}
    # Spark and DuckDB ignore the case of column names.
    taken = {(job.output.prefix + name).casefold() for name in results.names}
    if collisions := [name for name in names if name.casefold() in taken]:
        raise JobError(
            f"output.prefix: the input column {collisions[0]!r} collides with a result column. "
            "Choose another prefix, or leave the column out of input.keep_columns."
        )
    # The only metadata that is kept: class names, for a later step to grade by, a frequency, and an order.
    return pa.schema(
        field if {CLASS_NAMES, PERIOD, ORDER}.intersection(field.metadata or ()) else (field.name, kinds[field.name])
        for field in map(schema.field, names)
    )
