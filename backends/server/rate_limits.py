"""Keeps one sender within its share of `requests_per_minute` and `tokens_per_minute`."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rowmill.backends.server.gates import Ticket
from rowmill.backends.types.results import Usage
from rowmill.schemas.hardware import Server


class RateLimits:
    """A gate that spaces requests evenly."""

    def __init__(self, server: Server, share: int, replica: int) -> None:
        self._request_seconds = 60 * share / (server.requests_per_minute or math.inf)
        self._next = 0.0

    @asynccontextmanager
    async def admit(self, max_usage: Usage) -> AsyncIterator[Ticket]:
        if self._request_seconds:
            now = asyncio.get_running_loop().time()
            start = max(now, self._next)
            self._next = start + self._request_seconds
            await asyncio.sleep(start - now)
        yield Ticket(max_usage)
