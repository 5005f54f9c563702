"""A job's constraint, and the typed column that a JSON Schema gives."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.backends.output_processors.constraints import constraint_error, matches_constraint, subschemas
from rowmill.backends.types.requests import Constraint
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.column_types import Shape, arrow_type, fit, merge, widen
from rowmill.runner.tasks.loosening import loosened
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import parse_schema, read_text
from rowmill.schemas.patterns import Pattern
from rowmill.schemas.sampling import Sampling

_SCALARS = {"string": "text", "integer": "int", "number": "float", "boolean": "bool", "null": None}
# A schema that refers to its parts many times over would need a column for each path.
_MAX_NODES, _DEEPEST = 5000, 16


def job_schema(job: Job) -> dict[str, Any] | None:
    if not isinstance(written := job.sampling.json_schema, str):
        return written
    inline = written.lstrip().startswith("{")
    try:
        text = written if inline else read_once(job, "sampling.json_schema", partial(read_text, written))
        return parse_schema(text, "its text" if inline else written)
    except JobError as error:
        raise JobError(f"sampling.json_schema: {error}") from None


def job_constraint(job: Job) -> Constraint | None:
    sampling = job.sampling.model_copy(update={"json_schema": job_schema(job)})
    try:
        return constraint_of(sampling)
    except RowError as error:
        raise JobError(f"sampling.{error.args[1]}") from None


def constraint_of(sampling: Sampling) -> Constraint | None:
    """Raises RowError for one that cannot be enforced."""
    if sampling.json_schema is not None:
        return schema_constraint(sampling.json_schema)
    if sampling.regex:
        constraint = Constraint("regex", sampling.regex)
    elif sampling.choices:
        constraint = Constraint("choices", json.dumps(sampling.choices, ensure_ascii=False))
    else:
        return None
    return _enforceable(constraint)


def schema_constraint(schema: Any) -> Constraint:
    return _enforceable(Constraint("json_schema", json.dumps(_with_null_types(schema), ensure_ascii=False)))


def violation_of(text: str, schema: dict[str, Any]) -> str | None:
    """Where some JSON breaks a schema."""
    return _violation(text, json.dumps(_with_null_types(schema)))


@lru_cache(256)
def _enforceable(constraint: Constraint) -> Constraint:
    if not (problem := _invalid(constraint)) and constraint.kind == "json_schema" and constraint_error(constraint):
        problem, constraint = _bad_pattern(constraint), loosened(constraint)
    if problem := problem or constraint_error(constraint):
        raise RowError(
            "bad_setting", f"{constraint.kind}: it cannot be enforced: {problem}. Change or remove that part."
        )
    return constraint


def _with_null_types(schema: Any) -> Any:
    """YAML reads the null in `type: [string, null]` as no value."""
    schema = json.loads(json.dumps(schema))
    for node in subschemas(schema):
        if isinstance(kinds := node.get("type", ""), list):
            node["type"] = [kind or "null" for kind in kinds]
        elif kinds is None:
            node["type"] = "null"
    return schema


def _bad_pattern(constraint: Constraint) -> str | None:
    for node in subschemas(json.loads(constraint.source)):
        try:
            _pattern(node.get("pattern", ""))
        except ValueError as error:
            return f"its pattern {node['pattern']!r:.80} is {error}"
    return None


@lru_cache(1024)
def _pattern(source: str) -> Pattern:
    return Pattern(source, as_python=False)


def _check_pattern(validator: Any, source: str, value: Any, schema: Any) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _pattern(source).matches(value):
        yield ValidationError(f"it does not match {source!r}")


def _invalid(constraint: Constraint) -> str | None:
    if constraint.kind != "json_schema":
        return None
    from jsonschema import SchemaError

    try:
        validator = _validator(constraint.source)
        # Without a format checker: a pattern is llguidance's to judge, not Python's.
        validator.check_schema(validator.schema, format_checker=None)
    except SchemaError as error:
        return f"it is no JSON Schema at {error.json_path}: {error.message[:200]}"
    except RecursionError:
        return "it is nested too deeply"
    return None


@lru_cache(256)
def _validator(source: str) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    schema = json.loads(source)
    kind = (
        validators.validator_for(schema, Draft202012Validator)
        if isinstance(schema.get("$schema"), str)
        else Draft202012Validator
    )
    return validators.extend(kind, {"pattern": _check_pattern})(
        schema, registry=Registry()
    )  # An empty registry fetches nothing.


def flaw_of(result: Generation, constraint: Constraint) -> str | None:
    """The row's error, if its text does not meet the constraint. A server may have ignored that."""
    if result.finish_reason == "length" and not (result.usage and _is_whole(result.text or "", constraint)):
        return "cut_short: the token limit came before the output was complete. Raise it, or bound the output more."
    if result.usage and not _meets(result.text or "", constraint):
        return f"bad_output: the server's text does not meet the {constraint.kind}. Check that it supports that."
    if constraint.full_schema and (where := _violation(result.text or "", constraint.full_schema)):
        return f"bad_output: the JSON breaks {where}, which cannot be enforced. Loosen it, or ask for it in the prompt."
    return None


