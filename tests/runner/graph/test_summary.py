"""`summary.over`."""

import json
from functools import partial

import numpy as np
import pytest
from scipy import stats

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.metrics import figure
from tests.support.hashing import id_rows

ROWS = [row | {"ease": 10.0 * (row["id"] % 5)} for row in id_rows(range(12))]
SEEDS = {"sampling.seed": [1, 2, 3]}
OVER = {"over": ["sampling.seed"]}
LOGPROB = [{"kind": "mean", "column": "out_logprob", "name": "logprob"}]


def assert_is_students(found, values):
    """`values` are [combinations, rows]."""
    means = np.mean(values, axis=0)
    assert (found["value"], found["standard_error"]) == pytest.approx((means.mean(), stats.sem(means)))
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval(), rel=1e-3)
    assert found["standard_deviation"] == pytest.approx(np.mean(values, axis=1).std(ddof=1))
    assert found["combinations"] == len(values)


def test_averages_cluster_by_row_and_changing_them_computes_and_grades_nothing(hashing_mill, capsys):
    mill = hashing_mill
    mill.write("grade.py", "def score(row):\n    print('grading')\n    return row['ease'] + row['out_logprob']\n")
    metrics = [{"kind": "python", "function": "grade.py:score"}]
    job = partial(mill.job, ROWS, "out", matrix={"input.limit": [8, 12]} | SEEDS, metrics=metrics)
    before = run_job(job())
    plain, files = before.table(), {path: path.read_bytes() for path in mill.folder.glob("out/*-*/**/*.*")}
    mill.take_prompts(), capsys.readouterr()

    after = run_job(job(summary=OVER))
    assert (after.rows_computed, mill.take_prompts(), after.fingerprint) == (0, [], before.fingerprint)
    assert "grading" not in "".join(capsys.readouterr())
    assert files and all(path.read_bytes() == data for path, data in files.items())
    short, long = after.table().to_pylist()
    assert [short, long] == after.averages and (short["input.limit"], long["metric"]) == (8, "score")
    assert "sampling.seed" not in short and verify_output(mill.folder / "out", rows=0)["ok"]
    scores = [combination.grades()["score_verdict"].to_pylist() for combination in after.combinations.values()]
    assert_is_students(short, scores[:3])
    assert_is_students(long, scores[3:])
    assert main(["run", str(job(summary=OVER))]) == 0
    assert f"{figure(long['low'])} to {figure(long['high'])}" in capsys.readouterr().out
    assert run_job(job()).table() == plain


def test_an_average_with_a_failed_combination_has_no_row(hashing_mill, capsys, log):
    mill = hashing_mill
    for name in ("a1", "a2", "b1"):
        mill.write_rows(ROWS, f"{name}.jsonl")
    matrix, uri = {"params.set": ["a", "b"], "sampling.seed": [1, 2]}, "${params.set}${sampling.seed}.jsonl"
    job = mill.job(None, "out", matrix=matrix, input={"uri": uri}, metrics=LOGPROB, summary=OVER)
    assert main(["run", str(job)]) == 2 and "would include a failed combination" in capsys.readouterr().out
    assert open_output(mill.folder / "out").table()["params.set"].to_pylist() == ["a"]
    assert ">failed<" in (mill.folder / "out/_rowmill/report.html").read_text()
    mill.write_rows(ROWS, "b2.jsonl")
    assert [row["combinations"] for row in run_job(job).averages] == [2, 2]


def test_rows_are_the_same_by_their_ids_wherever_they_stand(hashing_mill):
    mill = hashing_mill
    files = [str(mill.write_rows(rows, f"{at}.jsonl")) for at, rows in enumerate([ROWS, ROWS[::-1]])]
    settings = {"input": {"id_column": "id", "keep_columns": ["id"]}, "metrics": [{"kind": "mean", "column": "ease"}]}
    (found,) = run_job(mill.job(matrix={"input.uri": files}, summary={"over": "input.uri"}, **settings)).averages
    assert_is_students(found, [[row["ease"] for row in ROWS]] * 2)


@pytest.mark.parametrize("identity", ["id", "draft_row"])
def test_a_querys_rows_are_the_same_though_their_order_and_values_follow_the_seed(hashing_mill, identity):
    query = f"select ease + floor(draft_logprob / 4) as score, {identity} from draft order by draft_text"
    steps = {"draft": {}, "scored": {"sql": query, "metrics": [{"kind": "mean", "column": "score"}]}}
    result = hashing_mill.steps(ROWS, steps, matrix=SEEDS, summary=OVER)
    scores = [one.table().sort_by(identity)["score"].to_pylist() for one in result.combinations.values()]
    assert [row["metric"] for row in result.averages] == ["scored.mean_score"]
    assert_is_students(result.averages[0], scores)


@pytest.mark.parametrize(
    ("task", "metrics"),
    [
        ({"kind": "choose", "choices": ["a", "b"]}, [{"kind": kind, "target": "gold"} for kind in ("accuracy", "f1")]),
        ({"kind": "score"}, [{"kind": "perplexity"}]),
    ],
)
def test_an_average_is_the_mean_of_the_combinations_own_figures(mill, task, metrics):
    rows = [{"q": f"question {at}", "gold": at % 2} for at in range(8)]
    settings = {"prompt": {"template": "{{ params.lead }} {{ q }}"}, "task": task, "metrics": metrics}
    result = run_job(mill.job(rows, matrix={"params.lead": ["x", "why"]}, summary={"over": "params.lead"}, **settings))
    own = list(zip(*(combination.metrics for combination in result.combinations.values()), strict=True))
    for found, figures in zip(result.averages, own, strict=True):
        assert found["value"] == pytest.approx(np.mean([one["value"] for one in figures]))
        assert found["low"] < found["value"] < found["high"]
        assert found["standard_error"] <= np.mean([one["standard_error"] for one in figures]) * (1 + 1e-9)


def test_the_schema_for_editors_knows_summary(capsys):
    from jsonschema import Draft202012Validator

    main(["schema"])
    validator = Draft202012Validator(json.loads(capsys.readouterr().out))
    assert validator.is_valid({"summary": OVER}) and not validator.is_valid({"summary": {"by": []}})
