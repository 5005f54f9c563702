import json
import shutil
import subprocess
import time

import duckdb
import pytest

from rowmill.runner import open_output, plan_job, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import JobError, load_job
from tests.support.marks import slow
from tests.support.mill import ROWMILL, read_output

ROWS = [{"id": f"q{at}", "question": f"question {at} of the mill"} for at in range(6)]
DRAFT = {"prompt": {"column": "question"}, "sampling": {"n": 3, "temperature": 1}}
JUDGE = {"prompt": {"template": "{{ question }} {{ draft_text }}?"}, "task": {"kind": "choose", "choices": ["a", "b"]}}
REWRITE = {"prompt": {"template": "{{ draft_text }} {{ judge_choice }}"}, "sampling": {"temperature": 1}}
BEST = "select id, arg_max(draft_text, judge_choice_probabilities[1]) as answer from judge group by all order by id"
THREE = {"draft": DRAFT, "judge": JUDGE, "rewrite": REWRITE}
BY_ID = {"input": {"id_column": "id"}}


def computed(result):
    return [step.rows_computed for step in result.steps.values()]


@pytest.mark.parametrize("ids", [slow(["id"]), []], ids=["by id", "by position"])
def test_steps_equal_the_same_jobs_run_by_hand(mill, ids):
    result = mill.steps(ROWS, THREE | {"best": {"sql": BEST}}, input={"id_column": ids})
    source, later = {"uri": "rows.jsonl", "id_column": ids}, [*(ids or ["draft_row"]), "draft_sample_index"]
    for name, settings in THREE.items():
        by_hand = mill.run(out=name, input=source, output={"prefix": f"{name}_"}, **settings).table
        assert read_output(mill.folder / "out" / name) == by_hand == result.steps[name].table()
        source = {"uri": name, "id_column": later}
    judge = read_output(mill.folder / "judge")  # noqa: F841  DuckDB finds it by its name.
    assert result.table().to_pylist() == duckdb.sql(BEST).to_arrow_table().to_pylist()
    assert (result.ok, result.rows, result.reproducibility) == (True, 6, "row")
    assert (mill.folder / "out/_SUCCESS").exists() and verify_output(mill.folder / "out")["problems"] == []


def test_an_edit_computes_only_what_it_touches(mill):
    steps = THREE | {"best": {"sql": BEST}}
    assert computed(mill.steps(ROWS, steps, **BY_ID)) == [18, 18, 18, 6]
    written = (mill.folder / "out/_SUCCESS").stat().st_mtime_ns
    assert computed(mill.steps(ROWS, steps, **BY_ID)) == [0, 0, 0, 0]
    assert (mill.folder / "out/_SUCCESS").stat().st_mtime_ns == written
    edited = [{"id": "new", "question": "first"}, ROWS[0] | {"question": "another"}, *ROWS[1:]]
    assert computed(mill.steps(edited, steps, **BY_ID)) == [6, 6, 6, 7]
    steps["judge"] = JUDGE | {"prompt": {"template": "{{ draft_text }}!"}}
    with pytest.raises(JobError, match=r"(?s)step judge: .*prompt.template was.*--overwrite"):
        mill.steps(ROWS, steps, input={"id_column": "id"}, output={"max_removed_fraction": 1})
    before = read_output(mill.folder / "out/judge")["judge_choice"].to_pylist()
    result = mill.steps(edited, steps, overwrite=True, **BY_ID)
    after = result.steps["judge"].table()["judge_choice"].to_pylist()
    assert computed(result)[:3] == [0, 21, sum(a != b for a, b in zip(before, after, strict=True))]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"prompt": {"template": "{{ draft_txt }}"}}, "step last: .*draft_text"),
        ({"model": {"uri": "./absent"}}, "step last: model.uri"),
        ({"input": {"where": "draft_reason = 1"}}, "step last: input.where.*draft_reason"),
        ({"input": {"chunk": {"column": "body"}}}, "step last: input.chunk.column"),
        ({"sql": "select absent from draft"}, "step last: sql.*absent"),
        ({"sql": "from drafts"}, "Did you mean 'draft'"),
        ({"sql": "select id, id from draft"}, "two of its columns"),
        ({"sql": "from draft", "id_column": "key"}, "step last: id_column"),
        ({"sql": "from draft", "sampling": {"n": 2}}, "steps.last.sampling: it does not apply"),
        ({"python": "absent.py:tidy"}, "step last: python.*no such file"),
        ({"python": "tidy"}, "as in clean.py:tidy"),
        ({"from": "draf"}, "Did you mean 'draft'"),
        ({"sampling": {"max_tokens": 1}}, "job.yaml:\\d+: sampling.max_tokens"),
        ({"output": {"uri": "elsewhere"}}, "steps.last.output.uri"),
        ({"metrics": [{"kind": "mean", "column": "draft_text_length"}]}, "step last: metrics.0.column"),
        (None, "steps.last: write prompt"),
    ],
)
def test_a_mistake_in_the_last_step_stops_the_first(mill, last, message):
    last = last and {"prompt": {"column": "question"}} | last if not {"sql", "python"} & set(last or ()) else last
    for attempt in (run_job, plan_job):
        with pytest.raises(JobError, match=message):
            attempt(mill.job(ROWS, "out", steps={"draft": DRAFT, "last": last}))
    assert not (mill.folder / "out").exists()


