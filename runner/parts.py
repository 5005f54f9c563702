"""Builds the Parquet files of an output folder, whole, in memory."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.folder import FOOTER_KEY
from rowmill.runner.tasks.base import Cells, Task
from rowmill.schemas.stored import ErrorCount, PartFooter

_BEFORE = {"row": pa.int64(), "key": pa.string()}
_AFTER = {"prompt_tokens": pa.int32(), "truncated_tokens": pa.int32(), "error": pa.string()}


def result_schema(task: Task) -> pa.Schema:
    """The result columns, without the prefix. They depend on the job alone, never on what the rows held."""
    return pa.schema([*_BEFORE.items(), *task.fields, *_AFTER.items()])


def result_columns(rows: list[Cells], task: Task, prefix: str) -> dict[str, pa.Array]:
    fields = [(field.name, field.type) for field in result_schema(task)]
    return {prefix + name: pa.array([row.get(name) for row in rows], kind) for name, kind in fields}


def repeat_rows(column: pa.ChunkedArray, times: int) -> pa.ChunkedArray:
    if times == 1:
        return column
    try:
        return column.take(np.repeat(np.arange(len(column)), times))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        # Some types have no `take`, and the copies of a string column may pass 2 GB.
        pieces = [chunk.slice(row, 1) for chunk in column.chunks for row in range(len(chunk)) for _ in range(times)]
        return pa.chunked_array(pieces, column.type)


def encode_part(columns: dict[str, pa.Array], footer: PartFooter) -> bytes:
    table, sink = pa.table(columns), pa.BufferOutputStream()
    # The footer stays out of the Arrow schema, which is the same for all parts.
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({FOOTER_KEY: footer.model_dump_json()})
    return sink.getvalue().to_pybytes()


def count_errors(rows: Iterable[Cells]) -> dict[str, ErrorCount]:
    failed = ((row["row"], *row["error"].split(": ", 1)) for row in rows if row.get("error"))
    return merge_errors({code: ErrorCount(rows=1, row=row, example=text)} for row, code, text in failed)


def merge_errors(counts: Iterable[dict[str, ErrorCount]]) -> dict[str, ErrorCount]:
    merged: dict[str, ErrorCount] = {}
    for by_code in counts:
        for code, count in by_code.items():
            first = merged.get(code)
            merged[code] = first.model_copy(update={"rows": first.rows + count.rows}) if first else count
    return merged
