"""Splits a test's cases into a covering set, which `make test` runs, and the rest, which are marked slow."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def covering(values, *quick):
    """The cases of one parameter, of which all but `quick` are slow."""
    assert all(value in values for value in quick), "a quick case is not among the values"
    return [value if value in quick else slow(value) for value in values]
