"""Detects a model's tool call format: the one that parses a sample call that the model's chat template rendered."""

import json
from collections.abc import Iterator
from itertools import pairwise

from rowmill.backends.model.calls.formats import FORMATS, HERMES, CallFormat, Pythonic, Reply, Schemas, tool_call
from rowmill.backends.model.chat import ChatEncoder
from rowmill.backends.model.markup import TAG
from rowmill.backends.model.text import Tokenizer

_NAME = "look_up"
_ARGUMENTS = {"code": "7391", "count": 3, "filter": {"tags": ["a b", 2.5, True]}}
_TYPES = {"code": "string", "count": "integer", "filter": "object"}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in _TYPES.items()},
    "required": list(_TYPES),
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Looks up.", "parameters": _SCHEMA}}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


class _ResponseTemplate(CallFormat):
    """The format that the tokenizer's response template describes, parsed by transformers."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        """`prompt` is any prompt that ends where a reply begins, outside a thought."""
        opening = tokenizer.response_fields["tool_calls"].get("open")
        super().__init__(opening if isinstance(opening, str) else "\0")
        self._inner, self._prompt = tokenizer.inner, prompt

    def read(self, text: str, schemas: Schemas) -> Reply:
        tools = [
            {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in schemas.items()
        ]
        try:
            parsed = self._inner.parse_response(text, prefix=self._prompt, tools=tools)
            functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
            calls = [tool_call(call["name"], call.get("arguments", {})) for call in functions]
        except Exception:  # transformers' parsers raise whatever their libraries do.
            return Reply(text, [], 1)
        return Reply(parsed.get("content") or "" if calls else text, calls)


def call_format(tokenizer: Tokenizer, encoder: ChatEncoder) -> CallFormat | None:
    """The model's format, or None if its template shows none that rowmill can parse."""
    described = [_ResponseTemplate(tokenizer, "")] if "tool_calls" in tokenizer.response_fields else []
    turn = encoder.sample_reply({"content": "", "tool_calls": [_CALL]}, tools=_TOOLS)
    if _NAME not in turn:
        # The template renders no calls, but its instructions may show the model an example.
        before, _, example = encoder.sample_prompt(tools=_TOOLS).rpartition(HERMES.opening)
        is_shown = before and example.lstrip().startswith('{"name"') and '"arguments"' in example
        return HERMES if is_shown else next(iter(described), None)
    return next(
        (candidate for candidate in (*FORMATS, *described, *_formats_from_tags(turn)) if _reads_back(candidate, turn)),
        None,
    )


def _reads_back(candidate: CallFormat, turn: str) -> bool:
    reply = candidate.read(turn, {_NAME: _SCHEMA})
    calls = [(name, json.loads(arguments)) for name, arguments in reply.calls]
    return not reply.unreadable and calls == [(_NAME, _ARGUMENTS)]


def _formats_from_tags(turn: str) -> Iterator[CallFormat]:
    """Candidate formats: JSON objects or Python calls, between each pair of neighbouring tags in the turn."""
    for opening, closing in pairwise([*TAG.findall(turn), ""]):
        yield from (CallFormat(opening, closing), Pythonic(opening, closing))
