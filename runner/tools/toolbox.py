"""Runs the tools of a worker's episodes, each episode in processes of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from rowmill.runner.tools.host import Launch
from rowmill.runner.tools.inspection import Cleaner, Inspection, Toolset, inspection_for
from rowmill.runner.tools.loop import Loop, closed
from rowmill.runner.tools.mcp_tools import McpTools
from rowmill.runner.tools.processes import Ended, Fork, ForkServer
from rowmill.runner.tools.replies import SetupError, ToolFailure, ToolReply, checked_text, error_reply
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job

Value = TypeVar("Value")
_MAX_SHOWN_NAME = 200


@dataclass(frozen=True)
class _Settings:
    inspection: Inspection
    timeout: float
    clean: Cleaner


class Toolbox:
    """A job's tools, as they were when `toolset` was made. It may be pickled, and a copy starts its own processes."""

    def __init__(self, job: Job, toolset: Toolset) -> None:
        self.__setstate__(_Settings(inspection_for(job, toolset), job.episode.timeout, Cleaner(job)))

    def __getstate__(self) -> _Settings:
        return self._settings

    def __setstate__(self, settings: _Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._pool: _Pool | None = None

    def session(self, seed: int) -> "ToolSession":
        """The tools of one episode. `seed` seeds the global random generators of its Python."""
        with self._lock:
            self._pool = self._pool or _Pool(self._settings)
            return ToolSession(self._pool, seed)

    def close(self) -> None:
        """End every process. Sessions that are still open fail, and new ones start afresh."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.close()


class _Pool:
    """The processes of a Toolbox, from its first session until it is closed."""

    def __init__(self, settings: _Settings) -> None:
        self.settings = settings
        self._loop, self._lock, self._is_closed = Loop(), threading.Lock(), False
        self._servers: list[ForkServer] = []
        self._forks: set[Fork] = set()
        self._closing: set[asyncio.Task[None]] = set()
        # By a program's position.
        self._shared: dict[int, Fork] = {}
        self._shared_starts = [asyncio.Lock() for _ in settings.inspection.programs]
        self._loop.submit(self._prepare())

    async def _prepare(self) -> None:
        """Load the programs while the model writes its first turn."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for program in self.settings.inspection.programs:
            # A server's start keeps a core busy. A fork's mostly waits.
            starts = max(2, cores) if isinstance(program, McpTools) else max(16, cores)
            launch, settings = Launch(program, libraries=None), self.settings
            self._servers.append(server := ForkServer(program.key, launch, settings.timeout, settings.clean, starts))
            server.prepare()

    def submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        with self._lock:
            if not self._is_closed:
                return self._loop.submit(work)
        work.close()
        future: Future[Value] = Future()
        future.set_exception(closed())
        return future

    async def fork(self, position: int, seed: int) -> Fork:
        server = self._servers[position]
        try:
            fork = await server.fork(seed)
        except TimeoutError:
            raise ToolFailure("tool_timeout", server.too_slow, retryable=True) from None
        except Ended as how:
            sentence = f"{server.key}: its process {how} at its start. Run it by itself to see why."
            raise ToolFailure("tool_crashed", sentence, retryable=True) from None
        self._forks.add(fork)
        return fork

    async def shared_fork(self, position: int) -> Fork:
        async with self._shared_starts[position]:
            if not ((fork := self._shared.get(position)) and fork.is_usable):
                if fork and not fork.busy:
                    self.release(fork)
                self._shared[position] = fork = await self.fork(position, seed=0)
            return fork

    def release(self, fork: Fork) -> None:
        if fork in self._forks:
            self._forks.remove(fork)
            self._closing.add(task := asyncio.create_task(fork.close()))
            task.add_done_callback(self._closing.discard)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._loop.close(self._end_processes)

    async def _end_processes(self) -> None:
        for fork in list(self._forks):
            self.release(fork)
        await asyncio.gather(*self._closing)
        await asyncio.gather(*(server.close() for server in self._servers))


class ToolSession:
    """One episode's tools. No method blocks, and the work is done in the order of the calls.

    A future fails with a ToolFailure, and so do all later ones, or with a JobError where no row could work.
    """

    def __init__(self, pool: _Pool, seed: int) -> None:
        self._pool, self._seed, self._settings = pool, seed, pool.settings
        self._forks: dict[int, Fork] = {}  # By a program's position.
        self._turn = asyncio.Lock()
        self._failure: ToolFailure | None = None
        self._working: asyncio.Task[Any] | None = None

    def reset(self, row: dict[str, Any]) -> Future[str | None]:
        """Make the environment and call `reset(**row)`. Gives its observation."""
        return self._submit(self._request(0, "reset", "reset", dict(row)))

    def call(self, calls: list[tuple[str, str]]) -> Future[list[ToolReply]]:
        """Run a turn's calls, given as a name and its arguments in JSON, one after another."""
        return self._submit(self._call(list(calls)))

    def reward(self) -> Future[float | None]:
        """The environment's reward. None if it has no `get_reward`."""
        return self._submit(self._reward())

    def close(self) -> None:
        """End the episode's processes, with whatever they have started."""
        self._pool.submit(self._close())

    def _submit(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        future = self._pool.submit(self._in_turn(work))
        future.add_done_callback(lambda _: work.close())  # It may never have been started.
        return future

    async def _in_turn(self, work: Coroutine[Any, Any, Value]) -> Value:
        async with self._turn:
            if self._failure is None:
                self._working = asyncio.current_task()
                try:
                    return await work
                except SetupError as error:
                    raise JobError(self._settings.clean(str(error))) from None
                except ToolFailure as failure:
                    self._end(ToolFailure(failure.code, self._settings.clean(failure.sentence), failure.retryable))
                except OSError as error:
                    sentence = f"no process could be started: {error}. Raise the system's limits, or run again."
                    self._end(ToolFailure("tool_crashed", sentence, retryable=True))
                finally:
                    self._working = None
            assert self._failure
            raise ToolFailure(*self._failure.args)

    async def _call(self, calls: list[tuple[str, str]]) -> list[ToolReply]:
        replies = []
        for name, arguments in calls:
            if (position := self._settings.inspection.owners.get(name)) is None:
                reply = error_reply(f"Tool {name[:_MAX_SHOWN_NAME]} not found.")  # TRL's words.
                replies.append(reply._replace(text=checked_text(reply.text, "a refusal")))
            else:
                text, failed = await self._request(position, name, "call", name, arguments)
                # An exception may quote a request with its key.
                replies.append(ToolReply(self._settings.clean(text) if failed else text, failed))
        return replies

    async def _reward(self) -> float | None:
        return await self._request(0, "get_reward", "reward") if self._settings.inspection.toolset.has_reward else None

    async def _request(self, position: int, name: str, method: str, *arguments: Any) -> Any:
        """`name` is that of the user's function. Its deadline starts once its process is ready."""
        seconds, program = self._settings.timeout, self._settings.inspection.programs[position]
        if is_shared := isinstance(program, McpTools) and program.shared:
            fork = await self._pool.shared_fork(position)
        else:
            fork = self._forks[position] = self._forks.get(position) or await self._pool.fork(position, self._seed)
        try:
            return await fork.request(seconds, method, *arguments)
        except TimeoutError:
            sentence = f"{name} took over {seconds:g} s. Raise episode.timeout, or mend it."
            raise ToolFailure("tool_timeout", sentence, retryable=True) from None
        except Ended as how:
            sentence = f"the process that ran {name} {how}. Call it by itself to see why."
            raise ToolFailure("tool_crashed", sentence, retryable=True) from None
        finally:
            if is_shared and not fork.is_usable and not fork.busy:
                self._pool.release(fork)

    async def _close(self) -> None:
        self._end(self._failure or closed())
        if self._working:
            self._working.cancel()

    def _end(self, failure: ToolFailure) -> None:
        self._failure = failure
        while self._forks:
            self._pool.release(self._forks.popitem()[1])
