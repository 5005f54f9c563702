"""Chats in a table's cells: as turns for people to read, and as the messages that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rowmill.runner.inputs.columns import json_or_text
from rowmill.runner.prompts.messages import read_messages, without_padding
from rowmill.runner.terminal import shorten
from rowmill.schemas.errors import RowError

# A long chat keeps its start, which has the task, and its end, which has the outcome. So does a long text.
_FIRST_MESSAGES, _LAST_MESSAGES, _MAX_CALLS = 5, 9, 6
_TEXT_LENGTH, _TEXT_LINES, _LABEL_LENGTH = 400, 8, 12


class Turn(NamedTuple):
    """One labelled text of a conversation. Labels are shown apart from texts, so that no text can pass for a turn."""

    kind: Literal["prompt", "answer", "thought", "call", "reply", "note"]
    label: str
    text: str


def turns_of(messages: list[dict[str, Any] | None]) -> list[Turn]:
    """A chat in OpenAI's or ShareGPT's form, shortened for reading."""
    if (left_out := len(messages) - _FIRST_MESSAGES - _LAST_MESSAGES) > 1:
        gap = Turn("note", "...", f"{left_out:,} more messages")
        return [*turns_of(messages[:_FIRST_MESSAGES]), gap, *turns_of(messages[-_LAST_MESSAGES:])]
    turns = (turn for message in filter(None, messages) for turn in _turns_in(without_padding(message)))
    return [Turn(kind, shorten(" ".join(label.split()), _LABEL_LENGTH), _abridged(text)) for kind, label, text in turns]


def _turns_in(stored: dict[str, Any]) -> Iterator[Turn]:
    try:
        (message,) = read_messages([({"content": ""} if "role" in stored else {}) | stored], "")
    except RowError:
        yield Turn("prompt", str(stored.get("role", "")), str(stored))
        return
    role, content, calls = message["role"], message["content"], message.get("tool_calls", [])
    text = content if isinstance(content, str) else "\n".join(part.get("text", "[image]") for part in content)
    if thought := message.get("reasoning_content"):
        yield Turn("thought", "thought", str(thought))
    if role == "tool":
        yield Turn("reply", role, f"{message['name']}: {text}" if message.get("name") else text)
    elif text or not calls:
        yield Turn("answer" if role == "assistant" else "prompt", role, text)
    for function in (call["function"] for call in calls[:_MAX_CALLS]):
        arguments = function["arguments"]
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        yield Turn("call", "call", f"{function['name']}({arguments})")
    if calls[_MAX_CALLS:]:
        yield Turn("note", "...", f"{len(calls) - _MAX_CALLS:,} more calls")


def _abridged(text: str) -> str:
    text = text.strip()
    if len(text) <= _TEXT_LENGTH and text.count("\n") < _TEXT_LINES:
        return text
    start = "\n".join(text[: _TEXT_LENGTH // 2].split("\n")[: _TEXT_LINES // 2])
    end = "\n".join(text[-_TEXT_LENGTH // 4 :].split("\n")[-_TEXT_LINES // 4 :])
    return f"{start} [... {len(text) - len(start) - len(end):,} more characters ...] {end}"


def for_templates(messages: list[dict[str, Any] | None], keeps_arguments: bool) -> list[dict[str, Any] | None]:
    """A chat without Arrow's null keys, which a template would take for calls or names that are there.

    A template also prints a call's arguments as JSON or loops over them, so JSON text becomes an object, unless
    `keeps_arguments`.
    """
    messages = without_padding(messages)
    for message in filter(None, messages):
        if "role" in message:
            message.setdefault("content", "")
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) and not keeps_arguments else ():
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
                parsed = json_or_text(text or "{}")
                function["arguments"] = parsed if isinstance(parsed, dict) else text
    return messages
