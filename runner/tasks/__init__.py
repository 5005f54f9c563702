"""One task per `task.kind`: a row to requests, results to columns."""

from rowmill.runner.tasks.base import Task
from rowmill.runner.tasks.generate import GenerateTask

TASKS: dict[str, type[Task]] = {"generate": GenerateTask}
