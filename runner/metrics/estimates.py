"""A metric is a ratio of two sums over input rows, the exponential of one, or a macro F1. Rows are the independent
units, so the samples of one row never count as more evidence than that row."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rowmill.runner.metrics.intervals import mean_interval, share_difference_interval, share_interval
from rowmill.schemas.stored import Estimate

_LARGEST_EXPONENT = math.log(sys.float_info.max) - 20  # with room for a standard error beside it


@dataclass(frozen=True)
class Terms:
    """One entry for each input row. A row with weight 0 is left out."""

    amounts: np.ndarray
    weights: np.ndarray
    failed: np.ndarray
    # Whether a sample of the row reached a limit on tokens.
    cut: np.ndarray
    exponential: bool = False
    # Whether each row's value must lie between 0 and 1.
    is_share: bool = False
    # For a macro F1, [rows, 2]: the number of the right label, and of the chosen one or -1.
    labels: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Terms":
        labels = None if self.labels is None else self.labels[rows]
        arrays = {name: getattr(self, name)[rows] for name in ("amounts", "weights", "failed", "cut")}
        return replace(self, **arrays, labels=labels)

    @property
    def is_bounded(self) -> bool:
        """Whether it is a share, or the mean of values that are all 0 or 1."""
        is_count = (self.amounts >= 0) & (self.amounts <= self.weights) & (self.amounts % 1 == 0)
        return self.is_share or (not self.exponential and bool(is_count.all()))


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


def _squares(pulls: np.ndarray) -> float:
    return math.fsum((pulls - pulls.mean()) ** 2)


def _interval(terms: Terms, value: float, pulls: np.ndarray) -> tuple[float, float] | None:
    if terms.is_bounded:
        return share_interval(value, len(pulls), _squares(pulls))
    if not terms.exponential:
        return mean_interval(value, len(pulls), _standard_error(pulls))
    found = mean_interval(math.log(value), len(pulls), _standard_error(pulls))
    return found and (math.exp(found[0]), math.exp(min(found[1], _LARGEST_EXPONENT)))


def estimate(terms: Terms) -> Estimate:
    value, scale, pulls = _linearise(terms)
    low, high = (value is not None and _interval(terms, value, pulls)) or (None, None)
    return Estimate(
        value=value,
        standard_error=None if value is None else _standard_error(scale * pulls),
        low=low,
        high=high,
        rows=len(terms.weights),
        rows_failed=int(terms.failed.sum()),
        rows_left_out=len(terms.weights) - len(pulls),
        rows_cut=int(terms.cut.sum()),
    )


def paired_difference(first: Terms, second: Terms) -> dict[str, Any]:
    """Second minus first, over the rows that count in both."""
    both = (first.weights > 0) & (second.weights > 0)
    (a, a_scale, a_pulls), (b, b_scale, b_pulls) = _linearise(first.take(both)), _linearise(second.take(both))
    difference = error = interval = None
    if a is not None and b is not None:
        pulls = b_scale * b_pulls - a_scale * a_pulls
        difference, error = b - a, _standard_error(pulls)
        if first.is_bounded and second.is_bounded:
            interval = list(share_difference_interval(difference, len(pulls), _squares(pulls)))
        elif found := mean_interval(difference, len(pulls), error):
            interval = list(found)
    return {
        "first": a,
        "second": b,
        "difference": difference,
        "standard_error": error,
        "interval": interval,
        "rows": int(both.sum()),
    }
