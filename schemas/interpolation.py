"""Resolves `${...}` within a budget. References can be built from others, so their cost is known only by trying."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from omegaconf import OmegaConf

# Function calls, beside those that the plain values take. One reference needs a few thousand.
_MOST_CALLS, _CALLS_PER_VALUE = 4_000_000, 400
# Of all the texts that those calls return. Each is passed on several times.
_MOST_CHARACTERS = 256 << 20


class TooCostlyError(BaseException):
    """No Exception, since OmegaConf and its resolvers catch those."""


def resolve(values: dict[str, Any], count: int) -> Any:
    """`count` is the number of its values."""
    calls, characters = _MOST_CALLS + _CALLS_PER_VALUE * count, _MOST_CHARACTERS

    def charge(frame: Any, event: str, result: Any) -> None:
        nonlocal calls, characters
        calls -= event == "call"
        characters -= len(result) if type(result) is str else 0
        if calls < 0 or characters < 0:
            raise TooCostlyError

    def metered() -> Any:
        sys.setprofile(charge)
        try:
            return OmegaConf.to_container(OmegaConf.create(values), resolve=True)
        finally:
            sys.setprofile(None)

    # A thread has a profile function of its own, so the caller's profiler or debugger is left alone.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(metered).result()
