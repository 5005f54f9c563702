"""Builds the HTTP bodies of requests, in the dialect of each kind of server."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from rowmill.backends.output_processors.constraints import forbid_extra_keys
from rowmill.backends.types import prompts
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Constraint, EncodeRequest, GenerateRequest, SamplingParams
from rowmill.schemas.errors import RowError

# A request with one sample, and so one result.
SingleRequest = GenerateRequest | EncodeRequest
# The options of a chat that the API has fields for.
_API_FIELDS = ("tools", "reasoning_effort")
GREETING = [{"role": "user", "content": "Hello"}]
# The one key of the object that stands in for `sampling.choices` where a server takes only a JSON Schema.
CHOICE_KEY = "choice"
# An allowance for that object's syntax, beyond the job's token limit.
_WRAPPER_TOKENS = 32
_PENALTIES = ("presence_penalty", "frequency_penalty")
_NEUTRAL = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "stop_token_ids": (), "ignore_eos": False}


@dataclass(frozen=True)
class Dialect:
    """How a kind of server departs from OpenAI's API."""

    name: str
    # The server's names for settings beyond OpenAI's API. None: it lacks the setting.
    renames: dict[str, str | None] = field(default_factory=dict)
    # Whether it accepts those settings at their neutral values, which keeps it from applying its own defaults.
    takes_neutral: bool = True
    chat_limit: str = "max_tokens"
    # Whether, by default, it returns reasoning in a field apart from the answer.
    parses_thoughts: bool = False


UNKNOWN = Dialect("this server", {"regex": None}, takes_neutral=False)
# OpenAI's reasoning models refuse the older name, which is the only one that some other servers know.
OPENAI = replace(UNKNOWN, chat_limit="max_completion_tokens", parses_thoughts=True)
# llama.cpp's presence and frequency penalties would count the prompt's tokens too, so they are refused.
LLAMA_CPP = Dialect(
    "llama.cpp",
    {"repetition_penalty": "repeat_penalty"} | dict.fromkeys(["stop_token_ids", "regex", *_PENALTIES]),
    parses_thoughts=True,
)
OLLAMA = replace(
    LLAMA_CPP, name="Ollama", renames=LLAMA_CPP.renames | dict.fromkeys(["ignore_eos", "logit_bias", "tool_choice"])
)
# Anthropic's API is no dialect of OpenAI's. Its bodies are built in `anthropic_messages`.
ANTHROPIC = Dialect("Anthropic's API", parses_thoughts=True)
# By `owned_by` in the server's list of models. Ollama puts a model's namespace there.
DIALECTS = {"vllm": Dialect("vLLM"), "sglang": Dialect("SGLang"), "llamacpp": LLAMA_CPP, "library": OLLAMA}
# By default llama.cpp applies the temperature last, and its penalty looks at only the last 64 tokens.
_LLAMA_CPP_SAMPLING = {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]}
_CONTEXT_KEYS = ("max_model_len", "n_ctx", "context_length", "max_context_length")
_WHOLE_CONTEXT = {"repeat_last_n": -1}


def dialect_of(models: Any) -> Dialect:
    """The dialect that a reply from /v1/models shows."""
    try:
        return DIALECTS[models["data"][0]["owned_by"]]
    except (LookupError, TypeError):
        return UNKNOWN


def contexts_of(models: Any) -> dict[str, int]:
    """Each model's context length, as vLLM, SGLang, llama.cpp and OpenRouter list it at /v1/models."""
    try:
        listed = {entry["id"]: entry | (entry.get("meta") or {}) for entry in models["data"]}
    except (LookupError, TypeError, AttributeError):
        return {}
    sizes = {name: next(filter(None, map(entry.get, _CONTEXT_KEYS)), None) for name, entry in listed.items()}
    return {name: size for name, size in sizes.items() if type(size) is int and size > 1}


def dialect_shown_by(status: int, reply: bytes) -> Dialect | None:
    """The dialect that a reply gives away, for a server whose list of models did not."""
    if status == 200:
        return OLLAMA if re.search(rb'"system_fingerprint":\s*"fp_ollama"', reply) else None
    return OPENAI if b"max_tokens" in reply and b"'max_completion_tokens' instead" in reply else None


def chat_for_server(chat: prompts.Chat) -> prompts.Chat:
    """The chat in the form that every server takes: plain text, no developer role, and arguments as JSON text."""

    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    messages: prompts.Messages = [message | {"content": prompts.text_of(message["content"])} for message in chat]
    for message in messages:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        if "tool_calls" in message:
            message["tool_calls"] = list(map(with_text, message["tool_calls"]))
    return prompts.Chat.of(messages, chat.options)


def is_chat(request: SingleRequest) -> bool:
    return isinstance(request.content, list) and isinstance(request.content[0], dict)


def is_continued(request: SingleRequest) -> bool:
    content: Any = request.content
    return is_chat(request) and prompts.is_continued(content)


def path_of(request: SingleRequest) -> str:
    if isinstance(request, EncodeRequest):
        return "embeddings"
    return "chat/completions" if is_chat(request) else "completions"


def control(request: SingleRequest, execution: ExecutionConfig) -> SingleRequest:
    """A request with the job's settings and nothing from the row. If a server fails it, the row is not to blame."""
    content: Any = GREETING if is_chat(request) else "Hello"
    if isinstance(request, EncodeRequest):
        return replace(request, content=content)
    sampling = execution.sampling
    assert sampling is not None
    job_keys = sampling.model_fields_set - set(sampling.columns)
    is_from_job = sampling.json_schema is not None or {"regex", "choices"} & job_keys
    params = SamplingParams.of(sampling, request.params.constraint if is_from_job else None)
    return replace(request, content=content, params=replace(params, max_new_tokens=params.thinking_budget + 1))


