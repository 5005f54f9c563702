"""The input columns that a job names, as it spells them."""

from rowmill.runner.inputs.files import Inputs
from rowmill.runner.prompts.piece_room import PieceRoom
from rowmill.runner.prompts.templates import Template, load_template
from rowmill.schemas.job import Job
from rowmill.schemas.steps import TableJob
from rowmill.schemas.stored import ModelPin


def open_inputs(job: Job, output_uri: str, model: ModelPin | None = None) -> Inputs:
    room = PieceRoom(job, model) if _fits_pieces(job) else None
    return Inputs(job, output_uri, named_columns(job), model, room)


def _fits_pieces(job: Job) -> bool:
    """Of a server's models, only an embedder has a context that pieces of the usual size may exceed."""
    if not (chunk := job.input.chunk) or chunk.tokens != "auto" or isinstance(job, TableJob):
        return False
    return not job.hardware.server or bool(job.task.kind == "embed" and chunk.tokenizer)


def named_columns(job: Job) -> set[str]:
    prompt, task, conditioning = job.prompt, job.task, job.conditioning
    names = {
        *job.input.id_column,
        *(job.input.error_column, job.input.chunk.column if job.input.chunk else None),
        *(() if job.input.keep_columns == "all" else job.input.keep_columns),
        *(prompt.column, prompt.messages_column, prompt.tokens_column, prompt.tools_column or None),
        *(task.choices_column, task.pair_column, task.image_column, prompt.image_column),
        *job.sampling.columns.values(),
        *(name for metric in job.metrics for name in (metric.target, metric.by, metric.column)),
        *((conditioning.vector_column, conditioning.codes_column) if conditioning else ()),
        prompt.examples.match_column if prompt.examples else None,
    }
    sources = {f"task.choices.{index}": text for index, text in enumerate(task.choices)}
    sources["task.continuation"] = task.continuation or ""
    templates = [load_template(job), *(Template(key, source, job.params) for key, source in sources.items())]
    return {name for name in names if name}.union(*(template.variables() for template in templates if template))
