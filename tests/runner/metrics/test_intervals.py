import numpy as np
import pytest
from scipy import stats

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
