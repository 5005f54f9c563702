"""How models write tool calls. Each format reads them from a reply, and most give the grammar that enforces one."""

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
# What datasets and models call a call's name and its arguments.
NAME_KEYS = ("name", "tool_name", "tool")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input")
_NEVER = re.compile("(?!)")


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

    def bare_value(self, name: str, parameters: dict[str, Any], ending: str) -> str:
        """An argument's value, as bare text if it is text and else as JSON, and then `ending`."""
        if (own := text_schema(name, parameters)) is None:
            listed = parameters["properties"][name]
            shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
            return f"{self.json((listed if isinstance(listed, dict) else {}) | shared)} {self.text(ending)}"
        is_token = ending in self._added
        if values := [own["const"]] if "const" in own else [each for each in own.get("enum", ()) if each is not None]:
            whole = (self.text(each, ending) if is_token else self.text(f"{each}{ending}") for each in values)
            return f"({' | '.join(whole)})"
        free = f"/(?s:.{{{own.get('minLength', 0)},{own.get('maxLength', '')}}})/"
        return f"{free} {self.text(ending)}" if is_token else self.rule(free, f"[suffix={json.dumps(ending)}]")


def tool_call(name: Any, arguments: Any) -> ToolCall:
    """Raises ValueError unless `arguments` is an object, or the JSON text of one."""
    arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("it is no call")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # JSON can spell half of a surrogate pair.
    return call


def _from_object(found: Any) -> ToolCall:
    if not isinstance(found, dict):
        raise ValueError("it is no call")
    found = found["function"] if isinstance(found.get("function"), dict) else found
    arguments = next((found[key] for key in ARGUMENT_KEYS if key in found), None)
    if arguments is None and found.keys() - {*NAME_KEYS, *ARGUMENT_KEYS, "id", "type"}:
        raise ValueError("its arguments are under an unknown key")
    return tool_call(next(filter(None, map(found.get, NAME_KEYS)), None), arguments or {})


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError("the call is not in its format")
    return found


class CallFormat:
    """Marked objects with a name and arguments, or marked lists of them. Other formats replace parts of this."""

    # What may stand around calls, and is no part of the reply's text.
    _WRAPPER = _NEVER

    def __init__(self, opening: str, closing: str = "") -> None:
        self.opening, self.closing = opening, closing
        self._start = re.compile(re.escape(opening))

    def read(self, text: str, schemas: Schemas) -> Reply:
        kept, calls, unreadable, at = [], [], 0, 0
        while start := self._start.search(text, at):
            try:
                found, end = self._read_at(text, start.end(), schemas)
            except (ValueError, RecursionError):
                kept.append(text[at : (at := start.end())])
                unreadable += 1
                continue
            kept.append(text[at : start.start()])
            calls += found
            following = after_space(text, end)
            at = following + len(self.closing) if text.startswith(self.closing, following) else end
        rest = "".join(kept) + text[at:]
        return Reply(self._WRAPPER.sub("", rest) if calls else rest, calls, unreadable)

    def starts(self, text: str) -> list[int]:
        """Where calls may begin, with what stands around them."""
        return sorted(found.start() for pattern in (self._start, self._WRAPPER) for found in pattern.finditer(text))

    def grammar(self, grammar: Grammar, schemas: Schemas, several: bool) -> str | None:
        """The body of the first rule of a grammar for such calls. None: this format cannot be enforced."""
        return None

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        """The calls after an opening marker, and where they end. Raises ValueError if they cannot be read."""
        found, end = literal_at(text, at)
        return list(map(_from_object, found if isinstance(found, list) and found else [found])), end


class _Enforceable(CallFormat):
    """Each call on lines of its own between the markers, as Qwen and Granite 4 write it."""

    _ARGUMENTS_KEY = "arguments"

    def grammar(self, grammar: Grammar, schemas: Schemas, several: bool) -> str:
        one = grammar.rule(" | ".join(self._one(grammar, name, schema) for name, schema in schemas.items()))
        return self._all(grammar, one, several)

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self._ARGUMENTS_KEY}": '
        return f"{grammar.text(start)} {grammar.json(schema)} {grammar.text('}')}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        call = " ".join([grammar.text(self.opening, "\n"), one, grammar.text("\n", self.closing)])
        return f'{call} ("\\n" {call})*' if several else call


class _Listed(_Enforceable):
    """One marker before a list of objects: Granite 3, and Mistral's older tokenizers."""

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        others = f'(", " {one})*' if several else ""
        return f'{grammar.text(self.opening)} " "? "[" {one} {others} "]"'


class _Mistral(_Enforceable):
    _HEAD = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        if not (head := self._HEAD.match(text, at)):
            return super()._read_at(text, at, schemas)
        arguments, end = json_at(text, head.end())
        return [tool_call(head[1], arguments)], end

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        return f"{grammar.text(self.opening, name, '[ARGS]')} {grammar.json(schema)}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one + "+" * several


