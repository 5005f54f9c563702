"""Opens a job's input with what its prompts need of it: the columns that they name, and the size of a chunk."""

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.prompts.chunk_budget import ChunkBudget
from rowmill.runner.prompts.templates import Template, load_template
from rowmill.schemas.job import Job
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import ModelPin


def open_inputs(job: Job, output_uri: str, model: ModelPin | None = None) -> Inputs:
    budget = None
    if (chunk := job.input.chunk) and chunk.tokens == "auto" and not isinstance(job, TableJob):
        # Of a server's models, only an embedder has a context that chunks of the default size may exceed.
        may_overflow = not job.hardware.server or (job.task.kind == "embed" and chunk.tokenizer)
        budget = ChunkBudget(job, model) if may_overflow else None
    return Inputs(job, output_uri, named_columns(job), model, budget)


def named_columns(job: Job) -> set[str]:
    """The input columns that any setting or template names, as the job spells them."""
    prompt, task, conditioning = job.prompt, job.task, job.conditioning
    names = {
        *job.input.id_column,
        *job.input.error_columns,
        job.input.chunk.column if job.input.chunk else None,
        *(() if job.input.keep_columns == "all" else job.input.keep_columns),
        *(prompt.column, prompt.messages_column, prompt.tokens_column, prompt.tools_column or None),
        *(task.choices_column, task.pair_column, task.image_column, task.audio_column, prompt.image_column),
        *job.sampling.columns.values(),
        *(name for metric in job.metrics for name in (metric.target, metric.by, metric.column)),
        *((conditioning.vector_column, conditioning.codes_column) if conditioning else ()),
        prompt.examples.match_column if prompt.examples else None,
        (job.dedupe.column or "text") if isinstance(job, TableJob) and job.dedupe else None,
    }
    sources = {f"task.choices.{index}": text for index, text in enumerate(task.choices)}
    sources["task.continuation"] = task.continuation or ""
    templates = [load_template(job), *(Template(key, source, job.params) for key, source in sources.items())]
    return {name for name in names if name}.union(*(template.variables() for template in templates if template))
