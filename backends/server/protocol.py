"""Requests as the bodies that a server takes, and its replies as results."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from rowmill.backends.heads.constraints import closed
from rowmill.backends.types.requests import Constraint, Decoding, EncodeRequest, GenerateRequest
from rowmill.backends.types.results import Encoding, Generation, Usage
from rowmill.backends.types.route import Route
from rowmill.schemas.errors import RowError

# Each has one result.
Question = GenerateRequest | EncodeRequest
_NEUTRAL = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "stop_token_ids": (), "ignore_eos": False}


@dataclass(frozen=True)
class Dialect:
    """What a kind of server calls the settings that OpenAI's API lacks. None: it has no such setting."""

    name: str
    renames: dict[str, str | None] = field(default_factory=dict)


UNKNOWN = Dialect("this server")
# By `owned_by` in the server's list of models.
DIALECTS = {
    "vllm": Dialect("vLLM"),
    "sglang": Dialect("SGLang"),
    "llamacpp": Dialect("llama.cpp", {"repetition_penalty": "repeat_penalty", "stop_token_ids": None}),
}


def dialect_of(models: Any) -> Dialect:
    try:
        return DIALECTS[models["data"][0]["owned_by"]]
    except (LookupError, TypeError):
        return UNKNOWN


def is_chat(question: Question) -> bool:
    return isinstance(question.content, list) and isinstance(question.content[0], dict)


def path_of(question: Question) -> str:
    if isinstance(question, EncodeRequest):
        return "embeddings"
    return "chat/completions" if is_chat(question) else "completions"


def control(question: Question, route: Route) -> Question:
    """Like the question, but with nothing that came from its row. A server that fails this one is to blame."""
    content: Any = [{"role": "user", "content": "Hello"}] if is_chat(question) else "Hello"
    if isinstance(question, EncodeRequest):
        return replace(question, content=content)
    sampling = route.sampling
    assert sampling is not None
    own = sampling.json_schema is not None or {"regex", "choices"} & (sampling.model_fields_set - set(sampling.columns))
    decoding = replace(Decoding.of(sampling, question.decoding.constraint if own else None), max_new_tokens=1)
    return replace(question, content=content, decoding=decoding)


def extensions_of(decoding: Decoding) -> dict[str, Any]:
    """The settings in use that are no part of OpenAI's API."""
    return {name: value for name, neutral in _NEUTRAL.items() if (value := getattr(decoding, name)) != neutral}


def body_of(question: Question, model: str, route: Route, dialect: Dialect) -> dict[str, Any]:
    """Raises RowError for a setting that this kind of server lacks."""
    content: Any = question.content
    if isinstance(question, EncodeRequest):
        return {"model": model, "input": content, "encoding_format": "float"}
    decoding, (sample,), chat = question.decoding, question.samples, is_chat(question)
    body = {"model": model, "messages" if chat else "prompt": content, "max_tokens": decoding.max_new_tokens}
    body["temperature"] = sample.temperature
    extensions = extensions_of(decoding)
    if sample.temperature:
        body |= {"top_p": decoding.top_p, "seed": sample.seed % 2**31}
    if dialect is not UNKNOWN:
        # Left out, these would take the server's or the model's defaults.
        extensions = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0} | extensions
    if decoding.stop:
        body["stop"] = decoding.stop
    if route.sampling and route.sampling.logprobs:
        body["logprobs"] = True if chat else 1
    if chat and route.chat_options:
        body["chat_template_kwargs"] = route.chat_options
    if chat and content[-1]["role"] == "assistant" and dialect is not DIALECTS["llamacpp"]:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    for name, value in extensions.items():
        if (own := dialect.renames.get(name, name)) is None:
            raise _lacking(dialect, name)
        body[own] = value
    return body | (_constraint_fields(decoding.constraint, dialect) if decoding.constraint else {})


def _constraint_fields(constraint: Constraint, dialect: Dialect) -> dict[str, Any]:
    value = constraint.source if constraint.kind == "regex" else json.loads(constraint.source)
    if dialect is DIALECTS["llamacpp"]:
        if constraint.kind == "regex":
            raise _lacking(dialect, "regex")
        if constraint.kind == "choices":
            return {"grammar": "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)}
        return {"json_schema": closed(value)}
    if constraint.kind == "json_schema":
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "result", "schema": closed(value)}}}
    if dialect is DIALECTS["sglang"]:
        return {"regex": value if constraint.kind == "regex" else "|".join(map(re.escape, value))}
    return {"structured_outputs": {"regex" if constraint.kind == "regex" else "choice": value}}


def _lacking(dialect: Dialect, setting: str) -> RowError:
    return RowError("server_refused", f"{dialect.name} has no sampling.{setting}.")


def result_of(question: Question, reply: Any) -> Generation | Encoding:
    """Raises ValueError if the reply is not one."""
    try:
        counts = reply.get("usage") or {}
        usage = Usage(
            *(n if type(n := counts.get(name)) is int else None for name in ("prompt_tokens", "completion_tokens"))
        )
        if isinstance(question, EncodeRequest):
            values = list(map(float, reply["data"][0]["embedding"]))
            if not (values and all(map(math.isfinite, values))):
                raise TypeError
            return Encoding(question.key, values, usage)
        choice = reply["choices"][0]
        text = (choice["message"].get("content") or "") if is_chat(question) else choice["text"]
        text.encode()  # Refuses what is not text, and half of a surrogate pair.
        return Generation(question.keys[0], text, None, _logprobs(choice), _reason(choice, question.decoding), usage)
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it is not a reply to such a request") from None


def _logprobs(choice: dict[str, Any]) -> list[float] | None:
    given = choice.get("logprobs") or {}
    if given.get("content") is not None:
        return [float(token["logprob"]) for token in given["content"]]
    return None if given.get("token_logprobs") is None else list(map(float, given["token_logprobs"]))


def _reason(choice: dict[str, Any], decoding: Decoding) -> Any:
    reason = choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise ValueError(f"its finish reason is {reason}")
    if reason == "length":
        return reason
    # The API has one word for both. vLLM and SGLang add what matched.
    for name in ("stop_reason", "matched_stop"):
        if name in choice:
            return "stop" if choice[name] in (*decoding.stop, *decoding.stop_token_ids) else "eos"
    return "stop" if decoding.stop or decoding.stop_token_ids else "eos"
