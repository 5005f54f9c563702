"""One executor per `hardware.executor`: it knows what machine the workers have, and starts them."""

from rowmill.runner.executors.local import LocalExecutor
from rowmill.runner.executors.ray import RayExecutor
from rowmill.runner.executors.supervisor import Executor

__all__ = ["EXECUTORS", "Executor"]

EXECUTORS: dict[str, type[Executor]] = {"local": LocalExecutor, "ray": RayExecutor}
