"""What a job's `auto` settings for generating and choosing come to, given its model and its prompts."""

from typing import Any

from rowmill.backends.configure import capabilities_of
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import MODEL_SETTINGS, Sampling
from rowmill.schemas.stored import ChatTraits


def with_model_settings(job: Job, traits: ChatTraits | None) -> Job:
    """The job with a thinking model's settings in place of `auto`. It is the same object for any other model."""
    if not (traits and traits.thinks and job.task.kind == "generate"):
        return job
    filled: dict[str, Any] = {"reasoning": True} if job.sampling.reasoning == "auto" else {}
    if job.sampling.is_left_to_model:
        filled |= {key: traits.sampling.get(key, Sampling.usual[key]) for key in MODEL_SETTINGS}
    return job.model_copy(update={"sampling": job.sampling.model_copy(update=filled)}) if filled else job


def awaits_server_thoughts(job: Job) -> bool:
    """Whether it is left to a server's replies to show if the model thinks."""
    is_plain = job.prompt.chat is False or job.prompt.tokens_column
    return job.sampling.reasoning == "auto" and not capabilities_of(job).takes_tokens and not is_plain


def lets_reply_end(job: Job, sampling: Sampling) -> bool:
    """Whether a chat's reply gets all the tokens that it needs. `sampling` may be one row's."""
    return sampling.max_new_tokens == "auto" and not sampling.ignore_eos and job.input.format != "openai_batch"


def chat_settings(job: Job) -> dict[str, Any]:
    """What the fingerprint gains where the prompts are chats: the `auto` settings that are not as for plain text."""
    if job.task.kind == "choose":
        return {"task.delimiter": "auto"} if job.task.delimiter == "auto" else {}
    is_auto = job.task.kind == "generate" and lets_reply_end(job, job.sampling)
    return {"sampling.max_new_tokens": "auto"} if is_auto else {}
