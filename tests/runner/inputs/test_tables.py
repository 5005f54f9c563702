"""Tables as other libraries write them give the rows that those libraries read."""

import json
from datetime import datetime
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.schemas import JobError
from tests.support.files import read, written

FRAME = pd.DataFrame({"prompt": ["the mill", "a river", "a stone"], "n": [3, 1, 2]})
ROWS = FRAME.to_dict("records")


def test_a_hudi_table_is_refused(tmp_path):
    FRAME.to_parquet(written(tmp_path, "data/a.parquet", ""))
    written(tmp_path, ".hoodie/hoodie.properties", "{}")
    with pytest.raises(JobError, match="Hudi"):
        read(tmp_path)


def test_a_saved_dataset_is_read_by_its_index(mill):
    datasets.Dataset.from_list(ROWS).save_to_disk(mill.folder / "saved", num_shards=2)
    datasets.load_from_disk(mill.folder / "saved").map(lambda row: {"n": row["n"] + 1})
    run = mill.run(input={"uri": "saved"})
    assert (run.table.select(["prompt", "n"]).to_pylist(), run.notices) == (ROWS, {"skipped_unlisted": 1})


def test_sparks_dates_beyond_nanoseconds(tmp_path):
    table = pa.table({"until": [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2020, 5, 1, 1, 2, 3, 4)]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read(tmp_path / "a.parquet") == (table.to_pylist(), table)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([Decimal("0.12345678901234567890")]), pa.array([0.5]), ["0.12345678901234567890", "0.5"]),
        (pa.array(["a"]), pa.array(["b"], pa.string_view()), ["a", "b"]),
        (pa.array([["a"]]), pa.array([["b"]], pa.large_list(pa.large_string())), [["a"], ["b"]]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), ["a", "b"]),
    ],
)
def test_files_that_type_a_column_differently(tmp_path, first, second, expected):
    for name, values in {"a": first, "b": second}.items():
        pq.write_table(pa.table({"it": values}), tmp_path / f"{name}.parquet")
    assert read(tmp_path)[1]["it"].to_pylist() == expected


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [0, 2])
def test_pandas_json(tmp_path, orient, indent):
    FRAME.to_json(tmp_path / "a.json", orient=orient, indent=indent, index=False if orient == "table" else None)
    assert read(tmp_path / "a.json")[0] == pd.read_json(tmp_path / "a.json", orient=orient).to_dict("records") == ROWS


def test_a_frame_whose_columns_lack_rows(tmp_path):
    path = written(tmp_path, "a.json", '{"prompt": {"1": "a"}, "note": {"0": "b", "1": "c"}}')
    assert read(path)[0] == pd.read_json(path).astype(object).replace({float("nan"): None}).to_dict("records")


@pytest.mark.parametrize("other", [{"data": ROWS}, {"n": {"0": 1, "1": 2}}])
def test_one_object_that_may_be_a_table_is_a_row_only_if_it_has_the_jobs_text(mill, other):
    written(mill.folder, "a.json", json.dumps({"prompt": "the mill"} | other))
    assert mill.run(input={"uri": "a.json"}, prompt={"column": "prompt"})["prompt"] == ["the mill"]
    written(mill.folder, "a.json", json.dumps({"title": "Questions"} | other))
    with pytest.raises(JobError, match="a row or a whole table"):
        mill.run(input={"uri": "a.json"})


def test_nan_is_null(mill):
    run = mill.run([{"prompt": "a"}, {"prompt": float("nan")}, {"prompt": "NaN"}])
    assert (run["prompt"], run.error_codes, run.notices) == (
        ["a", None, "NaN"],
        [None, "null_value", None],
        {"nan_values": 1},
    )


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_file_without_a_header(mill, kind):
    (FRAME.to_csv if kind == "csv" else FRAME.to_excel)(mill.folder / f"a.{kind}", header=False, index=False)
    with pytest.raises(JobError, match=r"looks like data.*input\.column_names.*input\.header_row: 1"):
        mill.run(input={"uri": f"a.{kind}"})
    assert mill.run(input={"uri": f"a.{kind}", "header_row": 1}, prompt={"template": "a"}).result.rows == 2
    named = mill.run(input={"uri": f"a.{kind}", "column_names": ["prompt", "n"]})
    assert (named["prompt"], named.notices) == (list(FRAME["prompt"]), {})


def test_a_broken_line_names_its_file_and_stops_no_later_job(mill):
    written(mill.folder, "in/day=7/a.jsonl", '{"id": 1, "prompt": "a"}\n{"id": 2, "prompt": "b\n{"id": 3,\n')
    run = mill.run(out="first", input={"uri": "in", "id_column": "id"})
    assert run["day"] == [7] * 3 and "a.jsonl" in run["out_error"][1] and "line 2" in run["out_error"][1]
    later = mill.run(input={"uri": "first", "id_column": "id"}, output={"prefix": "next_"})
    assert [error and error.partition(":")[0] for error in later["next_error"]] == [None, "upstream", "upstream"]
