"""Binding a job to the columns of its input, with every check that needs neither a row nor the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rowmill.backends.configure import check_settings
from rowmill.backends.model.families import DECODING
from rowmill.runner.inputs.columns import kept_columns, require_column
from rowmill.runner.inputs.readers.documents import LISTED
from rowmill.runner.metrics import check_metrics
from rowmill.runner.output.parts import result_schema
from rowmill.runner.prompts.conditioning import Conditioner
from rowmill.runner.prompts.examples import Examples
from rowmill.runner.prompts.images import RowImages
from rowmill.runner.prompts.source import PromptSource
from rowmill.runner.prompts.templates import Template, load_template
from rowmill.runner.tasks import task_of
from rowmill.runner.tasks.base import Task
from rowmill.runner.tasks.generate import THOUGHT_FIELDS
from rowmill.runner.tasks.openai_requests import with_custom_ids
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, Prompt


@dataclass(frozen=True)
class Binding:
    """A job with its task, its prompt source and the input columns that it reads and keeps."""

    job: Job
    schema: pa.Schema
    has_rows: bool
    task: Task
    template: Template | None
    examples: Examples | None
    conditioner: Conditioner | None
    # None for a task that reads no prompts, and for an input without rows.
    source: PromptSource | None
    # The input columns that decide a row's result, and those that are copied to the output.
    columns: set[str]
    kept: pa.Schema
    # None where no prompt can have an image.
    images: RowImages | None = None

    @property
    def output_schema(self) -> pa.Schema:
        """The output's columns. An embedding is a list of any length until the task has been fitted to a model."""
        results = (field.with_name(self.job.output.prefix + field.name) for field in result_schema(self.task))
        return pa.schema([*self.kept, *results])

    def __reduce__(self) -> tuple[Any, ...]:
        return bind, (self.job, self.schema, self.has_rows)


def _refuse_recordings(job: Job, schema: pa.Schema) -> None:
    """Refuse a folder of recordings, whose file names would otherwise be taken for the prompts."""
    if schema.metadata == LISTED and "audio" in schema.names:
        raise JobError(
            f"task.kind: input.uri holds recordings, which {job.task.kind} cannot read. Set it to transcribe, "
            "or choose other files with input.format, such as `documents`."
        )


@contextmanager
def _pointing_to_transcribe(job: Job, schema: pa.Schema) -> Iterator[None]:
    """Reword an error about the prompt's column if the job seems to be about recordings. No model has been read yet."""
    try:
        yield
    except JobError:
        seems_so = "whisper" in job.model.uri.casefold() or "audio" in schema.names
        if not (seems_so and job.task.kind == "generate" and job.prompt == Prompt()):
            raise
        raise JobError(
            "task.kind: it is generate, and no column is clearly its prompt. To transcribe, set task.audio_column, or "
            "input.format: audio to read a folder's recordings themselves. For a text model, set prompt.column or "
            f"prompt.template. The columns are {', '.join(map(repr, schema.names[:20]))}."
        ) from None


def bind(job: Job, schema: pa.Schema, has_rows: bool = True) -> Binding:
    """Check a job against its input's columns. Only the job's own template and schema files are read.

    An input without rows need not have the columns that the job names.
    """
    job = with_custom_ids(job)
    check_settings(job)
    task, template = task_of(job), load_template(job)
    examples = Examples(job) if job.prompt.examples else None
    conditioner = Conditioner(job) if job.conditioning else None
    source, columns, images = None, set(), None
    if has_rows:
        columns = {*task.input_columns(schema), *job.input.id_column, *(["chunk_index"] if job.input.chunk else [])}
        for column in job.input.error_columns:
            require_column("input.error_column", column, schema)
            columns.add(column)
        if task.reads_prompts:
            _refuse_recordings(job, schema)
            with _pointing_to_transcribe(job, schema):
                source = PromptSource(task.prompt, template, examples, schema, job.episode)
            columns |= source.columns | (conditioner.columns(schema) if conditioner else set())
            if source.tools_column:
                task.expect_tools()
            chats = columns if task.has_own_prompts else source.columns if source.key == "messages_column" else set()
            if job.task.kind in DECODING and (job.prompt.image_column or chats):
                images = RowImages(job, schema, set(chats))
                columns |= {images.column} if images.column else set()
    results = result_schema(task)
    kept = kept_columns(job, schema, results) if has_rows or schema.names else pa.schema([])
    if job._is_attempt:
        kept = pa.schema([field for field in kept if field.name in (*job.input.id_column, "chunk_index")])
    # Whether the model thinks is not known yet.
    thoughts = THOUGHT_FIELDS if job.task.kind == "generate" and job.sampling.reasoning == "auto" else {}
    check_metrics(job, schema if has_rows else None, pa.schema([*results, *thoughts.items()]))
    return Binding(job, schema, has_rows, task, template, examples, conditioner, source, columns, kept, images)
