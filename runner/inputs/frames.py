"""Writes the `data` of `run_job` to a file, so that it is read like any other input."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rowmill.runner.inputs.columns import MIXED
from rowmill.runner.inputs.pandas_types import with_storable_categories
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.retries import temporary_space

_GROUP_ROWS = 16384
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "from", "value"}
_FIX = "Give a frame, a Dataset, a dict of columns, or a list of dicts, texts, chats or images"


@temporary_space()
def write_frame(data: Any, folder: Path) -> Path:
    if isinstance(data, str | bytes | os.PathLike):
        raise JobError("data: it is a path or one text. Give a file as input.uri, and texts as a list.")
    try:
        data = _as_rows_or_frame(data)
        return _write_rows(data, folder) if isinstance(data, list) else _write_tables(_tables_of(data), folder)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise JobError(f"data: Arrow cannot read it: {describe(error)}. {_FIX}.") from None


def index_of(data: Any) -> Any:
    """The index of a pandas frame or Series. None for anything else."""
    return data.index if _library_of(data) == "pandas" and hasattr(data, "index") else None


def _library_of(data: Any) -> str:
    """The library that defines the object's class or a base of it, found without importing any."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    return next((name for name in ("pandas", "polars", "datasets") if name in libraries), "")


def _as_rows_or_frame(data: Any) -> Any:
    """`data` as a list of dicts, or as a table with columns."""
    library = _library_of(data)
    if isinstance(data, Mapping):
        if library == "datasets":
            raise JobError(
                f"data: it has the splits {', '.join(data)}. Give one, as in data[{next(iter(data), '')!r}]."
            )
        # A column is a sequence, so a dict with any single value is one row.
        is_row = any(not _is_sequence(item) or _is_chat(item) for item in data.values())
        return [_row(data)] if is_row else data
    if library == "polars" and hasattr(data, "collect"):
        return data.collect()
    if library and hasattr(data, "to_frame"):
        name = data.name if isinstance(data.name, str) and data.name else None
        return data.to_frame(name=name or _column_for(next(iter(data), "")))
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = data.to_pylist()
    elif isinstance(data, np.ndarray):
        data = [dict(zip(data.dtype.names, row, strict=True)) for row in data.tolist()] if data.dtype.names else data
    if isinstance(data, list | tuple | np.ndarray | Iterator) and not isinstance(data, pa.RecordBatchReader):
        if _is_chat(rows := list(data)) and all(row.keys() <= _MESSAGE_KEYS and len(row) > 1 for row in rows):
            raise JobError(
                "data: this list may be one chat, or a row for each message. "
                "Give [chat] for one chat, or a DataFrame for a row for each message."
            )
        return list(map(_row, rows))
    return data


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray) and len(value) > 0
    return is_list and all(isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in value)


def _column_for(value: Any) -> str:
    """The column in which a job looks for such a value by default."""
    return "messages" if _is_chat(value) else "image" if isinstance(value, Image.Image | bytes) else "prompt"


def _row(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return _plain(value)
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if not (value is None or isinstance(value, str | bytes | Image.Image) or _is_chat(value)):
        raise JobError(f"data: a row is a {type(value).__name__}, whose values have no names. {_FIX}.")
    return {_column_for(value): _plain(value)}


def _plain(value: Any) -> Any:
    """`value` with images as the bytes of a lossless file, and NumPy values, Periods and paths as built-in types."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return _plain(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "PNG" if value.mode in _PNG_MODES else "TIFF", exif=value.getexif())
        return file.getvalue()
    if type(value).__name__ in ("Period", "Interval") and _library_of(value) == "pandas":
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _write_rows(rows: list[dict[str, Any]], folder: Path) -> Path:
    """Write JSONL, which keeps each row's keys and types, or Parquet if a value has no JSON form."""
    with suppress(TypeError):
        (path := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    names = dict.fromkeys(name for row in rows for name in row)
    return _write_tables([_table_of({name: [row.get(name) for row in rows] for name in names})], folder)


def _tables_of(data: Any) -> Iterable[pa.Table]:
    library = _library_of(data)
    if library == "datasets":  # `iter` follows a shuffle or a filter, as the underlying table does not.
        return (_with_features(table, data) for table in data.with_format("arrow").iter(_GROUP_ROWS))
    if library == "polars":
        import polars

        # Parquet's writer takes no dictionary of string views, which is what a Categorical is by default.
        return [data.to_arrow(compat_level=polars.CompatLevel.oldest())]
    if library == "pandas":
        if len(set(map(str, data.columns))) < len(data.columns):
            raise JobError("data: two of its columns have one name. Rename one.")
        named = (name for name in data.index.names if name is not None and name not in data.columns)
        return [_table_of(dict(data.items()) | {name: data.index.get_level_values(name) for name in named})]
    return [_table_of(data) if isinstance(data, Mapping) else pa.table(data)]


def _with_features(table: pa.Table, dataset: Any) -> pa.Table:
    """Attach the Dataset's features, which hold its class names."""
    return table.replace_schema_metadata(dataset.features.arrow_schema.metadata) if dataset.features else table


def _table_of(columns: Mapping[Any, Any]) -> pa.Table:
    built = [_column_of(str(name), values) for name, values in columns.items()]
    return pa.table([array for _, array in built], schema=pa.schema([field for field, _ in built]))


def _column_of(name: str, values: Any) -> tuple[pa.Field, pa.Array]:
    """Values that share no type become text, with the non-strings as JSON, just as when they come from a file."""
    with suppress(pa.ArrowException, TypeError, OverflowError):
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
        return pa.field(name, array.type), array
    cells = [None if _is_missing(item) else _plain(item) for item in values]
    with suppress(pa.ArrowException, TypeError, OverflowError):
        return pa.field(name, (array := pa.array(cells)).type), array
    texts = [item if item is None or isinstance(item, str) else _as_json(item, name) for item in cells]
    return pa.field(name, pa.string(), metadata=MIXED), pa.array(texts, pa.string())


def _is_missing(value: Any) -> bool:
    return type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and np.isnan(value))


def _as_json(value: Any, column: str) -> str:
    def other(item: Any) -> str:
        if hasattr(item, "isoformat"):
            return item.isoformat()
        raise JobError(f"data: {column!r} has a {type(item).__name__} among other values. Give the column one type.")

    return json.dumps(value, ensure_ascii=False, default=other) if not hasattr(value, "isoformat") else other(value)


def _write_tables(tables: Iterable[pa.Table], folder: Path) -> Path:
    first = next(rest := map(with_storable_categories, tables), pa.table({}))
    with pq.ParquetWriter(path := folder / "data.parquet", first.schema) as writer:
        for table in chain([first], rest):
            writer.write_table(table, _GROUP_ROWS)
    return path
