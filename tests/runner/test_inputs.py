import csv
import gzip
import json
import re

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from rowmill.runner.inputs import Inputs
from rowmill.schemas import Job, JobError, RunError
from rowmill.schemas.errors import RowError
from tests.support.texts import prompts


def open_inputs(uri, **settings):
    return Inputs(Job(input={"uri": uri, **settings}, model={"uri": "m"}, output={"uri": "o"}), "file:///o")


def read(path, **settings):
    """The rows as prompts see them, with an error code for a bad one, and as the output gets them."""
    inputs = open_inputs(str(path), **settings)
    count, schema = inputs.survey()
    (shard,) = inputs.shards(10**9, count, schema.names)
    values = [row.args[0] if isinstance(row, RowError) else row for row in shard.values(schema.names)]
    return values, pa.table(shard.arrays(schema), schema=schema)


def written(folder, name, data):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def test_csv_cells_stay_as_typed(tmp_path):
    cells = ["None", "NA", "007", "1.10", "1" * 23, "", " a ", 'line\r\nbreak, "quoted"'] * 12_000
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("n", "cell"), *enumerate(cells)])
    assert (tmp_path / "a.csv").stat().st_size > 2**20
    values, table = read(tmp_path / "a.csv")
    assert [row["cell"] for row in values] == table["cell"].to_pylist() == cells


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        ("a.csv", "\ufeffq,n\r\né,1\r\n\r\n", {}),
        ("a.CSV", " q ; n \né;1\n;\n  \n", {}),
        ("a.tsv", "q\tn\né\t1".encode("utf-16"), {}),
        ("a.csv", "q,n\né,1".encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", "Title\nq,n\né,1", {"header_row": 2}),
        ("a[1].csv.gz", gzip.compress("q,n\né,1".encode(), mtime=0), {}),
        ("a.txt", '{"q": "é", "n": "1"}', {"format": "jsonl"}),
    ],
)
def test_files_as_people_save_them(tmp_path, name, data, settings):
    assert read(written(tmp_path, name, data), **settings)[0] == [{"q": "é", "n": "1"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "q,n\né,1".encode("cp1252"), "Set input.encoding"),
        ("a.csv", 'q,n\n"a,1\nb,2\n', "line 2 has a stray quote"),
        ("a.csv", "q,q\n1,2", "two columns are named 'q'"),
        ("a.jsonl", '[\n {"a":\n 1}\n]', "not JSON Lines"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 999, mtime=0)[:-12], "damaged or cut short"),
        ("a.parquet", "PAR1 not really", "not a whole Parquet file"),
        ("a.doc", "x", "Set input.format"),
    ],
)
def test_unreadable_files(tmp_path, name, data, message):
    with pytest.raises(JobError, match=re.escape(message)):
        read(written(tmp_path, name, data))


def test_jsonl_lines(tmp_path):
    good = ["2024-01-02", "a\u2028b", "x" * 2_500_000]
    lines = [*(json.dumps({"q": text}, ensure_ascii=False) for text in good), '{"q": "\\ud83d"}', '{"q": ', "", "7"]
    values, table = read(written(tmp_path, "a.jsonl", "\n".join(lines)))
    assert values == [*({"q": text} for text in good), "bad_encoding", "bad_json", "bad_json"]
    assert table["q"].to_pylist() == [*good, None, None, None]


def test_all_parts_have_one_schema(mill):
    rows = [{"prompt": "a", "late": None}, {"prompt": "b"}, {"prompt": None, "late": [1.5], "new": {"x": 1}}]
    run = mill.run(rows, output={"rows_per_part": 1})
    first, *others = (pq.read_schema(part) for part in sorted((run.folder / "data").iterdir()))
    assert others == [first, first]
    assert (run["late"], run["new"]) == ([None, None, [1.5]], [None, None, {"x": 1}])


def test_parquet_columns_pass_through_with_their_types(mill):
    source = pa.table(
        {
            "prompt": pa.array(["a", "b"]).dictionary_encode(),
            "far": pa.array([2**60, None], pa.timestamp("us")),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(source, mill.folder / "in.parquet")
    table = mill.run(input={"uri": "in.parquet"}, sampling={"n": 2}).table
    assert table.select(source.column_names) == pq.read_table(mill.folder / "in.parquet").take([0, 0, 1, 1])


def test_files_sort_by_path_and_parts_span_them(mill):
    for name in ("b", "a", "_hidden"):
        written(mill.folder, f"in/{name}.jsonl", "".join(f'{{"prompt": "{name}{n}", "n": {n}}}\n' for n in range(3)))
    for uri in ("in", "in/*.jsonl", ["in/b.jsonl", "in/a.jsonl"]):
        run = mill.run(input={"uri": uri, "limit": 5, "keep_columns": "prompt"}, output={"rows_per_part": 2})
        assert (run["prompt"], run["out_row"]) == (["a0", "a1", "a2", "b0", "b1"], [0, 1, 2, 3, 4])
        assert "n" not in run.table.column_names


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"id": 1}, {"id": 2}, {"id": 1}], {"id_column": "id"}, "rows 0 and 2"),
        ([{"id": 1}, {"id": None}], {"id_column": "id"}, "row 1 (from 0) has no id"),
        ([{"id": 1}], {"id_column": "ID"}, "Did you mean 'id'?"),
        ([{"out_text": "x"}], {}, "output.prefix: the input column 'out_text' collides"),
        ([{}], {"uri": "nothing/*.csv"}, "matches no input file"),
        ([{}], {"delimiter": ";"}, "does not apply to jsonl"),
    ],
)
def test_refusals(mill, rows, settings, message):
    with pytest.raises(JobError, match=re.escape(message)):
        mill.run([{"prompt": "a"} | row for row in rows], input=settings)


def test_an_input_that_changes_while_it_is_read(tmp_path):
    inputs = open_inputs(str(written(tmp_path, "a.csv", "q\na\n")))
    count, _ = inputs.survey()
    written(tmp_path, "a.csv", "q\nb\n")
    with pytest.raises(RunError, match="changed while"):
        list(inputs.shards(10, count, ["q"]))


def test_input_model_and_output_on_another_file_system(mill, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    local, memory, root = mill.run(prompts(3)), fsspec.filesystem("memory"), f"memory://{mill.folder.name}"
    memory.put(str(mill.folder / "rows.jsonl"), f"{root}/rows.jsonl")
    memory.put(str(mill.model), f"{root}/model", recursive=True)
    job = mill.job(input={"uri": f"{root}/rows.jsonl"}, model={"uri": f"{root}/model"}, out=f"{root}/out")
    assert [run_job(job).rows_computed for _ in range(2)] == [3, 0]
    assert pq.read_table(pa.BufferReader(memory.cat_file(f"{root}/out/data/part-00000.parquet"))) == local.table
