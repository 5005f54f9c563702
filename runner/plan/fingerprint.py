"""The fingerprint: everything about a job that decides results.

Settings at their defaults are left out, so that a new setting does not change the fingerprint of an old job.
"""

import json
from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.sources import content_of, served_name
from rowmill.runner.prompts.messages import job_tools
from rowmill.runner.prompts.templates import Template
from rowmill.schemas.digests import digest
from rowmill.schemas.job import Job
from rowmill.schemas.public import hider
from rowmill.schemas.secrets import without_credentials
from rowmill.schemas.stored import Fingerprint, ModelPin

# The settings whose secrets an entry may hold, where they are not its own name.
_MADE_FROM = {
    "weights": ["model.uri", "model.revision", "hardware.server.model"],
    "sampling.json_schema": [],
    "prompt.tools": [],
}


def make_fingerprint(job: Job, model: ModelPin, template: Template | None, others: dict[str, Any]) -> Fingerprint:
    """The job's fingerprint. `others` are the settings that the task, the examples and the conditioning add."""
    prompt = job.prompt.model_dump(mode="json", exclude_defaults=True, exclude={"template_file", "examples", "tools"})
    settings = {
        "weights": content_of(model.weights, "weights"),
        "tokenizer": content_of(model.tokenizer, "tokenizer"),
        "chat template": content_of(model.tokenizer, "chat template"),
        "model.dtype": model.dtype,
        "hardware.backend": job.hardware.backend,
        "hardware.tensor_parallel": job.hardware.tensor_parallel,
        "task.kind": job.task.kind,
        **{f"prompt.{key}": value for key, value in prompt.items()},
        **others,
        **(model.traits or {}),
    }
    if not capabilities_of(job).loads_model:
        settings["weights"] = "@".join(filter(None, [served_name(job), job.model.revision]))
    if server := job.hardware.server:
        settings |= {"hardware.server.api": server.api} if server.api != "openai" else {}
        settings |= {"hardware.server.extra_body": without_credentials(server.extra_body)} if server.extra_body else {}
    if tools := job_tools(job):
        # As text, since the order of their keys reaches the prompt.
        settings["prompt.tools"] = json.dumps(tools, ensure_ascii=False)
    if job.model.quantize:
        settings["model.quantize"] = job.model.quantize
    if model.adapter:
        settings["model.adapter"] = content_of(model.adapter, "weights")
    if job.xl_memory:
        settings |= {
            f"xl_memory.{key}": value for key, value in job.xl_memory.model_dump(exclude_defaults=True).items()
        }
    if template:
        settings |= template.settings("prompt.template")
    digests = {name: digest(value) for name, value in settings.items()}
    shown = {name: hider(job, *_MADE_FROM.get(name, [name]))(value) for name, value in settings.items()}
    return Fingerprint(id=digest(digests), digests=digests, shown=shown)


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """A line for each setting that differs, with its old and new value."""

    def show(fingerprint: Fingerprint, name: str) -> str:
        if name not in fingerprint.shown:
            return "its default"
        text = json.dumps(fingerprint.shown[name], ensure_ascii=False)
        return text if len(text) <= 80 else f"{text[:77]}..."

    return [f"{name} was {show(old, name)}, is now {show(new, name)}" for name in sorted(old.changed_in(new))]
