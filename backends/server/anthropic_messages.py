"""Builds the bodies of Anthropic's Messages API from chats in OpenAI's form, and parses its replies."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rowmill.backends.server import protocol, replies
from rowmill.backends.server.provider_checks import ANTHROPIC_LACKS
from rowmill.backends.server.sdks import import_sdk
from rowmill.backends.types.prompts import SERVER_BLOCKS, Messages, options_of
from rowmill.backends.types.requests import Constraint, GenerateRequest, SamplingParams
from rowmill.backends.types.results import Failure, FinishReason, Generation, ToolCall, Usage
from rowmill.schemas.errors import RowError

Block = dict[str, Any]
_NEUTRAL = SamplingParams(1)
_THOUGHTS = ("thinking", "redacted_thinking")
_FINISH_REASONS: dict[str, FinishReason] = {
    "end_turn": "eos",
    "tool_use": "eos",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_FAILURES = {
    "refusal": f"server_refused: {replies.FILTERED}",
    "schema_enforcement_failed": "bad_output: the server could not make the reply follow its schema. Simplify that.",
}


def body_of(request: protocol.SingleRequest, model: str, job_options: dict[str, Any], sends_stop: bool) -> Block:
    """The request's body. Raises RowError for what the API lacks."""
    if not (isinstance(request, GenerateRequest) and protocol.is_chat(request)):
        raise _lacking("plain prompts, only chats")
    params = request.params
    unsupported = [name for name in ANTHROPIC_LACKS if getattr(params, name) != getattr(_NEUTRAL, name)]
    for name in unsupported:
        raise _lacking(f"sampling.{name}")
    chat: Any = request.content
    start = next((at for at, message in enumerate(chat) if message["role"] != "system"), len(chat))
    limit = protocol.limit_of(params, protocol.OPENAI)
    body: Block = {"model": model, "max_tokens": limit, "messages": _messages(chat[start:])}
    if system := [block for message in chat[:start] for block in _text_blocks(message)]:
        body["system"] = system
    if sends_stop:
        body["stop_sequences"] = list(params.stop)
    if (thinking := params.thinking) and not thinking.is_guess:
        kind = {"type": "enabled", "budget_tokens": thinking.budget} if thinking.budget else {"type": "adaptive"}
        body["thinking"] = kind | {"display": "summarized"}
    options, config = job_options | options_of(chat), {}
    if tools := options.pop("tools", None):
        body["tools"] = list(map(_tool, tools))
        if (choice := params.tool_choice) not in ("auto", "none"):
            body["tool_choice"] = {"type": "any"} if choice == "required" else {"type": "tool", "name": choice}
    if effort := options.pop("reasoning_effort", None):
        config["effort"] = effort
    for name in options:
        raise _lacking(f"prompt.chat_options.{name}")
    if params.constraint:
        config["format"] = {"type": "json_schema", "schema": schema_of(params.constraint)}
    return body | ({"output_config": config} if config else {})


@lru_cache(256)
def schema_of(constraint: Constraint) -> dict[str, Any]:
    """A constraint as a JSON Schema that the API takes. Keywords that it cannot enforce go into descriptions."""
    if constraint.kind == "regex":
        raise _lacking("sampling.regex")
    value = json.loads(constraint.source)
    try:
        schema = protocol.choice_schema(value) if constraint.kind == "choices" else value
        return import_sdk("anthropic").transform_schema(schema)
    except (ValueError, TypeError, AttributeError):
        raise RowError(
            "server_refused", "Anthropic's API takes a JSON Schema only if each of its parts has a type. Add those."
        ) from None


def _tool(tool: dict[str, Any]) -> Block:
    function = protocol.api_tool(tool)["function"]
    described = {name: function[name] for name in ("name", "description", "strict") if function.get(name)}
    return described | {"input_schema": {"type": "object"} | (function.get("parameters") or {})}


def _text_blocks(message: dict[str, Any]) -> list[Block]:
    return [{"type": "text", "text": message["content"]}] if message["content"] else []


