"""Parses the lines of an OpenAI Batch file. A parameter that cannot be honoured is that line's error."""

import json
from typing import Any

from pydantic import ValidationError

from rowmill.backends.configure import capabilities_of
from rowmill.runner.notices import Note
from rowmill.runner.prompts.messages import read_tools
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import PROMPT_SOURCES, Job
from rowmill.schemas.sampling import CONSTRAINTS, Sampling

CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"
_PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", EMBEDDINGS: "input", RESPONSES: "messages"}
_OPENAI = ("temperature", "top_p", "stop", "n", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
_VLLM = ("top_k", "min_p", "repetition_penalty", "stop_token_ids", "ignore_eos")
# The key of `sampling` for every parameter.
_SETTINGS = {name: name for name in (*_OPENAI, *_VLLM)}
_SETTINGS |= {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
# Parameters that cannot change a result. The job names the model.
_IGNORED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}
# OpenAI's defaults. A parameter with this value asks for nothing.
_DEFAULTS: dict[str, Any] = {
    "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "stream": False, "echo": False, "best_of": 1,
    "suffix": "", "top_logprobs": 0, "modalities": ["text"],
}  # fmt: skip
_RESPONSES_DEFAULTS = {"truncation": "disabled", "include": [], "background": False}
_INCLUDE_LOGPROBS = ["message.output_text.logprobs"]
_MAX_SAMPLES = 128
# The arguments of transformers' `apply_chat_template`. A line could replace the template with them.
_RESERVED_OPTIONS = {
    "chat_template", "conversation", "messages", "tools", "tokenize", "sanitize_control_tokens", "tokenizer_kwargs",
    "padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
}  # fmt: skip


def with_custom_ids(job: Job) -> Job:
    """Make `custom_id` the id column of a job on a batch file, and refuse the keys that its lines decide."""
    if job.input.format != "openai_batch":
        return job
    changed = job.model_dump(exclude_defaults=True)
    refused = {"prompt": (*PROMPT_SOURCES, "chat", "examples", "tools_column"), "sampling": ("columns", "json_schema")}
    keys = [f"{part}.{key}" for part, keys in refused.items() for key in keys if key in changed.get(part, ())]
    if keys := keys + (["conditioning"] if job.conditioning else []):
        raise JobError(f"{keys[0]}: the lines of a batch file bring their own prompts and formats. Remove the key.")
    if job.task.kind not in ("generate", "embed"):
        raise JobError("task.kind: a batch file is for generate or embed. Remove the key.")
    if job.input.keep_columns != "all" and "custom_id" not in job.input.keep_columns:
        raise JobError("input.keep_columns: a batch file's results need their custom_id. Add it.")
    ids = job.input.id_column or ("custom_id",)
    return job.model_copy(update={"input": job.input.model_copy(update={"id_column": ids})})


def fit_to_batch_file(job: Job) -> Job:
    """Let the first request of a batch file decide `task.kind`, unless the job sets it."""
    job = with_custom_ids(job)
    if job.input.format != "openai_batch" or "kind" in job.task.model_fields_set:
        return job
    rows = (row for batch in open_inputs(job, job.output.uri).batches(["url"]) for row in batch.values(["url"]))
    if next(filter(None, (_endpoint(row["url"]) for row in rows if not isinstance(row, RowError))), None) != EMBEDDINGS:
        return job
    if job.sampling.departures():
        raise JobError("sampling: the batch file asks for embeddings, which sample nothing. Remove the section.")
    return job.model_copy(update={"task": job.task.model_copy(update={"kind": "embed"})})


def _endpoint(url: str | None) -> str | None:
    """The endpoint that a URL means. Azure's URLs have no version, or a deployment before and a query after."""
    path = "/" + (url or "").partition("?")[0].rstrip("/")
    return next((known for known in _PROMPT_FIELDS if path.endswith(known.removeprefix("/v1"))), None)


class BatchRequest:
    """One parsed line. Every `_take` method removes its parameters from the body, and what is left is refused."""

    logprobs = base64 = False
    parallel_calls = True
    dimensions: int | None = None
    notes: tuple[Note, ...] = ()

    def __init__(self, values: dict[str, Any], job: Job) -> None:
        if values["method"] != "POST" or not (url := _endpoint(values["url"])):
            raise RowError("bad_request", f"the method must be POST, and the url one of {', '.join(_PROMPT_FIELDS)}.")
        if (kind := "embed" if url == EMBEDDINGS else "generate") != job.task.kind:
            raise RowError("bad_request", f"{url} needs a job of its own, with task.kind: {kind}.")
        try:
            body = {name: value for name, value in json.loads(values["body"]).items() if value is not None}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise RowError("bad_request", "the body is not a JSON object.") from None
        body = _as_chat_body(body) if url == RESPONSES else body
        self.url, self.sampling = url, job.sampling
        # `source` is the key of `prompt` that would name a column of such prompts.
        self.source, self.prompts = _prompts(_PROMPT_FIELDS[url], body.pop(_PROMPT_FIELDS[url], None))
        # Where `sampling` departs from the job's, and the variables of the chat template, such as `tools`.
        self.overrides, self.options = dict[str, Any](), dict[str, Any]()
        if url == EMBEDDINGS:
            if body.get("encoding_format") in ("float", "base64"):
                self.base64 = body.pop("encoding_format") == "base64"
            self.dimensions = body.pop("dimensions", None)
        else:
            self._take_logprobs(body, capabilities_of(job).scores_tokens)
            if url != COMPLETIONS:
                self._take_chat_options(body, bool(job.prompt.tools))
            if capabilities_of(job).takes_tokens:
                self._take_thinking_budget(body, job.sampling)
            self._take_sampling(body, job.sampling)
        for name, value in body.items():
            if name not in _IGNORED and not (name in _DEFAULTS and value == _DEFAULTS[name]):
                cause = f"rowmill cannot honour {json.dumps(value)[:80]}"
                raise RowError("unsupported_parameter", f"{name[:80]}: {cause}. Remove it.")

    def _take_logprobs(self, body: dict[str, Any], is_supported: bool) -> None:
        if body.get("logprobs") is False:
            del body["logprobs"]
        elif is_supported and type(body.get("logprobs")) is (int if self.url == COMPLETIONS else bool):
            self.logprobs, count = True, body.pop("logprobs")
            # A completion's number counts the alternatives, so 0 asks for the sampled token's alone.
            if count := count if self.url == COMPLETIONS else body.pop("top_logprobs", 0):
                self.overrides["top_logprobs"] = count

    def _take_chat_options(self, body: dict[str, Any], job_has_tools: bool) -> None:
        self.parallel_calls = body.pop("parallel_tool_calls", True) is not False
        if isinstance(body.get("chat_template_kwargs"), dict):
            self.options = body.pop("chat_template_kwargs")
        for name in _RESERVED_OPTIONS & self.options.keys():
            raise RowError("unsupported_parameter", f"chat_template_kwargs: a line cannot set {name}. Remove it.")
        if isinstance(body.get("reasoning_effort"), str):
            self.options["reasoning_effort"] = body.pop("reasoning_effort")
        if tools := read_tools(body.pop("tools", None), "tools"):
            self.options["tools"] = tools
        match body.get("tool_choice"):
            case (
                ("auto" | "none" | "required" as choice)
                | {"type": "function", "function": {"name": str(choice)}}
                | {"type": "function", "name": str(choice)}
            ):
                del body["tool_choice"]
                if tools or job_has_tools or choice not in ("auto", "none"):
                    self.overrides["tool_choice"] = choice

    def _take_thinking_budget(self, body: dict[str, Any], defaults: Sampling) -> None:
        if (budget := body.pop("thinking_token_budget", None)) is None:
            return
        if not (reasoning := defaults.value_of("reasoning")):
            raise RowError("unsupported_parameter", "thinking_token_budget: the model does not think. Remove it.")
        if type(budget) is not int or budget < 0:
            raise RowError("bad_setting", "thinking_token_budget: it must be a whole number, from 0.")
        self.overrides["reasoning"] = ({} if reasoning is True else reasoning.model_dump()) | {"budget": budget}

    def _take_sampling(self, body: dict[str, Any], defaults: Sampling) -> None:
        has_stop, names = bool(body.get("stop")), {key: name for name, key in _SETTINGS.items() if name in body}
        settings = {key: body.pop(name) for name, key in _SETTINGS.items() if name in body} | self.overrides
        # Spelling out a default does not change a line's key.
        for key in settings.keys() & _DEFAULTS.keys():
            if settings[key] == _DEFAULTS[key] == getattr(defaults, key):
                del settings[key]
        if settings.get("top_k") == -1:
            settings["top_k"] = 0
        if settings.get("top_p") == 0:  # Only the likeliest token is left.
            settings |= {"top_p": 1.0, "temperature": 0.0}
        if schema := _schema(body.pop("response_format", {"type": "text"})):
            settings |= dict.fromkeys(CONSTRAINTS) | {"json_schema": schema, "choices": ()}
        requires_call = settings.get("tool_choice", defaults.tool_choice) not in ("auto", "none")
        if (schema or requires_call) and (settings.get("stop") or defaults.stop):
            settings["stop"] = ()
        try:
            self.sampling = Sampling.model_validate(defaults.model_dump(exclude_defaults=True) | settings)
        except ValidationError as error:
            problem = error.errors()[0]
            where = f"{names.get(str(problem['loc'][0]), problem['loc'][0])}: " if problem["loc"] else ""
            raise RowError("bad_setting", f"{where}{problem['msg']}.") from None
        if self.sampling.n > _MAX_SAMPLES:
            raise RowError("bad_setting", f"n: it may be at most {_MAX_SAMPLES}.")
        self.overrides = self.sampling.model_dump(mode="json", include=set(settings))
        # The order of a schema's keys decides the result, and a digest would sort them.
        self.overrides |= {"json_schema": json.dumps(schema)} if schema else {}
        self.notes = (("unused_stop", ""),) if has_stop and not self.sampling.stop else ()


def _prompts(field: str, value: Any) -> tuple[str, list[Any]]:
    match value:
        case list() if field == "messages":
            return "messages_column", [value]
        case str() if field != "messages":
            return "column", [value]
        case [_, *_] if all(isinstance(item, str) for item in value):
            return "column", value
        case [_, *_]:
            return "tokens_column", value if all(isinstance(item, list) for item in value) else [value]
    raise RowError("bad_request", f"the body needs {field}{', a list' if field == 'messages' else ''}.")


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or {"type": "object"}
    raise RowError("unsupported_parameter", "response_format: give text, json_object, or json_schema with a schema.")


def _as_chat_body(body: dict[str, Any]) -> dict[str, Any]:
    """Convert a body for /v1/responses to one for /v1/chat/completions. Unknown parameters stay, to be refused."""
    body = {name: value for name, value in body.items() if (name, value) not in _RESPONSES_DEFAULTS.items()}
    items, instructions = body.pop("input", None), body.pop("instructions", None)
    if not isinstance(items, str | list):
        raise RowError("bad_request", "the body needs input, a text or a list.")
    body["messages"] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _append_item(body["messages"], item)
    if body.get("include") == _INCLUDE_LOGPROBS or body.get("top_logprobs"):
        body["logprobs"] = True
        body = {name: value for name, value in body.items() if (name, value) != ("include", _INCLUDE_LOGPROBS)}
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    match body.get("text"):
        case {"format": {"type": "json_schema"} as form, **others} if not others:
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        case {"format": form, **others} if not others:
            body["response_format"] = form
    if "response_format" in body:
        body.pop("text", None)
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.keys() == {"effort"}:
        body["reasoning_effort"] = body.pop("reasoning")["effort"]
    for at, tool in enumerate(body["tools"] if isinstance(body.get("tools"), list) else ()):
        if isinstance(tool, dict) and tool.get("type") == "function" and "name" in tool:
            body["tools"][at] = {"type": tool.pop("type"), "function": tool}
    return body


def _append_item(messages: list[dict[str, Any]], item: Any) -> None:
    match item:
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": content})
        case {"type": "function_call", "name": name}:
            function = {"name": name, "arguments": item.get("arguments")}
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append({"role": "assistant", "content": ""})
            calls = messages[-1].setdefault("tool_calls", [])
            calls.append({"id": item.get("call_id"), "type": "function", "function": function})
        case {"type": "function_call_output", "output": output}:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        case {"type": "reasoning"}:
            pass  # Templates leave out the thoughts of earlier turns.
        case _:
            raise RowError(
                "bad_request", "input: only messages, function calls and their outputs are read. Remove others."
            )
