"""`rowmill try`, `--overwrite-only`, and `plan --measure` over steps."""

import pytest

from rowmill.runner import plan_job, run_job
from rowmill.runner.audit.tryout import try_rows
from rowmill.runner.cli import main
from rowmill.schemas import JobError, load_job

ROWS = [{"id": f"q{at}", "question": f"question {at} of the mill"} for at in range(8)]
STEPS = {
    "draft": {"prompt": {"column": "question"}, "sampling": {"n": 2, "temperature": 1}},
    "judge": {"prompt": {"template": "{{ draft_text }}?"}, "input": {"where": "id >= 'q4'"}},
    "best": {"sql": "select id, max(judge_text) as answer from judge group by all order by id", "id_column": "id"},
}
NEW_JUDGE = "steps.judge.prompt.template={{ question }} {{ draft_text }}!"


@pytest.fixture
def job(mill):
    return mill.job(ROWS, "out", steps=STEPS, input={"id_column": "id"})


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_an_edited_step_is_tried_on_stored_rows_and_gives_what_a_run_will(mill, job):
    old, before = run_job(job), files_in(mill.folder / "out")
    old_texts = old.steps["judge"].table()["judge_text"].to_pylist()
    judge, best = try_rows(load_job(job, [NEW_JUDGE]), None, 3)
    assert files_in(mill.folder / "out") == before
    assert (judge.label, judge.result.rows_computed, judge.rows_changed, best.label) == (
        "step judge",
        3,
        3,
        "step best",
    )
    new = run_job(load_job(job, [NEW_JUDGE]), overwrite=["judge"])
    assert [step.rows_computed for step in new.steps.values()] == [0, 8, 4]
    new_texts = new.steps["judge"].table()["judge_text"].to_pylist()
    assert [(row["id"], row["draft_sample_index"]) for row in judge.rows] == [("q4", "0"), ("q4", "1"), ("q5", "0")]
    for row, old_text, new_text in zip(judge.rows, old_texts, new_texts, strict=False):
        assert old_text in row["old"] and new_text in row["new"] and old_text != new_text


def test_a_finished_step_is_reused_and_a_new_job_writes_nothing(mill, job, capsys, log):
    assert main(["try", str(job), "--rows", "6"]) == 0 and not (mill.folder / "out").exists()
    printed = capsys.readouterr().out
    assert "step draft: 12 of 12 rows differ" in printed and "step best: 2 of 2 rows" in printed
    run_job(job)
    (draft,) = try_rows(load_job(job), "draft", 2)
    assert (draft.result.rows_reused, draft.rows_changed, draft.result.workers) == (4, 0, 0)
    assert main(["try", str(job), "--step", "judg"]) == 2 and "Did you mean 'judge'" in capsys.readouterr().err


def test_a_single_job_and_a_matrix_are_tried(mill):
    mill.run(["a mill", "the flour", "bread"], "out")
    (tried,) = try_rows(load_job(mill.folder / "job.yaml", ["sampling.max_new_tokens=3"]), None, 2)
    assert (tried.label, len(tried.rows), tried.rows_changed) == ("", 2, 2)
    matrix = load_job(mill.job(None, "grid", matrix={"sampling.max_new_tokens": [1, 2]}))
    assert [tried.label for tried in try_rows(matrix, None, 1)] == [f"sampling.max_new_tokens={n}" for n in (1, 2)]


def test_a_python_step_is_tried_without_calling_it_again(mill):
    mill.write("tidy.py", "def tidy(row): return row | {'length': len(row['question'])}")
    job = mill.job(ROWS, "out", steps={"tidy": {"python": "tidy.py:tidy", "id_column": "id"}})
    run_job(job)
    (same,) = try_rows(load_job(job), None, 3)
    mill.write("tidy.py", "def tidy(row): return row | {'length': -1}")
    (edited,) = try_rows(load_job(job), None, 3)
    assert (same.result.rows_reused, same.rows_changed, edited.rows_changed) == (3, 0, 3)
    assert "length: 22" in edited.rows[0]["old"] and "length: -1" in edited.rows[0]["new"]


def test_overwrite_only_protects_the_other_steps(mill, job, capsys, log):
    run_job(job)
    assert main(["run", str(job), NEW_JUDGE]) == 2 and "--overwrite-only judge" in capsys.readouterr().err
    before = files_in(mill.folder / "out")
    assert main(["run", str(job), NEW_JUDGE, "steps.draft.sampling.seed=1", "--overwrite-only", "judge"]) == 2
    assert "step draft" in capsys.readouterr().err and files_in(mill.folder / "out") == before
    assert main(["run", str(job), NEW_JUDGE, "steps.draft.sampling.seed=1", "--overwrite-only", "draft"]) == 0
    with pytest.raises(JobError, match="no step 'draft'"):
        run_job(mill.job(["a"]), overwrite=["draft"])


def test_measuring_covers_steps_whose_input_does_not_exist(mill):
    rows = [{"id": f"q{at}", "question": f"question {at}"} for at in range(256)]
    plan = plan_job(mill.job(rows, "out", steps=STEPS, input={"id_column": "id"}), measure=True)
    estimates = [step["estimate"] for step in plan["steps"].values()]
    judge = plan["steps"]["judge"]["estimate"]
    assert judge["seconds"] == pytest.approx(judge["loading_seconds"] + 256 / 64 * judge["sample_seconds"])
    assert plan["estimate"]["seconds"] == pytest.approx(sum(estimate["seconds"] for estimate in estimates))
    assert judge["sample_rows"] > 0 and not (mill.folder / "out").exists()
