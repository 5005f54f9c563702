"""One task for every `task.kind`. A task turns a row into requests, and their results into columns."""

from rowmill.runner.tasks.base import Task
from rowmill.runner.tasks.choose import ChooseTask
from rowmill.runner.tasks.encode import ClassifyTask, EmbedTask, FillMaskTask
from rowmill.runner.tasks.episode import EpisodeTask
from rowmill.runner.tasks.generate import GenerateTask
from rowmill.runner.tasks.openai_batch import OpenAiBatchTask
from rowmill.runner.tasks.score import ScoreTask
from rowmill.runner.tasks.served_choose import ServedChooseTask
from rowmill.runner.tasks.tag import TagTask
from rowmill.runner.tasks.transcribe import TranscribeTask
from rowmill.schemas.job import Job

TASKS: dict[str, type[Task]] = {
    "generate": GenerateTask,
    "score": ScoreTask,
    "choose": ChooseTask,
    "classify": ClassifyTask,
    "tag": TagTask,
    "fill_mask": FillMaskTask,
    "embed": EmbedTask,
    "transcribe": TranscribeTask,
}


def task_of(job: Job) -> Task:
    if job.episode.is_set:
        return EpisodeTask(job)
    if job.task.kind == "choose" and job.hardware.server:
        return ServedChooseTask(job)
    return (OpenAiBatchTask if job.input.format == "openai_batch" else TASKS[job.task.kind])(job)
