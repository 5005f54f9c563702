"""How models write tool calls: each format reads them from a reply, and gives the grammar that enforces one."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import speaks_harmony
from rowmill.backends.types.results import ToolCall

# By a tool's name, the schema of its arguments.
Schemas = dict[str, dict[str, Any]]
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class Reply(NamedTuple):
    # All that is not a call, with the calls that could not be read.
    text: str
    calls: list[ToolCall]
    unreadable: int = 0


class Grammar:
    """The rules of a Lark grammar, as llguidance reads it."""

    def __init__(self, tokenizer: Tokenizer, json_rule: Callable[[dict[str, Any]], str]) -> None:
        self._added, self._json_rule = tokenizer.added_ids, json_rule
        self.rules: list[str] = []

    def text(self, *pieces: str) -> str:
        """A piece that is an added token must be written as that token."""
        return " ".join(f"<[{self._added[each]}]>" if each in self._added else json.dumps(each) for each in pieces)

    def rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"rule_{len(self.rules)}{options}: {body}")
        return f"rule_{len(self.rules) - 1}"

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(self._json_rule(schema))


def tool_call(name: Any, arguments: Any) -> ToolCall:
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("it is no call")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # JSON can spell half of a surrogate pair.
    return call


def _json_at(text: str, at: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, len(text) - len(text[at:].lstrip()))


def _from_object(found: Any) -> ToolCall:
    if not isinstance(found, dict):
        raise ValueError("it is no call")
    return tool_call(found.get("name"), found.get("arguments", found.get("parameters", {})))


class CallFormat:
    """As it stands: `<tool_call>` around an object with the name and the arguments, as Qwen and Granite 4 write it."""

    opening, closing, arguments_key = "<tool_call>", "</tool_call>", "arguments"

    def read(self, text: str, schemas: Schemas) -> Reply:
        kept, calls, unreadable, at = [], [], 0, 0
        while (start := text.find(self.opening, at)) >= 0:
            try:
                found, end = self._read_at(text, start + len(self.opening), schemas)
            except (ValueError, RecursionError):
                kept.append(text[at : (at := start + len(self.opening))])
                unreadable += 1
                continue
            kept.append(text[at:start])
            calls += found
            rest = text[end:].lstrip()
            at = len(text) - len(rest.removeprefix(self.closing)) if rest.startswith(self.closing) else end
        return Reply("".join(kept) + text[at:], calls, unreadable)

    def grammar(self, grammar: Grammar, schemas: Schemas, several: bool) -> str:
        """The body of its first rule."""
        one = grammar.rule(" | ".join(self._one(grammar, name, schema) for name, schema in schemas.items()))
        return self._all(grammar, one, several)

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        found, end = _json_at(text, at)
        return list(map(_from_object, found if isinstance(found, list) and found else [found])), end

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f"{grammar.text(start)} {grammar.json(schema)} {grammar.text('}')}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        call = " ".join([grammar.text(self.opening, "\n"), one, grammar.text("\n", self.closing)])
        return f'{call} ("\\n" {call})*' if several else call


class _Listed(CallFormat):
    """One marker before a list of such objects: Granite 3, and Mistral's older tokenizers."""

    closing = ""

    def __init__(self, opening: str) -> None:
        self.opening = opening

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        others = f'(", " {one})*' if several else ""
        return f'{grammar.text(self.opening)} " "? "[" {one} {others} "]"'


class _Mistral(CallFormat):
    opening, closing = "[TOOL_CALLS]", ""
    _HEAD = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (head := self._HEAD.match(text, at)):
            return super()._read_at(text, at, schemas)
        arguments, end = _json_at(text, head.end())
        return [tool_call(head[1], arguments)], end

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        return f"{grammar.text(self.opening, name, '[ARGS]')} {grammar.json(schema)}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one + "+" * several


