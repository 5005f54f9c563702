"""Checks the arguments that a model wrote against a tool's JSON Schema."""

import json
import math
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

# With any of these, a schema may allow more names than its `properties` list.
_MORE_NAMES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")
_MAX_PROBLEMS, _MAX_PROBLEM_LENGTH = 5, 300


class InvalidCall(Exception):
    """The call is not made. The text is for the model."""


class ArgumentChecker:
    """Reads one tool's arguments. A name that the schema does not list is refused, unless the schema invites it."""

    def __init__(self, schema: dict[str, Any]) -> None:
        is_closed = "properties" in schema and not any(schema.get(key, False) is not False for key in _MORE_NAMES)
        self._names = list(schema["properties"]) if is_closed else None
        # An empty registry, since the default one would fetch a remote `$ref`.
        self._validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def read(self, text: str) -> dict[str, Any]:
        """Raises Refusal."""
        try:
            arguments = json.loads(text.strip() or "{}", parse_constant=_finite, parse_float=_finite)
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape may be half of a surrogate pair.
        except (ValueError, RecursionError):
            raise InvalidCall("The arguments are not valid JSON.") from None
        if not isinstance(arguments, dict):
            raise InvalidCall("The arguments must be a JSON object.")
        if self._names is not None and (unknown := [name for name in arguments if name not in self._names]):
            raise refusal([(unknown[0], f"no such argument; the tool takes {', '.join(self._names) or 'none'}")])
        try:
            errors = [best_match([error]) for error in islice(self._validator.iter_errors(arguments), _MAX_PROBLEMS)]
        except RecursionError:
            raise InvalidCall("The arguments are nested too deeply.") from None
        if errors:
            raise refusal([(".".join(map(str, error.absolute_path)), error.message) for error in errors])
        return arguments


def refusal(problems: list[tuple[str, str]]) -> InvalidCall:
    """`problems` are pairs of an argument's dotted name, which may be empty, and what is wrong with it."""
    lines = (f"{name}: {problem}" if name else problem for name, problem in problems[:_MAX_PROBLEMS])
    half = _MAX_PROBLEM_LENGTH // 2
    short = (line if len(line) <= _MAX_PROBLEM_LENGTH else f"{line[:half]}...{line[-half:]}" for line in lines)
    return InvalidCall(f"Invalid arguments: {'; '.join(short)}.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
