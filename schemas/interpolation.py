"""Resolves `${...}` within a budget. References can be built from others, so their cost is known only by trying."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

# What a job adds to the budget, for itself and for each of its values or characters.
_CALLS_PER_JOB, _CALLS_PER_VALUE = 40_000, 400
_CHARACTERS_PER_JOB, _TIMES_PASSED_ON = 1 << 18, 16


@dataclass
class Budget:
    """What is left for the jobs of one file."""

    # Function calls. One reference needs a few thousand.
    calls: int = 4_000_000
    # Of all the texts that those calls return.
    characters: int = 256 << 20


class TooCostlyError(BaseException):
    """No Exception, since OmegaConf and its resolvers catch those."""


def resolve(values: dict[str, Any], texts: list[str], budget: Budget) -> Any:
    """`texts` are its values."""
    budget.calls += _CALLS_PER_JOB + _CALLS_PER_VALUE * len(texts)
    budget.characters += _CHARACTERS_PER_JOB + _TIMES_PASSED_ON * sum(map(len, texts))

    def charge(frame: Any, event: str, result: Any) -> None:
        budget.calls -= event == "call"
        budget.characters -= len(result) if type(result) is str else 0
        if budget.calls < 0 or budget.characters < 0:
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
