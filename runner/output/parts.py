"""Builds the Parquet files of an output folder, whole, in memory."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.output.folder import FOOTER_KEY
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
    table, sink = pa.table(columns), io.BytesIO()
    # The footer stays out of the Arrow schema, which is the same for all parts.
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        data = sink.getvalue()
        footer = footer.model_copy(update={"data_bytes": len(data), "data_digest": hashlib.sha256(data).hexdigest()})
        writer.add_key_value_metadata({FOOTER_KEY: footer.model_dump_json()})
    return sink.getvalue()


def tally(rows: list[Cells]) -> dict[str, dict[str, int]]:
    """What the report draws, so that it needs to read no rows."""
    good = [row for row in rows if not row.get("error")]
    lengths = {
        "prompt tokens": [row["prompt_tokens"] for row in good if row.get("prompt_tokens") is not None],
        "new tokens": list(filter(None, map(new_tokens, good))),
        "scored tokens": [row["scored_tokens"] for row in good if "scored_tokens" in row],
    }
    counts: dict[str, Counter[str]] = {name: Counter() for name in lengths}
    for name, found in lengths.items():
        for length, times in Counter(found).items():
            counts[name][str(length_bucket(length))] += times
    counts["finish reasons"] = Counter(row["finish_reason"] for row in good if "finish_reason" in row)
    return {name: dict(found) for name, found in counts.items() if found}


def new_tokens(row: Cells) -> int:
    return row.get("new_tokens") or len(row.get("token_ids") or ())


def length_bucket(length: int) -> int:
    """Rounded down to three significant bits."""
    spare = max(0, length.bit_length() - 3)
    return length >> spare << spare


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
