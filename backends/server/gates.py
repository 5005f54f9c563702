"""The gates that every billable live request passes: rows, retries, control prompts, greetings and repeats."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol

from rowmill.backends.types.results import Usage


class Ticket:
    """One admitted request. If it is neither settled nor refunded, its reply was lost, and its bound counts."""

    def __init__(self, max_usage: Usage) -> None:
        # What the request counts as. None once it has been refunded.
        self.usage: Usage | None = max_usage
        self.is_lost = True

    def settle(self, usage: Usage) -> None:
        """Record what the reply says was used."""
        self.usage, self.is_lost = usage, False

    def refund(self) -> None:
        """Record that nothing was billed: the request never left, or the server answered with an error."""
        self.usage, self.is_lost = None, False


class Gate(Protocol):
    """Decides when, and whether, a request may be sent."""

    def admit(self, max_usage: Usage) -> AbstractAsyncContextManager[Ticket]:
        """Wait until a request that uses at most `max_usage` may go, or raise. The gate reads the ticket on exit."""


class Gates:
    """Several gates as one, which are passed in order. If a later one raises, the earlier ones are refunded."""

    def __init__(self, *gates: Gate) -> None:
        self._gates = gates

    @asynccontextmanager
    async def admit(self, max_usage: Usage) -> AsyncIterator[Ticket]:
        tickets: list[Ticket] = []
        outcome = None
        async with AsyncExitStack() as stack:
            try:
                for gate in self._gates:
                    tickets.append(await stack.enter_async_context(gate.admit(max_usage)))
                yield (outcome := Ticket(max_usage))
            finally:
                for ticket in tickets:
                    if outcome is None or outcome.usage is None:
                        ticket.refund()
                    elif not outcome.is_lost:
                        ticket.settle(outcome.usage)
