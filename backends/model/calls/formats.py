"""The formats in which models write tool calls. Each parses a reply, and most can give a grammar that forces a call."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rowmill.backends.model.calls.values import DECODER, after_space, json_at, literal_at, pairs_at, text_schema, typed
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.results import ToolCall

# By a tool's name, the schema of its arguments.
Schemas = dict[str, dict[str, Any]]
# The keys under which datasets and models put a call's name and its arguments.
NAME_KEYS = ("name", "tool_name", "tool")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input")
_NEVER = re.compile("(?!)")


class Reply(NamedTuple):
    """A reply parsed into text and tool calls."""

    # Everything outside the parsed calls, including calls that could not be parsed.
    text: str
    calls: list[ToolCall]
    unreadable: int = 0


class Grammar:
    """Collects the rules of a Lark grammar, in the dialect of llguidance."""

    def __init__(self, tokenizer: Tokenizer, json_rule: Callable[[dict[str, Any]], str]) -> None:
        self._added, self._json_rule = tokenizer.added_ids, json_rule
        self.rules: list[str] = []

    def text(self, *pieces: str) -> str:
        """Grammar for literal text. A piece that is an added token must be generated as that token."""
        return " ".join(f"<[{self._added[piece]}]>" if piece in self._added else json.dumps(piece) for piece in pieces)

    def rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"rule_{len(self.rules)}{options}: {body}")
        return f"rule_{len(self.rules) - 1}"

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(self._json_rule(schema))

    def bare_value(self, name: str, parameters: dict[str, Any], ending: str) -> str:
        """Grammar for an argument's value and then `ending`. A string is unquoted, and anything else is JSON."""
        if (schema := text_schema(name, parameters)) is None:
            listed = parameters["properties"][name]
            shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
            return f"{self.json((listed if isinstance(listed, dict) else {}) | shared)} {self.text(ending)}"
        is_token = ending in self._added
        listed_values = [value for value in schema.get("enum", ()) if value is not None]
        if values := [schema["const"]] if "const" in schema else listed_values:
            choices = (self.text(value, ending) if is_token else self.text(f"{value}{ending}") for value in values)
            return f"({' | '.join(choices)})"
        free = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        return f"{free} {self.text(ending)}" if is_token else self.rule(free, f"[suffix={json.dumps(ending)}]")


def tool_call(name: Any, arguments: Any) -> ToolCall:
    """A validated call. Raises ValueError unless `name` is text and `arguments` is an object or its JSON text."""
    arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("it is not a tool call")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # JSON can spell half of a surrogate pair.
    return call


def _from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("it is not a tool call")
    call = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = next((call[key] for key in ARGUMENT_KEYS if key in call), None)
    if arguments is None and call.keys() - {*NAME_KEYS, *ARGUMENT_KEYS, "id", "type"}:
        raise ValueError("its arguments are under an unknown key")
    return tool_call(next(filter(None, map(call.get, NAME_KEYS)), None), arguments or {})


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (match := pattern.match(text, at)):
        raise ValueError("the call is not in its format")
    return match


class CallFormat:
    """The base format: a JSON object with a name and arguments, or a list of them, between two markers."""

    # What may stand around calls, and is no part of the reply's text.
    _WRAPPER = _NEVER

    def __init__(self, opening: str, closing: str = "") -> None:
        self.opening, self.closing = opening, closing
        self._start = re.compile(re.escape(opening))

    def read(self, text: str, schemas: Schemas) -> Reply:
        """Split a reply into its calls and its other text. `schemas` gives the types of unquoted values."""
        kept, calls, unreadable, at = [], [], 0, 0
        while start := self._start.search(text, at):
            try:
                parsed, end = self._read_at(text, start.end(), schemas)
            except (ValueError, RecursionError):
                kept.append(text[at : (at := start.end())])
                unreadable += 1
                continue
            kept.append(text[at : start.start()])
            calls += parsed
            following = after_space(text, end)
            at = following + len(self.closing) if text.startswith(self.closing, following) else end
        rest = "".join(kept) + text[at:]
        return Reply(self._WRAPPER.sub("", rest) if calls else rest, calls, unreadable)

    def starts(self, text: str) -> list[int]:
        """The positions in `text` at which a call, or a wrapper around calls, may begin."""
        return sorted(match.start() for pattern in (self._start, self._WRAPPER) for match in pattern.finditer(text))

    def grammar(self, grammar: Grammar, schemas: Schemas, several: bool) -> str | None:
        """The body of a grammar's start rule that forces one call, or `several`. None if that is not supported."""
        return None

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        """The calls after an opening marker, and where they end. Raises ValueError if they cannot be read."""
        value, end = literal_at(text, at)
        return list(map(_from_object, value if isinstance(value, list) and value else [value])), end


