"""Splits a test's cases between `make test` and `make test-all`."""

import pytest


def slow(*arguments, **options):
    """One case for `parametrize`, marked slow."""
    return pytest.param(*arguments, marks=pytest.mark.slow, **options)


def slow_except(quick, cases):
    """The cases for `parametrize`, all marked slow but those in `quick`. A tuple holds several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick), "a quick case is not among the cases"
    return [case if case in quick else slow(*case if isinstance(case, tuple) else [case]) for case in cases]
