"""What a line of an OpenAI Batch file asks for. A parameter that cannot be honoured is that line's error."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from rowmill.backends.configure import capabilities_of
from rowmill.runner.notices import Note
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.runner.prompts.tools import read_tools
from rowmill.runner.tasks.openai_responses import as_chat_body
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import PROMPT_SOURCES, Job
from rowmill.schemas.sampling import CONSTRAINTS, Sampling

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES = "/v1/responses"
_PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", EMBEDDINGS: "input", RESPONSES: "messages"}
_SAME_NAME = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "n",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
)
_SETTINGS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"} | {
    name: name for name in _SAME_NAME
}
# They say nothing about the result. The job names the model.
_BOOKKEEPING = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# Values that ask for nothing.
_IDLE: dict[str, Any] = {
    "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "stream": False, "echo": False, "best_of": 1,
    "suffix": "", "top_logprobs": 0, "modalities": ["text"],
}  # fmt: skip
_MAX_SAMPLES = 128
_NO_VARIABLES = {
    "chat_template", "conversation", "messages", "tools", "tokenize", "sanitize_control_tokens", "tokenizer_kwargs",
    "padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
}  # fmt: skip


@dataclass(frozen=True)
class BatchRequest:
    url: str
    # The key of `prompt` that would name a column of such prompts.
    source: str
    prompts: list[Any]
    sampling: Sampling
    # Where `sampling` departs from the job's.
    own: dict[str, Any]
    logprobs: bool = False
    base64: bool = False
    dimensions: int | None = None
    # Its chat's own, such as its tools.
    options: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    several_calls: bool = True


def with_custom_ids(job: Job) -> Job:
    """A batch file's rows are known by their custom_id. Refuses the keys that its lines decide."""
    if job.input.format != "openai_batch":
        return job
    changed = job.model_dump(exclude_defaults=True)
    keys = [
        f"prompt.{key}"
        for key in (*PROMPT_SOURCES, "chat", "examples", "tools_column")
        if key in changed.get("prompt", ())
    ]
    keys += [f"sampling.{key}" for key in ("columns", "json_schema") if key in changed.get("sampling", ())]
    if keys := keys + (["conditioning"] if job.conditioning else []):
        raise JobError(f"{keys[0]}: the lines of a batch file bring their own prompts and formats. Remove the key.")
    if job.task.kind not in ("generate", "embed"):
        raise JobError("task.kind: a batch file is for generate or embed. Remove the key.")
    if job.input.keep_columns != "all" and "custom_id" not in job.input.keep_columns:
        raise JobError("input.keep_columns: a batch file's results need their custom_id. Add it.")
    ids = job.input.id_column or ("custom_id",)
    return job.model_copy(update={"input": job.input.model_copy(update={"id_column": ids})})


def fit_to_batch_file(job: Job) -> Job:
    """The first request of a batch file decides the task, unless the job does."""
    job = with_custom_ids(job)
    if job.input.format != "openai_batch" or "kind" in job.task.model_fields_set or _first_url(job) != EMBEDDINGS:
        return job
    if job.sampling.departures():
        raise JobError("sampling: the batch file asks for embeddings, which sample nothing. Remove the section.")
    return job.model_copy(update={"task": job.task.model_copy(update={"kind": "embed"})})


def _first_url(job: Job) -> str | None:
    rows = (row for batch in open_inputs(job, job.output.uri).batches(["url"]) for row in batch.values(["url"]))
    return next(filter(None, (_endpoint(row["url"]) for row in rows if not isinstance(row, RowError))), None)


def _endpoint(url: str | None) -> str | None:
    """Azure's have no version, or a deployment before them and a query after."""
    path = "/" + (url or "").partition("?")[0].rstrip("/")
    return next((known for known in _PROMPT_FIELDS if path.endswith(known.removeprefix("/v1"))), None)


def read_request(values: dict[str, Any], job: Job) -> BatchRequest:
    if values["method"] != "POST" or not (url := _endpoint(values["url"])):
        raise RowError("bad_request", f"the method must be POST, and the url one of {', '.join(_PROMPT_FIELDS)}.")
    if (kind := "embed" if url == EMBEDDINGS else "generate") != job.task.kind:
        raise RowError("bad_request", f"{url} needs a job of its own, with task.kind: {kind}.")
    try:
        body = {name: value for name, value in json.loads(values["body"]).items() if value is not None}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise RowError("bad_request", "the body is not a JSON object.") from None
    body, asked = (as_chat_body(body), CHAT) if url == RESPONSES else (body, url)
    source, prompts = _prompts(asked, body.pop(_PROMPT_FIELDS[url], None))
    if url == EMBEDDINGS:
        form = body.pop("encoding_format") if body.get("encoding_format") in ("float", "base64") else "float"
        request = BatchRequest(
            url, source, prompts, job.sampling, {}, False, form == "base64", body.pop("dimensions", None)
        )
    else:
        logprobs, others = _logprobs(body, url) if capabilities_of(job).scores_tokens else (False, {})
        body = {name: value for name, value in body.items() if name != "logprobs" or value is not False}
        several, options = True, {}
        if asked == CHAT:
            several, options = body.pop("parallel_tool_calls", True) is not False, _chat_options(body)
            others |= _tool_choice(body, options, bool(job.prompt.tools))
        has_stop = bool(body.get("stop"))
        sampling, own = _sampling(body, job.sampling, others)
        notes = (("unused_stop", ""),) if has_stop and not sampling.stop else ()
        request = BatchRequest(url, source, prompts, sampling, own, logprobs, False, None, options, notes, several)
    for name, value in body.items():
        if name not in _BOOKKEEPING and not (name in _IDLE and value == _IDLE[name]):
            raise RowError(
                "unsupported_parameter", f"{name[:80]}: rowmill cannot honour {json.dumps(value)[:80]}. Remove it."
            )
    return request


