"""Refuses the settings that a provider's API cannot honour, and an `extra_body` that would overrule the job."""

from collections.abc import Iterator
from typing import Any

from rowmill.schemas.errors import JobError
from rowmill.schemas.hardware import Server
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CONSTRAINTS, Reasoning

# The settings of `SamplingParams` that Anthropic's API has no field for.
ANTHROPIC_LACKS = (
    "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "stop_token_ids", "ignore_eos", "top_logprobs",
)  # fmt: skip
# The temperature at which Anthropic's models sample. The API takes no other.
ANTHROPIC_TEMPERATURE = 1.0
_MIN_THINKING_BUDGET = 1024
# Anthropic's older models still take these, so `extra_body` may have them.
_OF_OLDER_MODELS = ("temperature", "top_p", "top_k")
# The names under which servers take the limit on new tokens.
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
# By field of a body: the key of the job that sets it.
_OWN_KEYS = {
    **{name: f"sampling.{name}" for name in (*ANTHROPIC_LACKS, "temperature", "seed", "n", "stop", "logprobs")},
    **dict.fromkeys(TOKEN_LIMITS, "sampling.max_new_tokens"),
    **dict.fromkeys(["messages", "prompt", "input"], "the section prompt"),
    "model": "hardware.server.model",
    "system": "prompt.system",
    "tools": "prompt.tools",
    "tool_choice": "sampling.tool_choice",
    "stop_sequences": "sampling.stop",
    "repeat_penalty": "sampling.repetition_penalty",
    "best_of": "sampling.n",
}  # fmt: skip
_CONSTRAINING = ("response_format", "structured_outputs", "json_schema", "grammar", "regex", "format")


def check_provider(job: Job, server: Server) -> None:
    if server.price and server.price.output is None and job.task.kind != "embed":
        raise JobError("hardware.server.price.output: new tokens have a price too. Give it, even if it is 0.")
    for reason in _extra_body_conflicts(job, server):
        raise JobError(f"hardware.server.extra_body.{reason}")
    cache: Any = server.extra_body.get("cache_control")
    is_kept_long = isinstance(cache, dict) and cache.get("ttl", "5m") != "5m"
    if is_kept_long and server.price and server.price.cache_write is None:
        raise JobError("hardware.server.price.cache_write: a cache with a longer ttl costs more. Give its price.")
    for reason in _unsupported_by_anthropic(job) if server.api == "anthropic" else ():
        raise JobError(reason)


def _extra_body_conflicts(job: Job, server: Server) -> Iterator[str]:
    """Each reason to refuse `extra_body`, starting with the field."""
    sampling, options = job.sampling, job.prompt.chat_options
    own = {name: key for name, key in _OWN_KEYS.items() if not (server.api == "anthropic" and name in _OF_OLDER_MODELS)}
    own |= {"temperature": "sampling.temperature"} if sampling.temperature != "auto" else {}
    own |= {"thinking": "sampling.reasoning"} if server.api == "anthropic" and sampling.value_of("reasoning") else {}
    own |= {f"chat_template_kwargs.{name}": f"prompt.chat_options.{name}" for name in options}
    if "reasoning_effort" in options:
        own |= dict.fromkeys(["reasoning_effort", "output_config.effort"], "prompt.chat_options.reasoning_effort")
    constraints = [f"sampling.{key}" for key in CONSTRAINTS if getattr(sampling, key) or key in sampling.columns]
    for key in constraints + ["task.choices"] * (job.task.kind == "choose"):
        own |= dict.fromkeys([*_CONSTRAINING, "output_config.format"], key)
    for name, value in server.extra_body.items():
        if name == "stream":
            yield "stream: rowmill reads whole replies. Remove it."
        for field in (name, *(f"{name}.{inner}" for inner in (value if isinstance(value, dict) else ()))):
            if field in own:
                yield f"{field}: {own[field]} decides that. Remove the field, and use that alone."


def _unsupported_by_anthropic(job: Job) -> Iterator[str]:
    sampling, lacks = job.sampling, "Anthropic's API has no such setting. Remove it"
    if job.task.kind == "embed":
        yield "hardware.server.api: Anthropic's API has no embeddings. Use another provider for this task."
    if job.prompt.chat is False or job.prompt.tokens_column:
        key = "tokens_column" if job.prompt.tokens_column else "chat"
        yield f"prompt.{key}: Anthropic's API takes only chats. Remove the key."
    if sampling.temperature not in ("auto", ANTHROPIC_TEMPERATURE):
        yield (
            "sampling.temperature: Anthropic's API samples at 1, and has no setting for that. Remove it. For an older "
            "model that still takes one, set hardware.server.extra_body.temperature."
        )
    for key in (*ANTHROPIC_LACKS, "logprobs", "regex"):
        if key in sampling.departures():
            yield f"sampling.{key}: {lacks}."
    for key in (*ANTHROPIC_LACKS, "temperature", "regex"):
        if key in sampling.columns:
            yield f"sampling.columns.{key}: {lacks}."
    for name in job.prompt.chat_options.keys() - {"reasoning_effort"}:
        yield f"prompt.chat_options.{name}: {lacks}, or put the API's own field into hardware.server.extra_body."
    if not isinstance(reasoning := sampling.reasoning, Reasoning):
        return
    if reasoning.end:
        yield "sampling.reasoning.end: Anthropic's API returns a thought by itself, without markers. Remove them."
    if reasoning.budget is None:
        return
    if reasoning.budget < _MIN_THINKING_BUDGET:
        yield f"sampling.reasoning.budget: Anthropic's API needs at least {_MIN_THINKING_BUDGET}. Raise it."
    if sampling.max_new_tokens != "auto" and sampling.max_new_tokens <= reasoning.budget:
        yield "sampling.max_new_tokens: it includes the thought, so it must be above reasoning.budget. Raise it."
    if sampling.requires_call:
        yield "sampling.tool_choice: Anthropic's API cannot enforce a call under reasoning.budget. Remove one of them."
