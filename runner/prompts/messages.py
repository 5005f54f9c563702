"""From a cell to messages in OpenAI's form, however it was stored. Knows nothing of the model."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from rowmill.backends.types.prompts import Messages, text_of
from rowmill.runner.inputs.columns import json_or_text, nested
from rowmill.schemas.errors import RowError

_SHAREGPT_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant",
    "model": "assistant", "function_call": "assistant", "observation": "tool", "function_response": "tool",
}  # fmt: skip
_IMAGE_TYPES = ("image", "image_url", "input_image")


def holds_chats(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", pa.null())
    names = {field.name for field in item} if pa.types.is_struct(item) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def decoded(value: Any) -> Any:
    """Where rows differ in shape, tables hold a list or an object as JSON text."""
    return nested(value, "[{")


def without_padding(value: Any) -> Any:
    """In an Arrow table each object has the keys of all the others, as nulls, and a map is a list of pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {key: without_padding(item) for key, item in value}
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


def with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` gives Arrow's JSON type to just those fields, at any depth, in which rows differ in shape."""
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
    """An image part becomes {type: image, source: what a cell of images would hold}."""
    found: list[dict[str, Any]] = []
    for part in parts:
        fields = decoded(part) if isinstance(part, str) else part
        if isinstance(part, str) and not (isinstance(fields, dict) and "type" in fields):
            fields = {"text": part}
        text = fields.get("text", fields.get("refusal")) if isinstance(fields, dict) else None
        if isinstance(fields, dict) and fields.get("type") in _IMAGE_TYPES:
            found.append({"type": "image", "source": _image_source(fields)})
        elif isinstance(text, str):
            found.append({"type": "text", "text": text})
        else:
            kind = fields.get("type") if isinstance(fields, dict) else type(fields).__name__
            raise RowError(
                "bad_messages",
                f"{where} has a part of type {kind!r:.40}, and only text and images are read. Remove it.",
            )
    return found if len(found) > 1 or (found and found[0]["type"] == "image") else text_of(found)


def _image_source(part: dict[str, Any]) -> Any:
    """In OpenAI's forms, or transformers'. None: it marks the place of one in `prompt.image_column`."""
    if isinstance(part.get("base64"), str):
        return part["base64"] if part["base64"].startswith("data:") else f"data:;base64,{part['base64']}"
    source = decoded(next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None))
    return source.get("url") or source if isinstance(source, dict) else source


def image_sources(value: Any) -> Iterator[Any]:
    """Of the image parts anywhere in a cell."""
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
