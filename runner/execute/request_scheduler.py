"""Deals request groups out to a pool of replicas."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from rowmill.backends.types.funds import Funds, Statement, no_funds
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput, EngineOutputs
from rowmill.runner.execute.messages import Died, Idle, Load, Pull
from rowmill.runner.execute.pool import TICK_SECONDS, ProcessPool, WorkerHandle
from rowmill.runner.execute.retries import RetryQueue, WorkItem
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.schemas.stored import Environment

# Loading includes a download on a cluster, and a wait for the cluster to grow.
_LOADING_SECONDS = 3600.0
_SECONDS_TO_BECOME_IDLE = 5.0


@dataclass
class _ReplicaState:
    # Kept for the replica while it loads, so that the first to load cannot take all the work.
    promised: WorkItem | None = None
    held: dict[int, WorkItem] = field(default_factory=dict)
    loaded: bool = False
    idle: bool = False
    # It has run out of memory, and may make smaller batches since.
    degraded: bool = False
    environment: Environment | None = None


class RequestScheduler:
    """Gives each key of `groups` one result, whatever replicas die. `used` collects the replicas that get work."""

    def __init__(
        self, pool: ProcessPool, load: Load, groups: Iterator[RequestGroup], used: set[int], funds: Funds = no_funds
    ) -> None:
        self._pool, self._load, self._used, self._funds = pool, load, used, funds
        self._queue = RetryQueue(groups, whole_groups=BatchPolicy(load.execution).is_fixed)
        self._replicas: dict[WorkerHandle, _ReplicaState] = {}
        self._numbers = count()

    def run(self, replicas: Sequence[int]) -> EngineOutputs:
        """Outputs begin when a replica has loaded, and empty ones come while nothing happens.

        The source may give empty groups while it has none ready, and should then wait a little if none is under way.
        A group is taken only when a replica has room for it, so that none is kept from another worker's replica.
        """
        queue, has_loaded, unstarted = self._queue, False, deque(replicas)
        while True:
            self._employ_idle()
            queue.fill(len(unstarted))
            while unstarted and queue.fresh:
                self._begin(self._pool.add(unstarted.popleft())).promised = queue.fresh.popleft()
            if not self._is_busy:
                queue.fill(1)
                if not (queue.fresh or queue.expects_more):
                    self._release_idle()
                    return self._close_accounts(*self._replicas)
                self._employ_idle()
            # With no work given out, it is the source that waits for more.
            received = self._pool.receive(self._timeout_of, TICK_SECONDS if self._is_busy or queue.fresh else 0)
            output = self._handle(*received) if received else None
            if (has_loaded := has_loaded or output is not None) or not self._replicas:
                yield output or EngineOutput()

    @property
    def _is_busy(self) -> bool:
        return bool(self._queue.suspect) or any(state.held or state.promised for state in self._replicas.values())

    def _begin(self, handle: WorkerHandle) -> _ReplicaState:
        handle.send(replace(self._load, replica=handle.replica))
        return self._replicas.setdefault(handle, _ReplicaState())

    def _handle(self, handle: WorkerHandle, message: Any) -> EngineOutput | None:
        state, queue = self._replicas[handle], self._queue
        match message:
            case Environment():
                state.environment = message
            case Idle():
                state.loaded = state.idle = True
                return EngineOutput()
            case Pull():
                if has_room := not any(item.losses for item in (*queue.suspect, *state.held.values())):
                    queue.fill(1)
                if has_room and queue.fresh:
                    self._give(handle, queue.fresh.popleft())
                else:
                    # After an empty group, the replica takes a step and asks again.
                    handle.send(RequestGroup(-1, []) if has_room and queue.expects_more and state.held else None)
            case EngineOutput():
                state.degraded |= bool(message.degraded)
                return replace(queue.settle(state.held, message), environment=state.environment)
            case Statement():
                handle.send(self._funds(message._replace(replica=handle.replica)))
            case Died():
                self._close_accounts(handle)
                del self._replicas[handle]
                lost = list(state.held.values())
                output = EngineOutput() if state.loaded and not lost else queue.lose(lost, message)
                queue.fresh.extendleft([state.promised] if state.promised else [])
                self._begin(self._pool.replace(handle, message))
                return output
        return None

    def _close_accounts(self, *handles: WorkerHandle) -> None:
        for handle in handles:
            self._funds(Statement(is_gone=True, replica=handle.replica))

    def _employ_idle(self) -> None:
        for handle, state in self._replicas.items():
            if state.idle and (item := self._next_item(state)):
                self._give(handle, item)

    def _next_item(self, state: _ReplicaState) -> WorkItem | None:
        queue = self._queue
        if not state.promised:
            queue.fill(0 if queue.suspect else 1)
            if waiting := queue.suspect or queue.fresh:
                return waiting.popleft()
            # A replica that the cluster has found no place for cannot keep its promise.
            state = next(
                (other for handle, other in self._replicas.items() if other.promised and not handle.started), state
            )
        item, state.promised = state.promised, None
        return item

    def _give(self, handle: WorkerHandle, item: WorkItem) -> None:
        state, number = self._replicas[handle], next(self._numbers)
        state.held[number], state.idle = item, False
        handle.send(RequestGroup(number, item.requests))
        self._used.add(handle.replica)

    def _timeout_of(self, handle: WorkerHandle) -> float:
        state, timeout = self._replicas[handle], self._pool.job.hardware.worker_timeout
        if state.idle or (not handle.started and any(other.loaded for other in self._replicas.values())):
            return math.inf
        return timeout if state.loaded else max(timeout, _LOADING_SECONDS)

    def _release_idle(self) -> None:
        """Hand sound replicas to the warm pool. A replica says that it is idle just after its last result."""
        while self._pool.warm_pool and any(state.loaded and not state.idle for state in self._replicas.values()):
            if not (received := self._pool.receive(self._timeout_of, _SECONDS_TO_BECOME_IDLE)):
                break
            self._handle(*received)
        for handle, state in self._replicas.items():
            if state.idle and not state.degraded:
                self._pool.release(handle)
