import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from rowmill.runner import run_job, verify_output
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.audit.tryout import try_rows
from rowmill.runner.cli import main
from rowmill.runner.graph import nearest, picked_rows
from rowmill.schemas import JobError, load_job
from tests.support.encoders import saved
from tests.support.marks import slow_except
from tests.support.mill import read_output

GENERATOR = np.random.default_rng(0)
CORPUS, QUERIES = GENERATOR.normal(size=(50, 6)) * GENERATOR.random((50, 1)), GENERATOR.normal(size=(7, 6))


def rows_of(queries, corpus):
    """One input for both sides, which two queries take apart."""
    sides = (("q", queries), ("c", corpus))
    return [
        {"side": side, "id": at, "text": f"{side}{at}", "vector": None if vector is None else list(vector)}
        for side, vectors in sides
        for at, vector in enumerate(vectors)
    ]


def steps_of(asked="id, text, vector", pieces="id, text, vector", **settings):
    return {
        "asked": {"sql": f"select {asked} from input where side = 'q'", "id_column": "id"},
        "pieces": {"sql": f"select {pieces} from input where side = 'c'"},
        "top": {"nearest": {"queries": "asked", "corpus": "pieces", "k": 3} | settings},
    }


def test_each_query_gets_its_best_rows_with_their_columns(mill, monkeypatch, capsys):
    result = mill.steps(rows_of(QUERIES, CORPUS), steps_of())
    table, expected = result.table(), cosine_similarity(QUERIES, CORPUS)
    order = np.argsort(-expected, axis=1)[:, :3]
    assert table.column_names == [
        "id", "text", "top_id", "top_text", "top_rank", "top_score", "top_corpus_row", "top_row", "top_error",
    ]  # fmt: skip
    assert table["id"].to_pylist() == table["top_row"].to_pylist() == np.arange(7).repeat(3).tolist()
    assert table["top_rank"].to_pylist() == [1, 2, 3] * 7
    assert table["top_text"].to_pylist() == [f"c{at}" for at in order.ravel()]
    assert table["top_corpus_row"].to_pylist() == order.ravel().tolist()
    assert table["top_score"].to_pylist() == pytest.approx(np.take_along_axis(expected, order, 1).ravel(), abs=1e-13)
    assert (result.ok, result.reproducibility) == (True, "row")
    assert main(["show", str(mill.folder / "out")]) == 0
    assert "top_score" in capsys.readouterr().out.partition("Not shown")[0]

    # Several passes, and rows from several pieces of the spool.
    monkeypatch.setattr(nearest, "_PASS_PAIRS", 7)
    monkeypatch.setattr(picked_rows, "_PIECE_BYTES", 40)
    parted = run_job(mill.job(out="parted", steps=steps_of(), output={"rows_per_part": 4}))
    assert parted.table().equals(table)


def test_a_search_is_kept_planned_tried_verified_and_withdrawn_like_any_step(mill):
    rows, out = rows_of(QUERIES, CORPUS), mill.folder / "out"
    job = load_job(mill.job(rows, "out", steps=steps_of()))
    planned = dry_run(job)["steps"]["top"]
    assert (planned["kind"], planned["reads"], planned["finished"]) == ("nearest", ["asked", "pieces"], False)
    assert planned["columns"] == run_job(job).table().column_names
    assert run_job(job).rows_computed == 0 and dry_run(job)["steps"]["top"]["finished"]
    assert verify_output(out)["steps"]["top"]["rows_recomputed"] == 21

    (tried,) = try_rows(load_job(mill.job(rows, "out", steps=steps_of(k=4))), None, 2)
    assert (tried.result.rows, tried.rows_changed, len(read_output(out / "top"))) == (8, 2, 21)

    failing = steps_of(pieces="id, text::int as text, vector")
    with pytest.raises(JobError, match="step pieces"):
        mill.steps(rows, failing)
    assert (out / "top/_rowmill/stale").exists() and not (out / "top/_SUCCESS").exists()

    mill.steps(rows, steps_of())
    (out / "top").rename(mill.folder / "kept")
    mill.steps(rows_of(QUERIES, -CORPUS), steps_of())
    (out / "top").rename(mill.folder / "other")
    (mill.folder / "kept").rename(out / "top")
    assert verify_output(out / "top")["problems"] == ["row 0 is not what the search gives"]


