"""A table in memory, written as an input file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.retries import temporary_space

_GROUP_ROWS = 16384


@temporary_space()
def write_frame(data: Any, folder: Path) -> Path:
    if isinstance(data, str | bytes | Path):
        raise JobError("data: it is a path or one text. Give a file as input.uri, and texts as a list.")
    try:
        if isinstance(data, list | tuple | Iterator):
            return _write_rows([{"prompt": row} if isinstance(row, str) else dict(row) for row in data], folder)
        return _write_tables(_tables_of(data), folder)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise JobError(
            f"data: Arrow cannot read it: {describe(error)}. Give a frame, a Dataset or a list of dicts, "
            "with one type in each column."
        ) from None


def _write_rows(rows: list[Mapping[str, Any]], folder: Path) -> Path:
    """JSON keeps each row's own keys and types, and Parquet the types that JSON lacks."""
    with suppress(TypeError):
        (path := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    return _write_tables([pa.Table.from_struct_array(pa.array(rows))], folder)


def _tables_of(data: Any) -> Iterable[pa.Table]:
    if hasattr(data, "with_format") and hasattr(data, "iter"):  # A Dataset, in the order of its shuffle or filter.
        return data.with_format("arrow").iter(_GROUP_ROWS)
    table = pa.table(data)
    # What pandas calls an index that has no name.
    return [table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])]


def _write_tables(tables: Iterable[pa.Table], folder: Path) -> Path:
    first = next(rest := iter(tables), pa.table({}))
    with pq.ParquetWriter(path := folder / "data.parquet", first.schema) as writer:
        for table in chain([first], rest):
            writer.write_table(table, _GROUP_ROWS)
    return path
