"""95% intervals that hold for few rows, and for a share at 0 or 1."""

import math
from statistics import NormalDist

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# Student's t by its degrees of freedom, where the series below is not close enough.
_FIRST_QUANTILES = {1: 12.7062047362, 2: 4.3026527297, 3: 3.1824463053, 4: 2.7764451052}


def share_interval(share: float, rows: int, squares: float) -> tuple[float, float]:
    """Wilson's. `squares` is the sum of the rows' squared distances from the share.

    Rows between 0 and 1 vary less than rows that are right or wrong, and count as that many more of those. One is
    added to both sums, so that a few equal rows do not pass for certainty.
    """
    size = rows * (rows * share * (1 - share) + 1) / (squares + 1)
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    reach = _Z * math.sqrt(max(0.0, share * (1 - share)) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))


def share_difference_interval(difference: float, rows: int, squares: float) -> tuple[float, float]:
    """Bonett and Price's, for paired rows: as if one more pair had gone each way."""
    size = rows + 2
    centre = difference * rows / size
    reach = _Z * math.sqrt(((squares + rows * difference**2 + 2) / size - centre**2) / size)
    return max(-1.0, centre - reach), min(1.0, centre + reach)


def mean_interval(mean: float, rows: int, standard_error: float | None) -> tuple[float, float] | None:
    """Student's. None where the rows show no spread, and so say nothing of it."""
    if not standard_error:
        return None
    reach = _student_quantile(rows - 1) * standard_error
    return mean - reach, mean + reach


def _student_quantile(freedom: int) -> float:
    """Fisher's series (Abramowitz and Stegun, 26.7.5)."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _FIRST_QUANTILES.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