@pytest.mark.slow
def test_a_row_that_failed_passes_through(mill):
    rows = [*ROWS[:2], {"id": "empty", "question": None}]
    steps = {"draft": DRAFT | {"errors": {"max_fraction": 0.5}}, "judge": JUDGE, "rewrite": REWRITE}
    result = mill.steps(rows, steps, **BY_ID)
    assert [step.errors for step in result.steps.values()] == [{"null_value": 3}, {"upstream": 3}, {"upstream": 3}]
    assert result.ok and result.table(where="id = 'empty'")["rewrite_text"].null_count == 3
    assert verify_output(mill.folder / "out")["ok"]


def test_branches_defaults_and_shared_metrics(mill):
    steps = {
        "short": {"sampling": {"max_new_tokens": 2}},
        "long": {"from": "input", "sampling": {"temperature": None}},
        "judge": {"task": {"kind": "choose", "choices": ["a", "b"]}},
        "both": {"sql": "select id, short_text, long_text from short join long using (id) join input using (id)"},
    }
    metrics = [{"kind": "exact_match", "target": "id"}, {"kind": "mean", "column": "judge_choice_index"}]
    shared = {"prompt": {"column": "question"}, "sampling": {"temperature": 2}, "metrics": metrics}
    result = mill.steps(ROWS, steps, **shared)
    assert [m["name"] for m in result.metrics] == [
        "short.exact_match",
        "long.exact_match",
        "judge.mean_judge_choice_index",
    ]
    assert "short_text" not in result.steps["long"].table().column_names and len(result.table()) == 6
    assert [set(result.steps[n].table()[f"{n}_temperature"].to_pylist()) for n in ("short", "long")] == [{2}, {0}]
    work = load_job(mill.folder / "job.yaml", ["steps.judge.prompt.template={{ id }} 1.0", "steps.both=null"])
    assert [step.job.prompt.template for step in work.steps] == [None, None, "{{ id }} 1.0"]


def test_the_commands_understand_the_whole(mill, capsys, log):
    def printed(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr().out

    rows, out = [*ROWS, {"id": "<b>", "question": None}], mill.folder / "out"
    job = mill.job(rows, "out", steps={"draft": DRAFT, "judge": JUDGE, "best": {"sql": BEST}})
    assert "its rows are known after draft" in printed("plan", job) and not out.exists()
    assert "judge: 21 rows" in printed("run", job, status=3)
    assert [step["finished"] for step in json.loads(printed("plan", job, "--json"))["steps"].values()] == [True] * 3
    assert "step best" in printed("status", out) and open_output(out).status["complete"]
    assert "answer" in printed("show", out) and "draft: 3 failed rows" in printed("show", out, "--errors")
    assert "7 rows in" in printed("export", out, mill.folder / "best.csv")
    report = (out / "_rowmill/report.html").read_text()
    assert "../judge/_rowmill/report.html" in report and "&lt;b&gt;" in report and str(mill.folder) not in report
    moved = shutil.move(out, mill.folder / "moved")
    assert "7 of 7 rows recomputed" in printed("verify", moved)
    (moved / "judge/data/part-00000.parquet").write_bytes(b"PAR1")
    assert "MISMATCH  judge: data/part-00000.parquet" in printed("verify", moved, status=1)


@pytest.mark.slow
def test_a_kill_in_each_step_changes_no_bit_and_a_model_loads_once(spawning_mill):
    mill, rows = spawning_mill, [{"id": at, "question": f"question {at}"} for at in range(24)]
    sections = {"steps": THREE, "output": {"rows_per_part": 1}, "hardware": {"max_batch_rows": 2, "data_parallel": 1}}
    whole = mill.command("run", mill.job(rows, "whole", **sections), "--verbose")
    assert (whole.returncode, whole.stderr.count("Loaded the model")) == (0, 1)
    job = mill.job(rows, "out", **sections)
    for name in THREE:
        with subprocess.Popen([*ROWMILL, "run", str(job)], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any((mill.folder / "out" / name).glob("data/*")):
                time.sleep(0.002)
            process.kill()
        assert not (mill.folder / "out" / name / "_SUCCESS").exists() and not (mill.folder / "out/_SUCCESS").exists()
    assert run_job(job).steps["rewrite"].rows_reused
    assert all(read_output(mill.folder / "out" / name) == read_output(mill.folder / "whole" / name) for name in THREE)


@pytest.mark.parametrize(
    ("between", "where", "errors"),
    [
        ({"s": {"sql": "select * from a"}}, None, [None, "upstream"]),
        ({}, "a_finish_reason is not null", [None, "upstream"]),
        ({}, "a_error is null", [None]),
        ({}, "a_error is not null", [None]),
    ],
)
def test_a_failed_row_stays_failed_unless_a_condition_names_the_errors(mill, between, where, errors):
    steps = {"a": {}, **between, "b": {"input": {"where": where}, "prompt": {"column": "other"}}}
    rows = [{"prompt": each, "other": "a"} for each in ("the mill", None)]
    found = mill.steps(rows, steps, errors={"max_fraction": 0.5}).table()["b_error"].to_pylist()
    assert [each and each.partition(":")[0] for each in found] == errors
