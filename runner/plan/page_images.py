"""Gives the pictures of `input.page_images` to a model that can see them."""

import pyarrow as pa

from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import Site, resolve_model
from rowmill.schemas.job import Job
from rowmill.schemas.stored import Plan


def with_page_images(job: Job, site: Site, earlier: Plan | None) -> Job:
    """The job with `prompt.image_column: image`, if it asks for pictures of pages and has a vision-language model."""
    if not job.input.page_images or job.prompt.image_column or job.task.kind not in ("generate", "choose"):
        return job
    model = resolve_model(bind(job, pa.schema([]), has_rows=False), site, earlier)
    was_alike = earlier and earlier.job["input"].get("page_images") and earlier.job["task"]["kind"] == job.task.kind
    if earlier and was_alike and earlier.model.weights == model.sources.pinned[0]:
        sees = bool(earlier.job["prompt"].get("image_column"))  # A finished job must not wait for transformers.
    else:
        sees = bool(model.facts.vision)
    return job.model_copy(update={"prompt": job.prompt.model_copy(update={"image_column": "image"})}) if sees else job
