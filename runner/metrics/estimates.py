"""A metric's value, standard error and 95% interval, from the terms of its rows.

A metric is a ratio of two sums over input rows, the exponential of one, or a macro F1. Input rows are the independent
units: several samples of one row are no more evidence than that row. The intervals hold for few rows too.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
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
    # Whether the metric counts events for each whole unit of weight. It is never below 0, and needs one such unit.
    is_rate: bool = False

    def take(self, rows: np.ndarray) -> "Terms":
        return replace(self, **{name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)})

    @property
    def is_bounded(self) -> bool:
        """Whether the metric is a share, or the mean of values that are all 0 or 1."""
        is_count = (self.amounts >= 0) & (self.amounts <= self.weights) & (self.amounts % 1 == 0)
        return self.is_share or (not self.exponential and bool(is_count.all()))


@dataclass(frozen=True)
class NumberedTerms:
    """The terms of a table's rows that count, with a number for each row, which the same row has in other tables."""

    terms: Terms
    # Ascending.
    numbers: np.ndarray

    @classmethod
    def of(cls, terms: Terms, numbers: np.ndarray) -> "NumberedTerms":
        order = np.argsort(numbers)
        counted = order[terms.weights[order] > 0]
        return cls(terms.take(counted), numbers[counted])

    @cached_property
    def linearised(self) -> tuple[float | None, float, np.ndarray]:
        return _linearise(self.terms)

    def among(self, numbers: np.ndarray) -> "NumberedTerms":
        if np.array_equal(self.numbers, numbers):
            return self
        kept = np.isin(self.numbers, numbers)
        return NumberedTerms(self.terms.take(kept), self.numbers[kept])


def estimate(terms: Terms) -> Estimate:
    value, scale, influence = _linearise(terms)
    low, high = (value is not None and _interval([terms], value, influence, len(influence))) or (None, None)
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
        interval = interval_of(b - a, influence, len(influence))
        result |= {"difference": b - a, "standard_error": _standard_error(influence), "interval": interval}
    return result | {"rows": int(both.sum())}


def average(tables: Sequence[NumberedTerms]) -> dict[str, float | None]:
    """The mean of one metric's values in several tables, with its standard error and interval.

    The tables are no independent evidence where they have the same rows, so each row's influence is summed over the
    tables first. That is the standard error clustered by row.
    """
    value, influence, rows = _linearise_average(tables, _numbers_in(tables))
    if value is None:
        return dict.fromkeys(["value", "standard_error", "low", "high"])
    terms = [table.terms for table in tables]
    low, high = _interval(terms, value, influence / value if terms[0].exponential else influence, rows) or (None, None)
    return {"value": value, "standard_error": _standard_error(influence), "low": low, "high": high}


def difference_of_averages(first: Sequence[NumberedTerms], second: Sequence[NumberedTerms]) -> dict[str, Any]:
    """`paired_difference` for two averages: the second minus the first, over the rows that count in both."""
    numbers, others = _numbers_in(first), _numbers_in(second)
    numbers = numbers if np.array_equal(numbers, others) else np.intersect1d(numbers, others, assume_unique=True)
    first, second = ([table.among(numbers) for table in side] for side in (first, second))
    (a, a_influence, a_rows), (b, b_influence, b_rows) = (_linearise_average(side, numbers) for side in (first, second))
    if a is None or b is None:
        return {"difference": None, "interval": None, "rows": len(numbers)}
    is_bounded = all(table.terms.is_bounded for table in (*first, *second))
    interval_of = _share_difference_interval if is_bounded else _mean_interval
    interval = interval_of(b - a, b_influence - a_influence, min(a_rows, b_rows))
    return {"difference": b - a, "interval": interval, "rows": len(numbers)}


def _numbers_in(tables: Sequence[NumberedTerms]) -> np.ndarray:
    return reduce(np.union1d, (table.numbers for table in tables))


def _linearise_average(tables: Sequence[NumberedTerms], numbers: np.ndarray) -> tuple[float | None, np.ndarray, int]:
    """The mean of the tables' values, the influence on it of each of the rows `numbers`, and how many rows it is worth.

    That is Kish's effective size. It is below the number of rows if they weigh unequally, as a small table's do.
    """
    values, influence, shares = [], np.zeros(len(numbers)), np.zeros(len(numbers))
    for table in tables:
        value, scale, own = table.linearised
        if value is None:
            return None, influence, 0
        rows = slice(None) if len(own) == len(numbers) else np.searchsorted(numbers, table.numbers)
        values.append(value)
        influence[rows] += scale * own * (len(numbers) / len(own) / len(tables))
        shares[rows] += 1 / len(own) / len(tables)
    return math.fsum(values) / len(values), influence, max(round(1 / np.square(shares).sum()), min(2, len(numbers)))


def _linearise(terms: Terms) -> tuple[float | None, float, np.ndarray]:
    """The delta method: the metric's value, and every counted row's influence on it, as a factor and an array."""
    counted = terms.take(terms.weights > 0)
    if not len(counted.weights) or (terms.is_rate and counted.weights.sum() < 1):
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


def _interval(tables: Sequence[Terms], value: float, influence: np.ndarray, rows: int) -> list[float] | None:
    """The interval of a value that is worth so many `rows`. An exponential's `influence` is on its logarithm."""
    if all(terms.is_bounded for terms in tables):
        return _share_interval(value, influence, rows)
    if not tables[0].exponential:
        interval = _mean_interval(value, influence, rows)
        return [max(0.0, interval[0]), interval[1]] if interval and tables[0].is_rate else interval
    logs = _mean_interval(math.log(value), influence, rows)
    return logs and [math.exp(logs[0]), math.exp(min(logs[1], _MAX_EXPONENT))]


def _squares(influence: np.ndarray, rows: int) -> float:
    """The sum of squared deviations that so many `rows` would have, if their mean varied as much as these do."""
    return math.fsum((influence - influence.mean()) ** 2) * (rows / len(influence)) ** 2


def _share_interval(share: float, influence: np.ndarray, rows: int) -> list[float]:
    """Wilson's interval, with an effective sample size: rows between 0 and 1 vary less than rows that are 0 or 1."""
    # Adding 1 to both sums keeps a few equal rows from passing for certainty.
    size = rows * (rows * share * (1 - share) + 1) / (_squares(influence, rows) + 1)
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    margin = _Z * math.sqrt(max(0.0, share * (1 - share)) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return [max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))]


def _share_difference_interval(difference: float, influence: np.ndarray, rows: int) -> list[float] | None:
    """Bonett and Price's interval for paired rows: as if one more pair had gone each way."""
    size, squares = rows + 2, _squares(influence, rows)
    centre = difference * rows / size
    margin = _Z * math.sqrt(((squares + rows * difference**2 + 2) / size - centre**2) / size)
    return [max(-1.0, centre - margin), min(1.0, centre + margin)]


def _mean_interval(mean: float, influence: np.ndarray, rows: int) -> list[float] | None:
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
    freedom = rows - 1
    quantile = _T_QUANTILES.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(series, 1))
    return [mean - quantile * standard_error, mean + quantile * standard_error]