def sends_stop_first(request: SingleRequest) -> bool:
    """Whether the server is told the stop strings. They would end a thought, so not if the model is known to think."""
    if isinstance(request, EncodeRequest):
        return False
    return bool(request.params.stop) and (not request.params.thinking or request.params.thinking.is_guess)


def extensions_of(params: SamplingParams) -> dict[str, Any]:
    """The settings in use that are no part of OpenAI's API."""
    return {name: value for name, neutral in _NEUTRAL.items() if (value := getattr(params, name)) != neutral}


def body_of(
    request: SingleRequest, model: str, execution: ExecutionConfig | None, dialect: Dialect, sends_stop: bool
) -> dict[str, Any]:
    """The request's body in OpenAI's form. Raises RowError for a setting that this kind of server lacks."""
    content: Any = request.content
    if isinstance(request, EncodeRequest):
        return {"model": model, "input": content, "encoding_format": "float"}
    params, (sample,), chat = request.params, request.samples, is_chat(request)
    body = {"model": model, "messages" if chat else "prompt": content}
    body[dialect.chat_limit if chat else "max_tokens"] = limit_of(params, dialect)
    body["temperature"] = sample.temperature
    extensions = extensions_of(params)
    if sample.temperature:
        body |= {"top_p": params.top_p, "seed": sample.seed % 2**31}
    if dialect is LLAMA_CPP:
        body |= _LLAMA_CPP_SAMPLING | (_WHOLE_CONTEXT if params.repetition_penalty != 1 else {})
    if dialect.takes_neutral:
        # Left out, these would take the server's or the model's defaults.
        extensions = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0} | extensions
    extensions |= {name: value for name in _PENALTIES if (value := getattr(params, name))}
    extensions |= {"logit_bias": dict(params.logit_bias)} if params.logit_bias else {}
    if sends_stop:
        body["stop"] = params.stop
    if execution and execution.sampling and execution.sampling.logprobs:
        body["logprobs"] = True if chat else 1
    if count := params.top_logprobs:
        if dialect not in (LLAMA_CPP, DIALECTS["vllm"]):
            raise RowError("server_refused", f"{dialect.name} gives no token ids for sampling.top_logprobs. Remove it.")
        body |= {"logprobs": True, "top_logprobs": count} if chat else {"logprobs": count}
        body |= {} if dialect is LLAMA_CPP else {"return_tokens_as_token_ids": True}
    options = prompts.options_of(content)
    body |= {name: options[name] for name in _API_FIELDS if name in options}
    job_options = execution.chat_options if execution else {}
    if chat and (variables := job_options | {k: v for k, v in options.items() if k not in _API_FIELDS}):
        extensions["chat_template_kwargs"] = variables
    if "tools" in body:
        body["tools"] = list(map(api_tool, body["tools"]))
        if (choice := params.tool_choice) != "auto":
            named = choice != "required" and {"type": "function", "function": {"name": choice}}
            if named and dialect is LLAMA_CPP:  # llama.cpp takes no name, so it is offered only that tool.
                body["tools"], named = [tool for tool in body["tools"] if tool["function"]["name"] == choice], False
            extensions["tool_choice"] = named or "required"
    if is_continued(request) and dialect not in (LLAMA_CPP, OLLAMA):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    for name, value in extensions.items():
        if (server_name := dialect.renames.get(name, name)) is None:
            raise _lacking(dialect, name)
        body[server_name] = value
    return body | (_constraint_fields(params.constraint, dialect) if params.constraint else {})


def limit_of(params: SamplingParams, dialect: Dialect) -> int:
    """The limit on new tokens that the server is told."""
    is_wrapped = _wraps_choices(params.constraint, dialect) and not params.has_auto_limit
    return params.max_new_tokens + _WRAPPER_TOKENS * is_wrapped


def choice_schema(choices: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": {CHOICE_KEY: {"enum": choices}}, "required": [CHOICE_KEY]}


def api_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool in OpenAI's form, without the schema of its result that transformers adds."""
    tool = tool if "function" in tool else {"type": "function", "function": tool}
    return tool | {"function": {name: value for name, value in tool["function"].items() if name != "return"}}


def _wraps_choices(constraint: Constraint | None, dialect: Dialect) -> bool:
    """Whether `sampling.choices` goes to the server as the JSON Schema of an object with one key."""
    return constraint is not None and constraint.kind == "choices" and not supports_choices(dialect)


def supports_choices(dialect: Dialect) -> bool:
    """Whether the server can restrict a reply to a list of strings without a JSON Schema."""
    return dialect in DIALECTS.values() and dialect is not OLLAMA


def _constraint_fields(constraint: Constraint, dialect: Dialect) -> dict[str, Any]:
    value = constraint.source if constraint.kind == "regex" else json.loads(constraint.source)
    if constraint.kind in dialect.renames:
        raise _lacking(dialect, constraint.kind)
    if dialect is LLAMA_CPP:
        if constraint.kind == "choices":
            return {"grammar": "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)}
        return {"json_schema": forbid_extra_keys(value)}
    if _wraps_choices(constraint, dialect):
        value = choice_schema(list(value))
    if isinstance(value, dict):
        return {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "result", "schema": forbid_extra_keys(value)},
            }
        }
    if dialect is DIALECTS["sglang"]:
        return {"regex": value if constraint.kind == "regex" else "|".join(map(re.escape, value))}
    return {"structured_outputs": {"regex" if constraint.kind == "regex" else "choice": value}}


def _lacking(dialect: Dialect, setting: str) -> RowError:
    return RowError("server_refused", f"{dialect.name} has no sampling.{setting}. Remove it.")
