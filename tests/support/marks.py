"""Splits a test's cases between `make test` and `make test-all`."""

import pytest


def slow_except(quick, cases):
    """The cases for `parametrize`, all marked slow but those in `quick`. A tuple holds several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick), "a quick case is not among the cases"
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=[] if case in quick else [pytest.mark.slow])
        for case in cases
    ]
