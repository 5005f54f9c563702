"""Replicas as processes on this machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from loguru import logger

from rowmill.backends.api import Group, ModelFiles, Progress, Route
from rowmill.runner.worker import End, Load, Log, Pull
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Hardware

# OpenMP's default of spinning for milliseconds cripples replicas that have to share a core.
_WORKER_DEFAULTS = {"GOMP_SPINCOUNT": "10000", "TOKENIZERS_PARALLELISM": "false"}


class WorkerProcess:
    """A fresh interpreter. Unlike multiprocessing's spawn, it does not run the user's main script again."""

    def __init__(self, backend: str) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rowmill.runner.worker", str(theirs.fileno()), backend],
                stdin=subprocess.PIPE,
                stdout=2,  # Our stdout holds only the result.
                pass_fds=[theirs.fileno()],
                env=_WORKER_DEFAULTS | dict(os.environ),
                # Ctrl-C goes to the parent alone, which saves finished rows and then ends the workers.
                start_new_session=True,
            )

    def stop(self) -> int:
        with self._process:
            self._process.kill()
        self.connection.close()
        return self._process.returncode


class LocalExecutor:
    def __init__(self, hardware: Hardware) -> None:
        self._backend = hardware.backend
        self._started: list[WorkerProcess] = []
        self.workers = 0

    def warm_up(self, replicas: int) -> None:
        self._started += [WorkerProcess(self._backend) for _ in range(replicas - len(self._started))]

    def run(self, files: ModelFiles, route: Route, groups: Iterator[Group]) -> Iterator[Progress]:
        # Each replica is promised a group, so no model is loaded for nothing and the first to load cannot take all.
        promised: dict[WorkerProcess, Group] = {}
        while self.workers < len(route.devices) and (group := next(groups, None)):
            self.warm_up(self.workers + 1)
            promised[self._started[self.workers]] = group
            _send(self._started[self.workers], Load(files, route, self.workers))
            self.workers += 1
        for spare in self._started[self.workers :]:
            spare.stop()
        working: dict[Any, WorkerProcess] = {worker.connection: worker for worker in promised}
        upcoming = next(groups, None)
        while working:
            for connection in wait(working):
                worker = working[connection]
                match message := _receive(worker):
                    case Pull() if worker in promised:
                        yield Progress()
                        _send(worker, promised.pop(worker))
                    case Pull():
                        _send(worker, upcoming)
                        upcoming = next(groups, None)  # Prepared while the workers compute.
                    case Log(level, text):
                        logger.log(level, "{}", text)
                    case End(error):
                        if error:
                            raise error
                        working.pop(connection).stop()
                    case _:
                        yield message

    def close(self) -> None:
        for worker in self._started:
            worker.stop()


def _send(worker: WorkerProcess, message: Load | Group | None) -> None:
    try:
        worker.connection.send(message)
    except OSError:
        raise _died(worker) from None


def _receive(worker: WorkerProcess) -> Any:
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        raise _died(worker) from None


def _died(worker: WorkerProcess) -> RunError:
    status = worker.stop()
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return RunError(
        f"A worker {how}. Finished work is kept, and the same command resumes. "
        "If memory ran out, lower hardware.data_parallel or hardware.max_batch_rows."
    )
