"""Keeps each server busy with requests, and decides whether a failure is the row's, the job's or the server's."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from rowmill.backends.server import protocol
from rowmill.backends.server.budget import BudgetGate
from rowmill.backends.server.endpoint import Endpoint, backoff
from rowmill.backends.server.gates import Gate, Gates
from rowmill.backends.server.generating import GenerationClient
from rowmill.backends.server.rate_limits import RateLimits
from rowmill.backends.server.transports import Fault
from rowmill.backends.types.execution import Backend, ExecutionConfig, ModelFiles
from rowmill.backends.types.funds import Funds
from rowmill.backends.types.requests import GenerateRequest, RequestGroup
from rowmill.backends.types.results import Encoding, EngineOutput, Failure, Generation, Usage, total_usage
from rowmill.schemas.errors import JobError, RowError, RunError

_REPORT_SECONDS = 0.25
# While rows have further turns, each result may lead to a request, and none should wait long.
_TURN_SECONDS = 0.01


def open_backend(files: ModelFiles, execution: ExecutionConfig, replica: int, funds: Funds | None = None) -> Backend:
    assert execution.server is not None
    price, limits = execution.server.price, RateLimits(execution.server, execution.share)
    if price is None:
        return ServerBackend(files.weights, execution, Gates(limits))
    assert funds is not None
    # A request that waits for the rate limits holds no money.
    budget = BudgetGate(price, funds)
    return ServerBackend(files.weights, execution, Gates(limits, budget), budget)


@dataclass
class _Call:
    group: int
    request: protocol.SingleRequest
    failures: int = 0
    # What each attempt has cost. One whose reply was lost counts at its bound.
    billed: list[Usage] = field(default_factory=list)


class ServerBackend:
    """Sends requests to one or more servers, with retries and failover between them."""

    def __init__(self, model: str, execution: ExecutionConfig, gate: Gate, budget: BudgetGate | None = None) -> None:
        """`budget` is among the gates, if the server has a price."""
        assert execution.server is not None
        self._budget = budget
        self._model, self._execution, self._settings, self._gate = model, execution, execution.server, gate

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        pending = iter(groups)
        self._queue: deque[_Call] = deque()
        self._output, self._unanswered = EngineOutput(), 0
        with asyncio.Runner() as loop:
            session = loop.run(self._open())
            try:
                while True:
                    seconds = _REPORT_SECONDS
                    while not self._is_queue_full and (group := next(pending, None)):
                        self._add(group)
                        if self._unanswered and not group.requests:
                            seconds = _TURN_SECONDS
                            break
                    if not self._unanswered:
                        return
                    loop.run(self._dispatch(seconds))
                    output, self._output = self._output, EngineOutput()
                    if self._budget and not self._unanswered:  # The replica may be ended after its last result.
                        self._budget.give_back()
                    yield output
                    if self._error:
                        raise self._error
                    if self._budget:
                        self._budget.after_output()
            finally:
                loop.run(self._close(session))
                if self._budget:
                    self._budget.give_back()

    async def _open(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        # Each server is assigned neighbouring requests, so that its prefix cache is hit.
        self._assigned: dict[Endpoint, deque[_Call]] = {
            Endpoint(url, self._settings, session, self._gate): deque() for url in self._settings.urls
        }
        self._in_flight: dict[Endpoint, set[asyncio.Task[None]]] = {endpoint: set() for endpoint in self._assigned}
        self._clients = {
            endpoint: GenerationClient(endpoint, self._model, self._execution) for endpoint in self._assigned
        }
        self._error: BaseException | None = None
        return session

    async def _close(self, session: aiohttp.ClientSession) -> None:
        tasks = set().union(*self._in_flight.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(session.close(), *(endpoint.close() for endpoint in self._assigned))

    def _add(self, group: RequestGroup) -> None:
        requests: list[Any] = []
        for request in group.requests:
            if isinstance(request, GenerateRequest):
                requests += [replace(request, samples=(sample,)) for sample in request.samples]
            else:
                requests.append(request)
        if self._execution.limits.prefix_sharing:
            requests.sort(key=lambda request: json.dumps(request.content))
        self._queue += (_Call(group.id, request) for request in requests)
        self._unanswered += len(requests)

    async def _dispatch(self, seconds: float) -> None:
        """Send and receive until it is time to report results, or to take another group."""
        deadline, was_full = time.monotonic() + seconds, self._is_queue_full
        while self._unanswered and not self._error and was_full == self._is_queue_full:
            now = time.monotonic()
            if now >= deadline:
                return
            # Healthy servers go first, or a dead one could keep taking the last rows.
            for endpoint, tasks in sorted(self._in_flight.items(), key=lambda pair: pair[0].strikes):
                max_in_flight = 1 if endpoint.down else self._settings.concurrency
                while now >= endpoint.paused_until and len(tasks) < max_in_flight and (call := self._take(endpoint)):
                    tasks.add(asyncio.create_task(self._serve(endpoint, call)))
            wake = min([deadline, *(server.paused_until for server in self._assigned if server.paused_until > now)])
            if running := set().union(*self._in_flight.values()):
                done, _ = await asyncio.wait(running, timeout=wake - now, return_when=asyncio.FIRST_COMPLETED)
                for tasks in self._in_flight.values():
                    tasks -= done
                self._error = next(filter(None, [task.exception() for task in done]), None)
            else:
                await asyncio.sleep(wake - now)
            if all(endpoint.down for endpoint in self._assigned):
                reasons = "; ".join(f"{endpoint.name} {endpoint.down}" for endpoint in self._assigned)
                self._error = RunError(
                    f"No server is working: {reasons}. Finished work is kept, and the same command resumes."
                )

    @property
    def _is_queue_full(self) -> bool:
        return len(self._queue) >= self._execution.limits.max_batch_rows

    def _take(self, endpoint: Endpoint) -> _Call | None:
        """The next call for a server: from its assigned calls, else the queue, else the busiest server's calls."""
        assigned = self._assigned[endpoint]
        if not assigned:
            size = min(self._settings.concurrency, -(-len(self._queue) // len(self._assigned)))
            assigned += (self._queue.popleft() for _ in range(size))
        if assigned:
            return assigned.popleft()
        return longest.pop() if (longest := max(self._assigned.values(), key=len)) else None

    async def _serve(self, endpoint: Endpoint, call: _Call) -> None:
        sent = time.monotonic()
        try:
            result = await self._answer(endpoint, call)
        except Fault as fault:
            endpoint.strike(fault, sent)
            self._assigned[endpoint].appendleft(call)
            self._queue.extendleft(reversed(self._assigned[endpoint]))
            self._assigned[endpoint].clear()
            self._count("retries", int(fault.kind != "paused"))
            return
        self._unanswered -= 1
        earlier = (usage for usage in call.billed if usage is not result.usage)
        self._output.results.append((call.group, replace(result, usage=total_usage([result.usage, *earlier]))))
        if usage := result.usage:
            self._count("tokens_generated", usage.new_tokens or 0)
            self._count("tokens_computed", (usage.prompt_tokens or 0) + (usage.new_tokens or 0))

    async def _answer(self, endpoint: Endpoint, call: _Call) -> Generation | Encoding | Failure:
        """The call's result, after any retries. Raises Fault where the server is to blame."""
        (key,) = call.request.keys
        while True:
            try:
                if isinstance(call.request, GenerateRequest):
                    return await self._clients[endpoint].answer(call.request, call.billed)
                return await endpoint.ask(call.request, self._model, self._execution, False, call.billed)
            except RowError as refusal:
                if protocol.path_of(call.request) not in endpoint.proven:
                    await self._send_control(endpoint, call)
                return Failure(key, str(refusal))
            except Fault as fault:
                if fault.kind != "broken":
                    raise
                call.failures += 1
                if call.failures > self._settings.retries + 1:
                    await self._send_control(endpoint, call)
                    error = f"server_error: for this row alone, the server {fault}. --retry-errors tries again."
                    return Failure(key, error, retryable=True)
                self._count("retries", 1)
                endpoint.pause(fault.retry_after)
                if call.failures > self._settings.retries:
                    # If the server works now, it may have only just come back, so the row gets one more try.
                    await self._send_control(endpoint, call)
                else:
                    await asyncio.sleep(max(backoff(call.failures), endpoint.paused_until - time.monotonic()))

    async def _send_control(self, endpoint: Endpoint, call: _Call) -> None:
        """Send a request with nothing of the row in it. If that fails too, raise the job's or the server's error."""
        try:
            request = protocol.control(call.request, self._execution)
            has_stop = isinstance(request, GenerateRequest) and bool(request.params.stop)
            await endpoint.ask(request, self._model, self._execution, has_stop, [])
        except RowError as refusal:
            raise JobError(
                f"hardware.server: {endpoint.name} refuses this job whatever the row: {refusal.args[1]} "
                "Check the model's name and the sampling settings; a model without chats needs prompt.chat: false."
            ) from None
        except Fault as fault:
            if fault.kind != "paused":
                call.failures = 0
            raise

    def _count(self, name: str, amount: int) -> None:
        self._output.counters[name] = self._output.counters.get(name, 0) + amount
