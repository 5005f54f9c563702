"""A split that is read from its seek point holds the rows that a pass from the start finds there."""

import csv
import gzip
import io
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner.inputs.readers import text as text_reader
from rowmill.runner.inputs.splits import SplitReader
from tests.support.files import open_inputs, written
from tests.support.marks import slow

# ASCII at first, so that the encoding is still open where the early shards begin.
ROWS = [{"id": str(n), "text": f"row {n}" + ('\ncafé, "x"' if n > 1500 and n % 3 else "")} for n in range(4000)]


def as_csv(ending="\r\n"):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"], lineterminator=ending)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def as_jsonl():
    lines = [json.dumps(row, ensure_ascii=False) + "\n" * (1 + (int(row["id"]) % 7 == 0)) for row in ROWS]
    return "".join([*lines[:3000], "{broken\n", *lines[3000:]])


def typed(write):
    write(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    return sink.getvalue()


def arrow_file(table, sink):
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=300)


ENTERED = {
    "a.jsonl": as_jsonl().encode(),
    "bom.jsonl": as_jsonl().encode("utf-8-sig"),
    "bad-byte.jsonl": as_jsonl().encode().replace(b"row 1700", b"row \xff"),
    "western.csv": ("A title\r\n\r\n" + as_csv()).encode("cp1252"),
    "a.csv": as_csv("\n").encode(),
    "cr.txt": as_jsonl().replace("\n", "\r").encode(),
    "a.parquet": typed(lambda table, sink: pq.write_table(table, sink, row_group_size=300)),
    "a.arrow": typed(arrow_file),
}
SKIPPED_THROUGH = {
    "a.jsonl.gz": gzip.compress(as_jsonl().encode()),
    "wide.csv": as_csv().encode("utf-16"),
    "a.json": json.dumps(ROWS).encode(),
}


@pytest.mark.parametrize("name", ENTERED | SKIPPED_THROUGH)
def test_splits_in_any_order(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_reader, "_CHUNK_BYTES", 4100)
    for folder in ("day=1", "day=2"):
        written(tmp_path / folder, name, (ENTERED | SKIPPED_THROUGH)[name])
    inputs = open_inputs(str(tmp_path), limit=7777)
    scan = inputs.scan()
    columns = scan.schema.names
    expected = [list(map(str, shard.values(columns))) for shard in inputs.shards(700, scan.rows, columns)]
    order = random.Random(0).sample(range(len(expected)), len(expected))
    splits = pickle.loads(pickle.dumps(list(inputs.splits(scan, 700, order))))
    reader = SplitReader(inputs.reader(columns), columns)
    for split in splits:
        assert [str(row) for batch in reader.batches(split) for row in batch.values(columns)] == expected[split.index]
    longest_skip = max(rows.start - rows.seek_point.row for split in splits for rows in split.ranges)
    assert (longest_skip <= 1024) == (name in ENTERED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", slow("a.json"), slow("a.csv"), "a.parquet", "a.arrow"])
def test_a_batch_of_wide_rows_is_short(tmp_path, name):
    """The cells are equal, so that Parquet's own sizes say nothing."""
    rows = [{"id": str(n), "cell": "x" * 300_000} for n in range(100)]
    texts = {
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps(rows),
        "a.csv": "\n".join(["id,cell", *(",".join(row.values()) for row in rows)]),
    }
    if name in texts:
        written(tmp_path, name, texts[name])
    else:
        (pq.write_table if name == "a.parquet" else arrow_file)(pa.Table.from_pylist(rows), str(tmp_path / name))
    lengths = list(map(len, open_inputs(str(tmp_path)).batches(["id", "cell"])))
    assert (sum(lengths), max(lengths) <= 14) == (100, True)
