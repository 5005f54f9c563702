import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from rowmill.runner.metrics.estimates import Terms, estimate, paired_difference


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


def test_the_error_of_a_macro_f1_is_that_of_the_jackknife():
    generator = np.random.default_rng(0)
    gold = generator.choice(3, 400, p=[0.6, 0.3, 0.1])
    chosen = np.where(generator.random(400) < 0.6, gold, generator.choice(3, 400))
    without = [f1_score(np.delete(gold, at), np.delete(chosen, at), average="macro") for at in range(400)]
    found = estimate(Terms(np.zeros(400), np.ones(400), *np.zeros((2, 400)), labels=np.stack([gold, chosen], axis=1)))
    assert found.standard_error == pytest.approx(np.std(without) * 399**0.5, rel=0.03)
