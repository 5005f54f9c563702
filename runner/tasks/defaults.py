"""Resolves the `auto` settings of `generate` and `choose`, which depend on the model and on the kind of prompt."""

from typing import Any

from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CHAT_TOKENS, MODEL_SETTINGS, THINKING_TOKENS, Sampling
from rowmill.schemas.stored import ChatTraits


def with_model_settings(job: Job, traits: ChatTraits | None) -> Job:
    """The job with a reasoning model's own settings in place of `auto`. For any other model, the same object."""
    if not (traits and traits.thinks and job.task.kind == "generate"):
        return job
    filled: dict[str, Any] = {"reasoning": True} if job.sampling.reasoning == "auto" else {}
    if job.sampling.is_left_to_model:
        filled |= {key: traits.sampling.get(key, Sampling.usual[key]) for key in MODEL_SETTINGS}
    return job.model_copy(update={"sampling": job.sampling.model_copy(update=filled)}) if filled else job


def has_auto_limit(job: Job, sampling: Sampling) -> bool:
    """Whether a chat's reply gets as many tokens as it needs to end. `sampling` may be one row's."""
    return sampling.max_new_tokens == "auto" and not sampling.ignore_eos and job.input.format != "openai_batch"


def is_for_anthropic(job: Job) -> bool:
    """Whether the job's API always samples, and is told to think by `sampling.reasoning`."""
    return bool(job.hardware.server and job.hardware.server.api == "anthropic")


def served_limit(job: Job, sampling: Sampling) -> int:
    """The automatic limit on a reply, where no tokenizer shows whether the model thinks."""
    if not (is_for_anthropic(job) and sampling.value_of("reasoning")):
        return CHAT_TOKENS
    budget = getattr(sampling.reasoning, "budget", None)
    return budget + CHAT_TOKENS if budget else THINKING_TOKENS


def chat_settings(job: Job) -> dict[str, Any]:
    """The `auto` settings that mean something else for chats than for plain text, for the fingerprint."""
    if job.task.kind == "choose":
        return {"task.delimiter": "auto"} if job.task.delimiter == "auto" else {}
    is_auto = job.task.kind == "generate" and has_auto_limit(job, job.sampling)
    return {"sampling.max_new_tokens": "auto"} if is_auto else {}
