"""Adapts a chat to what its template accepts.

Templates ignore what they do not know, so this is found out by rendering probes.
"""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rowmill.backends.types.prompts import Chat, Messages, image_parts, text_of, with_text
from rowmill.schemas.errors import JobError, RowError

_MAX_SHAPES = 4096
_HELLO = {"role": "user", "content": "Hello"}
# A location in a chat: a message's position or "tools", and the field.
_Location = tuple[int | str, str]


def _mark(number: int) -> str:
    """A unique text for a probe. Digits survive whatever a template does to a text."""
    return f"7391{number:05}"


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


class ChatStyle:
    """The forms of content, roles and tool calls that one chat template accepts."""

    def __init__(self, source: str, render: Callable[[Chat], str]) -> None:
        self._source, self._render = source, render
        self._dropped: dict[Any, list[_Location]] = {}

    def convert(self, chat: Chat) -> Chat:
        """The chat with its content parts and tool calls in the form that the template takes."""
        return Chat.of(list(map(self._message, chat)), chat.options)

    def fit(self, chat: Chat) -> Chat:
        """Convert the chat as vLLM would, and give the user any message whose role the template drops.

        Raises RowError if the template would still leave out text, tools or tool calls.
        """
        fitted = self.convert(chat)
        if not (dropped := self._dropped_from(fitted)):
            return fitted
        lost = [index for index, field in dropped if isinstance(index, int) and field == "content"]
        if lost := [index for index in lost if fitted[index]["role"] not in ("user", "assistant")]:
            converted = Chat.of(list(map(self._message, _as_users(fitted, lost))), chat.options)
            if self._try(converted) and len(still_dropped := self._dropped_from(converted)) < len(dropped):
                converted.notes = (("converted_role", fitted[lost[0]]["role"]),)
                fitted, dropped = converted, still_dropped
        for index, field in dropped:
            if not isinstance(index, int):
                raise RowError(
                    "bad_tools",
                    "the model's chat template leaves out the tools. Set model.tokenizer to one that takes them, "
                    "or offer none: remove prompt.tools, or set prompt.tools_column: false.",
                )
            if field == "content" and "tool_calls" in fitted[index] and (index, "tool_calls") not in dropped:
                # Such a model was trained on calls without the words around them.
                fitted.notes += (("unused_text", ""),)
                continue
            what = f"its {fitted[index]['role']} message" if field == "content" else "its tool calls"
            raise RowError(
                "bad_messages", f"the model's chat template leaves out {what}. Set model.tokenizer to another template."
            )
        return fitted

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        if isinstance(content, str) and not self._takes_text and self._takes_parts:
            message = message | {"content": _parts(content)}
        elif not isinstance(content, str) and not self._takes_parts and not image_parts([message]):
            message = message | {"content": text_of(content)}
        if message["role"] == "developer" and "developer" not in self._source:
            message = message | {"role": "system"}
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._call, message["tool_calls"]))}
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not self._takes_objects:
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str):
            try:
                arguments = json.loads(arguments.strip() or "{}")
            except (ValueError, RecursionError):
                raise RowError("bad_messages", "a tool call's arguments are not JSON. Correct them.") from None
        function = call["function"] | {"arguments": arguments}
        return call | {"function": function} | ({} if "function" in self._source else function)

    @cached_property
    def _takes_text(self) -> bool:
        return _mark(0) in self._try(Chat([{"role": "user", "content": _mark(0)}]))

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._try(Chat([{"role": "user", "content": _parts(_mark(0), _mark(1))}]))
        printed_whole = "'text'" in text or '"text"' in text
        return _mark(0) in text and (_mark(1) in text or not self._takes_text) and not printed_whole

    @cached_property
    def _takes_objects(self) -> bool:
        """Whether tool arguments go in as objects. Some templates take only JSON text, or would print Python's repr."""

        def rendered(arguments: Any) -> str:
            function = {"name": "f", "arguments": arguments}
            call = {"id": "call00001", "type": "function", "function": function} | function
            answer = {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "done"}
            chat = [_HELLO, {"role": "assistant", "content": ""}, answer]
            chat = list(map(self._message, chat))
            return self._try(Chat([chat[0], chat[1] | {"tool_calls": [call]}, chat[2]]))

        from_object = rendered({"key": _mark(0)})
        is_fit = _mark(0) in from_object and "{'key'" not in from_object
        return is_fit or _mark(0) not in rendered(json.dumps({"key": _mark(0)}))

    def _dropped_from(self, chat: Chat) -> list[_Location]:
        """The locations whose text the template leaves out. Probed once for each sequence of roles."""
        roles = [(message["role"], not message["content"], "tool_calls" in message) for message in chat]
        if (shape := (*roles, "tools" in chat.options)) not in self._dropped:
            if len(self._dropped) >= _MAX_SHAPES:
                self._dropped.clear()
            probe, marks = _marked(chat)
            if not (text := self._try(probe)):
                return []  # The template refuses the chat, and encoding it will report why.
            self._dropped[shape] = [location for location, mark in marks.items() if mark not in text]
        return self._dropped[shape]

    def _try(self, chat: Chat) -> str:
        try:
            return self._render(chat)
        except JobError:
            raise
        except Exception:
            return ""


def _marked(chat: Chat) -> tuple[Chat, dict[_Location, str]]:
    """A chat of the same shape with a unique mark in each location, and those marks."""
    marks: dict[_Location, str] = {}

    def mark(index: int | str, field: str) -> str:
        return marks.setdefault((index, field), _mark(len(marks)))

    def named(item: dict[str, Any], name: str) -> dict[str, Any]:
        inner = {"function": item["function"] | {"name": name}} if "function" in item else {}
        return item | inner | ({"name": name} if "name" in item else {})

    messages = [dict(message) for message in chat]
    for index, message in enumerate(messages):
        if content := message["content"]:
            message["content"] = mark(index, "content") if isinstance(content, str) else _parts(mark(index, "content"))
        if "tool_calls" in message:
            message["tool_calls"] = [named(call, mark(index, "tool_calls")) for call in message["tool_calls"]]
    tools = [named(tool, mark("tools", "name")) for tool in chat.options.get("tools", ())]
    return Chat.of(messages, chat.options | ({"tools": tools} if tools else {})), marks


def _as_users(chat: Messages, positions: list[int]) -> Messages:
    """Give the messages at `positions` to the user, and join neighbours, since templates want turns to alternate."""
    messages: Messages = []
    for index, message in enumerate(chat):
        message = {"role": "user", "content": message["content"]} if index in positions else message
        if (
            (index in positions or index - 1 in positions)
            and messages
            and messages[-1]["role"] == message["role"] == "user"
        ):
            both = messages.pop(), message
            text = "\n\n".join(text_of(turn["content"]) for turn in both)
            message = with_text(message | {"content": image_parts(list(both))}, text)
        messages.append(message)
    return messages
