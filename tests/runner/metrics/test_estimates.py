import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from rowmill.runner.metrics.estimates import (
    NumberedTerms,
    Terms,
    average,
    difference_of_averages,
    estimate,
    paired_difference,
)


def terms(values, **own):
    return Terms(np.array(values, float), np.ones(len(values)), *np.zeros((2, len(values))), **own)


@pytest.mark.parametrize(("right", "rows"), [(10, 10), (0, 4), (1, 1), (3, 10), (450, 1319)])
def test_a_share_has_wilsons(right, rows):
    found = estimate(terms([1] * right + [0] * (rows - right), is_share=True))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, rows).proportion_ci(method="wilson"))


@pytest.mark.parametrize("rows", [2, 3, 5, 6, 30, 500])
def test_a_mean_has_students(rows):
    values = np.random.default_rng(rows).normal(5, 2, rows)
    found = estimate(terms(values))
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-3)


def test_two_runs_with_nothing_right_may_still_differ():
    low, high = paired_difference(*[terms([0] * 4, is_share=True)] * 2)["interval"]
    assert -low == high > 0.4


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


@pytest.mark.slow
def test_the_error_of_a_macro_f1_is_that_of_the_jackknife():
    generator = np.random.default_rng(0)
    gold = generator.choice(3, 400, p=[0.6, 0.3, 0.1])
    chosen = np.where(generator.random(400) < 0.6, gold, generator.choice(3, 400))
    without = [f1_score(np.delete(gold, at), np.delete(chosen, at), average="macro") for at in range(400)]
    found = estimate(Terms(np.zeros(400), np.ones(400), *np.zeros((2, 400)), labels=np.stack([gold, chosen], axis=1)))
    assert found.standard_error == pytest.approx(np.std(without) * 399**0.5, rel=0.03)


def numbered(values, first=0, **own):
    return NumberedTerms.of(terms(values, **own), first + np.arange(len(values)))


def test_an_average_has_students_interval_of_each_rows_mean_in_whatever_order_the_rows_are():
    rng = np.random.default_rng(0)
    values, order = rng.normal(0, 3, 20) + rng.normal(0, 1, (3, 20)), rng.permutation(20)  # [seeds, rows]
    found = average([*map(numbered, values[:2]), NumberedTerms.of(terms(values[2, order]), order)])
    means = values.mean(axis=0)
    assert (found["value"], found["standard_error"]) == pytest.approx((values.mean(), stats.sem(means)))
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval(), rel=1e-3)


@pytest.mark.parametrize("right", [0, 3, 10])
def test_equal_tables_are_no_more_evidence_than_one(right):
    found = average([numbered([1] * right + [0] * (10 - right), is_share=True)] * 5)
    assert (found["low"], found["high"]) == pytest.approx(stats.binomtest(right, 10).proportion_ci(method="wilson"))


def test_tables_with_rows_of_their_own_are_independent_and_a_small_one_widens_the_interval():
    small, large = np.random.default_rng(1).normal(0, 1, 200), np.random.default_rng(2).normal(5, 1, 2000)
    found = average([numbered(small), numbered(large, first=200)])
    assert found["value"] == pytest.approx((small.mean() + large.mean()) / 2)
    assert found["standard_error"] == pytest.approx(np.hypot(stats.sem(small), stats.sem(large)) / 2, rel=0.01)
    # A share of 0.1 in the small table alone would often give no right row, and it makes the average 0.05.
    assert average([numbered([0] * 10, is_share=True), numbered([0] * 1000, first=10, is_share=True)])["high"] > 0.05


@pytest.mark.parametrize("kind", ["perplexity", "macro F1", "mean with gaps"])
def test_the_standard_error_of_an_average_is_the_jackknifes_over_rows(kind):
    rng, rows = np.random.default_rng(3), 300
    ease, right, zeros = rng.random(rows), rng.integers(3, size=rows), np.zeros((2, rows))
    if kind == "macro F1":
        picks = np.where(rng.random((3, rows)) < ease, right, rng.integers(3, size=(3, rows)))
        tables = [terms(right == picked, is_share=True, labels=np.stack([right, picked], 1)) for picked in picks]

        def value(kept):
            counts = np.array([np.bincount(3 * right[kept] + picked[kept]).reshape(3, 3) for picked in picks])
            return np.mean(2 * counts.diagonal(0, 1, 2) / (counts.sum(1) + counts.sum(2)))

        assert value(slice(None)) == pytest.approx(np.mean([f1_score(right, one, average="macro") for one in picks]))
    else:
        weights = rng.integers(kind == "perplexity", 4, (3, rows)).astype(float)
        amounts = weights * (3 * ease + rng.random((3, rows)) + np.arange(3)[:, None])
        tables = [Terms(*pair, *zeros, kind == "perplexity") for pair in zip(amounts, weights, strict=True)]

        def value(kept):
            ratios = amounts[:, kept].sum(axis=1) / weights[:, kept].sum(axis=1)
            return np.mean(np.exp(ratios) if kind == "perplexity" else ratios)

    found = average([NumberedTerms.of(table, np.arange(rows)) for table in tables])
    jackknife = np.std([value(np.arange(rows) != row) for row in range(rows)]) * np.sqrt(rows - 1)
    assert found["value"] == pytest.approx(value(slice(None)))
    assert found["standard_error"] == pytest.approx(jackknife, rel=0.02)
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * jackknife, rel=0.04)


def test_the_interval_of_an_average_share_covers_where_pooling_the_seeds_does_not():
    rng, ours, pooled = np.random.default_rng(4), 0, 0
    for _ in range(300):
        right = rng.random((5, 30)) < rng.beta(0.3, 0.3, 30)  # Most rows are easy or hard under every seed.
        found, naive = average([numbered(seed, is_share=True) for seed in right]), estimate(terms(right.ravel()))
        ours, pooled = ours + (found["low"] <= 0.5 <= found["high"]), pooled + (naive.low <= 0.5 <= naive.high)
    assert 0.92 < ours / 300 < 0.98 and pooled / 300 < 0.8


def test_a_difference_of_averages_is_the_paired_test_of_the_rows_that_both_have():
    rng = np.random.default_rng(5)
    old, new = rng.normal(0, 3, 30) + rng.normal(0, 1, (2, 3, 30))  # Each is [seeds, rows].
    found = difference_of_averages([numbered(seed[:25]) for seed in old], [numbered(seed[5:], 5) for seed in new])
    expected = stats.ttest_rel(new.mean(axis=0)[5:25], old.mean(axis=0)[5:25]).confidence_interval()
    assert found["rows"] == 20 and found["interval"] == pytest.approx(expected, abs=1e-4)
    assert difference_of_averages([numbered([1, 2])], [numbered([1, 2], first=2)])["difference"] is None
