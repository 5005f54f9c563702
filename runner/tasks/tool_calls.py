"""Parses the tool calls in a reply, and builds the grammar that enforces a call."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.model.calls.formats import FORMATS, CallFormat, Grammar, Reply, Schemas, tool_call
from rowmill.backends.model.text import Continuation
from rowmill.backends.model.thought_markers import split_thought
from rowmill.backends.output_processors.constraints import constraint_error, json_rule
from rowmill.backends.types.requests import Constraint, Thinking
from rowmill.backends.types.results import Generation
from rowmill.runner.prompts.messages import Tools, in_openais_form
from rowmill.runner.prompts.prompter import Prompter
from rowmill.runner.tasks.structured import schema_constraint, schema_text, violation
from rowmill.schemas.errors import RowError
from rowmill.schemas.sampling import Sampling

CALLS = pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()}))


class ToolOffer(NamedTuple):
    """The tools that one row may call, and what it takes to parse the reply."""

    schemas: Schemas
    required: bool
    stop: tuple[str, ...]
    prompt: tuple[int, ...]
    # How a thought is marked, since no call is parsed out of one.
    markers: Thinking | None = None


def offer_of(tools: Tools, sampling: Sampling, prompt: Sequence[int] = ()) -> ToolOffer | None:
    """None without tools. Raises RowError if `sampling.tool_choice` requires a tool that is not among them."""
    functions, choice = [tool.get("function", tool) for tool in map(in_openais_form, tools)], sampling.tool_choice
    schemas = {function["name"]: _arguments_of(function) for function in functions}
    if sampling.requires_call and choice != "required":
        if choice not in schemas:
            offered = ", ".join(schemas)[:200] or "none"
            raise RowError("bad_tools", f"tool_choice: no tool is called {choice[:80]!r}. Those offered: {offered}.")
        schemas = {choice: schemas[choice]}
    if sampling.requires_call and not schemas:
        raise RowError("bad_tools", "tool_choice: it requires a call, and no tool is offered. Give prompt.tools.")
    return ToolOffer(schemas, sampling.requires_call, sampling.stop, tuple(prompt)) if tools else None


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters")
    if not isinstance(schema, dict) or schema in ({}, {"type": "object", "properties": {}}):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    if "properties" not in schema and all(isinstance(part, dict) and "type" in part for part in schema.values()):
        schema = {"properties": schema}  # Datasets such as xLAM list the arguments bare.
    return {"type": "object"} | schema


class ToolCalling:
    """Parses and enforces calls in one model's format. Without a tokenizer, both are left to the server."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter, self._tokenizer = prompter, prompter.tokenizer
        self._constraint = lru_cache(256)(self._compile)
        self._special = re.compile("|".join(map(re.escape, self._tokenizer.special_ids if self._tokenizer else ())))

    def constraint(self, offer: ToolOffer | None, parallel: bool) -> Constraint | None:
        """The grammar of a required call, or of several. Raises RowError if calls cannot be parsed or enforced."""
        if not (offer and self._tokenizer and self._format):
            return None
        return self._constraint(json.dumps(offer.schemas, default=str), parallel) if offer.required else None

    def cells(self, result: Generation, offer: ToolOffer) -> dict[str, Any]:
        """The cell `tool_calls`, and the other cells that the calls change."""
        is_local = self._tokenizer is not None and result.token_ids is not None
        reply, cells = self._parse(result, offer) if is_local else (_from_server(result, offer), {})
        cells |= {"text": reply.text, "tool_calls": [call._asdict() for call in reply.calls]}
        return cells | {"error": error} if (error := _call_error(reply, result, offer)) else cells

    @property
    def _format(self) -> CallFormat:
        if self._prompter.call_format is None:
            raise RowError(
                "bad_tools",
                "the model's chat template writes tool calls in no format that rowmill can read back. Set "
                "model.tokenizer to one with a response template, or describe the tools in prompt.system instead.",
            )
        return self._prompter.call_format

    def _compile(self, schemas_text: str, parallel: bool) -> Constraint:
        assert self._tokenizer is not None
        schemas, unenforced = json.loads(schemas_text), list[str]()
        for name, schema in schemas.items():
            try:
                arguments = schema_constraint(schema)
            except RowError as error:
                reason = error.args[1].removeprefix("json_schema: ")
                raise RowError("bad_tools", f"tool_choice: of the parameters of {name[:80]}, {reason}") from None
            schemas[name] = json.loads(arguments.source)
            unenforced += arguments.unenforced
        grammar = Grammar(self._tokenizer, json_rule)
        if not (self._tokenizer.is_compiled and (start := self._format.grammar(grammar, schemas, parallel))):
            raise RowError(
                "bad_tools", "tool_choice: the way that this model writes calls cannot be enforced. Use auto."
            )
        source = "\n".join([f"start: {start}", *grammar.rules])
        constraint = Constraint("calls", source, unenforced=tuple(dict.fromkeys(unenforced)))
        if problem := constraint_error(constraint):
            raise RowError("bad_tools", f"tool_choice: the tools cannot be enforced: {problem}. Simplify them.")
        return constraint

    def _parse(self, result: Generation, offer: ToolOffer) -> tuple[Reply, dict[str, Any]]:
        """The reply, and the cell `reasoning` if a call ended the thought."""
        assert self._tokenizer is not None and result.token_ids is not None
        written = Continuation(self._tokenizer, offer.prompt, with_special=True)
        written.extend(result.token_ids[: -1 if result.finish_reason == "eos" else None])
        thought, answer, is_closed = split_thought(written.text, offer.markers)
        if not is_closed and result.finish_reason == "eos":
            thought, answer = self._cut_at_last_calls(thought, offer)
        stops = offer.stop if result.finish_reason == "stop" else ()
        answer = answer.lstrip() if thought else answer
        end = min((at for stop in stops if (at := answer.find(stop)) >= 0), default=None)
        reply = self._format.read(answer[:end], offer.schemas)
        if not reply.calls:
            return reply._replace(text=result.text or ""), {}
        if result.thought is None:
            return reply._replace(text=self._visible(thought + reply.text)), {}
        start = offer.markers.start.strip() if offer.markers else ""
        cells = {} if is_closed else {"reasoning": self._visible(thought.lstrip().removeprefix(start))}
        return reply._replace(text=self._visible(reply.text)), cells

    def _cut_at_last_calls(self, thought: str, offer: ToolOffer) -> tuple[str, str]:
        """Split an unclosed thought before the calls that end it, as vLLM does. Earlier calls were only considered."""
        for start in self._format.starts(thought):
            reply = self._format.read(thought[start:], offer.schemas)
            if reply.calls and not self._visible(reply.text):
                return thought[:start], thought[start:]
        return thought, ""

    def _visible(self, text: str) -> str:
        return self._special.sub("", text).strip()


