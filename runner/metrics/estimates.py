"""A metric's value, standard error and 95% interval, from the terms of its rows.

A metric is a ratio of two sums over input rows, the exponential of one, or a macro F1. Input rows are the independent
units: several samples of one row are no more evidence than that row. The intervals hold for few rows too.
"""

import math
import sys
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from rowmill.schemas.stored import Estimate

_Z = NormalDist().inv_cdf(0.975)
# Student's t by degrees of freedom, where the series in `_mean_interval` is not close enough.
_T_QUANTILES = {1: 12.7062047362, 2: 4.3026527297, 3: 3.1824463053, 4: 2.7764451052}
_MAX_EXPONENT = math.log(sys.float_info.max) - 20  # Leaves room for a standard error.


@dataclass(frozen=True)
class Terms:
    """Arrays with an entry per input row. The metric is sum(amounts) / sum(weights), over rows with a weight."""

    amounts: np.ndarray
    weights: np.ndarray
    failed: np.ndarray
    # Whether a sample of the row reached its token limit.
    cut: np.ndarray
    # Whether the metric is the exponential of that ratio.
    exponential: bool = False
    # Whether every row's value must lie between 0 and 1.
    is_share: bool = False
    # For a macro F1, [rows, 2]: the index of the right label, and of the picked one or -1.
    labels: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Terms":
        return replace(self, **{name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)})

    @property
    def is_bounded(self) -> bool:
        """Whether the metric is a share, or the mean of values that are all 0 or 1."""
        is_count = (self.amounts >= 0) & (self.amounts <= self.weights) & (self.amounts % 1 == 0)
        return self.is_share or (not self.exponential and bool(is_count.all()))


def estimate(terms: Terms) -> Estimate:
    value, scale, influence = _linearise(terms)
    low, high = (value is not None and _interval(terms, value, influence)) or (None, None)
    return Estimate(
        value=value,
        standard_error=None if value is None else _standard_error(scale * influence),
        low=low,
        high=high,
        rows=len(terms.weights),
        rows_failed=int(terms.failed.sum()),
        rows_left_out=len(terms.weights) - len(influence),
        rows_cut=int(terms.cut.sum()),
    )


def paired_difference(first: Terms, second: Terms) -> dict[str, Any]:
    """The second metric minus the first, over the rows that count in both."""
    both = (first.weights > 0) & (second.weights > 0)
    (a, a_scale, a_influence), (b, b_scale, b_influence) = _linearise(first.take(both)), _linearise(second.take(both))
    result: dict[str, Any] = {"first": a, "second": b, "difference": None, "standard_error": None, "interval": None}
    if a is not None and b is not None:
        influence = b_scale * b_influence - a_scale * a_influence
        interval_of = _share_difference_interval if first.is_bounded and second.is_bounded else _mean_interval
        interval = interval_of(b - a, influence)
        result |= {"difference": b - a, "standard_error": _standard_error(influence), "interval": interval}
    return result | {"rows": int(both.sum())}


def _linearise(terms: Terms) -> tuple[float | None, float, np.ndarray]:
    """The delta method: the metric's value, and every counted row's influence on it, as a factor and an array."""
    counted = terms.take(terms.weights > 0)
    if not len(counted.weights):
        return None, 0.0, counted.weights
    if counted.labels is not None:
        return _macro_f1(*counted.labels.T)
    ratio = math.fsum(counted.amounts) / math.fsum(counted.weights)
    influence = (counted.amounts - ratio * counted.weights) / counted.weights.mean()
    if not math.isfinite(ratio) or (terms.exponential and ratio > _MAX_EXPONENT):
        return None, 0.0, influence
    return (math.exp(ratio), math.exp(ratio), influence) if terms.exponential else (ratio, 1.0, influence)


def _macro_f1(right: np.ndarray, picked: np.ndarray) -> tuple[float, float, np.ndarray]:
    """`_linearise` for the mean F1 of the labels that are right or picked at least once."""
    labels, numbers = np.unique([right, picked], return_inverse=True)
    (right, picked), size = numbers.reshape(2, -1), len(labels)
    mentions = np.bincount(right, minlength=size) + np.bincount(picked, minlength=size)
    scores = 2 * np.bincount(right[right == picked], minlength=size) / mentions
    influence = (2 * (right == picked) - scores[right]) / mentions[right] - scores[picked] / mentions[picked]
    count = int((labels >= 0).sum())
    return math.fsum(scores) / count, 1.0, influence * len(right) / count


def _standard_error(influence: np.ndarray) -> float | None:
    rows = len(influence)
    return math.hypot(*(influence - influence.mean())) / math.sqrt(rows * (rows - 1)) if rows > 1 else None


def _interval(terms: Terms, value: float, influence: np.ndarray) -> list[float] | None:
    if terms.is_bounded:
        return _share_interval(value, influence)
    if not terms.exponential:
        return _mean_interval(value, influence)
    logs = _mean_interval(math.log(value), influence)
    return logs and [math.exp(logs[0]), math.exp(min(logs[1], _MAX_EXPONENT))]


def _share_interval(share: float, influence: np.ndarray) -> list[float]:
    """Wilson's interval, with an effective sample size: rows between 0 and 1 vary less than rows that are 0 or 1."""
    rows, squares = len(influence), math.fsum((influence - influence.mean()) ** 2)
    # Adding 1 to both sums keeps a few equal rows from passing for certainty.
    size = rows * (rows * share * (1 - share) + 1) / (squares + 1)
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    margin = _Z * math.sqrt(max(0.0, share * (1 - share)) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return [max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))]


def _share_difference_interval(difference: float, influence: np.ndarray) -> list[float] | None:
    """Bonett and Price's interval for paired rows: as if one more pair had gone each way."""
    rows, squares = len(influence), math.fsum((influence - influence.mean()) ** 2)
    size = rows + 2
    centre = difference * rows / size
    margin = _Z * math.sqrt(((squares + rows * difference**2 + 2) / size - centre**2) / size)
    return [max(-1.0, centre - margin), min(1.0, centre + margin)]


def _mean_interval(mean: float, influence: np.ndarray) -> list[float] | None:
    """Student's t interval, or None if the rows do not vary."""
    if not (standard_error := _standard_error(influence)):
        return None
    # Fisher's series for the quantile (Abramowitz and Stegun, 26.7.5).
    series = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    freedom = len(influence) - 1
    quantile = _T_QUANTILES.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(series, 1))
    return [mean - quantile * standard_error, mean + quantile * standard_error]
