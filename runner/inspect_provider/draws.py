"""Gives each call the identity that its random draws follow, whenever it arrives."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

from rowmill.schemas.digests import digest

_ROUTES = count()
# The history that the current async task belongs to, and its branch of it. A task that it starts inherits both.
_branch: ContextVar[tuple["CallHistory | None", str]] = ContextVar("rowmill_branch", default=(None, ""))


class CallHistory:
    """The calls that one run of one sample has made, so that a repeated call draws anew.

    Equal calls are numbered, and a task that makes a repeat goes on in a branch of its own. So two tasks that start
    from one chat, as under `fork`, do not race for numbers in their later turns.
    """

    def __init__(self, *sample: Any) -> None:
        """`sample` tells this sample's draws from those of any other: its id and its epoch."""
        self._sample, self._claimed = sample, set[str]()
        # Consecutive for samples, so that they spread evenly over replicas.
        self.route = next(_ROUTES)

    @contextmanager
    def identity(self, model: str, body: dict[str, Any]) -> Iterator[str]:
        """The identity of a call with this body. A call that fails gives it back, so that its retry draws the same."""
        history, branch = _branch.get()
        branch, call = branch if history is self else "", digest(body)
        repeat = next(number for number in count() if digest(model, branch, call, number) not in self._claimed)
        self._claimed.add(claim := digest(model, branch, call, repeat))
        try:
            yield digest(self._sample, branch, body["messages"], body.get("tools"), repeat)
        except BaseException:
            self._claimed.remove(claim)
            raise
        if repeat:
            _branch.set((self, digest(branch, call, repeat)))
