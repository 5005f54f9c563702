"""The calls in a reply, and the constraint that enforces one. rowmill never runs a tool."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.heads.constraints import json_rule, problem_with
from rowmill.backends.model.call_formats import Grammar, Reply, Schemas, call_format, tool_call
from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.types.requests import Constraint
from rowmill.backends.types.results import Generation
from rowmill.runner.prompts.tools import Tools
from rowmill.runner.tasks.structured import schema_constraint, violation_of
from rowmill.schemas.errors import RowError
from rowmill.schemas.sampling import Sampling

CALLS = pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()}))
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Offer(NamedTuple):
    """The tools of one row."""

    tools: Tools
    schemas: Schemas
    required: bool
    stop: tuple[str, ...]
    prompt: tuple[int, ...]


def offer_of(tools: Tools, sampling: Sampling, prompt: Sequence[int] = ()) -> Offer | None:
    """Raises RowError if the tool that must be called is not among them."""
    functions, choice = [tool.get("function", tool) for tool in tools], sampling.tool_choice
    schemas = {each["name"]: _arguments_of(each) for each in functions}
    if sampling.requires_call and choice != "required":
        if choice not in schemas:
            offered = ", ".join(schemas)[:200] or "none"
            raise RowError("bad_tools", f"tool_choice: no tool is called {choice[:80]!r}. Those offered: {offered}.")
        schemas = {choice: schemas[choice]}
    if sampling.requires_call and not schemas:
        raise RowError("bad_tools", "tool_choice: it requires a call, and no tool is offered. Give prompt.tools.")
    return Offer(tools, schemas, sampling.requires_call, sampling.stop, tuple(prompt)) if tools else None


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("parameters")
    if not isinstance(given, dict) or given in ({}, {"type": "object", "properties": {}}):
        return _NO_ARGUMENTS
    return {"type": "object"} | given


class ToolCalling:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        """Without a tokenizer, a server reads and enforces the calls."""
        self._tokenizer, self._format = tokenizer, call_format(tokenizer) if tokenizer else None
        self._constraint = lru_cache(256)(self._compile)

    def constraint(self, offer: Offer | None, several: bool) -> Constraint | None:
        if not (offer and offer.required and self._tokenizer):
            return None
        return self._constraint(json.dumps(offer.schemas, default=str), several)

    def cells(self, result: Generation, offer: Offer) -> dict[str, Any]:
        """Those that replace a plain result's. `notes` has one code, or none."""
        if (reply := self._read(result, offer)) is None:
            return {"notes": "unknown_call_format"}
        cells: dict[str, Any] = {"text": reply.text, "tool_calls": [call._asdict() for call in reply.calls]}
        if flaw := offer.required and _flaw_of(reply, result, offer):
            return cells | {"error": flaw}
        return cells | ({"notes": "unreadable_calls"} if reply.unreadable else {})

    def _compile(self, schemas_text: str, several: bool) -> Constraint:
        assert self._tokenizer is not None
        if not (self._format and self._tokenizer.is_compiled):
            raise RowError(
                "bad_tools", "tool_choice: the way that this model writes calls cannot be enforced. Use auto."
            )
        own = {name: _enforceable(name, schema) for name, schema in json.loads(schemas_text).items()}
        grammar, schemas = Grammar(self._tokenizer, json_rule), {n: json.loads(c.source) for n, c in own.items()}
        start = self._format.grammar(grammar, schemas, several)
        unenforced = tuple(dict.fromkeys(keyword for each in own.values() for keyword in each.unenforced))
        constraint = Constraint("calls", "\n".join([f"start: {start}", *grammar.rules]), unenforced=unenforced)
        if problem := problem_with(constraint):
            raise RowError("bad_tools", f"tool_choice: the tools cannot be enforced: {problem}. Simplify them.")
        return constraint

    def _read(self, result: Generation, offer: Offer) -> Reply | None:
        text, tokenizer, tokens = result.text or "", self._tokenizer, result.token_ids
        if tokenizer is None or tokens is None:
            return Reply(text, list(result.calls))
        if result.thought and not result.thought.is_finished:
            return Reply(text, [])
        tokens = tokens[: -1 if result.finish_reason == "eos" else None]
        if "tool_calls" in tokenizer.response_fields and not offer.required:
            return self._read_by_template(result, offer)
        if self._format is None:
            return None
        first = result.thought.tokens if result.thought and result.thought.tokens else 0
        written = Continuation(tokenizer, [*offer.prompt, *tokens[:first]], with_special=True)
        written.extend(tokens[first:])
        stops = offer.stop if result.finish_reason == "stop" else ()
        end = min((at for stop in stops if (at := written.text.find(stop)) >= 0), default=None)
        reply = self._format.read(written.text[:end], offer.schemas)
        return reply._replace(text=self._special.sub("", reply.text).strip() if reply.calls else text)

    def _read_by_template(self, result: Generation, offer: Offer) -> Reply:
        assert self._tokenizer is not None
        text = result.text or ""
        try:
            found = self._tokenizer.inner.parse_response(result.token_ids, prefix=list(offer.prompt), tools=offer.tools)
            functions = [each.get("function", each) for each in found.get("tool_calls") or ()]
            calls = [tool_call(each["name"], each.get("arguments", {})) for each in functions]
        except Exception:  # Its parsers raise whatever their libraries do.
            return Reply(text, [], 1)
        return Reply(found.get("content") or "" if calls else text, calls)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        assert self._tokenizer is not None
        return re.compile("|".join(map(re.escape, self._tokenizer.special_ids)) or "$^")


def _enforceable(name: str, schema: dict[str, Any]) -> Constraint:
    try:
        return schema_constraint(schema)
    except RowError as error:
        problem = error.args[1].removeprefix("json_schema: ")
        raise RowError("bad_tools", f"tool_choice: of the parameters of {name[:80]}, {problem}") from None


def _flaw_of(reply: Reply, result: Generation, offer: Offer) -> str | None:
    if result.finish_reason == "length":
        return "cut_short: the token limit came before the calls were complete. Raise it, or bound their arguments."
    if reply.unreadable or not reply.calls or any(call.name not in offer.schemas for call in reply.calls):
        return "bad_output: the reply is not the call that tool_choice requires. Check that the server supports that."
    for name, arguments in reply.calls:
        if where := violation_of(arguments, offer.schemas[name]):
            return f"bad_output: the arguments of {name} break {where}. Loosen that, or ask for it in the prompt."
    return None