class _Llama3(CallFormat):
    """The whole reply is the object. Its templates take one call in a turn."""

    arguments_key = "parameters"
    _START = re.compile(r"""\s*(<\|python_tag\|>|(?=\{\s*"(name|type|function)"))""")

    def read(self, text: str, schemas: Schemas) -> Reply:
        calls: list[ToolCall] = []
        while start := self._START.match(text.lstrip(";") if calls else text):
            try:
                found, end = self._read_at(start.string, start.end(), schemas)
            except (ValueError, RecursionError):
                return Reply(text, calls, 1)
            calls, text = calls + found, start.string[end:].lstrip()
        return Reply(text, calls)

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        found, end = _json_at(text, at)
        # An answer in JSON may well have a name.
        if not (isinstance(found, dict) and found.keys() & {"parameters", "arguments"}):
            raise ValueError("it is no call")
        return [_from_object(found)], end

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one


class _Parameters(CallFormat):
    """A tag for the function, and one for each argument, whose type only the schema tells: Qwen3.5 and Qwen3-Coder."""

    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    _END = re.compile(r"\s*</function>")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (function := self._FUNCTION.match(text, at)):
            return super()._read_at(text, at, schemas)
        at, arguments, listed = function.end(), {}, schemas.get(function[1], {}).get("properties") or {}
        while parameter := self._PARAMETER.match(text, at):
            at, arguments[parameter[1]] = parameter.end(), _typed(parameter[2], listed.get(parameter[1]))
        if not (end := self._END.match(text, at)):
            raise ValueError("the function does not end")
        return [tool_call(function[1], arguments)], end.end()

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        return " ".join([grammar.text(f"<function={name}>\n"), *self._each(grammar, schema), '"</function>"'])

    def _each(self, grammar: Grammar, schema: dict[str, Any]) -> Iterator[str]:
        ending, shared = "\n</parameter>\n", {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for name, own in (schema.get("properties") or {}).items():
            own = own if isinstance(own, dict) else {}
            if not _is_text(own):
                value = f"{grammar.json(own | shared)} {grammar.text(ending)}"
            elif "enum" in own:
                value = f"({' | '.join(grammar.text(f'{each}{ending}') for each in own['enum'])})"
            else:
                lengths = f"{own.get('minLength', 0)},{own.get('maxLength', '')}"
                value = grammar.rule(f"/(?s:.{{{lengths}}})/", f"[suffix={json.dumps(ending)}]")
            opening = grammar.text(f"<parameter={name}>\n")
            yield f"({opening} {value})" + "?" * (name not in schema.get("required", ()))


def _is_text(schema: Any) -> bool:
    own = schema if isinstance(schema, dict) else {}
    return own.get("type") == "string" or ("enum" in own and all(isinstance(each, str) for each in own["enum"]))


def _typed(text: str, schema: Any) -> Any:
    if not _is_text(schema):
        with suppress(ValueError):
            return _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else _DECODER.decode(text)
    return text


class _Harmony(CallFormat):
    """gpt-oss addresses a message to the function, and then stops."""

    _MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|\Z)", re.DOTALL)
    _RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")

    def read(self, text: str, schemas: Schemas) -> Reply:
        kept, calls, unreadable = [], [], 0
        for header, content in self._MESSAGE.findall(text):
            if recipient := self._RECIPIENT.search(header):
                with suppress(ValueError, RecursionError):
                    calls.append(tool_call(recipient[1], content))
                    continue
                unreadable += 1
            kept.append(content)
        return Reply("\n\n".join(kept), calls, unreadable)

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        header = "<|channel|>", f"commentary to=functions.{name} ", "<|constrain|>", "json", "<|message|>"
        return f"{grammar.text(*header)} {grammar.json(schema)}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one


# By what a chat template spells. The first that fits counts.
_BY_TEMPLATE: dict[str, CallFormat] = {
    "<parameter=": _Parameters(),
    "<tool_call>": CallFormat(),
    "<|tool_call|>": _Listed("<|tool_call|>"),
    "[ARGS]": _Mistral(),
    "[TOOL_CALLS]": _Listed("[TOOL_CALLS]"),
    '"parameters": ': _Llama3(),
}


def call_format(tokenizer: Tokenizer) -> CallFormat | None:
    if speaks_harmony(tokenizer):
        return _Harmony()
    return next((form for sign, form in _BY_TEMPLATE.items() if sign in tokenizer.template_source), None)
