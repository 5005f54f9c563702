"""One executor per `hardware.executor`: it knows what machine the replicas have, and starts processes there."""

from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.execute.local import LocalExecutor
from rowmill.runner.execute.ray import RayExecutor
from rowmill.schemas.job import Job

__all__ = ["EXECUTORS", "Executor", "executor_of"]

EXECUTORS: dict[str, type[Executor]] = {"local": LocalExecutor, "ray": RayExecutor}


def executor_of(job: Job, warm_pool: WarmPool | None = None) -> Executor:
    """It starts nothing until it is asked to. With a `warm_pool`, its processes outlive it."""
    executor = EXECUTORS[job.hardware.executor](job)
    executor.warm_pool = warm_pool
    return executor
