"""One executor per `hardware.executor`: it knows what machine the replicas have, and starts processes there."""

from rowmill.runner.executors.base import Executor
from rowmill.runner.executors.keeper import Keeper
from rowmill.runner.executors.local import LocalExecutor
from rowmill.runner.executors.ray import RayExecutor
from rowmill.schemas.job import Job

__all__ = ["EXECUTORS", "Executor", "executor_of"]

EXECUTORS: dict[str, type[Executor]] = {"local": LocalExecutor, "ray": RayExecutor}


def executor_of(job: Job, keeper: Keeper | None = None) -> Executor:
    """It starts nothing until it is asked to. With a `keeper`, its processes outlive it."""
    executor = EXECUTORS[job.hardware.executor](job)
    executor.keeper = keeper
    return executor
