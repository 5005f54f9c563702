"""The fork server. It loads a program once, and forks a copy for each socket that the worker sends.

Requests are pickled. Answers are lines of JSON, so that nothing that a tool's process writes can run in the worker.
"""

import fcntl
import gc
import json
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from rowmill.runner.tools.replies import SetupError, ToolFailure


class Request(NamedTuple):
    id: int
    method: str
    arguments: tuple[Any, ...]


class Channel:
    """A forked process's end of its socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._requests, self._pid = connection, connection.makefile("rb"), os.getpid()

    def receive(self) -> Request | None:
        """None once the worker is done with this process."""
        with suppress(EOFError, ConnectionError):
            return Request(*pickle.load(self._requests))
        return None

    def send(self, **message: Any) -> None:
        if os.getpid() != self._pid:  # A tool forked, and its copy returned too.
            os._exit(0)
        with suppress(ConnectionError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    @contextmanager
    def answering(self, request: Request) -> Iterator[list[Any]]:
        """Send what the block puts into the list, or the failure that it raises."""
        values: list[Any] = []
        try:
            yield values
        except ToolFailure as failure:
            self.send(id=request.id, failure=failure.args)
        except SetupError as error:
            self.send(id=request.id, error=str(error))
        else:
            self.send(id=request.id, value=values[0])


class Program(Protocol):
    """What the forked processes run."""

    def load(self) -> None:
        """Do what all processes can share. Raises SetupError."""

    def serve(self, channel: Channel) -> None:
        """Answer requests until there are no more. The first is `start`, with the episode's seed."""


class Launch(NamedTuple):
    """The worker's first message."""

    program: Program
    # None: load the program before forking. Else import only these libraries, and each process loads for itself.
    libraries: list[str] | None


def main() -> None:
    control, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    for descriptor in (control.fileno(), lifeline):
        os.set_inheritable(descriptor, False)
    _end_with_worker(lifeline)
    for stream in (sys.stdout, sys.stderr):  # All forks write to one pipe, so each line must go out whole.
        stream.reconfigure(line_buffering=True, write_through=False, errors="backslashreplace")  # type: ignore[union-attr]
    channel = Channel(control)
    # The worker sends nothing more before the answer, so the buffer takes no byte that carries a socket.
    if (request := channel.receive()) is None:
        return
    program, libraries = request.arguments[0]
    del sys.argv[1:]  # A file may read its arguments at its top.
    with channel.answering(request) as values:
        values.append(_load(program, libraries))
    if values != [None]:
        control.recv(1)  # The worker ends the process, with all that the loading has started.
        return
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # A collection would touch, and so copy, every page.
    _ForkServer(program, control, channel, lifeline).run()


def _load(program: Program, libraries: list[str] | None) -> dict[str, Any] | None:
    """None if forks can start from here. Else the loaded modules' files and the environment, for another attempt."""
    if libraries is not None:
        for name in libraries:
            with suppress(Exception):  # The user's file reports it, if it matters.
                import_module(name)
        return None
    before, known = _unshareable(), set(sys.modules)
    program.load()
    if _unshareable() <= before:
        return None
    loaded = {name: module for name, module in sys.modules.copy().items() if name not in known}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in loaded.items()}
    return {"files": {name: file for name, file in files.items() if type(file) is str}, "environ": dict(os.environ)}


def _unshareable() -> set[str]:
    """This process's open files, connections and threads. Forks would share the first two, and lack the last."""
    found = {f"thread {number}" for number in sys._current_frames()}
    for entry in list(Path("/dev/fd").iterdir()):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            found.add(f"file {entry.name} {os.fstat(int(entry.name)).st_ino}")
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            # Arrow's allocator has a thread from the start, and does without it in a fork.
            found |= set() if name.read_text().startswith("jemalloc") else {str(name)}
    return found


def _end_with_worker(lifeline: int) -> None:
    """Have Linux kill this process group when the worker's end of the pipe closes, whatever the group is doing."""
    with suppress(OSError, AttributeError):  # Elsewhere the fork server sees to that, if it is still there.
        own = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
        fcntl.fcntl(own, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class _ForkServer:
    """Forks on request, and reports each fork's exit status under the number of its request."""

    def __init__(self, program: Program, control: socket.socket, channel: Channel, lifeline: int) -> None:
        self._program, self._control, self._channel, self._lifeline = program, control, channel, lifeline
        self._numbers: dict[int, int] = {}  # By process id.
        self._signals, self._wakeup = socket.socketpair()

    def run(self) -> None:
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        number = 0
        with suppress(ConnectionError):
            while True:
                if self._signals in select.select([self._control, self._signals], [], [])[0]:
                    self._signals.recv(1 << 16)
                    self._reap()
                elif descriptors := socket.recv_fds(self._control, 1, 1)[1]:
                    self._fork(socket.socket(fileno=descriptors[0]), number := number + 1)
                else:
                    break
        for pid in self._numbers:
            os.kill(pid, signal.SIGKILL)  # It may not have a group of its own yet.
            kill_group(pid)
        for pid in self._numbers:
            os.waitpid(pid, 0)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if number := self._numbers.pop(ended[0], None):
                    kill_group(ended[0])
                    self._channel.send(id=number, value=os.waitstatus_to_exitcode(ended[1]))

    def _fork(self, connection: socket.socket, number: int) -> None:
        with connection:
            try:
                pid = os.fork()
            except OSError:
                self._channel.send(id=number, value=None)
                return
            if pid == 0:
                self._serve(connection)
            self._numbers[pid] = number

    def _serve(self, connection: socket.socket) -> NoReturn:
        status = 1
        try:
            os.setsid()
            _end_with_worker(self._lifeline)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._control, self._signals, self._wakeup):
                os.close(inherited.detach())
            connection.set_inheritable(False)
            channel = Channel(connection)
            channel.send(id=0, value=os.getpid())
            self._program.serve(channel)
            sys.stdout.flush()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
