"""Delta tables give the rows that `deltalake` reads from them."""

import json
import struct
import uuid
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from deltalake.schema import Field

from tests.support.files import read, written

FRAME = pd.DataFrame({"prompt": ["the mill", "a river", "a stone"], "n": [3, 1, 2]})
ROWS = FRAME.to_dict("records")


def by_number(rows):
    return sorted(rows, key=lambda row: row["n"])


def read_by_deltalake(folder):
    rows = QueryBuilder().register("t", DeltaTable(folder)).execute("select * from t").read_all()
    return by_number(pa.table(rows).to_pylist())


@pytest.mark.parametrize("partitions", [None, ["prompt"], ["n"]])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_latest_version(tmp_path, partitions, checkpoint):
    write_deltalake(tmp_path, FRAME, partition_by=partitions)
    DeltaTable(tmp_path).delete("n = 1")
    if checkpoint:
        DeltaTable(tmp_path).create_checkpoint()
    write_deltalake(tmp_path, pd.DataFrame({"prompt": ["50% a/b=c"], "n": [7]}), mode="append")
    assert len(expected := read_by_deltalake(tmp_path)) == 3
    for uri, settings in [(tmp_path, {}), (tmp_path, {"format": "delta"}), (tmp_path / "**/part-*.parquet", {})]:
        assert by_number(read(uri, **settings)[0]) == expected


def test_a_partition_that_looks_hidden_and_a_column_that_no_file_has(tmp_path):
    write_deltalake(tmp_path, FRAME.assign(_day="monday"), partition_by=["_day"])
    DeltaTable(tmp_path).alter.add_columns([Field("note", "string")])
    assert (
        by_number(read(tmp_path)[0])
        == read_by_deltalake(tmp_path)
        == by_number(row | {"_day": "monday", "note": None} for row in ROWS)
    )


def test_a_table_that_may_have_deletion_vectors_and_has_none(tmp_path):
    write_deltalake(tmp_path, FRAME, configuration={"delta.enableDeletionVectors": "true"})
    assert read(tmp_path)[0] == ROWS


def commit(folder, version, *actions):
    written(folder, f"_delta_log/{version:020}.json", "".join(json.dumps(action) + "\n" for action in actions))


def added(file, rows, **more):
    action = {"path": file.name, "size": file.stat().st_size, "stats": json.dumps({"numRecords": rows})}
    return action | {"partitionValues": {}, "modificationTime": 1, "dataChange": True} | more


def test_rows_that_a_deletion_vector_removes(tmp_path):
    """`deltalake` writes no such vector, so this follows Delta's protocol: a roaring bitmap in a file of its own."""
    frame, deleted = pd.DataFrame({"prompt": "a", "n": range(40)}), [0, 7, 8, 39]
    write_deltalake(tmp_path, frame, configuration={"delta.enableDeletionVectors": "true"})
    (file,) = tmp_path.glob("*.parquet")
    pq.write_table(pq.read_table(file), file, row_group_size=8)
    bitmap = struct.pack(f"<IQIIIHHI{len(deleted)}H", 1681511377, 1, 0, 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    stored = struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap))
    written(tmp_path, f"deletion_vector_{uuid.UUID(int=0)}.bin", stored)
    # In Z85, sixteen zero bytes are twenty zeros.
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap), "cardinality": 4}
    commit(
        tmp_path,
        1,
        {"remove": {"path": file.name, "dataChange": True}},
        {"add": added(file, 40, deletionVector=vector)},
    )
    assert read(tmp_path)[0] == read_by_deltalake(tmp_path) == frame.drop(deleted).to_dict("records")


def test_columns_that_were_renamed_or_dropped(tmp_path):
    def field(name, kind, number):
        mapped = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
        return {"name": name, "type": kind, "nullable": True, "metadata": mapped}

    pq.write_table(
        pa.table({"col-1": ["a"], "col-2": [4], "col-3": [{"col-4": 5}], "col-5": [6]}), tmp_path / "a.parquet"
    )
    inner = {"type": "struct", "fields": [field("km", "long", 4)]}
    schema = {
        "type": "struct",
        "fields": [field("prompt", "string", 1), field("n", "long", 2), field("near", inner, 3)],
    }
    table = {
        "id": "a",
        "format": {"provider": "parquet", "options": {}},
        "partitionColumns": [],
        "schemaString": json.dumps(schema),
    }
    table["configuration"] = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "5"}
    protocol = {"minReaderVersion": 2, "minWriterVersion": 5}
    commit(tmp_path, 0, {"protocol": protocol}, {"metaData": table}, {"add": added(tmp_path / "a.parquet", 1)})
    assert read(tmp_path)[0] == read_by_deltalake(tmp_path) == [{"prompt": "a", "n": 4, "near": {"km": 5}}]