class _Enforceable(CallFormat):
    """A format with a grammar. By default each call has its own lines between the markers, as in Qwen and Granite 4."""

    _ARGUMENTS_KEY = "arguments"

    def grammar(self, grammar: Grammar, schemas: Schemas, several: bool) -> str:
        call_rule = grammar.rule(" | ".join(self._call_rule(grammar, name, schema) for name, schema in schemas.items()))
        return self._reply_rule(grammar, call_rule, several)

    def _call_rule(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self._ARGUMENTS_KEY}": '
        return f"{grammar.text(start)} {grammar.json(schema)} {grammar.text('}')}"

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        call = " ".join([grammar.text(self.opening, "\n"), call_rule, grammar.text("\n", self.closing)])
        return f'{call} ("\\n" {call})*' if several else call


class _Listed(_Enforceable):
    """One marker before a list of objects: Granite 3, and Mistral's older tokenizers."""

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        others = f'(", " {call_rule})*' if several else ""
        return f'{grammar.text(self.opening)} " "? "[" {call_rule} {others} "]"'


class _Mistral(_Enforceable):
    """[TOOL_CALLS]name[ARGS]{...}, as Mistral's newer tokenizers write it."""

    _HEADER = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (header := self._HEADER.match(text, at)):
            return super()._read_at(text, at, schemas)
        arguments, end = json_at(text, header.end())
        return [tool_call(header[1], arguments)], end

    def _call_rule(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        return f"{grammar.text(self.opening, name, '[ARGS]')} {grammar.json(schema)}"

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        return call_rule + "+" * several


class _Llama3(_Enforceable):
    """The whole reply is the call's object. Llama 3's templates take one call in a turn."""

    _ARGUMENTS_KEY = "parameters"
    _START = re.compile(r"""\s*(<\|python_tag\|>|(?=\{\s*"(name|type|function)"))""")

    def read(self, text: str, schemas: Schemas) -> Reply:
        calls: list[ToolCall] = []
        while start := self._START.match(text.lstrip(";") if calls else text):
            # An answer in JSON may well have a name.
            if not (start[1] or '"parameters"' in text or any(json.dumps(name) in text for name in schemas)):
                break
            try:
                parsed, end = self._read_at(start.string, start.end(), schemas)
            except (ValueError, RecursionError):
                return Reply(text, calls, 1)
            calls, text = calls + parsed, start.string[end:].lstrip()
        return Reply(text, calls)

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        return call_rule


class _Tagged(CallFormat):
    """A tag for the function, and one for each argument, whose value is bare text.

    Nothing in a value is escaped, so a closing tag ends it only where another argument or the call's end follows.
    """

    _FUNCTION: re.Pattern[str]
    _PARAMETER: re.Pattern[str]
    _END: re.Pattern[str]

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (function := self._FUNCTION.match(text, at)):
            return super()._read_at(text, at, schemas)
        at, arguments = function.end(), {}
        while parameter := self._PARAMETER.match(text, at):
            at, arguments[parameter["name"]] = parameter.end(), self._value(parameter, schemas.get(function[1], {}))
        return [tool_call(function[1], arguments)], _match(self._END, text, at).end()

    def _value(self, parameter: re.Match[str], schema: dict[str, Any]) -> Any:
        return typed(parameter["value"], parameter["name"], schema)


def _arguments_in_order(schema: dict[str, Any], rule_of: Callable[[str], str]) -> Iterator[str]:
    for name in schema.get("properties") or {}:
        yield f"({rule_of(name)})" + "?" * (name not in schema.get("required", ()))


class _Parameters(_Tagged, _Enforceable):
    """`<function=...>` and `<parameter=...>` tags: Qwen3.5, Qwen3-Coder and Nemotron 3."""

    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(
        r"\s*<parameter=(?P<name>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.DOTALL
    )
    _END = re.compile(r"\s*</function>")

    def _call_rule(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        def argument(key: str) -> str:
            return " ".join([grammar.text(f"<parameter={key}>\n"), grammar.bare_value(key, schema, "\n</parameter>\n")])

        return " ".join([grammar.text(f"<function={name}>\n"), *_arguments_in_order(schema, argument), '"</function>"'])


class _Keyed(_Tagged, _Enforceable):
    """`<arg_key>` and `<arg_value>` tags, with or without line breaks: GLM and Laguna."""

    _FUNCTION = re.compile(r"\s*([^\s<{\[]+)")
    _PARAMETER = re.compile(
        r"\s*<arg_key>(?P<name>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(<arg_key>|</tool_call>))",
        re.DOTALL,
    )
    _END = re.compile(r"(?=\s*</tool_call>)")

    def _call_rule(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        def argument(key: str) -> str:
            named, value = grammar.text("<arg_key>", key, "</arg_key>"), grammar.bare_value(key, schema, "</arg_value>")
            return f'{named} "\\n"? {grammar.text("<arg_value>")} {value} "\\n"?'

        return " ".join([grammar.text(name), '"\\n"?', *_arguments_in_order(schema, argument)])

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        call = " ".join([grammar.text(self.opening), call_rule, grammar.text(self.closing)])
        return f'{call} ("\\n"? {call})*' if several else call


class _Invoked(_Tagged):
    """`<invoke name="...">`, under any namespace: DeepSeek 3.2 and 4, MiniMax and Muse."""

    _FUNCTION = re.compile(r'([^"\n]+)">')
    _PARAMETER = re.compile(
        r'\s*<[^<>"\n]*parameter name="(?P<name>[^"\n]+)"(?: string="(?P<is_text>\w+)")?>(?P<value>.*?)'
        r"</[^<>\n]*parameter>(?=\s*<[^<>\n]*(parameter name=|invoke>))",
        re.DOTALL,
    )
    _END = re.compile(r"\s*</[^<>\n]*invoke>")
    _WRAPPER = re.compile(r"</?[^<>\n]*(calls|:tool_call)>|(<\|start\|>assistant)? to=[^\s<]+<\|message\|>")

    def __init__(self) -> None:
        super().__init__("<invoke")
        self._start = re.compile(r'<[^<>"\n]*invoke name="')

    def _value(self, parameter: re.Match[str], schema: dict[str, Any]) -> Any:
        if parameter["is_text"] == "true":
            return parameter["value"]
        return super()._value(parameter, {} if parameter["is_text"] else schema)


class _Separated(CallFormat):
    """A name, a separator and JSON, between special tokens: DeepSeek 3 and Kimi."""

    # DeepSeek's tokens have full-width bars and U+2581 for a space.
    _HEADER = re.compile(
        r"\s*(?:function<[^<>]+sep[^<>]+>([^\s<]+)\s*```json|functions\.([^\s<]+):\d+\s*<[^<>]+>|([^\s<]+)\s*<[^<>]+>)"
    )
    _END = re.compile(r"\s*(```)?\s*<[|\uff5c]tool[_\u2581]call[_\u2581]end[|\uff5c]>")
    _WRAPPER = re.compile(r"<[|\uff5c]tool[_\u2581]calls[_\u2581](section_)?(begin|end)[|\uff5c]>")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        header = _match(self._HEADER, text, at)
        arguments, end = json_at(text, header.end())
        return [tool_call(header[header.lastindex or 0], arguments)], _match(self._END, text, end).end()


class _Gemma4(CallFormat):
    _HEADER = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
    _WRAPPER = re.compile(r"<\|tool_response>")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        header = _match(self._HEADER, text, at)
        arguments, end = pairs_at(text, header.end(), ":")
        return [tool_call(header[1], arguments)], end


class Pythonic(CallFormat):
    """Calls as Python writes them, in a list or on lines: LFM2 and OLMo 3."""

    _HEADER = re.compile(r"[\s,\[]*([\w.\-]+)(?=\()")
    _END = re.compile(r"\s*\]?")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        calls, header = [], _match(self._HEADER, text, at)
        while True:
            arguments, at = pairs_at(text, header.end(), "=")
            calls.append(tool_call(header[1], arguments))
            if not (following := self._HEADER.match(text, at)):
                return calls, _match(self._END, text, at).end()
            header = following


class _Inkling(CallFormat):
    """Inkling's format: a message that starts with the function's name."""

    def __init__(self) -> None:
        super().__init__("<|content_invoke_tool_json|>")
        self._start = re.compile(r"((?<![^>])[\w.\-]+)?" + re.escape(self.opening))


class _Harmony(_Enforceable):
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
            # The model may think again before it calls.
            kept += [] if header.endswith("analysis") and not recipient else [content]
        return Reply("\n\n".join(kept), calls, unreadable)

    def _call_rule(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        header = "<|channel|>", f"commentary to=functions.{name} ", "<|constrain|>", "json", "<|message|>"
        return f"{grammar.text(*header)} {grammar.json(schema)}"

    def _reply_rule(self, grammar: Grammar, call_rule: str, several: bool) -> str:
        return call_rule


HERMES = _Enforceable("<tool_call>", "</tool_call>")
# Formats that fall back on plain JSON come after those that parse nothing else.
FORMATS: tuple[CallFormat, ...] = (
    HERMES,
    _Listed("<|tool_call|>"),
    _Listed("[TOOL_CALLS]"),
    _Llama3("<|python_tag|>"),
    _Mistral("[TOOL_CALLS]"),
    _Parameters("<tool_call>", "</tool_call>"),
    _Parameters("<seed:tool_call>", "</seed:tool_call>"),
    _Keyed("<tool_call>", "</tool_call>"),
    _Invoked(),
    _Separated("<\uff5ctool\u2581call\u2581begin\uff5c>"),
    _Separated("<|tool_call_begin|>"),
    _Gemma4("<|tool_call>", "<tool_call|>"),
    Pythonic("<|tool_call_start|>", "<|tool_call_end|>"),
    Pythonic("<function_calls>", "</function_calls>"),
    _Inkling(),
    _Harmony("<|channel|>commentary"),
)
