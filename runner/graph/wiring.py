"""What a step inherits: the ids and errors of the rows that it reads, shared folders, and the job's metrics."""

from collections.abc import Callable
from dataclasses import replace

from rowmill.runner.inputs.identity import is_named_in
from rowmill.runner.inputs.listing import FILE_KINDS
from rowmill.runner.metrics.graders import unsupported_reason
from rowmill.runner.plan.recordings import with_default_task
from rowmill.runner.prompts.images import input_folders, may_read_images, with_image_roots
from rowmill.runner.tasks import task_of
from rowmill.runner.tasks.openai_requests import with_custom_ids
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.resolving import NOWHERE
from rowmill.schemas.steps import Step, Steps, TableJob, is_sql, names_tables


def wired(steps: Steps) -> list[Step]:
    """The steps with their id columns, image folders and metrics filled in."""
    done: dict[str, Step] = {}
    with_tasks = (step if step.source else replace(step, job=with_default_task(step.job)) for step in steps.steps)
    steps = replace(steps, steps=tuple(with_tasks))
    for step in steps.steps:
        job = step.job
        if step.source:
            job = _with_input(job, "id_column", identity_after(done[step.source].job))
        if siblings := _sibling_formats(step, steps):
            job = job.model_copy()
            job._sibling_formats = siblings
        if isinstance(job, TableJob) and (job.nearest or job.dedupe) and not job.id_column:
            job = job.model_copy(update={"id_column": _inherited_identity(job, done)})
        if step.source and may_read_images(job):
            job = _with_earlier_roots(job, list(done.values()))
        if step.inherits_metrics:
            metrics = tuple(metric for metric in job.metrics if step in _steps_for(metric, steps))
            job = job.model_copy(update={"metrics": metrics})
        done[step.name] = replace(step, job=job)
    return list(done.values())


def upstream_error_columns(lineage: list[Step], reads: Callable[[Step], list[str]]) -> tuple[str, ...]:
    """The columns of errors that mark a row as failed for the last step of `lineage`, the earliest first."""
    columns = error_columns(lineage, reads)
    return tuple(dict.fromkeys(column for name in reads(lineage[-1]) for column in columns[name]))


def error_columns(lineage: list[Step], reads: Callable[[Step], list[str]]) -> dict[str, list[str]]:
    """By step, the columns of errors that mark a row of its table as failed, the earliest first.

    A step that decides about failed rows itself, by `where` or `error_column`, ends the effect of earlier errors.
    """
    columns: dict[str, list[str]] = {}
    for step in lineage:
        upstream, settings = [column for name in reads(step) for column in columns[name]], step.job.input
        decides = "error_column" in settings.model_fields_set or any(is_named_in(settings.where, c) for c in upstream)
        error_column = f"{step.job.output.prefix}error"
        upstream = list(dict.fromkeys(upstream))
        columns[step.name] = upstream if is_sql(step.job) else [*([] if decides else upstream), error_column]
    return columns


def with_errors_in(job: Job, source: Job, columns: list[str]) -> Job:
    """The job with its `input.error_column`. `columns` are the upstream errors that the table of `source` holds."""
    named = [column for column in columns if is_named_in(job.input.where, column)]
    # A model's or a function's errors include those before it. A query may have joined several branches.
    columns = columns if is_sql(source) else list(dict.fromkeys([*named, *columns[-1:]]))
    if columns == named:  # The condition decides about every failed row.
        return job
    return _with_input(job, "error_column", tuple(columns) if len(columns) > 1 else columns[0])


def _with_input(job: Job, key: str, value: object) -> Job:
    """The job with a default for `input.KEY`."""
    if key in job.input.model_fields_set:
        return job
    return job.model_copy(update={"input": job.input.model_copy(update={key: value})})


def _sibling_formats(step: Step, steps: Steps) -> frozenset[str]:
    """If the step reads one kind of file: the formats of the other kinds that steps read from the same folders."""

    def folders(reader: Step) -> set[str]:
        reads_kind = reader.job.input.format in FILE_KINDS and not names_tables(reader.job)
        return {uri.rstrip("/") for uri in reader.job.input.uri if reads_kind}

    formats = {other.job.input.format for other in steps.steps if folders(step) and folders(other) == folders(step)}
    return frozenset(formats - {step.job.input.format})


def _with_earlier_roots(job: Job, earlier: list[Step]) -> Job:
    """Allow the image folders of earlier steps, since paths that they pass on still point there."""
    readers = [step.job for step in earlier if not step.source and step.job.input.uri != (NOWHERE,)]
    roots = [folder for reader in readers for folder in input_folders(reader)]
    key = job.task.roots_key
    job = with_image_roots(job, [*roots, *(root for step in earlier for root in getattr(step.job.task, key))])
    job._interpolated |= {f"task.{key}"} if any(step.job._interpolated for step in earlier) else set()
    return job


def identity_after(job: Job) -> tuple[str, ...]:
    """The columns that identify a row of the job's output."""
    if isinstance(job, TableJob):
        return job.id_column
    samples = [f"{job.output.prefix}sample_index"] if "sample_index" in task_of(job).fields.names else []
    return (*_input_identity(with_custom_ids(job)), *samples)


def _input_identity(job: Job) -> tuple[str, ...]:
    """The columns of the job's output that identify a row of its input."""
    ids, kept = job.input.id_column, job.input.keep_columns
    ids = ids if ids and (kept == "all" or set(ids) <= set(kept)) else (f"{job.output.prefix}row",)
    return (*ids, *(["chunk_index"] if job.input.chunk else []))


def _inherited_identity(job: TableJob, earlier: dict[str, Step]) -> tuple[str, ...]:
    """A row of `dedupe` keeps its identity, and one of `nearest` has its query's and its rank."""
    if not job.nearest:
        return _input_identity(job)
    queries, prefix = earlier.get(job.nearest.queries), job.output.prefix
    ids = identity_after(queries.job) if queries else _input_identity(job)
    return (*(ids or [f"{prefix}row"]), f"{prefix}rank")


def _steps_for(metric: Metric, steps: Steps) -> list[Step]:
    """A metric at the top of the file goes to the step whose column it names, else to each model step that it fits."""
    candidates = [step for step in steps.steps if step.inherits_metrics]
    named = [name for name in (metric.target, metric.column, metric.by) if name]
    producers = [
        at for at, step in enumerate(candidates) if any(name.startswith(step.job.output.prefix) for name in named)
    ]
    if metric.column and producers:
        return [candidates[max(producers)]]
    models = [step for step in candidates[max(producers, default=0) :] if not isinstance(step.job, TableJob)]
    if metric.kind == "wer" and not producers:  # A later step's text, such as a summary, is no transcript.
        models = [step for step in models if step.job.task.kind == "transcribe"] or models
    return [step for step in models if not unsupported_reason(metric, step.job)] or candidates[-1:]