def _prompts(url: str, given: Any) -> tuple[str, list[Any]]:
    if url == CHAT and isinstance(given, list):
        return "messages_column", [given]
    if url != CHAT and isinstance(given, str):
        return "column", [given]
    if url != CHAT and isinstance(given, list) and given:
        if all(isinstance(each, str) for each in given):
            return "column", given
        return "tokens_column", given if all(isinstance(each, list) for each in given) else [given]
    raise RowError("bad_request", f"the body needs {_PROMPT_FIELDS[url]}{', a list' if url == CHAT else ''}.")


def _chat_options(body: dict[str, Any]) -> dict[str, Any]:
    """Takes its parameters out of `body`."""
    options = body.pop("chat_template_kwargs") if isinstance(body.get("chat_template_kwargs"), dict) else {}
    # They are transformers' own arguments and no variables: a line could replace the template with them.
    for name in _NO_VARIABLES & options.keys():
        raise RowError("unsupported_parameter", f"chat_template_kwargs: a line cannot set {name}. Remove it.")
    if isinstance(body.get("reasoning_effort"), str):
        options["reasoning_effort"] = body.pop("reasoning_effort")
    tools = read_tools(body.pop("tools", None), "tools")
    return options | ({"tools": tools} if tools else {})


def _tool_choice(body: dict[str, Any], options: dict[str, Any], job_has_tools: bool) -> dict[str, Any]:
    """Takes it out of `body`, if it is one that can be honoured."""
    match body.get("tool_choice"):
        case "auto" | "none" | "required" as choice:
            pass
        case {"type": "function", "function": {"name": str(choice)}} | {"type": "function", "name": str(choice)}:
            pass
        case _:
            return {}
    del body["tool_choice"]
    return {"tool_choice": choice} if "tools" in options or job_has_tools or choice not in ("auto", "none") else {}


def _logprobs(body: dict[str, Any], url: str) -> tuple[bool, dict[str, Any]]:
    """Whether they are wanted, and the setting for their alternatives. Takes its parameters out of `body`."""
    # A completion's number counts the alternatives, so 0 asks for the sampled token's alone.
    if type(body.get("logprobs")) is not (int if url == COMPLETIONS else bool) or body["logprobs"] is False:
        return False, {}
    count = body.pop("logprobs")
    count = count if url == COMPLETIONS else body.pop("top_logprobs", 0)
    return True, {"top_logprobs": count} if count else {}


def _sampling(body: dict[str, Any], defaults: Sampling, others: dict[str, Any]) -> tuple[Sampling, dict[str, Any]]:
    """Takes its parameters out of `body`."""
    names = {setting: name for name, setting in _SETTINGS.items() if name in body}
    own = {setting: body.pop(name) for name, setting in _SETTINGS.items() if name in body} | others
    # Such lines have always had the keys that they have without them.
    own = {
        name: value
        for name, value in own.items()
        if not (name in _IDLE and value == _IDLE[name] == getattr(defaults, name))
    }
    if own.get("top_k") == -1:
        own["top_k"] = 0
    if own.get("top_p") == 0:  # Only the likeliest token is left.
        own |= {"top_p": 1.0, "temperature": 0.0}
    if schema := _schema(body.pop("response_format", {"type": "text"})):
        own |= dict.fromkeys(CONSTRAINTS) | {"json_schema": schema, "choices": ()}
        own |= {"stop": ()} if own.get("stop") or defaults.stop else {}
    if own.get("tool_choice", defaults.tool_choice) not in ("auto", "none") and (own.get("stop") or defaults.stop):
        own["stop"] = ()
    try:
        sampling = Sampling.model_validate(defaults.model_dump(exclude_defaults=True) | own)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{names.get(str(problem['loc'][0]), problem['loc'][0])}: " if problem["loc"] else ""
        raise RowError("bad_setting", f"{where}{problem['msg']}.") from None
    if sampling.n > _MAX_SAMPLES:
        raise RowError("bad_setting", f"n: it may be at most {_MAX_SAMPLES}.")
    # The order of a schema's keys decides the result, and a key's digest would sort them.
    return sampling, sampling.model_dump(mode="json", include=set(own)) | (
        {"json_schema": json.dumps(schema)} if schema else {}
    )


def _schema(form: Any) -> dict[str, Any] | None:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or {"type": "object"}
    raise RowError("unsupported_parameter", "response_format: give text, json_object, or json_schema with a schema.")
