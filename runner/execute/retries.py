"""The retry queue: which requests are given out, and what becomes of them when their replica is lost.

Lost work is first tried again as it was. If that fails too it is cut into pieces, which run with nothing beside
them, until the row to blame stands alone.
"""

from collections import deque
from collections.abc import Iterator

from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.types.results import EngineOutput, Failure
from rowmill.runner.execute.messages import Died
from rowmill.runner.execute.pool import keeps_failing

_PIECES = 8
_LOSSES_TO_BLAME = 3
# Finding one row among the 16,384 of a large part takes seven.
_MAX_LOSSES_IN_A_ROW = 9


class WorkItem:
    """Requests of one group that are given to a replica together."""

    def __init__(self, group: int, requests: list[Request], losses: int = 0) -> None:
        self.group, self.requests, self.losses = group, requests, losses
        # The keys that still lack a result.
        self.open = {key for request in requests for key in request.keys}


class RetryQueue:
    """Work that no replica holds: `fresh` items, and `suspect` ones that a lost replica had."""

    def __init__(self, groups: Iterator[RequestGroup], whole_groups: bool) -> None:
        """With `whole_groups`, only a group that runs whole keeps its bits."""
        self._groups, self._whole_groups = groups, whole_groups
        self.fresh: deque[WorkItem] = deque()
        self.suspect: deque[WorkItem] = deque()
        # Whether the source has said, by an empty group, that it has nothing now and may have more later.
        self.expects_more = False
        self._losses_in_a_row = 0

    def fill(self, count: int) -> None:
        """Take groups from the source until `count` are fresh, or it has none."""
        while len(self.fresh) < count:
            group = next(self._groups, None)
            if group is None or not group.requests:
                self.expects_more = group is not None
                return
            self.fresh.append(WorkItem(group.id, group.requests))

    def settle(self, held: dict[int, WorkItem], output: EngineOutput) -> EngineOutput:
        """A replica's output under the source's group ids, without results that came before. Updates `held`."""
        settled = EngineOutput(degraded={held[n].group for n in output.degraded if n in held}, counters=output.counters)
        for number, result in output.results:
            if (item := held.get(number)) and result.key in item.open:
                item.open.remove(result.key)
                settled.results.append((item.group, result))
                self._losses_in_a_row = 0
                if not item.open:
                    del held[number]
        return settled

    def lose(self, items: list[WorkItem], death: Died) -> EngineOutput:
        """Queue a lost replica's items again. Returns the failures of the rows that are to blame."""
        self._losses_in_a_row += 1 if items else _LOSSES_TO_BLAME
        if self._losses_in_a_row >= _MAX_LOSSES_IN_A_ROW:
            raise keeps_failing(death)
        output = EngineOutput(counters={"workers_lost": 1})
        error = f"{death.code}: the worker {death.how}, each time that it ran this row. --retry-errors tries again."
        for item in items:
            item.losses += 1
            left = [request.only(item.open) for request in item.requests if not item.open.isdisjoint(request.keys)]
            if item.losses == 1:
                item.requests = item.requests if self._whole_groups else left
                self.suspect.append(item)
            elif len(item.requests) == 1 and item.losses >= _LOSSES_TO_BLAME:
                output.results += [(item.group, Failure(key, error, retryable=True)) for key in sorted(item.open)]
            else:
                size = -(-len(left) // _PIECES)
                self.suspect += [
                    WorkItem(item.group, left[at : at + size], item.losses) for at in range(0, len(left), size)
                ]
                output.degraded.add(item.group)
        return output
