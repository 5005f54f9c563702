"""No row that a model has computed is thrown away or computed twice, and a shrinking input is still refused."""

import os
from pathlib import Path

import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

from rowmill.runner import open_output, plan_job, run_job
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.hashing import id_rows
from tests.support.marks import slow
from tests.support.storage_faults import Store

ROWS = id_rows(range(12))
JUDGE = {"prompt": {"tokens_column": "draft_token_ids"}}
BETWEEN = {
    "models": {},
    "sql": {"kept": {"sql": "select id, draft_token_ids from draft order by id", "id_column": "id"}},
    "python": {"tidy": {"python": "tidy.py:tidy", "id_column": "id"}},
}
with_each_step_between = pytest.mark.parametrize(
    "between", ["python", *(pytest.param(name, marks=pytest.mark.slow) for name in ("models", "sql"))]
)
TIDY = """
    def tidy(row):
        print("tidying")
        return {"id": row["id"], "draft_token_ids": row["draft_token_ids"]}
"""


@pytest.fixture
def mill(hashing_mill):
    hashing_mill.write("tidy.py", TIDY)
    return hashing_mill


def job(mill, steps, rows=ROWS, out="out", limit=None, **sections):
    settings = {"input": {"id_column": "id", "limit": limit}, "output": {"rows_per_part": 5}}
    return mill.job(rows, out, steps=steps, **settings, **sections)


def computed(result, *names):
    return [result.steps[name].rows_computed for name in names]


def stale(folder, names):
    return [name for name in names if open_output(folder / name).status["stale"]]


@pytest.mark.slow
@with_each_step_between
def test_trying_a_judge_on_three_rows_keeps_the_rows_of_the_other_steps(mill, between, capsys):
    def steps(seed):
        last = {"from": "draft", **JUDGE}
        return {"draft": {}, **BETWEEN[between], "judge": JUDGE | {"sampling": {"seed": seed}}, "other": last}

    run_job(job(mill, steps(0)))
    for seed, limit in [(1, 3), (2, 3), (2, 2), (2, 6)]:
        trial = run_job(job(mill, steps(seed), limit=limit), overwrite=True)
        assert (computed(trial, "draft", "other"), len(trial.steps["judge"].table())) == ([0, 0], limit)
    full = run_job(job(mill, steps(2)))
    assert computed(full, "draft", "judge", "other") == [0, 6, 0]
    assert capsys.readouterr().err.count("tidying") == 12 * (between == "python")
    fresh = run_job(job(mill, steps(2), out="fresh"))
    assert all(step.table() == full.steps[name].table() for name, step in fresh.steps.items())
    assert not list(mill.folder.glob("out/*/_rowmill/saved/*"))