def _from_server(result: Generation, offer: ToolOffer) -> Reply:
    """The calls that a server parsed. Calls that it left in the text count as unreadable."""
    text, answer = result.text or "", split_thought(result.text or "").answer
    try:
        for call in result.calls:
            tool_call(call.name, call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return Reply(text, list(result.calls), 1)
    replies = (form.read(answer, offer.schemas) for form in FORMATS if not result.calls)
    return Reply(text, list(result.calls), int(any(reply.calls or reply.unreadable for reply in replies)))


def _call_error(reply: Reply, result: Generation, offer: ToolOffer) -> str | None:
    if result.finish_reason == "length" and (offer.required or reply.unreadable):
        return "cut_short: the token limit came before the calls were complete. Raise it, or bound their arguments."
    if not offer.required:
        fix = "Start the server with the model's parser of calls" if result.usage else "tool_choice can enforce one"
        return f"bad_output: the reply has a tool call that cannot be read. {fix}." if reply.unreadable else None
    if reply.unreadable or not reply.calls or any(call.name not in offer.schemas for call in reply.calls):
        return "bad_output: the reply is not the call that tool_choice requires. Check that the server supports that."
    for name, arguments in reply.calls:
        if where := violation(arguments, schema_text(offer.schemas[name])):
            return f"bad_output: the arguments of {name} break {where}. Loosen that, or ask for it in the prompt."
    return None
