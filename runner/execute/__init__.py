"""Computes a plan's parts: the pool of processes, the worker, the replica, retries, reuse and progress."""

from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.local import LocalExecutor
from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.execute.ray import RayExecutor
from rowmill.schemas.job import Job

__all__ = ["EXECUTORS", "Executor", "executor_of"]

EXECUTORS: dict[str, type[Executor]] = {"local": LocalExecutor, "ray": RayExecutor}


def executor_of(job: Job, warm_pool: WarmPool | None = None) -> Executor:
    """The executor that `hardware.executor` names. It starts nothing yet. With a `warm_pool`, replicas outlive it."""
    return EXECUTORS[job.hardware.executor](job, warm_pool)