def _messages(chat: Messages) -> Messages:
    """The chat with calls as blocks of the assistant's turn, and all their results in the user's next turn."""
    messages: Messages = []
    # The calls that await a result: the API's id for each, by the chat's own.
    open_calls: list[tuple[Any, str]] = []
    for position, message in enumerate(chat):
        role, content = message["role"], message["content"]
        if role == "tool":
            if not open_calls:
                raise RowError("bad_messages", "a tool's reply follows no call. Correct the chat.")
            at = next((at for at, (own, _) in enumerate(open_calls) if own == message.get("tool_call_id")), 0)
            result = {"type": "tool_result", "tool_use_id": open_calls.pop(at)[1], "content": content}
            if chat[position - 1]["role"] == "tool":
                messages[-1]["content"].append(result)
                continue
            role, content = "user", [result]
        elif role == "assistant" and (message.get("tool_calls") or message.get(SERVER_BLOCKS)):
            calls = message.get("tool_calls") or ()
            content = list(message.get(SERVER_BLOCKS) or ()) or [
                *_text_blocks(message),
                *(_tool_use(call, f"call_{position}_{at}") for at, call in enumerate(calls)),
            ]
            ids = [block["id"] for block in content if block["type"] == "tool_use"]
            open_calls = list(zip((call.get("id") for call in calls), ids, strict=False))
        messages.append({"role": role, "content": content})
    return messages


def _tool_use(call: dict[str, Any], spare_id: str) -> Block:
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (ValueError, RecursionError):
        raise RowError("bad_messages", "a tool call's arguments are not JSON. Correct them.") from None
    name = call["id"] if re.fullmatch(r"[\w-]+", str(call.get("id") or ""), re.ASCII) else spare_id
    return {"type": "tool_use", "id": str(name), "name": call["function"]["name"], "input": arguments}


def _lacking(what: str) -> RowError:
    return RowError("server_refused", f"Anthropic's API has no {what}. Remove it.")


def usage_of(reply: Any) -> Usage:
    """The usage in a reply, as far as it has any. The API's `input_tokens` leaves out what the cache touched."""
    plain, new = (replies.count_in(reply, "usage", name) for name in ("input_tokens", "output_tokens"))
    cached, written = (
        replies.count_in(reply, "usage", f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation")
    )
    thought = replies.count_in(reply, "usage", "output_tokens_details", "thinking_tokens") or 0
    return Usage(None if plain is None else plain + cached + written, new, cached, written, thought)


def result_of(request: protocol.SingleRequest, reply: Any) -> Generation | Failure:
    """The result in a decoded reply. Raises ValueError if the reply is malformed."""
    assert isinstance(request, GenerateRequest)
    params, (key,), usage = request.params, request.keys, usage_of(reply)
    try:
        reason, blocks = reply["stop_reason"], reply["content"]
        if reason in _FAILURES:
            return Failure(key, _FAILURES[reason], usage=usage)
        if reason not in _FINISH_REASONS:
            raise ValueError(f"its stop reason is {str(reason)[:40]}")
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        thought = "\n\n".join(block["thinking"] for block in blocks if block["type"] == "thinking")
        # A call that the limit cut off comes with whatever part of its arguments could be parsed.
        whole = blocks[:-1] if _FINISH_REASONS[reason] == "length" else blocks
        calls = tuple(
            ToolCall(block["name"], json.dumps(block["input"], ensure_ascii=False))
            for block in whole
            if block["type"] == "tool_use"
        )
        "".join([text, thought, *map("".join, calls)]).encode()  # Refuses half of a surrogate pair.
        thinks = any(block["type"] in _THOUGHTS for block in blocks)
        if len(whole) < len(blocks) and blocks[-1]["type"] == "tool_use":
            error = "cut_short: the token limit came within a tool call. Set a higher sampling.max_new_tokens."
            return Failure(key, error, usage=usage)
    except (LookupError, TypeError, AttributeError):
        raise ValueError("it is not a reply to such a request") from None
    if params.constraint and params.constraint.kind == "choices":
        text = replies.choice_in(text)
    result = Generation(key, text, None, None, _FINISH_REASONS[reason], usage, calls=calls)
    # A thought may be hidden and uncounted, and is one all the same.
    result = replies.finished(result, params, thought or " " * thinks, usage.thought_tokens or None)
    return replace(result, blocks=tuple(blocks)) if thinks and calls and params.has_next_turn else result
