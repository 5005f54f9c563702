"""A Python function as a tool: its schema for the model, and the way from the model's arguments to its own."""

import inspect
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from rowmill.runner.tools.arguments import ArgumentChecker, refusal
from rowmill.runner.tools.docstrings import read_docstring
from rowmill.runner.tools.hints import (
    Schema,
    Unsupported,
    for_checking,
    is_json,
    readable,
    simple_schema,
    with_integers,
)

_TOOL_NAME = re.compile(r"[\w-]+")


class BadSignature(Exception):
    """The function cannot be a tool. The text has the cause and the fix."""


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters without `*args` and `**kwargs`, and without those that a `partial` has settled."""
    settled = function.keywords if isinstance(function, partial) else {}
    return [
        parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in settled
    ]


def definition_of(function: Any) -> Any:
    """The function whose source has the hints of a callable, be that a partial, a method or an object."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = function.__call__
    return inspect.unwrap(getattr(function, "__func__", function))


class Signature:
    """One tool's schema and argument checks. Raises BadSignature."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        definition = definition_of(function)
        if not _TOOL_NAME.fullmatch(name):
            raise BadSignature("a tool needs a name. Write it with def")
        if inspect.isgeneratorfunction(definition) or inspect.isasyncgenfunction(definition):
            raise BadSignature("it yields, and a tool gives one reply. Return a list or a text")
        try:
            parameters, hints = named_parameters(function), typing.get_type_hints(definition, include_extras=True)
        except Exception as error:  # A hint in quotes may be any expression.
            raise BadSignature(f"its type hints cannot be read: {error}. Import or define what they name") from None
        if not parameters and any(one.kind is one.VAR_POSITIONAL for one in _all_parameters(function)):
            raise BadSignature("its arguments have no names. Name them, or give its decorator functools.wraps")
        owner = function.func if isinstance(function, partial) and "__doc__" not in vars(function) else function
        docstring = read_docstring(inspect.getdoc(owner) or definition.__doc__ or "")
        self._arguments = {
            one.name: _Argument(one, hints.get(one.name, one.empty), docstring.arguments.get(one.name, {}))
            for one in parameters
        }
        schema = self._object({name: argument.schema for name, argument in self._arguments.items()})
        described: Schema = {"name": name, "description": docstring.description, "parameters": schema}
        with suppress(KeyError, Unsupported):
            returns = {} if docstring.returns is None else {"description": docstring.returns}
            described["return"] = simple_schema(hints["return"]) | returns
        self.tool = {"type": "function", "function": described}
        self._checker = ArgumentChecker(self._object({name: one.checked for name, one in self._arguments.items()}))

    def _object(self, properties: dict[str, Schema]) -> Schema:
        required = [name for name, argument in self._arguments.items() if argument.is_required]
        return {"type": "object", "properties": properties} | ({"required": required} if required else {})

    def bind(self, text: str) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments for a call's JSON text. Raises Refusal."""
        given, positional, keywords = self._checker.read(text), [], {}
        for name, argument in self._arguments.items():
            value = argument.convert(given[name]) if name in given else argument.default()
            if argument.is_positional:
                positional.append(value)
            elif name in given or argument.field:
                keywords[name] = value
        return positional, keywords


def _all_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


class _Argument:
    """One parameter. `notes` are the keys that the docstring adds to its schema."""

    def __init__(self, parameter: inspect.Parameter, hint: Any, notes: Schema) -> None:
        self._name, self._default = parameter.name, parameter.default
        self.is_positional = parameter.kind is parameter.POSITIONAL_ONLY
        # pydantic's Field(...), where that stands in place of the default.
        self.field = self._default if type(self._default).__name__ == "FieldInfo" else None
        self.is_required = self.field.is_required() if self.field else self._default is parameter.empty
        if hint is parameter.empty:
            if type(self._default) not in (int, float, str, bool):
                raise BadSignature(f"its argument {self._name} has no type hint. Add one, as in {self._name}: str")
            hint = type(self._default)
        extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        texts = [extra for extra in extras if isinstance(extra, str)]
        hint = Annotated[hint, self.field] if self.field else hint
        try:
            self._adapter = None if is_json(hint) else _adapter_for(hint)
            schema = self._schema_for(hint, is_documented=bool(notes))
        except RecursionError:
            raise BadSignature(f"the type of its argument {self._name} contains itself. Take a dict") from None
        except Exception:  # pydantic raises several kinds, and a class's own hooks any.
            raise BadSignature(
                f"JSON cannot hold its argument {self._name}, of the type {inspect.formatannotation(hint)}. "
                "Use str, int, float, bool, list, dict, an Enum, a dataclass or a pydantic model"
            ) from None
        self.schema = schema | (notes or ({"description": texts[0]} if texts else {}))
        # The docstring's choices are those of a list's items, if it is a list of such.
        checked = dict(self.schema)
        if "enum" in notes and schema.get("type") == "array" and not any(type(one) is list for one in notes["enum"]):
            checked["items"] = {"enum": checked.pop("enum")}
        self.checked = for_checking(checked | ({"nullable": True} if self._default is None else {}))

    def _schema_for(self, hint: Any, is_documented: bool) -> Schema:
        if is_documented or get_origin(hint) is not Annotated:
            with suppress(Unsupported):
                return simple_schema(hint)
        return readable(_adapter_for(hint).json_schema())

    def default(self) -> Any:
        return self.field.get_default(call_default_factory=True) if self.field else self._default

    def convert(self, value: Any) -> Any:
        """A value that fits the schema, as the type that the function asks for. Raises Refusal."""
        if self._adapter is None or (value is None and self._default is None):
            return with_integers(value, self.schema)
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(json.dumps(value))
        except ValidationError as error:
            problems = [(".".join(map(str, (self._name, *one["loc"]))), one["msg"]) for one in error.errors()]
            raise refusal(problems) from None


def _adapter_for(hint: Any) -> Any:
    # Imported late, since most tools take only what JSON has.
    from pydantic import TypeAdapter

    return TypeAdapter(hint)
