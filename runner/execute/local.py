"""Workers and replicas as processes on this machine."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.execute.processes import ChildProcess, Process, Role, Send
from rowmill.schemas.job import Job

# The module that each role's process runs.
MODULES: dict[Role, str] = {
    "replica": "rowmill.runner.execute.replica",
    "worker": "rowmill.runner.execute.worker_process",
}


def process_options(job: Job) -> dict[str, Any]:
    """What a process may know before it is given its work."""
    return {"modules": MODULES, **asdict(capabilities_of(job))}


class LocalExecutor(Executor):
    min_rows_for_workers = 20_000
    max_page_bytes = 128 << 20

    def __init__(
        self, job: Job, warm_pool: WarmPool | None = None, options: dict[str, Any] | None = None,
        spares: Iterable[ChildProcess] = (),
    ) -> None:  # fmt: skip
        """`spares` are processes that were started ahead, to import their libraries."""
        super().__init__(job, warm_pool)
        self._options, self._spares = options or process_options(job), list(spares)

    def warm_up(self, rows: int) -> None:
        if self.warm_pool and self.warm_pool.resting:
            return
        hardware = self.job.hardware
        count = 1 if hardware.data_parallel == "auto" or hardware.backend != "torch" else hardware.data_parallel
        self._spares = [ChildProcess(self.role_for(rows, count), self._options) for _ in range(count)]

    def start(self, role: Role, execution: ExecutionConfig, deliver: Send) -> Process:
        if self._spares and self._spares[0].role != role:
            self._stop_spares()
        process = self._spares.pop() if self._spares else ChildProcess(role, self._options)
        process.listen(deliver)
        return process

    def close(self) -> None:
        super().close()
        self._stop_spares()

    def _stop_spares(self) -> None:
        while self._spares:
            self._spares.pop().stop()
