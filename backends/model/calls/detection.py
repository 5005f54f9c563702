"""Which format a model writes calls in: the one that reads back a sample call that its own chat template rendered."""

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
    """What the tokenizer's own response template describes, read by transformers."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        """`prompt` is any that ends where a reply begins, outside a thought."""
        opening = tokenizer.response_fields["tool_calls"].get("open")
        super().__init__(opening if isinstance(opening, str) else "\0")
        self._inner, self._prompt = tokenizer.inner, prompt

    def read(self, text: str, schemas: Schemas) -> Reply:
        tools = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in schemas.items()]
        try:
            found = self._inner.parse_response(text, prefix=self._prompt, tools=tools)
            functions = [each.get("function", each) for each in found.get("tool_calls") or ()]
            calls = [tool_call(each["name"], each.get("arguments", {})) for each in functions]
        except Exception:  # Its parsers raise whatever their libraries do.
            return Reply(text, [], 1)
        return Reply(found.get("content") or "" if calls else text, calls)


def call_format(tokenizer: Tokenizer, encoder: ChatEncoder) -> CallFormat | None:
    described = [_ResponseTemplate(tokenizer, "")] if "tool_calls" in tokenizer.response_fields else []
    turn = encoder.sample_reply({"content": "", "tool_calls": [_CALL]}, tools=_TOOLS)
    if _NAME not in turn:
        # It renders no calls. Some such templates show the model one in their instructions.
        before, _, example = encoder.sample_prompt(tools=_TOOLS).rpartition(HERMES.opening)
        is_shown = before and example.lstrip().startswith('{"name"') and '"arguments"' in example
        return HERMES if is_shown else next(iter(described), None)
    return next((each for each in (*FORMATS, *described, *_by_its_tags(turn)) if _reads_back(each, turn)), None)


def _reads_back(candidate: CallFormat, turn: str) -> bool:
    reply = candidate.read(turn, {_NAME: _SCHEMA})
    return not reply.unreadable and [(name, json.loads(own)) for name, own in reply.calls] == [(_NAME, _ARGUMENTS)]


def _by_its_tags(turn: str) -> Iterator[CallFormat]:
    """Objects or Python calls, between whichever tags the turn has."""
    for opening, closing in pairwise([*TAG.findall(turn), ""]):
        yield from (CallFormat(opening, closing), Pythonic(opening, closing))
