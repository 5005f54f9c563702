import re

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from rowmill.schemas import JobError, RunError
from tests.support.files import open_inputs, written
from tests.support.texts import prompts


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


def test_columns_take_the_spelling_of_the_job(mill):
    written(mill.folder, "in/a.csv", "ID ,Question,Note\n1,the mill,x\n")
    written(mill.folder, "in/b.csv", "NOTE,id,question\ny,2,a stone\n")
    written(mill.folder, "in/README.txt", "Not data.")
    settings = {"input": {"uri": "in", "id_column": "id"}, "out": "out"}
    run = mill.run(prompt={"template": "{{ question }}"}, **settings)
    assert run.table.select([0, 1, 2]).to_pydict() == {
        "id": ["1", "2"],
        "question": ["the mill", "a stone"],
        "Note": ["x", "y"],
    }
    assert run["out_token_ids"] == mill.run(["the mill", "a stone"])["out_token_ids"]
    metrics = [{"kind": "mean", "column": "out_logprob", "by": "note"}]
    again = mill.run(prompt={"template": "{{ question }}"}, metrics=metrics, **settings)
    assert (again.result.rows_computed, list(again.result.metrics[0]["groups"])) == (0, ["x", "y"])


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
        ([{"id": 1}], {"id_column": "idd"}, "Did you mean 'id'?"),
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
    count = inputs.scan().rows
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


@pytest.mark.parametrize("name", ["", "/*.jsonl", "/rows.jsonl"])
def test_a_file_in_memory_has_one_version_however_it_is_found(mill, name):
    memory, root = fsspec.filesystem("memory"), f"memory://{mill.folder.name}"
    for text in ("a", "b"):
        memory.pipe_file(f"{root}/in/rows.jsonl", f'{{"prompt": "{text}"}}'.encode())
        job = mill.job(input={"uri": f"{root}/in{name}"}, out=f"{root}/out")
        assert [run_job(job).rows_computed for _ in range(2)] == [1, 0]