def _violation(text: str, schema: str) -> str | None:
    try:
        error = next(_validator(schema).iter_errors(json.loads(text)), None)
    except (ValueError, RecursionError, TimeoutError, re.error) as failure:
        return f"the schema's check ({describe(failure)})"
    return error and f"`{error.validator}` at {error.json_path[:80]}"


def _is_whole(text: str, constraint: Constraint) -> bool:
    return constraint.kind == "json_schema" and text.rstrip().endswith(("}", "]", '"')) and _meets(text, constraint)


def _meets(text: str, constraint: Constraint) -> bool:
    if constraint.kind != "json_schema":
        return matches_constraint(text, constraint)
    with suppress(ValueError, RecursionError, TimeoutError, re.error):
        return _validator(constraint.source).is_valid(json.loads(text))
    return False


class JsonColumn:
    """What has no one Arrow type, such as a union or a recursive part, is stored as JSON text."""

    def __init__(self, constraint: Constraint) -> None:
        self._root, self._nodes = json.loads(constraint.full_schema or constraint.source), 0
        self.type = arrow_type(self._shape(self._root, ()))

    def cells(self, text: str) -> dict[str, Any]:
        try:
            value = fit(json.loads(text), self.type)
            pa.array([value], self.type)
        except (ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
            return {"error": f"bad_output: the JSON does not fit its column: {describe(error)}. Bound its numbers."}
        return {"json": value}

    def _shape(self, schema: Any, around: tuple[str, ...]) -> Shape:
        self._nodes += 1
        if not isinstance(schema, dict) or len(around) > _DEEPEST or self._nodes > _MAX_NODES:
            return "text" if schema is not False else None
        if "const" in schema or "enum" in schema:
            return reduce(widen, [schema["const"]] if "const" in schema else schema["enum"], None)
        shapes = [
            self._shape(part, around)
            for key in ("allOf", "anyOf", "oneOf")
            for part in schema.get(key, ())
            if _is_typed(part)
        ]
        if reference := schema.get("$ref"):
            shapes.append(
                "text" if reference in around else self._shape(self._resolve(reference), (*around, reference))
            )
        implied = "object" if "properties" in schema else "array" if "items" in schema else []
        kinds = schema.get("type", implied)
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            # The parts may say more of an object or a list than its bare type does.
            if implied or not shapes or kind in _SCALARS:
                shapes.append(self._shape_of_kind(kind, schema, (*around, "")))
        return reduce(merge, shapes) if shapes else "text"

    def _shape_of_kind(self, kind: str, schema: dict[str, Any], around: tuple[str, ...]) -> Shape:
        if kind == "array":
            parts = [*schema.get("prefixItems", ()), schema.get("items", True)]
            if len(parts) - 1 >= schema.get("maxItems", len(parts)) > 0:
                parts.pop()
            return [reduce(merge, (self._shape(part, around) for part in parts))]
        if kind == "object":
            return {name: self._shape(part, around) for name, part in schema.get("properties", {}).items()} or "text"
        return _SCALARS[kind]

    def _resolve(self, reference: str) -> Any:
        found = self._root if reference == "#" or reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            found = found.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


def _is_typed(part: Any) -> bool:
    """Not a part that only narrows what stands beside it, such as {required: [...]}."""
    keys = {"type", "properties", "items", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
    return not isinstance(part, dict) or not part or bool(part.keys() & keys)