def test_rows_without_a_direction_fail_as_queries_and_are_left_out_of_the_corpus(mill):
    unusable = [None, [], [0.0, 0.0], [1.0, None]]
    result = mill.steps(rows_of([*unusable, [1.0, 0.0]], [*unusable, [0.0, 2.0], [5.0, 0.0]]), steps_of())
    rows = result.table().to_pylist()
    assert [(row["id"], row["top_rank"], row["top_id"], row["top_score"]) for row in rows] == [
        *((at, None, None, None) for at in range(4)), (4, 1, 5, 1), (4, 2, 4, 0),
    ]  # fmt: skip
    assert (result.ok, result.steps["top"].errors) == (False, {"bad_value": 4})
    assert result.steps["top"].notices["unsearched_rows"]["count"] == 4


def test_a_row_that_failed_earlier_stays_failed_though_it_has_a_vector(mill):
    mill.write("check.py", "def check(row):\n    assert row['id'] != 1\n    return row")
    steps = {"checked": {"python": "check.py:check"}} | steps_of("*", "*", k=5)
    for name in ("asked", "pieces"):
        steps[name]["sql"] = steps[name]["sql"].replace("input", "checked")
    steps["after"] = {"python": "check.py:check", "input": {"where": "top_rank = 1"}}
    result = mill.steps(rows_of(QUERIES[:2], CORPUS[:3]), steps, errors={"max_fraction": 0.4})
    top = result.steps["top"]
    assert sorted(top.table()["top_id"].to_pylist(), key=str) == [0, 2, None]
    assert (top.errors, result.steps["after"].errors, result.ok) == ({"upstream": 1}, {"upstream": 1}, True)
    assert verify_output(mill.folder / "out/top")["ok"]
    steps["top"]["nearest"] |= {"query_error_column": [], "corpus_error_column": []}
    assert mill.steps(None, steps).steps["top"].rows == 6


@pytest.mark.parametrize(("queries", "corpus", "rows"), slow_except([(2, 2, 4)], [(0, 5, 0), (2, 0, 0), (2, 2, 4)]))
def test_few_rows_or_none(mill, queries, corpus, rows):
    result = mill.steps(rows_of(QUERIES[:queries], CORPUS[:corpus]), steps_of(k=10**12))
    assert (result.ok, result.rows, len(result.table(["top_text", "top_rank"]))) == (True, rows, rows)


@pytest.mark.slow
def test_the_input_can_be_searched_for_itself_and_keeps_its_types_and_index(mill):
    frame = pd.DataFrame(
        {
            "vector": list(CORPUS[:4].astype(np.float32)),
            "Score": pd.Categorical(list("abba")),
            "corpus_score": pd.date_range("2024-03-30", periods=4, tz="Europe/Berlin", unit="ns"),
        },
        index=list("wxyz"),
    )
    job = {"steps": {"top": {"nearest": {"queries": "input", "corpus": "input", "k": 1}}}}
    found = run_job(job, data=frame).to_pandas()
    assert found["top_score"].to_dict() == dict.fromkeys("wxyz", 1.0)
    assert list(found["top_corpus_corpus_Score"]) == list("abba")
    assert found["top_corpus_score"].equals(frame["corpus_score"].rename("top_corpus_score"))


