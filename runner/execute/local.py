"""Workers and replicas as processes on this machine."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.base import Executor, Role
from rowmill.runner.execute.child import Died
from rowmill.runner.execute.supervisor import Process, Report
from rowmill.schemas.job import Job

# OpenMP's default of spinning for milliseconds cripples replicas that have to share a core.
_ENVIRONMENT_DEFAULTS = {"GOMP_SPINCOUNT": "10000", "TOKENIZERS_PARALLELISM": "false"}
_STOP = object()


# What each role's process runs.
MODULES: dict[Role, str] = {
    "replica": "rowmill.runner.execute.replica_main",
    "worker": "rowmill.runner.execute.worker",
}


def process_options(job: Job) -> dict[str, Any]:
    """What a process may know before it is given its work."""
    return {"modules": MODULES, **asdict(capabilities_of(job)), "remote_code": job.model.trust_remote_code}


class ChildProcess:
    """A fresh interpreter. Unlike multiprocessing's spawn, it does not run the user's main script again."""

    def __init__(self, role: Role, options: dict[str, Any]) -> None:
        self.role = role
        self._connection, theirs = Pipe()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", options["modules"][role], str(theirs.fileno()), json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=2,  # Our stdout holds only the result.
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT_DEFAULTS | dict(os.environ),
                # Ctrl-C goes to the parent alone, which has finished rows saved and then ends the others.
                start_new_session=True,
            )

    def listen(self, report: Report) -> None:
        """Threads wait on the pipe, so that a process which hangs in mid-message holds up nothing."""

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
    min_rows_for_workers = 20_000
    max_page_bytes = 128 << 20

    def __init__(self, job: Job, options: dict[str, Any] | None = None, spare: Iterable[ChildProcess] = ()) -> None:
        super().__init__(job)
        self._options, self._spare = options or process_options(job), list(spare)

    def warm_up(self, rows: int) -> None:
        if self.warm_pool and self.warm_pool.role:
            return
        hardware = self.job.hardware
        count = 1 if hardware.data_parallel == "auto" or hardware.backend != "torch" else hardware.data_parallel
        self._spare = [ChildProcess(self.role_for(rows, count), self._options) for _ in range(count)]

    def start(self, role: Role, execution: ExecutionConfig, report: Report) -> Process:
        if self._spare and self._spare[0].role != role:
            self._stop_spares()
        process = self._spare.pop() if self._spare else ChildProcess(role, self._options)
        process.listen(report)
        return process

    def close(self) -> None:
        super().close()
        self._stop_spares()

    def _stop_spares(self) -> None:
        while self._spare:
            self._spare.pop().stop()