def test_a_limit_keeps_the_rows_of_a_job_without_steps(mill):
    first = mill.run(ROWS, "out", output={"rows_per_part": 5})
    assert mill.run(ROWS, "out", overwrite=True, input={"limit": 3}).table == first.table[:3]
    again = mill.run(ROWS, "out")
    assert (again.result.rows_computed, again.table) == (0, first.table)
    assert not list(again.folder.glob("_rowmill/saved/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "later",
    [
        {"judge": JUDGE | {"input": {"where": "is_new"}}},
        {"kept": {"sql": "from draft where is_new order by id", "id_column": "id"}, "judge": JUDGE},
    ],
    ids=["where", "sql"],
)
def test_a_filtered_step_may_have_fewer_rows_tonight(mill, later, log):
    for new_rows in (12, 2, 0, 12):
        rows = [row | {"is_new": row["id"] < new_rows} for row in ROWS]
        assert main(["run", str(job(mill, {"draft": {}, **later}, rows))]) == 0
        assert open_output(mill.folder / "out").table()["id"].to_pylist() == list(range(new_rows))
    assert len(mill.take_prompts()) == 2 * 12


@pytest.mark.parametrize(
    "first",
    [{}, {"all": {"sql": "from input", "id_column": "id"}}, {"all": {"python": "same.py:same", "id_column": "id"}}],
    ids=["model", "sql", "python"],
)
def test_an_input_that_shrinks_is_refused_and_the_folder_stays_as_it_was(mill, first):
    mill.write("same.py", "def same(row): return row")
    steps, store = {**first, "draft": {}, "judge": JUDGE}, Store(LocalFileSystem, mill.folder)
    run_job(job(mill, steps))
    before = store.files()
    with pytest.raises(JobError, match=r"(?s)12 input rows, and this run has 4.*--overwrite"):
        run_job(job(mill, steps, ROWS[:4]))
    assert store.files() == before
    assert run_job(job(mill, steps, ROWS[:4]), overwrite=True).rows == 4


@pytest.mark.slow
@with_each_step_between
def test_combinations_that_agree_up_to_a_step_compute_it_once(mill, between, capsys):
    def run(seeds):
        matrix = {"steps.judge.sampling.seed": seeds, "steps.draft.sampling.seed": [0, 1]}
        result = run_job(job(mill, {"draft": {}, **BETWEEN[between], "judge": JUDGE}, matrix=matrix))
        return list(result.combinations.values()), [len(prompt) == 2 for prompt in mill.take_prompts()]

    _, is_draft = run([1, 2])
    assert (sum(is_draft), len(is_draft)) == (2 * 12, (2 + 4) * 12)
    (added, *_), is_draft = run([3, 1, 2])
    assert (sum(is_draft), len(is_draft)) == (0, 2 * 12)
    assert capsys.readouterr().err.count("tidying") == 2 * 12 * (between == "python")
    alone = {"draft": {}, **BETWEEN[between], "judge": JUDGE | {"sampling": {"seed": 3}}}
    assert added.table() == run_job(job(mill, alone, out="alone")).table()


def test_combinations_that_have_left_the_matrix_still_share_and_the_plan_counts_shared_work_once(mill):
    def matrix(seeds):
        return job(mill, {"draft": {}, "judge": JUDGE}, matrix={"steps.judge.sampling.seed": seeds})

    drafts = [combination["steps"]["draft"] for combination in plan_job(matrix([1, 2]))["combinations"].values()]
    assert [(draft["rows_reused"], draft.get("shared_with")) for draft in drafts] == [
        (0, None),
        (12, "steps.judge.sampling.seed=1"),
    ]
    run_job(matrix([1, 2]))
    (only,) = run_job(matrix([3])).combinations.values()
    assert computed(only, "draft", "judge") == [0, 12]


@pytest.mark.parametrize(
    "slip",
    [
        slow("assert row['id'] == 0"),
        pytest.param("assert row['id'] != 7", marks=pytest.mark.slow),
        "row['draft_token_ids'] = [5]",
        pytest.param("raise ValueError", marks=pytest.mark.slow),
    ],
    ids=["most fail", "one fails", "other prompts", "all fail"],
)
def test_undoing_a_slip_in_one_step_computes_nothing_in_the_next(mill, slip, log):
    path = job(mill, {"draft": {}, **BETWEEN["python"], "judge": JUDGE})
    first = run_job(path).table()
    for attempt in range(2):
        mill.write("tidy.py", TIDY.replace('print("tidying")', f"{slip}  # {attempt}"))
        assert run_job(path).table() != first
    mill.write("tidy.py", TIDY)
    undone = run_job(path)
    assert (computed(undone, "judge"), undone.table()) == ([0], first)
    run_job(job(mill, {"draft": {}, **BETWEEN["python"], "judge": JUDGE}, ROWS[:11]), overwrite=True)
    assert not list(mill.folder.glob("out/*/_rowmill/saved/*"))


def test_a_night_that_changes_few_rows_keeps_no_old_ones(mill):
    for rows in (ROWS, ROWS[1:]):
        run_job(job(mill, {"draft": {}, "judge": JUDGE}, id_rows(range(20, 30)) + rows))
    assert not list(mill.folder.glob("out/*/_rowmill/saved/*"))


def test_a_removed_step_is_out_of_date_once_its_source_changes(mill):
    run_job(job(mill, {"draft": {}, "judge": JUDGE, "last": {"sql": "from judge"}}))
    run_job(job(mill, {"draft": {}}))
    assert len(open_output(mill.folder / "out/last").table()) == 12
    run_job(job(mill, {"draft": {"sampling": {"seed": 5}}}), overwrite=True)
    for name in ("judge", "last"):
        with pytest.raises(JobError, match="out of date"):
            open_output(mill.folder / "out" / name).table()


def test_a_removed_step_is_out_of_date_once_the_input_that_it_read_changes(mill):
    mill.write_rows(ROWS, "other.jsonl")
    removed = {
        "side": {"from": "input"},
        "after": {"sql": "from side"},
        "apart": {"input": {"uri": "other.jsonl"}, "prompt": {"tokens_column": "ids"}},
    }
    run_job(job(mill, {"draft": {}} | removed, ROWS[:11]))
    run_job(job(mill, {"draft": {}}, ROWS[:11]))
    assert stale(mill.folder / "out", removed) == []
    run_job(job(mill, {"draft": {}}))
    assert stale(mill.folder / "out", removed) == ["side", "after"]
    assert computed(run_job(job(mill, {"draft": {}} | removed)), "side", "apart") == [1, 0]


@pytest.mark.parametrize("steps", [None, {"draft": {}, "last": {"sql": "from draft"}}], ids=["job", "steps"])
def test_a_combination_that_has_left_the_matrix_is_out_of_date_once_the_input_changes(mill, steps):
    def run(lengths, rows):
        matrix = {"matrix": {"sampling.max_new_tokens": lengths}} | ({"steps": steps} if steps else {})
        return list(run_job(mill.job(rows, "out", input={"id_column": "id"}, **matrix)).combinations.values())

    left = Path(run([1, 2], ROWS[:11])[1].output)
    run([1], ROWS[:11])
    assert len(open_output(left).table()) == 11
    run([1], ROWS)
    assert not open_output(left).status["complete"] and not list(left.rglob("_SUCCESS"))
    with pytest.raises(JobError, match="is unfinished" if steps else "out of date"):
        open_output(left).table()
    back = run([1, 2], ROWS)[1]
    assert (back.steps.get("draft", back).rows_computed, len(back.table())) == (1, 12)


@pytest.mark.parametrize(
    ("second_input", "expected"), [("saved again", []), ("another file", ["side"]), ("another frame", ["side"])]
)
def test_a_removed_step_follows_the_inputs_rows_and_not_its_name_or_time(mill, second_input, expected):
    def run(steps, rows, name):
        path = mill.job(None, "out", steps=steps, input={"uri": mill.write_rows(rows, name).name})
        run_job(path, data=pd.DataFrame(rows) if second_input == "another frame" else None)

    run({"draft": {}, "side": {"from": "input"}}, ROWS[:11], "monday.jsonl")
    if second_input == "saved again":
        os.utime(mill.folder / "monday.jsonl", (0, 0))
    run({"draft": {}}, *((ROWS[:11], "monday.jsonl") if second_input == "saved again" else (ROWS, "tuesday.jsonl")))
    assert stale(mill.folder / "out", ["side"]) == expected


@pytest.mark.parametrize(
    ("before", "new"),
    [({}, {"sql": "from input"}), ({}, {}), ({"old": {"sql": "from input"}}, {"sql": "from input"})],
    ids=["a query", "a model", "renamed"],
)
def test_an_input_that_shrinks_is_refused_also_under_a_new_first_step(mill, before, new):
    last = {"last": {"prompt": {"tokens_column": "ids"}}}
    first = run_job(job(mill, before | last)).table()
    path = job(mill, {"new": new} | last, ROWS[:2])
    with pytest.raises(JobError, match=r"(?s)last holds results of 12 input rows, and this run has 2.*only new"):
        run_job(path)
    assert open_output(mill.folder / "out").table() == first
    assert run_job(path, overwrite=["new"]).rows == 2


def test_a_new_step_may_read_a_small_table_beside_the_input(mill):
    labels = {"labels": {"input": {"uri": mill.write_rows(ROWS[:1], "labels.jsonl").name}}}
    run_job(job(mill, {"draft": {}, "both": {"sql": "from draft"}, "judge": JUDGE}))
    both = {"sql": "select draft.* from draft, labels"}
    assert run_job(job(mill, {"draft": {}, **labels, "both": both, "judge": JUDGE})).rows == 12


def test_a_function_that_is_not_given_the_rows_position_is_not_called_again_when_that_moves(mill):
    tidy = {"python": "tidy.py:tidy", "input": {"keep_columns": ["id", "draft_token_ids"]}}
    run_job(job(mill, steps := {"draft": {}, "tidy": tidy}, ROWS[1:]))
    assert computed(run_job(job(mill, steps)), "draft", "tidy") == [1, 1]


def test_a_renamed_step_can_reuse_its_old_folder(mill):
    first = run_job(job(mill, {"draft": {}})).table()
    renamed = run_job(job(mill, {"answer": {"output": {"reuse_from": "out/draft"}}}))
    assert renamed.rows_computed == 0 and renamed.table()["answer_token_ids"] == first["draft_token_ids"]


def test_a_damaged_plan_of_a_removed_step_stops_no_run(mill):
    run_job(job(mill, {"draft": {}, "judge": JUDGE}, ROWS[:11]))
    (mill.folder / "out/judge/_rowmill/plan.json").write_text("{")
    assert computed(run_job(job(mill, {"draft": {}})), "draft") == [1]
