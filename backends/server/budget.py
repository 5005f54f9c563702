"""Lets a request go only when the run has reserved the most that it can cost."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rowmill.backends.server.gates import Ticket
from rowmill.backends.types.funds import Funds, Statement
from rowmill.backends.types.results import Usage
from rowmill.schemas.hardware import Price
from rowmill.schemas.spending import Spending

# Money is used for no longer than this without asking again, since the run may have lost its claim.
_STATEMENT_SECONDS = 1.0
_REFUSAL_SECONDS = 0.1
# A kill forfeits the whole tranche. Beyond the requests at hand, it covers this share of them, and so long a time of
# spending: at least a second, or where storage is slow, enough to keep the waits for it short.
_SPARE_SHARE, _MIN_TRANCHE_SECONDS, _TRANCHE_PER_WAIT = 0.25, 1.0, 20


def spending_of(usage: Usage, price: Price) -> Spending:
    """One answered request."""
    plain, cached, written, new = usage.billed_tokens
    return Spending(
        cost=price.cost(usage),
        requests=1,
        prompt_tokens=plain + cached + written,
        cached_tokens=cached,
        new_tokens=new,
        thought_tokens=usage.thought_tokens,
    )


class BudgetGate:
    """One replica's money. It comes in tranches, so that few requests wait for the ledger."""

    def __init__(self, price: Price, funds: Funds) -> None:
        self._price, self._funds = price, funds
        # What is left of the tranche, and what has been spent since the last statement.
        self._balance, self._spent = 0.0, Spending()
        # The most that each request can cost.
        self._in_flight: dict[Ticket, float] = {}
        self._waiting: dict[Ticket, float] = {}
        self._wakers: dict[asyncio.Future[None], float] = {}
        # Spending, decayed over `_tranche_seconds`.
        self._recent, self._tranche_seconds = 0.0, _MIN_TRANCHE_SECONDS
        self._stated = self._refused = -math.inf
        self._is_idle = True

    @asynccontextmanager
    async def admit(self, max_usage: Usage) -> AsyncIterator[Ticket]:
        ticket, cost = Ticket(max_usage), self._price.cost(max_usage)
        self._waiting[ticket] = cost
        try:
            if cost > self._balance:
                await asyncio.sleep(0)  # Requests that start together share one tranche.
            while not self._can_afford(cost):
                waker = asyncio.get_running_loop().create_future()
                self._wakers[waker] = cost
                await waker
        finally:
            del self._waiting[ticket]
        self._balance -= cost
        self._in_flight[ticket] = cost
        try:
            yield ticket
        finally:
            del self._in_flight[ticket]
            if ticket.is_lost:
                spent = Spending.lost(cost)
            else:
                spent = spending_of(ticket.usage, self._price) if ticket.usage else Spending()
            self._balance += cost - spent.cost
            self._spent, self._recent = self._spent + spent, self._recent + spent.cost
            self._wake()

    def after_output(self) -> None:
        """Call it whenever all results so far have been handed on. Raises BudgetError if no request can ever go."""
        cheapest = min(self._waiting.values(), default=0.0)
        is_stuck = cheapest > max(0.0, self._balance) or (not self._in_flight and not self._is_idle)
        if is_stuck or time.monotonic() - self._stated > _STATEMENT_SECONDS:
            self._state(cheapest, is_idle=not self._in_flight)
        self._wake()

    def give_back(self) -> None:
        """Report all spending, and give up the rest of the tranche. Nothing may be in flight."""
        if self._balance or self._spent != Spending():
            spent, self._spent, self._balance = self._spent, Spending(), 0.0
            self._funds(Statement(spent))

    def _can_afford(self, cost: float) -> bool:
        now = time.monotonic()
        if cost <= self._balance and not self._is_idle and now - self._stated <= 2 * _STATEMENT_SECONDS:
            return True
        if now - self._refused <= _REFUSAL_SECONDS:
            return False
        self._state(cost)
        return cost <= self._balance

    def _state(self, needed: float, is_idle: bool = False) -> None:
        in_flight, waiting = sum(self._in_flight.values()), sum(self._waiting.values())
        began, spent, self._spent, self._balance = time.monotonic(), self._spent, Spending(), 0.0
        self._recent *= math.exp((self._stated - began) / self._tranche_seconds)
        wanted = max(0.0, waiting - needed) + _SPARE_SHARE * (in_flight + waiting) + self._recent
        wanted *= bool(needed or not is_idle)
        self._balance = self._funds(Statement(spent, in_flight, needed, wanted, is_idle))
        self._stated, self._is_idle = time.monotonic(), is_idle and not self._balance
        if needed > self._balance:
            self._refused = self._stated
        elif needed:
            self._refused = -math.inf
            self._tranche_seconds = max(_MIN_TRANCHE_SECONDS, _TRANCHE_PER_WAIT * (self._stated - began))

    def _wake(self) -> None:
        """The cheapest request goes first. A dearer one would trade its tranche for a refusal, again and again."""
        wakers, self._wakers = self._wakers, {}
        for waker in (waker for waker in sorted(wakers, key=wakers.__getitem__) if not waker.done()):
            waker.set_result(None)
