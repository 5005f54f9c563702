"""`export --rows`."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook

from rowmill.runner import open_output, run_job
from rowmill.runner.cli import main
from tests.support.batch_files import lines
from tests.support.hashing import id_rows

METRICS = [{"kind": "exact_match", "target": "id"}]


def export(mill, name, *flags):
    assert main(["export", str(mill.folder / "out"), str(mill.folder / name), "--rows", *flags]) == 0
    return mill.folder / name


def test_every_format_has_each_combinations_rows_and_keys(hashing_mill):
    mill, matrix = hashing_mill, {"sampling.n": [1, 2], "params.note": ["=1+1", None]}
    result = run_job(mill.job(id_rows(range(3)), "out", matrix=matrix, metrics=METRICS, output={"rows_per_part": 2}))
    keys = [{"sampling.n": n, "params.note": note} for n in (1, 2) for note in ("=1+1", None)]
    expected = [
        values | {"out_sample_index": None} | row
        for values, combination in zip(keys, result.combinations.values(), strict=True)
        for row in combination.grades().to_pylist()
    ]
    table = pq.read_table(export(mill, "all.parquet"))
    assert table.to_pylist() == expected and table.column_names[:2] == list(matrix) and len(expected) == 18
    assert open_output(mill.folder / "out").grades().to_pylist() == expected
    assert list(map(json.loads, export(mill, "all.jsonl").read_text().splitlines())) == expected
    flags = ["--where", '"sampling.n" = 2 and id = 0', "--columns", "note=params.note,out_text"]
    texts = [row["out_text"] for row in expected if (row["sampling.n"], row["id"]) == (2, 0)]
    with export(mill, "some.csv", *flags).open(newline="") as file:
        assert list(zip(*csv.reader(file), strict=True)) == [("note", "'=1+1", "'=1+1", "", ""), ("out_text", *texts)]
    assert [cell.value for cell in load_workbook(export(mill, "some.xlsx", *flags)).active["B"]][1:] == texts


def test_columns_of_different_types_and_one_with_a_keys_name(hashing_mill):
    mill = hashing_mill
    first = {"gold": [1], "share": [1], "meta": [{"a": 1}], "odd": [[1]], "input.uri": ["own"]}
    second = {"gold": ["x"], "share": [0.5], "meta": [{"b": "c"}], "odd": [True]}
    for name, columns, vector in (("a", first, [1.0]), ("b", second, [1.0, 2.0])):
        vectors = pa.array([vector], pa.list_(pa.float32(), len(vector)))
        pq.write_table(pa.table(columns | {"ids": [[7]], "vector": vectors}), mill.folder / f"{name}.parquet")
    run_job(mill.job(None, "out", matrix={"input.uri": ["a.parquet", "b.parquet"]}))
    table = pq.read_table(export(mill, "all.parquet"))
    assert table.select(["matrix.input.uri", *first, "vector"]).to_pydict() == {
        "matrix.input.uri": ["a.parquet", "b.parquet"],
        "gold": ["1", "x"],
        "share": [1.0, 0.5],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "c"}],
        "odd": ["[1]", "true"],
        "input.uri": ["own", None],
        "vector": [[1.0], [1.0, 2.0]],
    }


def test_steps_give_their_last_table(hashing_mill):
    steps = {"draft": {}, "kept": {"sql": "select id from draft where id < ${params.below}"}}
    hashing_mill.steps(id_rows(range(3)), steps, matrix={"params.below": [0, 1, 2]})
    table = pq.read_table(export(hashing_mill, "all.parquet"))
    assert table.to_pydict() == {"params.below": [1, 2, 2], "id": [0, 0, 1]}


def test_a_batch_files_replies_gain_the_keys(mill):
    rows = lines({"prompt": "the mill", "max_tokens": 2})
    run_job(mill.job(rows, "out", input={"format": "openai_batch"}, matrix={"params.run": [1, 2]}))
    replies = list(map(json.loads, export(mill, "replies.jsonl").read_text().splitlines()))
    assert [(reply["params.run"], reply["response"]["status_code"]) for reply in replies] == [(1, 200), (2, 200)]


@pytest.mark.parametrize("state", ["failed", "unfinished", "out of date", "is for a matrix"])
def test_refusals_write_nothing(hashing_mill, state, capsys, log):
    mill, out = hashing_mill, hashing_mill.folder / "out"
    files = ["rows.jsonl", "absent.jsonl" if state == "failed" else "./rows.jsonl"]
    *_, last = run_job(mill.job(id_rows([1]), "out", matrix={"input.uri": files})).combinations
    if state in ("unfinished", "out of date"):
        (out / last / "_SUCCESS").rename(out / last / ("_rowmill/stale" if state == "out of date" else "_gone"))
    source = out / last if state == "is for a matrix" else out
    assert main(["export", str(source), str(mill.folder / "all.csv"), "--rows"]) == 2
    assert state in capsys.readouterr().err and not (mill.folder / "all.csv").exists()
