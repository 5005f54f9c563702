"""Structured output: a job's constraint, the check of a reply against it, and the typed column of a JSON Schema."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial, reduce
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rowmill.backends.output_processors.constraints import constraint_error, matches_constraint, subschemas
from rowmill.backends.types.requests import Constraint
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.column_types import Shape, arrow_type, fit, merge, widen
from rowmill.schemas.errors import JobError, RowError, describe
from rowmill.schemas.job import Job, read_once
from rowmill.schemas.layers import parse_schema, read_text
from rowmill.schemas.patterns import Pattern
from rowmill.schemas.sampling import Sampling

_SCALARS = {"string": "text", "integer": "int", "number": "float", "boolean": "bool", "null": None}
# A schema that refers to its parts many times over would need a column for each path.
_MAX_NODES, _MAX_DEPTH = 5000, 16
# The keywords that give a value its type.
_TYPING = {"type", "properties", "items", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
# Relaxing keeps these: without them a schema would describe other values, and not merely more.
_KEPT = _TYPING | {"required", "prefixItems", "additionalProperties"}
_KEPT |= {"$defs", "definitions", "$id", "$schema", "title", "description"}


def job_schema(job: Job) -> dict[str, Any] | None:
    """`sampling.json_schema`, parsed if the job gives it as text or as a path."""
    if not isinstance(written := job.sampling.json_schema, str):
        return written
    inline = written.lstrip().startswith("{")
    try:
        text = written if inline else read_once(job, "sampling.json_schema", partial(read_text, written))
        return parse_schema(text, "its text" if inline else written)
    except JobError as error:
        raise JobError(f"sampling.json_schema: {error}") from None


def job_constraint(job: Job) -> Constraint | None:
    try:
        return constraint_of(job.sampling.model_copy(update={"json_schema": job_schema(job)}))
    except RowError as error:
        raise JobError(f"sampling.{error.args[1]}") from None


def constraint_of(sampling: Sampling) -> Constraint | None:
    """The constraint that these settings ask for, if any. Raises RowError if it cannot be enforced."""
    if sampling.json_schema is not None:
        return schema_constraint(sampling.json_schema)
    if sampling.regex:
        return _enforceable(Constraint("regex", sampling.regex))
    if sampling.choices:
        return _enforceable(Constraint("choices", json.dumps(sampling.choices, ensure_ascii=False)))
    return None


def schema_constraint(schema: Any) -> Constraint:
    return _enforceable(Constraint("json_schema", schema_text(schema)))


def schema_text(schema: Any) -> str:
    """The schema as JSON. YAML reads the null in `type: [string, null]` as no value, which becomes "null" here."""
    schema = json.loads(json.dumps(schema))
    for node in subschemas(schema):
        if isinstance(kinds := node.get("type", ""), list):
            node["type"] = [kind or "null" for kind in kinds]
        elif kinds is None:
            node["type"] = "null"
    return json.dumps(schema, ensure_ascii=False)


@lru_cache(256)
def _enforceable(constraint: Constraint) -> Constraint:
    is_schema = constraint.kind == "json_schema"
    problem = _schema_error(constraint.source) if is_schema else None
    if is_schema and not problem and constraint_error(constraint):
        problem, constraint = _pattern_error(constraint.source), _relaxed(constraint.source)
    if problem := problem or constraint_error(constraint):
        fix = "Change or remove that part"
        raise RowError("bad_setting", f"{constraint.kind}: it cannot be enforced: {problem}. {fix}.")
    return constraint


def _relaxed(source: str) -> Constraint:
    """The schema without the keywords that llguidance refuses. Replies are then checked against the full schema."""

    def is_refused(schema: dict[str, Any]) -> bool:
        return constraint_error(Constraint("json_schema", json.dumps(schema))) is not None

    schema, dropped = json.loads(source), []
    for node in list(subschemas(schema)):
        for keyword in [keyword for keyword in node if keyword not in _KEPT and is_refused({keyword: node[keyword]})]:
            del node[keyword]
            dropped.append(keyword)
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)  # It would apply to the keys that the patterns matched.
    # llguidance takes oneOf only where it can prove that the branches exclude one another.
    for node in list(subschemas(schema)) if is_refused(schema) else ():
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
            dropped.append("oneOf")
    return Constraint("json_schema", json.dumps(schema, ensure_ascii=False), source, tuple(dict.fromkeys(dropped)))


def _schema_error(source: str) -> str | None:
    from jsonschema import SchemaError

    try:
        validator = _validator(source)
        # Without a format checker: a pattern is llguidance's to judge, not Python's.
        validator.check_schema(validator.schema, format_checker=None)
    except SchemaError as error:
        return f"it is no JSON Schema at {error.json_path}: {error.message[:200]}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def _pattern_error(source: str) -> str | None:
    for node in subschemas(json.loads(source)):
        try:
            _pattern(node.get("pattern", ""))
        except ValueError as error:
            return f"its pattern {node['pattern']!r:.80} is {error}"
    return None


_pattern = lru_cache(1024)(partial(Pattern, as_python=False))


@lru_cache(256)
def _validator(source: str) -> Any:
    """A validator whose patterns have a time limit, and which fetches no `$ref`: its registry is empty."""
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    def check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not _pattern(pattern).matches(value):
            yield ValidationError(f"it does not match {pattern!r}")

    schema = json.loads(source)
    draft = validators.validator_for(schema if isinstance(schema.get("$schema"), str) else {}, Draft202012Validator)
    return validators.extend(draft, {"pattern": check_pattern})(schema, registry=Registry())


def output_error(result: Generation, constraint: Constraint) -> str | None:
    """The row's error if its text does not meet the constraint, which a server may have ignored."""
    text, is_schema = result.text or "", constraint.kind == "json_schema"
    is_wrong = result.usage and (
        violation(text, constraint.source) if is_schema else not matches_constraint(text, constraint)
    )
    # A server may report `length` for JSON that ends with the last token that it was allowed.
    is_complete = result.usage and is_schema and text.rstrip().endswith(("}", "]", '"')) and not is_wrong
    if result.finish_reason == "length" and not is_complete:
        return "cut_short: the token limit came before the output was complete. Raise it, or bound the output more."
    if is_wrong:
        return f"bad_output: the server's text does not meet the {constraint.kind}. Check that it supports that."
    if constraint.full_schema and (where := violation(text, constraint.full_schema)):
        return f"bad_output: the JSON breaks {where}, which cannot be enforced. Loosen it, or ask for it in the prompt."
    return None


