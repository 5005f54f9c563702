import math
import re

import numpy as np
import pytest
from lm_eval.api.metrics import mean_stderr, perplexity, weighted_perplexity
from scipy import stats

from rowmill.runner.metrics import metric_lines
from rowmill.schemas import JobError
from tests.support.texts import prompts

CHOOSE = {"kind": "choose", "choices": ["mill", "river", "1"]}


def test_accuracy_by_index_by_text_and_by_group_with_a_failed_row(mill):
    rows = [
        {"prompt": text, "i": n % 3, "t": CHOOSE["choices"][n % 3], "g": n % 2} for n, text in enumerate(prompts(30))
    ]
    rows = [row | {"from_csv": str(row["i"])} for row in [*rows, rows[0] | {"prompt": None}]]
    metrics = [{"kind": "accuracy", "target": name, "name": name, "by": "g"} for name in ("i", "t", "from_csv")]
    run = mill.run(rows, task=CHOOSE, metrics=metrics)
    right = [float(chosen == row["i"]) for chosen, row in zip(run["out_choice_index"], rows, strict=True)]
    assert 0 < sum(right) < 30
    for found in run.manifest["metrics"]:
        assert (found["value"], found["standard_error"]) == pytest.approx((sum(right) / 31, mean_stderr(right)))
        assert (found["rows"], found["rows_failed"], found["rows_left_out"]) == (31, 1, 0)
        assert found["groups"]["1"]["value"] == pytest.approx(np.mean(right[1::2]))
    assert "(31 rows, 1 failed)" in metric_lines(run.result.metrics)[0]


def test_perplexities_and_means(mill):
    texts = [f"{text} é" for text in prompts(20)]
    metrics = [{"kind": "perplexity", "per": per} for per in ("token", "word", "byte")]
    run = mill.run([*texts, ""], task={"kind": "score"}, metrics=[*metrics, {"kind": "mean", "column": "out_logprob"}])
    logprobs, (*found, mean) = run["out_logprob"][:-1], run.result.metrics
    sizes = [run["out_scored_tokens"][:-1], [len(t.split()) for t in texts], [len(t.encode()) for t in texts]]
    assert [each["value"] for each in found] == pytest.approx(
        [weighted_perplexity(list(zip(logprobs, size, strict=True))) for size in sizes]
    )
    assert (mean["value"], mean["standard_error"]) == pytest.approx((np.mean(logprobs), stats.sem(logprobs)))
    assert {(each["rows_failed"], each["rows_left_out"]) for each in run.result.metrics} == {(1, 1)}


def test_perplexity_per_row(mill):
    task = {"kind": "score", "continuation": " the mill"}
    run = mill.run(prompts(9), task=task, metrics=[{"kind": "perplexity", "per": "row"}])
    assert run.result.metrics[0]["value"] == pytest.approx(perplexity(run["out_logprob"]))


def test_other_metrics_recompute_no_row_and_need_no_kept_column(mill):
    rows, settings = [{"prompt": "a", "x": 1}, {"prompt": "b", "x": 4}], {"input": {"keep_columns": []}}
    mill.run(rows, "out", **settings)
    run = mill.run(rows, "out", metrics=[{"kind": "mean", "column": "x"}], **settings)
    assert (run.result.workers, run.manifest["metrics"][0]["value"]) == (0, 2.5)
    assert math.isclose(run.result.metrics[0]["standard_error"], 1.5)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ({"kind": "perplexity"}, "needs task.kind score"),
        ({"kind": "exact_match", "target": "promt"}, "Did you mean 'prompt'?"),
        ({"kind": "exact_match"}, "metrics.0.target: it is required"),
        ({"kind": "exact_match", "target": "prompt", "regex": "("}, "not a regular expression"),
        ({"kind": "pass_at_k", "target": "prompt", "k": 2}, "Raise sampling.n"),
        ({"kind": "mean", "column": "out_logprob", "k": 2}, "metrics.0.k: it applies to kind pass_at_k"),
        ({"kind": "acuracy"}, "Did you mean 'accuracy'?"),
    ],
)
def test_a_wrong_metric_is_refused_before_the_run(mill, metric, message):
    with pytest.raises(JobError, match=re.escape(message)):
        mill.run(["a"], "out", metrics=[metric])
    assert not (mill.folder / "out").exists()
