"""Renders a model's chat template to the text that transformers gives, under the limits of a job's own templates.

transformers has no way to render in another Jinja environment, so this module follows its conventions for templates.
"""

import json
from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from rowmill.backends.templating.sandbox import BoundedTemplate, Sandbox
from rowmill.backends.types.prompts import Messages
from rowmill.schemas.errors import RowError

# The names under which a message may hold its reasoning, in order of precedence.
_SCALARS = frozenset([type(None), str, int, float, bool])
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Appended to a message that the model is to continue. The rendered text is cut where this appears.
_CUT_MARK = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    """A compiled chat template."""

    def __init__(self, source: str) -> None:
        self._template = BoundedTemplate("the model's chat template", source, _sandbox())

    def render(self, chat: Messages, variables: dict[str, Any], continue_final_message: bool | str = False) -> str:
        """The chat's text. Raises TemplateError if the template refuses the chat or exceeds its limits.

        With `continue_final_message`, the text ends where the last message's content does, or the field so named.
        """
        if not chat:
            raise TemplateError("the chat has no messages")
        messages = list(map(_plain_message, chat))
        variables = {"tools": None, "documents": None} | _plain(variables) | {"messages": messages}
        if not continue_final_message:
            return self._render(variables)
        if variables.get("add_generation_prompt"):
            raise TemplateError("continue_final_message and add_generation_prompt exclude each other")
        field = continue_final_message if isinstance(continue_final_message, str) else "content"
        prefill = _mark_end(messages[-1], field)
        text = self._render(variables)
        before, mark, after = text.rpartition(_CUT_MARK.strip())
        if not mark or prefill.strip() not in text:
            raise TemplateError("it leaves out or changes the last message, which the model was to continue")
        # A template that trims the mark's space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables, variables)
        except RowError as error:
            raise TemplateError(error.args[1].removesuffix(".")) from None


def _plain(value: Any) -> Any:
    """A copy in JSON's types. A template is a stranger's code, so any other object is replaced by its type's name."""
    if type(value) in _SCALARS:
        return value
    if type(value) is dict and _SCALARS.issuperset(map(type, chain(value, value.values()))):
        return value.copy()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    return json.loads(json.dumps(value)) if isinstance(value, str | int | float) else f"<{type(value).__name__}>"


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """A copy without null fields, and with its reasoning under the names that templates read."""
    plain = {key: _plain(value) for key, value in message.items() if value is not None}
    for field in _REASONING_FIELDS:
        if field in plain:
            return {"thinking": plain[field]} | plain | {"reasoning_content": plain[field]}
    return plain


def _mark_end(message: dict[str, Any], field: str) -> str:
    """Append the cut mark to the last text in `message[field]`, and return that text as it was."""
    value = message.get(field)
    if isinstance(value, str):
        for name in _REASONING_FIELDS if field in _REASONING_FIELDS else (field,):
            if message.get(name) == value:
                message[name] += _CUT_MARK
        return value
    for part in reversed(value or ()):
        if "text" in part:
            text, part["text"] = part["text"], part["text"] + _CUT_MARK
            return text
    raise TemplateError(f"the last message has no text in {field!r} for the model to continue")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictMaker:
    """Stands for `dict`, whose own methods would let a template change its inputs."""

    def __call__(self, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's `tojson`, this escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _sandbox() -> Sandbox:
    return Sandbox(
        {"tojson": _to_json},
        {"raise_exception": _raise_exception, "dict": _DictMaker()},
        extensions=[_GenerationTag, loopcontrols],
        trim_blocks=True,
        lstrip_blocks=True,
    )