def test_positions_count_the_rows_before_where(mill):
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(CORPUS[:4].ravel().astype(np.float16)), 6)
    pq.write_table(pa.table({"id": range(4), "v": vectors}), mill.folder / "rows.parquet")
    steps = {"top": {"nearest": {"queries": "input", "corpus": "input", "k": 1}}}
    table = mill.steps(None, steps, input={"uri": "rows.parquet", "where": "id > 1", "keep_columns": []}).table()
    assert table.select(["top_row", "top_corpus_row"]).to_pydict() == {"top_row": [2, 3], "top_corpus_row": [2, 3]}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (steps_of(corpus="peices"), "steps.top.nearest.corpus: no earlier step .* 'pieces'"),
        (steps_of(k=0), "nearest.k: it should be greater"),
        (steps_of(querys="asked"), "nearest.querys: unknown key. Did you mean 'queries'"),
        (steps_of("id"), "nearest.query_column: asked has no embedding"),
        (steps_of(pieces="vector, vector as other"), "nearest.corpus_column: pieces has 'vector' and 'other'"),
        (steps_of(query_column="text"), "nearest.query_column: 'text' holds string"),
        (steps_of(corpus_column="vectors"), "pieces has no column 'vectors'. Did you mean 'vector'"),
        (steps_of(corpus_error_column="why"), "nearest.corpus_error_column: pieces has no column"),
        (steps_of("id, text as TOP_text, vector"), "output.prefix: the queries' column 'TOP_text' collides"),
        (steps_of("id, vector[:4] as vector"), "asked have 4 numbers, and those of pieces have 6"),
        (steps_of(pieces="vector[:6 - id % 2] as vector"), "nearest.corpus_column: .* of 6 and of 5 numbers"),
        ({"top": {"nearest": "input"}}, "nearest: it holds keys"),
        ({"top": {"nearest": {}}}, "nearest.queries: it is required"),
        (steps_of() | {"top": steps_of()["top"] | {"from": "asked"}}, "from: `nearest` already says"),
        (steps_of() | {"top": steps_of()["top"] | {"input": {"limit": 1}}}, "input: it does not apply"),
        (steps_of() | {"top": steps_of()["top"] | {"dedupe": {}}}, "already has `nearest`"),
    ],
)
def test_refusals(mill, steps, message):
    with pytest.raises(JobError, match=message):
        mill.steps(rows_of(QUERIES, CORPUS), steps)
    assert not (mill.folder / "out/top/_SUCCESS").exists()


def test_embeddings_of_two_models_or_widths_are_refused_before_any_is_computed(mill):
    for name in ("first", "second"):
        saved(mill.folder / name, "BertModel")

    def job(pieces, later=None, **settings):
        steps = {"asked": {}, "pieces": {"from": "input"} | pieces, **(later or {"top": steps_of(**settings)["top"]})}
        shared = {"model": {"uri": str(mill.folder / "first")}, "task": {"kind": "embed"}}
        return load_job(mill.job(["a b", "c"], "out", steps=steps, **shared))

    other = {"model": {"uri": str(mill.folder / "second")}}
    with pytest.raises(JobError, match=r"differ in model\.uri.*nearest\.mixed_models"):
        run_job(job(other))
    with pytest.raises(JobError, match="and those of pieces have 8"):
        run_job(job({"task": {"dimensions": 8}}))
    united = {"united": {"sql": "select asked_embedding as v from asked union all select pieces_embedding from pieces"}}
    for kind, settings in (("nearest", {"queries": "asked", "corpus": "united"}), ("dedupe", {"column": "v"})):
        with pytest.raises(JobError, match=rf"asked and pieces, which differ in model\.uri.*{kind}\.mixed_models"):
            run_job(job(other, united | {"last": {kind: settings}}))
    assert dry_run(job(other, united | {"last": {"dedupe": {"column": "v", "mixed_models": True}}}))["steps"]["last"]
    assert not (mill.folder / "out").exists()
    assert "top_prompt" in dry_run(job(other, mixed_models=True))["steps"]["top"]["columns"]


@pytest.mark.slow
def test_results_are_published_by_query_and_rank(mill):
    output = {"publish": {"format": "delta", "uri": "lake"}}
    for corpus, updated in ((CORPUS, 0), (-CORPUS, 6)):
        rows = rows_of([*QUERIES[:2], None], corpus)
        published = mill.steps(rows, steps_of(), output=output, errors={"max_fraction": 0.5}).published
        assert (published["rows_inserted"], published["rows_updated"]) == (7 - 7 * bool(updated), updated)
    names = pl.read_delta(str(mill.folder / "lake")).columns
    assert "top_text" in names and not [name for name in names if name.endswith("_row")]


@pytest.mark.slow
def test_a_matrix_over_k_with_a_metric(mill):
    steps = steps_of()
    steps["top"]["metrics"] = [{"kind": "mean", "column": "top_score"}]
    result = mill.steps(rows_of(QUERIES, CORPUS), steps, matrix={"steps.top.nearest.k": [1, 50]})
    expected = cosine_similarity(QUERIES, CORPUS)
    assert result.table()["value"].to_pylist() == pytest.approx([expected.max(axis=1).mean(), expected.mean()])
    plan = next((mill.folder / "out").glob("*/top/_rowmill/plan.json"))
    assert json.loads(plan.read_text())["job"]["id_column"] == ["id", "top_rank"]