class _Llama3(_Enforceable):
    """The whole reply is the object. Its templates take one call in a turn."""

    _ARGUMENTS_KEY = "parameters"
    _START = re.compile(r"""\s*(<\|python_tag\|>|(?=\{\s*"(name|type|function)"))""")

    def read(self, text: str, schemas: Schemas) -> Reply:
        calls: list[ToolCall] = []
        while start := self._START.match(text.lstrip(";") if calls else text):
            # An answer in JSON may well have a name.
            if not (start[1] or '"parameters"' in text or any(json.dumps(name) in text for name in schemas)):
                break
            try:
                found, end = self._read_at(start.string, start.end(), schemas)
            except (ValueError, RecursionError):
                return Reply(text, calls, 1)
            calls, text = calls + found, start.string[end:].lstrip()
        return Reply(text, calls)

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one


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
    """Qwen3.5, Qwen3-Coder and Nemotron 3."""

    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(
        r"\s*<parameter=(?P<name>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.DOTALL
    )
    _END = re.compile(r"\s*</function>")

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        def argument(key: str) -> str:
            return " ".join([grammar.text(f"<parameter={key}>\n"), grammar.bare_value(key, schema, "\n</parameter>\n")])

        return " ".join([grammar.text(f"<function={name}>\n"), *_arguments_in_order(schema, argument), '"</function>"'])


class _Keyed(_Tagged, _Enforceable):
    """GLM and Laguna, with or without line breaks."""

    _FUNCTION = re.compile(r"\s*([^\s<{\[]+)")
    _PARAMETER = re.compile(
        r"\s*<arg_key>(?P<name>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(<arg_key>|</tool_call>))",
        re.DOTALL,
    )
    _END = re.compile(r"(?=\s*</tool_call>)")

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        def argument(key: str) -> str:
            named, value = grammar.text("<arg_key>", key, "</arg_key>"), grammar.bare_value(key, schema, "</arg_value>")
            return f'{named} "\\n"? {grammar.text("<arg_value>")} {value} "\\n"?'

        return " ".join([grammar.text(name), '"\\n"?', *_arguments_in_order(schema, argument)])

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        call = " ".join([grammar.text(self.opening), one, grammar.text(self.closing)])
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
    _HEAD = re.compile(
        r"\s*(?:function<[^<>]+sep[^<>]+>([^\s<]+)\s*```json|functions\.([^\s<]+):\d+\s*<[^<>]+>|([^\s<]+)\s*<[^<>]+>)"
    )
    _END = re.compile(r"\s*(```)?\s*<[|\uff5c]tool[_\u2581]call[_\u2581]end[|\uff5c]>")
    _WRAPPER = re.compile(r"<[|\uff5c]tool[_\u2581]calls[_\u2581](section_)?(begin|end)[|\uff5c]>")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        head = _match(self._HEAD, text, at)
        arguments, end = json_at(text, head.end())
        return [tool_call(head[head.lastindex or 0], arguments)], _match(self._END, text, end).end()


class _Gemma4(CallFormat):
    _HEAD = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
    _WRAPPER = re.compile(r"<\|tool_response>")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        head = _match(self._HEAD, text, at)
        arguments, end = pairs_at(text, head.end(), ":")
        return [tool_call(head[1], arguments)], end


class Pythonic(CallFormat):
    """Calls as Python writes them, in a list or on lines: LFM2 and OLMo 3."""

    _HEAD = re.compile(r"[\s,\[]*([\w.\-]+)(?=\()")
    _END = re.compile(r"\s*\]?")

    def _read_at(self, text: str, at: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        calls, head = [], _match(self._HEAD, text, at)
        while True:
            arguments, at = pairs_at(text, head.end(), "=")
            calls.append(tool_call(head[1], arguments))
            if not (following := self._HEAD.match(text, at)):
                return calls, _match(self._END, text, at).end()
            head = following


class _Inkling(CallFormat):
    """A message that is headed by the function's name."""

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
            # It may think again before it calls.
            kept += [] if header.endswith("analysis") and not recipient else [content]
        return Reply("\n\n".join(kept), calls, unreadable)

    def _one(self, grammar: Grammar, name: str, schema: dict[str, Any]) -> str:
        header = "<|channel|>", f"commentary to=functions.{name} ", "<|constrain|>", "json", "<|message|>"
        return f"{grammar.text(*header)} {grammar.json(schema)}"

    def _all(self, grammar: Grammar, one: str, several: bool) -> str:
        return one


HERMES = _Enforceable("<tool_call>", "</tool_call>")
# Those that also read plain JSON come after the ones that read nothing else.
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
