import math
import re
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from lm_eval.api.metrics import mean_stderr, perplexity, weighted_perplexity
from scipy import stats

from rowmill.runner.metrics import grade, metric_lines
from rowmill.runner.metrics.estimates import Terms, estimate, paired_difference
from rowmill.schemas import Job, JobError
from rowmill.schemas.stored import RULES_VERSION
from tests.support.texts import prompts

CHOOSE = {"kind": "choose", "choices": ["mill", "river", "1"]}


def credit(texts, target, **metric):
    """For one row whose samples are `texts`; None stands for one that failed."""
    sections = {"sampling": {"n": len(texts)}, "metrics": [{"target": "t"} | metric]}
    job = Job(input={"uri": "i"}, model={"uri": "m"}, output={"uri": "o"}, **sections)
    samples = [{"t": target, "out_text": text, "out_error": "x: y" if text is None else None} for text in texts]
    table = SimpleNamespace(
        job=job,
        plan=SimpleNamespace(rules_version=RULES_VERSION),
        input_schema=pa.schema([]),
        column_names=list(samples[0]),
        holds_numbers_as_text=False,
        holds_lists_as_text=lambda column: False,
        rows=lambda columns: [samples],
    )
    return estimate(grade(table, job.metrics)[0].terms).value


@pytest.mark.parametrize(
    ("text", "target", "settings", "expected"),
    [
        (" Paris\n", "Paris", {}, 1),
        ("paris", "Paris", {}, 0),
        ("paris", ["Rome", "Paris"], {"ignore_case": True}, 1),
        ("so #### 1,200 or 5", "3 * 400\n#### 1200", {"regex": r"#### ([\d,]+)", "ignore": ","}, 1),
        ("3 and 18", 18.0, {"regex": r"\d+"}, 0),
        ("3 and 18", 18, {"regex": r"\d+", "match": "last"}, 1),
        ("B", "(7) is B", {"target_regex": r"is (\w)"}, 1),
        ("no number", "18", {"regex": r"\d+"}, 0),
        (None, "18", {}, 0),
        ("18", None, {}, None),
    ],
)
def test_exact_match(text, target, settings, expected):
    assert credit([text], target, kind="exact_match", **settings) == expected


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_answer(k):
    texts = ["a", "b", None, "a", "c", "d"]
    expected = np.mean(["a" in draw for draw in combinations(texts, k)])
    assert credit(texts, "a", kind="pass_at_k", k=k) == pytest.approx(expected)


@pytest.mark.parametrize(("texts", "expected"), [("1 2 2", 0), ("x x x 1", 1), ("1 2 2 1", 1), ("2 1", 0), ("x", 0)])
def test_majority_vote(texts, expected):
    assert credit(texts.split(), "1", kind="majority_vote", regex=r"\d") == expected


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


def test_the_standard_error_of_a_perplexity_agrees_with_the_bootstrap():
    generator = np.random.default_rng(0)
    weights = generator.integers(5, 200, 500).astype(float)
    amounts = weights * generator.normal(3, 0.4, 500)
    draws = generator.integers(0, 500, (4000, 500))
    expected = np.exp(amounts[draws].sum(1) / weights[draws].sum(1)).std()
    found = estimate(Terms(amounts, weights, *np.zeros((2, 500)), exponential=True))
    assert found.standard_error == pytest.approx(expected, rel=0.05)


def test_the_paired_interval_agrees_with_scipy():
    generator = np.random.default_rng(0)
    first = generator.random(400) < 0.5
    second = first ^ (generator.random(400) < 0.1)
    found = paired_difference(
        *(Terms(side.astype(float), np.ones(400), *np.zeros((2, 400))) for side in (first, second))
    )
    expected = stats.ttest_rel(second.astype(float), first.astype(float)).confidence_interval()
    assert found["interval"] == pytest.approx(list(expected), abs=1e-3)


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