def violation(text: str, schema: str) -> str | None:
    """The first keyword of the schema that the JSON text breaks, and where. None if the text is valid."""
    try:
        error = next(_validator(schema).iter_errors(json.loads(text)), None)
    except (ValueError, RecursionError, TimeoutError, re.error) as failure:
        return f"the schema's check ({describe(failure)})"
    return error and f"`{error.validator}` at {error.json_path[:80]}"


class JsonColumn:
    """The column `json`. A part of the schema with no single Arrow type, such as a union, is stored as JSON text."""

    def __init__(self, constraint: Constraint) -> None:
        self.schema = constraint.full_schema or constraint.source
        self._root, self._nodes = json.loads(self.schema), 0
        self.type = arrow_type(self._shape(self._root, ()))

    def cells(self, text: str) -> dict[str, Any]:
        try:
            value = fit(json.loads(text), self.type)
            pa.array([value], self.type)
        except (ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
            return {"error": f"bad_output: the JSON does not fit its column: {describe(error)}. Bound its numbers."}
        return {"json": value}

    def _shape(self, schema: Any, path: tuple[str, ...]) -> Shape:
        """`path` has an entry for every enclosing level: the `$ref` that led there, or an empty string."""
        self._nodes += 1
        if not isinstance(schema, dict) or len(path) > _MAX_DEPTH or self._nodes > _MAX_NODES:
            return "text" if schema is not False else None
        if "const" in schema or "enum" in schema:
            return reduce(widen, [schema["const"]] if "const" in schema else schema["enum"], None)
        parts = (part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ()))
        # A part such as {required: [...]} only narrows what stands beside it.
        typed = (part for part in parts if not (isinstance(part, dict) and part and _TYPING.isdisjoint(part)))
        shapes = [self._shape(part, path) for part in typed]
        if reference := schema.get("$ref"):
            shapes.append("text" if reference in path else self._shape(self._resolve(reference), (*path, reference)))
        implied = "object" if "properties" in schema else "array" if "items" in schema else []
        kinds = schema.get("type", implied)
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            # The parts may say more of an object or a list than its bare type does.
            if implied or not shapes or kind in _SCALARS:
                shapes.append(self._shape_of_kind(kind, schema, (*path, "")))
        return reduce(merge, shapes) if shapes else "text"

    def _shape_of_kind(self, kind: str, schema: dict[str, Any], path: tuple[str, ...]) -> Shape:
        if kind == "array":
            parts = [*schema.get("prefixItems", ()), schema.get("items", True)]
            if len(parts) - 1 >= schema.get("maxItems", len(parts)) > 0:
                parts.pop()
            return [reduce(merge, (self._shape(part, path) for part in parts))]
        if kind == "object":
            return {name: self._shape(part, path) for name, part in schema.get("properties", {}).items()} or "text"
        return _SCALARS[kind]

    def _resolve(self, reference: str) -> Any:
        node = self._root if reference == "#" or reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            node = node.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node
