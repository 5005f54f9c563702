"""Reads chats and their tools, however a table or a file stores them, into OpenAI's form."""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rowmill.backends.types.prompts import Messages, text_of
from rowmill.runner.inputs.columns import json_or_text, nested
from rowmill.runner.tools.toolsets import toolset_of
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import parse_data, read_text

_SHAREGPT_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant",
    "model": "assistant", "function_call": "assistant", "observation": "tool", "function_response": "tool",
}  # fmt: skip
_IMAGE_TYPES = ("image", "image_url", "input_image")
# Keys of a tool whose schema describes its result, and not its arguments.
_ABOUT_RESULTS = re.compile("output|return|result|response", re.IGNORECASE)
Tools = list[dict[str, Any]]


def holds_chats(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", pa.null())
    names = {field.name for field in item} if pa.types.is_struct(item) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def decoded(value: Any) -> Any:
    """Parse a list or an object that is held as JSON text, as in tables whose rows differ in shape."""
    return nested(value, "[{")


def without_padding(value: Any) -> Any:
    """Drop the nulls with which Arrow pads every struct to the same keys, and turn Arrow's maps into dicts."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {key: without_padding(item) for key, item in value}
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


def with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """Parse the fields of Arrow's JSON type, which `datasets` uses at any depth where rows differ in shape."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json_or_text(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        types = {field.name: field.type for field in kind}
        return {key: with_json_decoded(item, types.get(key, pa.null())) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [with_json_decoded(item, kind.value_type) for item in value]
    return value


def read_messages(value: Any, column: str) -> Messages:
    items = list(map(decoded, value)) if isinstance(value, list) else []
    if not (items and all(isinstance(item, dict) for item in items)):
        raise RowError("bad_messages", f"{column} is not a list of messages, each with a role and a content.")
    return [_message(item, f"{column}[{index}]") for index, item in enumerate(items)]


def user_turns(value: Any, column: str) -> list[str]:
    """A cell with the user's messages: a list of texts or of messages, or a single text. A null has none."""
    items = nested(value)
    items = items if isinstance(items, list) else [] if items in (None, "") else [items]
    texts: list[Any] = [
        item.get("content") if isinstance(item, dict) and item.get("role") == "user" else item for item in items
    ]
    if not all(text and isinstance(text, str) for text in texts):
        raise RowError("bad_value", f"{column} is not a list of the user's messages, each a text that is not empty.")
    return texts


def _message(item: dict[str, Any], where: str) -> dict[str, Any]:
    message = {name: field for name, field in item.items() if field is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if calls := decoded(message.pop("tool_calls", None) or message.pop("function_call", None)):
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    content = message.get("content", "" if calls else None)
    if isinstance(content, list):
        content = _parts(content, where)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise RowError("bad_messages", f"{where} needs a role and a content, both text.")
    return message | {"content": content}


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    speaker, value = message.pop("from").lower(), message.pop("value", None)
    said = {"tool_calls": value} if speaker == "function_call" else {"content": value}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), **said, **message}


def _parts(parts: list[Any], where: str) -> str | list[dict[str, Any]]:
    """A list of parts, or a single text as a string. An image becomes {type: image, source: its URI or data}."""
    content: list[dict[str, Any]] = []
    for part in parts:
        fields = decoded(part) if isinstance(part, str) else part
        if isinstance(part, str) and not (isinstance(fields, dict) and "type" in fields):
            fields = {"text": part}
        text = fields.get("text", fields.get("refusal")) if isinstance(fields, dict) else None
        if isinstance(fields, dict) and fields.get("type") in _IMAGE_TYPES:
            content.append({"type": "image", "source": _image_source(fields)})
        elif isinstance(text, str):
            content.append({"type": "text", "text": text})
        else:
            kind = fields.get("type") if isinstance(fields, dict) else type(fields).__name__
            cause = f"has a part of type {kind!r:.40}, and only text and images are read"
            raise RowError("bad_messages", f"{where} {cause}. Remove it.")
    return content if len(content) > 1 or (content and content[0]["type"] == "image") else text_of(content)


def _image_source(part: dict[str, Any]) -> Any:
    """The URI or data of a part in OpenAI's or transformers' form. None if `prompt.image_column` is to fill it."""
    if isinstance(part.get("base64"), str):
        return part["base64"] if part["base64"].startswith("data:") else f"data:;base64,{part['base64']}"
    source = decoded(next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None))
    return source.get("url") or source if isinstance(source, dict) else source


def image_sources(value: Any) -> Iterator[Any]:
    """The sources of the image parts at any depth of a cell."""
    value = decoded(value) if isinstance(value, str) and "image" in value else value
    if isinstance(value, dict) and value.get("type") in _IMAGE_TYPES:
        yield _image_source(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from image_sources(item)


def _call(call: Any, where: str) -> dict[str, Any]:
    call = decoded(call)
    if isinstance(call, dict) and "function" not in call:
        flat = {name: call[name] for name in ("name", "arguments") if name in call}
        call = {"type": "function", "function": flat} | {name: call[name] for name in call if name not in flat}
    function = decoded(call["function"]) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError("bad_messages", f"{where} has a tool call without a function's name.")
    return call | {"function": function | {"arguments": function.get("arguments") or {}}}


def job_tools(job: Job) -> Tools:
    """The tools of an episode, or else `prompt.tools`, read from its file if the job gives a path."""
    if toolset := toolset_of(job):
        return toolset.tools
    if isinstance(tools := job.prompt.tools or (), str) and tools.endswith(".py"):
        raise JobError("prompt.tools: it takes the tools' schemas. To run the functions of a file, use episode.tools.")
    try:
        if isinstance(tools, str):
            return read_tools(read_once(job, "prompt.tools", lambda: parse_data(read_text(tools), tools)), "it")
        return read_tools(list(tools) if isinstance(tools, tuple) else tools, "it")
    except (JobError, RowError) as error:
        raise JobError(f"prompt.tools: {error.args[-1]}") from None


def read_tools(value: Any, where: str, other_fix: str = "") -> Tools:
    """Check a list of tools in OpenAI's form, another API's, or as bare functions. Their form is not changed."""
    value = decoded(value) or []
    if isinstance(value, dict) and "name" not in value:
        value = value.get("tools", value)  # As an MCP server lists them.
    tools = list(map(decoded, value if isinstance(value, list) else [value]))
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError(
                "bad_tools",
                f"{where} is not a list of tools. Write each as "
                f'{{"type": "function", "function": {{"name": ..., "parameters": ...}}}}{other_fix}.',
            )
    return tools


def in_openais_form(tool: dict[str, Any]) -> dict[str, Any]:
    """Convert a tool to OpenAI's form if its schema is not under `parameters`, where chat templates look.

    MCP has it under `inputSchema`, Anthropic under `input_schema`, and LangChain under `args_schema`.
    """
    function = tool.get("function", tool)
    if isinstance(parameters := function.get("parameters"), dict):
        return tool
    inputs = (value for key, value in function.items() if not _ABOUT_RESULTS.search(key))
    schemas = list(filter(_is_schema, map(decoded, (parameters, *inputs))))
    if not schemas:
        return tool
    named = {key: function[key] for key in ("name", "description") if key in function}
    return {"type": "function", "function": named | {"parameters": schemas[0]}}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and ("properties" in value or value.get("type") == "object")
