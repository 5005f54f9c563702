import gc
import weakref
from contextlib import suppress

import pytest

from rowmill.schemas.retries import ATTEMPTS, retried


class Gone(Exception):
    status_code = 404


def failing(*kinds):
    """A call that raises each kind of error in turn, and then returns."""
    left = list(kinds)

    def call():
        if left:
            raise left.pop(0)()
        return "done"

    return call


@pytest.mark.parametrize("patience", [1, 2])
def test_the_last_attempt_decides(patience):
    assert retried(failing(*[TimeoutError] * (ATTEMPTS * patience - 1)), patience) == "done"
    with pytest.raises(TimeoutError):
        retried(failing(*[TimeoutError] * ATTEMPTS * patience), patience)


@pytest.mark.parametrize("kinds", [[], [FileNotFoundError], [Gone], [TimeoutError], [TimeoutError] * ATTEMPTS])
def test_a_callers_buffers_are_freed_without_a_collection(kinds):
    def caller():
        buffer = set()
        with suppress(OSError):
            retried(failing(*kinds))
        return weakref.ref(buffer)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
