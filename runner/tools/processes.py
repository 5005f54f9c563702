"""The worker's side of a fork server and of its forks. Everything here runs in one event loop."""

import asyncio
import json
import os
import pickle
import resource
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from loguru import logger

from rowmill.runner.terminal import printable, shorten
from rowmill.runner.tools.host import Launch, kill_group
from rowmill.runner.tools.replies import MAX_REPLY_BYTES, SetupError, ToolFailure, ending
from rowmill.runner.user_code.scripts import is_library

# The least time that a file gets to run and a server to start, since either may load a model or install itself.
START_SECONDS = 300.0
# The time that a process gets to tidy up after its episode.
_GRACE_SECONDS = 2.0
# A fork server that dies takes up to two of them.
_FORK_ATTEMPTS = 6
# JSON takes up to six bytes for one.
_MAX_ANSWER_BYTES = 7 * MAX_REPLY_BYTES
_MAX_PRINTED_LINES, _MAX_PRINTED_LINE = 200, 1000
_OPEN_FILES = 8192
# Hundreds of processes may run at once, thread pools do not survive a fork, and their sizes change a sum's bits.
_ENVIRONMENT_DEFAULTS = {
    "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false",
}  # fmt: skip


class Ended(Exception):
    """A process ended before it answered. The text says how, as in `was ended by SIGSEGV`."""


class _Connection:
    """Sends requests over a socket, and matches each answer to its request by number."""

    def __init__(self, ours: socket.socket) -> None:
        self.socket = ours
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._count = 0
        self.is_open = True

    async def open(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self.socket, limit=_MAX_ANSWER_BYTES)
        self._reading = asyncio.create_task(self._read(reader))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(ValueError, LookupError, TypeError, OSError):  # The end, or bytes that a tool wrote.
                while answer := json.loads(await reader.readline()):
                    if (waiting := self._waiting.pop(answer["id"], None)) and not waiting.done():
                        waiting.set_result(answer)
        finally:
            self.close()

    def expect(self) -> asyncio.Future[dict[str, Any]]:
        """The answer with the next number, from 0. It is empty if the connection closes first."""
        answer = self._waiting[self._count] = asyncio.get_running_loop().create_future()
        self._count += 1
        if not self.is_open:
            answer.set_result({})
        return answer

    def request(self, method: str, *arguments: Any) -> asyncio.Future[dict[str, Any]]:
        if self.is_open:
            self._writer.write(pickle.dumps((self._count, method, arguments)))
        return self.expect()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._writer.transport.abort()
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result({})


def _value_of(answer: dict[str, Any]) -> Any:
    if "failure" in answer:
        raise ToolFailure(*answer["failure"])
    if "error" in answer:
        raise SetupError(answer["error"])
    return answer["value"]


