"""A metric is a ratio of two sums over input rows, the exponential of one, or a macro F1. Rows are the independent
units, so the samples of one row never count as more evidence than that row."""

import math
import sys
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from rowmill.schemas.stored import Estimate

CONFIDENCE = 0.95
_LARGEST_EXPONENT = math.log(sys.float_info.max) - 20  # with room for a standard error beside it


@dataclass(frozen=True)
class Terms:
    """One entry for each input row. A row with weight 0 is left out."""

    amounts: np.ndarray
    weights: np.ndarray
    failed: np.ndarray
    exponential: bool = False
    # For a macro F1, [rows, 2]: the number of the right label, and of the chosen one or -1.
    labels: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Terms":
        labels = None if self.labels is None else self.labels[rows]
        return Terms(self.amounts[rows], self.weights[rows], self.failed[rows], self.exponential, labels)


def _linearise(terms: Terms) -> tuple[float | None, float, np.ndarray]:
    """The value, and each counted row's pull on it as a scale and an array: the delta method."""
    counted = terms.take(terms.weights > 0)
    if not len(counted.weights):
        return None, 0.0, counted.weights
    if counted.labels is not None:
        return _macro_f1(*counted.labels.T)
    ratio = math.fsum(counted.amounts) / math.fsum(counted.weights)
    pulls = (counted.amounts - ratio * counted.weights) / counted.weights.mean()
    if not math.isfinite(ratio) or (terms.exponential and ratio > _LARGEST_EXPONENT):
        return None, 0.0, pulls
    return (math.exp(ratio), math.exp(ratio), pulls) if terms.exponential else (ratio, 1.0, pulls)


def _macro_f1(right: np.ndarray, chosen: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Over the labels that are right or chosen at least once."""
    labels, numbers = np.unique([right, chosen], return_inverse=True)
    (right, chosen), size = numbers.reshape(2, -1), len(labels)
    mentions = np.bincount(right, minlength=size) + np.bincount(chosen, minlength=size)
    scores = 2 * np.bincount(right[right == chosen], minlength=size) / mentions
    pulls = (2 * (right == chosen) - scores[right]) / mentions[right] - scores[chosen] / mentions[chosen]
    count = int((labels >= 0).sum())
    return math.fsum(scores) / count, 1.0, pulls * len(right) / count


def _standard_error(pulls: np.ndarray) -> float | None:
    return math.hypot(*(pulls - pulls.mean())) / math.sqrt(len(pulls) * (len(pulls) - 1)) if len(pulls) > 1 else None


def estimate(terms: Terms) -> Estimate:
    value, scale, pulls = _linearise(terms)
    return Estimate(
        value=value,
        standard_error=None if value is None else _standard_error(scale * pulls),
        rows=len(terms.weights),
        rows_failed=int(terms.failed.sum()),
        rows_left_out=len(terms.weights) - len(pulls),
    )


def paired_difference(first: Terms, second: Terms) -> dict[str, Any]:
    """Second minus first, over the rows that count in both."""
    both = (first.weights > 0) & (second.weights > 0)
    (a, a_scale, a_pulls), (b, b_scale, b_pulls) = _linearise(first.take(both)), _linearise(second.take(both))
    difference = error = interval = None
    if a is not None and b is not None:
        difference, error = b - a, _standard_error(b_scale * b_pulls - a_scale * a_pulls)
    if difference is not None and error is not None:
        reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error
        interval = [difference - reach, difference + reach]
    return {
        "first": a,
        "second": b,
        "difference": difference,
        "standard_error": error,
        "interval": interval,
        "rows": int(both.sum()),
    }
