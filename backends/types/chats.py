"""A chat, as its template or a server takes it."""

from typing import Any, Self

Messages = list[dict[str, Any]]
_NO_OPTIONS: dict[str, Any] = {}


class Chat(Messages):
    """A message's content is a text, or a list of text and image parts."""

    # The template's variables that are this chat's own, such as `tools`.
    options = _NO_OPTIONS
    # What the template would leave out, or what was converted for it: a notice's code and detail.
    notes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, messages: Messages, options: dict[str, Any]) -> Self:
        chat = cls(messages)
        if options:
            chat.options = options
        return chat


def options_of(content: Any) -> dict[str, Any]:
    return getattr(content, "options", _NO_OPTIONS)


def is_continued(messages: Messages) -> bool:
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def text_of(content: str | list[dict[str, str]]) -> str:
    """A line break stands between two parts, as in vLLM and llama.cpp."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def image_parts(messages: Messages) -> list[dict[str, Any]]:
    lists = (message["content"] for message in messages if not isinstance(message["content"], str))
    return [part for parts in lists for part in parts if part["type"] == "image"]


def with_text(message: dict[str, Any], text: str) -> dict[str, Any]:
    """The message with that text, after any images that it has."""
    images = image_parts([message])
    return message | {"content": [*images, {"type": "text", "text": text}] if images else text}