class Fork:
    """A process that runs a program for one episode, or for all if its server is shared."""

    def __init__(self, connection: _Connection, pid: int, exited: asyncio.Future[dict[str, Any]]) -> None:
        self._connection, self._pid, self._exited = connection, pid, exited
        # The number of requests that are waited for.
        self.busy = 0
        # Whether its server has crashed, or it may still be working at a request that was given up on.
        self._is_broken = False

    @property
    def is_usable(self) -> bool:
        return self._connection.is_open and not self._is_broken

    async def request(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Raises TimeoutError, Ended, or what the program raised: ToolFailure or SetupError."""
        self.busy += 1
        try:
            answer = await asyncio.wait_for(self._connection.request(method, *arguments), seconds)
        except (TimeoutError, asyncio.CancelledError):
            self._is_broken = True
            raise
        finally:
            self.busy -= 1
        if not answer:
            raise Ended(ending(await self._status()))
        self._is_broken |= answer.get("failure", [""])[0] == "tool_crashed"
        return _value_of(answer)

    async def close(self) -> None:
        """End the process and its group, at once unless it is idle."""
        is_idle = self.is_usable and not self.busy
        self._connection.close()
        try:
            if is_idle and await self._status() is None and self._exited.done():
                await asyncio.sleep(_GRACE_SECONDS / 10)  # The fork server is gone, so no exit will be reported.
        finally:
            if not (self._exited.done() and self._exited.result()):
                kill_group(self._pid)

    async def _status(self) -> int | None:
        await asyncio.wait([self._exited], timeout=_GRACE_SECONDS)
        return self._exited.result().get("value") if self._exited.done() else None


class ForkServer:
    """Starts the fork server of one program when it is needed, and again if it dies."""

    def __init__(self, key: str, launch: Launch, timeout: float, clean: Callable[[str], str], starts: int) -> None:
        """`key` names the program in messages, and `clean` takes secrets out of them. `starts` may run at once."""
        self.key, self._launch, self._clean = key, launch, clean
        self.start_seconds, self._starts = max(timeout, START_SECONDS), asyncio.Semaphore(starts)
        self._environment = _ENVIRONMENT_DEFAULTS | dict(os.environ) | {"PYTHONHASHSEED": "0"}
        self._starting: asyncio.Task[_Connection] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._control: _Connection | None = None
        self._lines_left = _MAX_PRINTED_LINES
        self._outputs: dict[int, bytes] = {}  # By pipe: the start of a line.
        # Nothing is written to it. The system closes it however this process ends, kill -9 included.
        self._lifeline = os.pipe()
        _allow_open_files()

    @property
    def too_slow(self) -> str:
        return (
            f"{self.key}: it did not start in {self.start_seconds:g} s. Mend it, or raise episode.timeout above that."
        )

    def prepare(self) -> asyncio.Task[_Connection]:
        """The start of the server. One that failed is not tried again, since each row would wait for it."""
        last = self._starting
        if last is None or (last.done() and not last.exception() and not last.result().is_open):
            self._starting = last = asyncio.create_task(self._start())
            last.add_done_callback(lambda task: task.cancelled() or task.exception())
        return last

    async def fork(self, seed: int) -> Fork:
        """A process that is ready for calls. Raises as `Fork.request` does."""
        async with self._starts:
            for _ in range(_FORK_ATTEMPTS):
                if fork := await self._try_fork(await asyncio.shield(self.prepare())):
                    try:
                        await fork.request(self.start_seconds, "start", seed)
                    except BaseException:
                        await fork.close()
                        raise
                    return fork
        raise OSError("the system has too little memory or too many processes")

    async def _try_fork(self, control: _Connection) -> Fork | None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(control.socket, [b"f"], [theirs.fileno()])
            except OSError:
                ours.close()
                control.close()
                return None
        connection, exited = _Connection(ours), control.expect()
        greeting = connection.expect()
        await connection.open()
        try:
            await asyncio.wait([greeting], timeout=self.start_seconds)
        finally:
            if not (is_alive := greeting.done() and greeting.result()):
                connection.close()
        return Fork(connection, greeting.result()["value"], exited) if is_alive else None

    async def _start(self) -> _Connection:
        while True:
            await self._stop()
            self._control = control = await self._spawn()
            try:
                answer = await asyncio.wait_for(control.request("load", self._launch), self.start_seconds)
            except TimeoutError:
                await self._stop()
                raise SetupError(self.too_slow) from None
            if not answer:
                how = ending(await self._stop(_GRACE_SECONDS))
                raise SetupError(f"{self.key}: its process {how} while loading. Run the file by itself to see why.")
            if (left := _value_of(answer)) is None:
                return control
            logger.info("{}: loading opens a file, a connection or a thread, so each episode loads anew.", self.key)
            libraries = [name for name, file in left["files"].items() if is_library(file)]
            self._launch, self._environment = self._launch._replace(libraries=libraries), left["environ"]

    async def _spawn(self) -> _Connection:
        ours, theirs = socket.socketpair()
        output, their_output = os.pipe()
        self._outputs[output] = b""
        os.set_blocking(output, False)
        asyncio.get_running_loop().add_reader(output, self._log_output, output)
        descriptors = [theirs.fileno(), self._lifeline[0]]
        code = "from rowmill.runner.tools.host import main; main()"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=descriptors,
                env=self._environment,
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(their_output)
        await (control := _Connection(ours)).open()
        return control

    async def _stop(self, seconds: float = 0) -> int | None:
        """End the server, which gets `seconds` to do that itself. Returns its exit status."""
        if self._control:
            self._control.close()
        if (process := self._process) is None:
            return None
        for _ in range(round(seconds / 0.005)):
            if process.poll() is not None:
                break
            await asyncio.sleep(0.005)
        kill_group(process.pid)
        self._process = None
        return process.wait()

    async def close(self) -> None:
        """End the server and all of its forks."""
        is_serving = self._starting and self._starting.done()
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._stop(_GRACE_SECONDS if is_serving else 0)
        for descriptor in self._lifeline:
            os.close(descriptor)
        for output in list(self._outputs):
            self._log_output(output, is_last=True)

    def _log_output(self, output: int, is_last: bool = False) -> None:
        """Log the first lines that the processes print. The rest is read too, so that no process waits."""
        data = b""
        with suppress(BlockingIOError):
            data = os.read(output, 1 << 20)
            is_last = is_last or not data
        if self._lines_left > 0:
            *lines, rest = (self._outputs[output] + data).split(b"\n")
            self._outputs[output] = rest[: 10 * _MAX_PRINTED_LINE]
            for line in [line for line in (*lines, rest * is_last) if line.strip()][: self._lines_left]:
                text = self._clean(line[: 10 * _MAX_PRINTED_LINE].decode(errors="replace"))
                logger.info("{}: {}", self.key, printable(shorten(text, _MAX_PRINTED_LINE)))
                self._lines_left -= 1
            if not self._lines_left:
                logger.info("{}: what else it prints is left out.", self.key)
        if is_last:
            asyncio.get_running_loop().remove_reader(output)
            del self._outputs[output]
            os.close(output)


def _allow_open_files() -> None:
    """Each open episode takes a socket for each program, and the usual limit is 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
