"""Keeps each server's lanes full, and decides whom a failure belongs to: the row, the job or the server."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from rowmill.backends.server import protocol
from rowmill.backends.server.endpoint import Endpoint, Fault, backoff
from rowmill.backends.server.generating import Generator
from rowmill.backends.types.execution import Backend, ExecutionConfig, ModelFiles
from rowmill.backends.types.requests import GenerateRequest, RequestGroup
from rowmill.backends.types.results import EngineOutput, Failure, Result
from rowmill.schemas.errors import JobError, RowError, RunError

_REPORT_SECONDS = 0.25


def open_backend(files: ModelFiles, execution: ExecutionConfig, replica: int) -> Backend:
    return ServerBackend(files.weights, execution)


@dataclass
class _Call:
    group: int
    question: protocol.Question
    failures: int = 0


class ServerBackend:
    def __init__(self, model: str, execution: ExecutionConfig) -> None:
        assert execution.server is not None
        self._model, self._execution, self._settings = model, execution, execution.server

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        pending = iter(groups)
        self._queue: deque[_Call] = deque()
        self._progress, self._unanswered = EngineOutput(), 0
        with asyncio.Runner() as loop:
            session = loop.run(self._open())
            try:
                while True:
                    while len(self._queue) < self._execution.limits.max_batch_rows and (group := next(pending, None)):
                        self._add(group)
                    if not self._unanswered:
                        return
                    loop.run(self._work_a_while())
                    progress, self._progress = self._progress, EngineOutput()
                    yield progress
                    if self._error:
                        raise self._error
            finally:
                loop.run(self._close(session))

    async def _open(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        # Each server takes a run of neighbours at a time, so that it sees their prefix again.
        self._runs: dict[Endpoint, deque[_Call]] = {
            Endpoint(url, self._settings, session): deque() for url in self._settings.urls
        }
        self._in_flight: dict[Endpoint, set[asyncio.Task[None]]] = {endpoint: set() for endpoint in self._runs}
        self._generators = {endpoint: Generator(endpoint, self._model, self._execution) for endpoint in self._runs}
        self._error: BaseException | None = None
        return session

    async def _close(self, session: aiohttp.ClientSession) -> None:
        tasks = set().union(*self._in_flight.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await session.close()

    def _add(self, group: RequestGroup) -> None:
        questions: list[Any] = []
        for request in group.requests:
            if isinstance(request, GenerateRequest):
                questions += [replace(request, samples=(sample,)) for sample in request.samples]
            else:
                questions.append(request)
        if self._execution.limits.prefix_sharing:
            questions.sort(key=lambda question: json.dumps(question.content))
        self._queue += (_Call(group.id, question) for question in questions)
        self._unanswered += len(questions)

    async def _work_a_while(self) -> None:
        """Until it is time to report, or to take another group."""
        deadline, had_plenty = time.monotonic() + _REPORT_SECONDS, self._has_plenty
        while self._unanswered and not self._error and had_plenty == self._has_plenty:
            now = time.monotonic()
            if now >= deadline:
                return
            # The healthy choose first, or a dead one could keep taking the last rows.
            for endpoint, tasks in sorted(self._in_flight.items(), key=lambda pair: pair[0].strikes):
                room = 1 if endpoint.down else self._settings.concurrency
                while now >= endpoint.paused_until and len(tasks) < room and (call := self._take(endpoint)):
                    tasks.add(asyncio.create_task(self._serve(endpoint, call)))
            wake = min([deadline, *(each.paused_until for each in self._runs if each.paused_until > now)])
            if running := set().union(*self._in_flight.values()):
                done, _ = await asyncio.wait(running, timeout=wake - now, return_when=asyncio.FIRST_COMPLETED)
                for tasks in self._in_flight.values():
                    tasks -= done
                self._error = next(filter(None, [task.exception() for task in done]), None)
            else:
                await asyncio.sleep(wake - now)
            if all(endpoint.down for endpoint in self._runs):
                reasons = "; ".join(f"{endpoint.name} {endpoint.down}" for endpoint in self._runs)
                self._error = RunError(
                    f"No server is working: {reasons}. Finished work is kept, and the same command resumes."
                )

    @property
    def _has_plenty(self) -> bool:
        return len(self._queue) >= self._execution.limits.max_batch_rows

    def _take(self, endpoint: Endpoint) -> _Call | None:
        own = self._runs[endpoint]
        if not own:
            size = min(self._settings.concurrency, -(-len(self._queue) // len(self._runs)))
            own += (self._queue.popleft() for _ in range(size))
        if own:
            return own.popleft()
        return longest.pop() if (longest := max(self._runs.values(), key=len)) else None

    async def _serve(self, endpoint: Endpoint, call: _Call) -> None:
        sent = time.monotonic()
        try:
            result = await self._answer(endpoint, call)
        except Fault as fault:
            endpoint.strike(fault, sent)
            self._runs[endpoint].appendleft(call)
            self._queue.extendleft(reversed(self._runs[endpoint]))
            self._runs[endpoint].clear()
            self._count("retries", 1)
            return
        self._unanswered -= 1
        self._progress.results.append((call.group, result))
        if usage := getattr(result, "usage", None):
            self._count("tokens_generated", usage.new_tokens or 0)
            self._count("tokens_computed", (usage.prompt_tokens or 0) + (usage.new_tokens or 0))

    async def _answer(self, endpoint: Endpoint, call: _Call) -> Result:
        """Raises Fault where the server is to blame."""
        (key,) = call.question.keys
        while True:
            try:
                if isinstance(call.question, GenerateRequest):
                    return await self._generators[endpoint].answer(call.question)
                return await endpoint.ask(call.question, self._model, self._execution)
            except RowError as refusal:
                if protocol.path_of(call.question) not in endpoint.proven:
                    await self._control(endpoint, call)
                return Failure(key, str(refusal))
            except Fault as fault:
                if fault.kind != "broken":
                    raise
                call.failures += 1
                if call.failures > self._settings.retries + 1:
                    await self._control(endpoint, call)
                    error = f"server_error: for this row alone, the server {fault}. --retry-errors tries again."
                    return Failure(key, error, retryable=True)
                self._count("retries", 1)
                endpoint.pause(fault.retry_after)
                if call.failures > self._settings.retries:
                    # If the server works now, it may have only just come back, so the row gets one more try.
                    await self._control(endpoint, call)
                else:
                    await asyncio.sleep(max(backoff(call.failures), endpoint.paused_until - time.monotonic()))

    async def _control(self, endpoint: Endpoint, call: _Call) -> None:
        try:
            question = protocol.control(call.question, self._execution)
            has_stop = isinstance(question, GenerateRequest) and bool(question.params.stop)
            await endpoint.ask(question, self._model, self._execution, has_stop)
        except RowError as refusal:
            raise JobError(
                f"hardware.server: {endpoint.name} refuses this job whatever the row: {refusal.args[1]} "
                "Check the model's name and the sampling settings; a model without chats needs prompt.chat: false."
            ) from None
        except Fault:
            call.failures = 0
            raise

    def _count(self, name: str, more: int) -> None:
        self._progress.counters[name] = self._progress.counters.get(name, 0) + more
