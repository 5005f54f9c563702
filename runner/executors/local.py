"""Workers as processes on this machine."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any

from rowmill.backends.types.route import Route
from rowmill.runner.executors.replica import Died
from rowmill.runner.executors.supervisor import Executor, Worker
from rowmill.schemas.job import Job

# OpenMP's default of spinning for milliseconds cripples replicas that have to share a core.
WORKER_DEFAULTS = {"GOMP_SPINCOUNT": "10000", "TOKENIZERS_PARALLELISM": "false"}
_STOP = object()


class WorkerProcess:
    """A fresh interpreter. Unlike multiprocessing's spawn, it does not run the user's main script again."""

    module = "rowmill.runner.executors.replica"

    def __init__(self, backend: str) -> None:
        self._connection, theirs = Pipe()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self.module, str(theirs.fileno()), backend],
                stdin=subprocess.PIPE,
                stdout=2,  # Our stdout holds only the result.
                pass_fds=[theirs.fileno()],
                env=WORKER_DEFAULTS | dict(os.environ),
                # Ctrl-C goes to the parent alone, which saves finished rows and then ends the workers.
                start_new_session=True,
            )

    def listen(self, report: Callable[[Worker, Any], None]) -> None:
        """Threads wait on the pipe, so that a worker which hangs in mid-message holds up nothing."""

        def read() -> None:
            with suppress(EOFError, OSError):
                while True:
                    report(self, self._connection.recv())
            status = self._process.wait()
            report(
                self,
                Died(f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"),
            )

        def write() -> None:
            with suppress(OSError):
                for message in iter(self._outbox.get, _STOP):
                    self._connection.send(message)

        for task in (read, write):
            threading.Thread(target=task, daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        self._outbox.put(_STOP)


class LocalExecutor(Executor):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._spare: list[WorkerProcess] = []

    def warm_up(self) -> None:
        hardware = self.job.hardware
        count = 1 if hardware.data_parallel == "auto" or hardware.backend != "torch" else hardware.data_parallel
        self._spare = [WorkerProcess(hardware.backend) for _ in range(count)]

    def start(self, route: Route, report: Callable[[Worker, Any], None]) -> Worker:
        worker = self._spare.pop() if self._spare else WorkerProcess(route.backend)
        worker.listen(report)
        return worker

    def close(self) -> None:
        super().close()
        while self._spare:
            self._spare.pop().stop()
