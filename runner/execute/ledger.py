"""Which work is given out, and what becomes of it when its worker is lost.

Lost work is first tried again as it was. If that fails too it is cut into pieces, which run with nothing beside
them, until the row to blame stands alone.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.types.results import EngineOutput, Failure
from rowmill.runner.execute.child import Died
from rowmill.schemas.errors import RunError

_PIECES = 8
_LOSSES_TO_BLAME = 3
# Finding one row among the 16,384 of a large part takes seven.
_MAX_LOSSES_IN_A_ROW = 9


@dataclass(eq=False)
class WorkItem:
    shard: int
    requests: list[Request]
    losses: int = 0
    # The keys that still lack a result.
    open: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.open = {key for request in self.requests for key in request.keys}


class RetryQueue:
    def __init__(self, groups: Iterator[RequestGroup], whole_groups: bool) -> None:
        """With `whole_groups`, only a group that runs whole keeps its bits."""
        self._groups, self._whole_groups = groups, whole_groups
        self.fresh: deque[WorkItem] = deque()
        self.suspect: deque[WorkItem] = deque()
        self._losses_in_a_row = 0

    def fill(self, count: int) -> None:
        while len(self.fresh) < count and (group := next(self._groups, None)):
            self.fresh.append(WorkItem(group.id, group.requests))

    def settle(self, held: dict[int, WorkItem], progress: EngineOutput) -> EngineOutput:
        """A worker's report under the shards' own numbers, without results that came before."""
        settled = EngineOutput(
            degraded={held[n].shard for n in progress.degraded if n in held}, counters=progress.counters
        )
        for number, result in progress.results:
            if (ticket := held.get(number)) and result.key in ticket.open:
                ticket.open.remove(result.key)
                settled.results.append((ticket.shard, result))
                self._losses_in_a_row = 0
                if not ticket.open:
                    del held[number]
        return settled

    def lose(self, tickets: list[WorkItem], death: Died) -> EngineOutput:
        self._losses_in_a_row += 1 if tickets else _LOSSES_TO_BLAME
        if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
            raise RunError(
                f"Workers keep failing; the last {death.how}. Finished work is kept, and the same command resumes. "
                "If memory ran out, lower hardware.data_parallel or hardware.max_batch_rows; --verbose shows more."
            )
        progress = EngineOutput(counters={"workers_lost": 1})
        for ticket in tickets:
            ticket.losses += 1
            left = [
                request.only(ticket.open) for request in ticket.requests if not ticket.open.isdisjoint(request.keys)
            ]
            if ticket.losses == 1:
                ticket.requests = ticket.requests if self._whole_groups else left
                self.suspect.append(ticket)
            elif len(ticket.requests) == 1 and ticket.losses >= _LOSSES_TO_BLAME:
                error = (
                    f"{death.code}: the worker {death.how}, each time that it ran this row. --retry-errors tries again."
                )
                progress.results += [(ticket.shard, Failure(key, error, retryable=True)) for key in sorted(ticket.open)]
            else:
                size = -(-len(left) // _PIECES)
                self.suspect += [
                    WorkItem(ticket.shard, left[at : at + size], ticket.losses) for at in range(0, len(left), size)
                ]
                progress.degraded.add(ticket.shard)
        return progress
