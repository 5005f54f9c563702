"""Turns inspect's messages, tools and settings into the body of a chat completion, in OpenAI's form."""

from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    Content,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
)
from inspect_ai.tool import ToolChoice, ToolFunction, ToolInfo
from pydantic import BaseModel

from rowmill.backends.model.thought_markers import THOUGHT_KEYS
from rowmill.runner.tasks.openai_batch import Body
from rowmill.schemas.errors import JobError

_SAME_NAME = (
    "max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "logit_bias",
    "best_of", "logprobs", "top_logprobs", "parallel_tool_calls", "reasoning_effort",
)  # fmt: skip
# The body's parameter for each field of GenerateConfig that becomes one.
PARAMETERS = {name: name for name in _SAME_NAME} | {
    "stop_seqs": "stop", "num_choices": "n", "reasoning_tokens": "thinking_token_budget",
    "response_schema": "response_format",
}  # fmt: skip
# Fields that inspect applies by itself, or that choose among ways to the same result.
_LEFT_TO_INSPECT = {
    "max_retries", "max_transient_retries", "timeout", "attempt_timeout", "stream_idle_timeout", "max_connections",
    "adaptive_connections", "system_message", "max_tool_output", "reasoning_history", "fail_on_refusal", "cache",
    "batch", "cache_prompt", "internal_tools",
}  # fmt: skip
# Any other field is refused, except with a value that asks for nothing.
_NEUTRAL = {"reasoning_mode": ("standard",), "reasoning_summary": ("none", "auto")}


def request_body(
    messages: list[ChatMessage], tools: list[ToolInfo], choice: ToolChoice, config: GenerateConfig
) -> Body:
    """The body, which holds none of inspect's ids. Raises JobError for a setting or a part that has no place in it."""
    body: Body = {"messages": _chat(messages)}
    if tools:
        body["tools"] = list(map(_tool, tools))
        named = isinstance(choice, ToolFunction) and {"type": "function", "function": {"name": choice.name}}
        body["tool_choice"] = named or ("required" if choice == "any" else choice)
    for name, value in config:
        if name in PARAMETERS and value is not None:
            body[PARAMETERS[name]] = value
        elif value and name not in {*_LEFT_TO_INSPECT, "extra_body"} and value not in _NEUTRAL.get(name, ()):
            raise JobError(f"{name}: rowmill cannot honour this setting. Remove it.")
    if config.response_schema:
        schema = _schema(config.response_schema.json_schema)
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if config.top_logprobs:
        body["logprobs"] = True
    for name in body.keys() & (config.extra_body or {}):
        raise JobError(f"extra_body: {name} is given twice. Remove it here.")
    return body | (config.extra_body or {})


def _schema(schema: BaseModel) -> dict[str, Any]:
    return schema.model_dump(mode="json", exclude_none=True)


def _tool(tool: ToolInfo) -> Body:
    function = {"name": tool.name, "description": tool.description, "parameters": _schema(tool.parameters)}
    return {"type": "function", "function": function}


def _chat(messages: list[ChatMessage]) -> list[Body]:
    # Some templates write the ids of calls, and those of inspect and of other models are random. So each is replaced
    # by the call's number in the chat, in the nine letters and digits that Mistral's templates require.
    chat: list[Body] = []
    ids: dict[str | None, str] = {}
    num_calls = 0
    for message in messages:
        turn: Body = {"role": message.role, "content": _content(message)}
        if isinstance(message, ChatMessageAssistant):
            thoughts = [part for part in message.content_list if isinstance(part, ContentReasoning)]
            if thought := "\n".join(part.reasoning for part in thoughts if not part.redacted):
                turn |= dict.fromkeys(THOUGHT_KEYS, thought)
            for call in message.tool_calls or ():
                ids[call.id] = f"call{(num_calls := num_calls + 1):05}"
                function = {"name": call.function, "arguments": call.arguments}
                turn.setdefault("tool_calls", []).append({"id": ids[call.id], "type": "function", "function": function})
        elif isinstance(message, ChatMessageTool):
            turn |= {"tool_call_id": ids.get(message.tool_call_id, "call00000")}
            turn |= {"name": message.function} if message.function else {}
            turn |= {"content": f"Error: {message.error.message}"} if message.error else {}
        chat.append(turn)
    return chat


def _content(message: ChatMessage) -> str | list[Body]:
    parts = [_part(part) for part in message.content_list if not isinstance(part, ContentReasoning)]
    return parts if any(part["type"] == "image" for part in parts) else message.text


def _part(part: Content) -> Body:
    if isinstance(part, ContentText):
        return {"type": "text", "text": part.text}
    if isinstance(part, ContentImage):  # inspect has made it a data URI.
        return {"type": "image", "url": part.image}
    raise JobError(f"messages: one has a part of type {part.type}, and only text and images are read. Remove it.")
