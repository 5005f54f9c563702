"""Keeps one sender within its share of `requests_per_minute` and `tokens_per_minute`."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rowmill.backends.server.gates import Ticket
from rowmill.backends.types.results import Usage
from rowmill.schemas.hardware import Server

# A minute, and an allowance for requests that the network brings closer together than they were sent.
_WINDOW_SECONDS = 60.5
# How much of a delay is made up for. Every wait ends a little late, which would add up at a high rate.
_CATCH_UP_SECONDS = 0.25
# A reply may shorten a wait, so that is looked at again this often.
_POLL_SECONDS = 0.05
# The weight of the latest reply in the estimates.
_SMOOTHING = 0.1


@dataclass(slots=True)
class _Use:
    time: float
    amount: float
    is_in_window: bool = True


class _Limit:
    """An allowance for each minute, which is handed out evenly."""

    def __init__(self, allowance: float) -> None:
        self._allowance, self._seconds_each = allowance, _WINDOW_SECONDS / allowance
        # When all that has been used so far is due, at an even pace.
        self._due = -math.inf
        self._window: deque[_Use] = deque()
        self._in_window = 0.0

    def earliest(self, amount: float, now: float) -> float:
        """The time before which `amount` may not be used. One above the allowance waits for an empty window."""
        while self._window and self._window[0].time + _WINDOW_SECONDS <= now:
            oldest = self._window.popleft()
            self._in_window, oldest.is_in_window = self._in_window - oldest.amount, False
        fits = not self._in_window or self._in_window + amount <= self._allowance
        return self._due if fits else max(self._due, self._window[0].time + _WINDOW_SECONDS)

    def take(self, amount: float, waiting_since: float, now: float) -> _Use:
        self._due = max(self._due, waiting_since, now - _CATCH_UP_SECONDS) + amount * self._seconds_each
        self._window.append(use := _Use(now, amount))
        self._in_window += amount
        return use

    def correct(self, use: _Use, amount: float) -> None:
        self._due += (amount - use.amount) * self._seconds_each
        self._in_window += (amount - use.amount) * use.is_in_window
        use.amount = amount


class RateLimits:
    """A gate that lets requests through in order, evenly spaced, and never more of them than a minute allows.

    A request's tokens are estimated from the replies so far, and corrected by its own. The first take their bound.
    """

    def __init__(self, server: Server, share: int) -> None:
        """`share` is the number of senders that divide the limits."""
        self._requests, self._tokens = (
            _Limit(limit / share) if limit else None for limit in (server.requests_per_minute, server.tokens_per_minute)
        )
        # Of recent replies: their prompt tokens as a fraction of the bound, and their new tokens.
        self._typical: tuple[float, float] | None = None
        # A lock belongs to one event loop, and each run of a back end has its own.
        self._turn: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    @asynccontextmanager
    async def admit(self, max_usage: Usage) -> AsyncIterator[Ticket]:
        ticket = Ticket(max_usage)
        use = await self._wait(max_usage) if self._requests or self._tokens else None
        try:
            yield ticket
        finally:
            if self._tokens and use and not ticket.is_lost and (tokens := self._learn(ticket, max_usage)) is not None:
                self._tokens.correct(use, tokens)

    async def _wait(self, max_usage: Usage) -> _Use | None:
        """Wait for the request's turn. Returns its entry under the limit on tokens, if there is one."""
        loop = asyncio.get_running_loop()
        if not self._turn or self._turn[0] is not loop:
            self._turn = loop, asyncio.Lock()
        arrived = loop.time()
        async with self._turn[1]:
            while True:
                now, tokens = loop.time(), self._estimate(max_usage)
                asked = (self._requests, 1.0), (self._tokens, tokens)
                if (start := max(limit.earliest(amount, now) for limit, amount in asked if limit)) <= now:
                    break
                await asyncio.sleep(min(start - now, _POLL_SECONDS))
            if self._requests:
                self._requests.take(1, arrived, now)
            return self._tokens.take(tokens, arrived, now) if self._tokens else None

    def _estimate(self, bound: Usage) -> float:
        fraction, new = self._typical or (1.0, math.inf)
        return math.ceil(fraction * (bound.prompt_tokens or 0) + min(new, bound.new_tokens or 0))

    def _learn(self, ticket: Ticket, bound: Usage) -> int | None:
        """Update the estimates by a reply. Returns the tokens that it used, or None if it does not say."""
        if (usage := ticket.usage) is None:
            return 0
        if usage.prompt_tokens is None or (usage.new_tokens is None and bound.new_tokens):
            return None
        latest = usage.prompt_tokens / (bound.prompt_tokens or 1), float(usage.billed_tokens[-1])
        fraction, new = (
            old + _SMOOTHING * (value - old) for old, value in zip(self._typical or latest, latest, strict=True)
        )
        self._typical = fraction, new
        return sum(usage.billed_tokens)
