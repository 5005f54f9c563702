"""How a replica that pays for its requests asks the run for money."""

from collections.abc import Callable
from typing import NamedTuple

from rowmill.schemas.spending import Spending


class Statement(NamedTuple):
    """A replica's report of what it has spent, and its request for more. It gives up all that it held before."""

    # Since its last statement.
    spent: Spending = Spending()
    # The most that its requests in flight can cost.
    in_flight: float = 0.0
    # Beyond that: what its next request needs, and what more it could use.
    needed: float = 0.0
    wanted: float = 0.0
    # Nothing is in flight, and every result that was paid for has been handed on.
    is_idle: bool = False
    # Sent for a replica that has ended or died. Whatever it still held counts as spent.
    is_gone: bool = False
    replica: int = 0


def no_funds(statement: Statement) -> float:
    """The funds of a job that has no price, and so never asks for any."""
    assert not statement.needed
    return 0.0


# Answers with what the replica may spend beyond `in_flight`: `needed` or more, or else 0. The sum is by then on record.
# Raises BudgetError if `needed` will never fit, and no replica has anything left to hand on.
Funds = Callable[[Statement], float]
