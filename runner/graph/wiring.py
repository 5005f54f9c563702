"""What a step takes over from the one that it reads: the identity of its rows, their errors, and shared metrics."""

import re
from dataclasses import replace

from rowmill.runner.metrics.graders import unsupported_reason
from rowmill.runner.prompts.images import input_folders, may_read_images, with_image_roots
from rowmill.runner.tasks import task_of
from rowmill.runner.tasks.openai_requests import with_custom_ids
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.resolving import NOWHERE
from rowmill.schemas.steps import Step, Steps, TableJob, is_sql


def wired(steps: Steps) -> list[Step]:
    done: dict[str, Step] = {}
    for step in steps.steps:
        job = step.job
        if step.source:
            upstream = done[step.source].job
            job = _with_input(job, "id_column", identity_after(upstream))
            job = job if is_sql(upstream) else with_errors_in(job, f"{upstream.output.prefix}error")
        if step.source and may_read_images(job):
            job = _with_earlier_roots(job, list(done.values()))
        if step.inherits_metrics:
            job = job.model_copy(update={"metrics": tuple(m for m in job.metrics if step in _takers(m, steps))})
        done[step.name] = replace(step, job=job)
    return list(done.values())


def with_errors_in(job: Job, column: str) -> Job:
    """A step whose `where` names that column means the rows that it picks to be run, failed or not."""
    is_named = re.search(rf"\b{re.escape(column)}\b", job.input.where or "", re.IGNORECASE)
    return job if is_named else _with_input(job, "error_column", column)


def _with_input(job: Job, key: str, value: object) -> Job:
    """Unless the step sets that key itself."""
    if key in job.input.model_fields_set:
        return job
    return job.model_copy(update={"input": job.input.model_copy(update={key: value})})


def _with_earlier_roots(job: Job, earlier: list[Step]) -> Job:
    """Cells that earlier steps pass on still point into the folders that those could read images from."""
    readers = [step.job for step in earlier if not step.source and step.job.input.uri != (NOWHERE,)]
    roots = [folder for each in readers for folder in input_folders(each)]
    job = with_image_roots(job, [*roots, *(root for step in earlier for root in step.job.task.image_roots)])
    job._interpolated |= {"task.image_roots"} if any(step.job._interpolated for step in earlier) else set()
    return job


def identity_after(job: Job) -> tuple[str, ...]:
    if isinstance(job, TableJob):
        return job.id_column
    ids, kept, prefix = with_custom_ids(job).input.id_column, job.input.keep_columns, job.output.prefix
    ids = ids if ids and (kept == "all" or set(ids) <= set(kept)) else (f"{prefix}row",)
    samples = [f"{prefix}sample_index"] if "sample_index" in task_of(job).fields.names else []
    return (*ids, *(["chunk_index"] if job.input.chunk else []), *samples)


def _takers(metric: Metric, steps: Steps) -> list[Step]:
    """A metric at the top of the file goes to the step whose column it names, else to each model step that it fits."""
    heirs = [step for step in steps.steps if step.inherits_metrics]
    named = [name for name in (metric.target, metric.column, metric.by) if name]
    makers = [at for at, step in enumerate(heirs) if any(name.startswith(step.job.output.prefix) for name in named)]
    if metric.column and makers:
        return [heirs[max(makers)]]
    models = [step for step in heirs[max(makers, default=0) :] if not isinstance(step.job, TableJob)]
    return [step for step in models if not unsupported_reason(metric, step.job)] or heirs[-1:]
