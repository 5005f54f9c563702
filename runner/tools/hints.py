"""From a type hint to a JSON Schema.

A hint that transformers can describe gets the same schema, key for key, since the schema's text is part of the prompt
that a model was trained on. pydantic describes the others.
"""

from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

Schema = dict[str, Any]

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
_CONTAINERS = {list: "array", tuple: "array", dict: "object"}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_SCHEMAS = ("items", "additionalProperties", "propertyNames")


class Unsupported(Exception):
    """transformers has no schema for the hint."""


def simple_schema(hint: Any) -> Schema:
    """The schema that transformers makes. Raises Unsupported."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return simple_schema(inner[0])
    if hint is Any:
        return {}
    if origin is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
        return _choices(list(inner) if origin else [member.value for member in hint])
    if origin in (Union, UnionType):
        schema = _either([simple_schema(option) for option in inner if option is not NoneType])
        return schema | {"nullable": True} if NoneType in inner else schema
    if not inner and (name := (_SCALARS | _CONTAINERS).get(origin or hint)):
        return {"type": name}
    if origin is list:
        return {"type": "array", "items": simple_schema(inner[0])}
    if origin is tuple and len(inner) > 1 and ... not in inner:
        return {"type": "array", "prefixItems": list(map(simple_schema, inner))}
    if origin is dict and len(inner) == 2:
        return {"type": "object", "additionalProperties": simple_schema(inner[1])}
    raise Unsupported


def _choices(values: list[Any]) -> Schema:
    if not values or not all(type(value) in _SCALARS for value in values):
        raise Unsupported
    names = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    return {"type": names if len(names) > 1 else names[0], "enum": values}


def _either(options: list[Schema]) -> Schema:
    if len(options) == 1:
        return options[0]
    if not all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        return {"anyOf": options}
    names = sorted({option["type"] for option in options})
    return {"type": names if len(names) > 1 else names[0]}


def is_json(hint: Any) -> bool:
    """Whether a value from JSON that fits the hint's schema is of that type already."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        return all(type(value) in _SCALARS for value in inner)
    if origin in (list, dict, Union, UnionType):
        return all(map(is_json, inner)) and (origin is not dict or inner[:1] in ((), (str,), (Any,)))
    return origin is None and hint in (*_SCALARS, list, dict, Any)


def readable(schema: Schema) -> Schema:
    """pydantic's schema without its titles and references, which chat templates do not follow.

    Raises RecursionError for a type that contains itself.
    """
    definitions = schema.get("$defs", {})

    def inlined(node: Schema) -> Schema:
        if "$ref" in node:
            return inlined(definitions[node.pop("$ref").rpartition("/")[2]] | node)
        return {key: value for key, value in node.items() if key not in ("title", "$defs", "discriminator")}

    return _rewritten(schema, inlined)


def for_checking(schema: Schema) -> Schema:
    """The schema as its reader takes it: `nullable` allows null, and an object has only the listed properties."""

    def exact(node: Schema) -> Schema:
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", False) else node

    return _rewritten(schema, exact)


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """`change` is given a copy of each schema, from the outside in."""
    if not isinstance(schema, dict):
        return schema
    node = change(dict(schema))
    for key, value in node.items():
        if key in _SCHEMAS_BY_NAME:
            node[key] = {name: _rewritten(item, change) for name, item in value.items()}
        elif key in _SCHEMA_LISTS:
            node[key] = [_rewritten(item, change) for item in value]
        elif key in _SINGLE_SCHEMAS:
            node[key] = _rewritten(value, change)
    return node


def with_integers(value: Any, schema: Any) -> Any:
    """`value` with 3 for 3.0 where its simple schema asks for an integer, since JSON Schema takes either."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [with_integers(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        return {name: with_integers(item, schema.get("additionalProperties")) for name, item in value.items()}
    kinds = schema.get("type", ())
    return int(value) if type(value) is float and "integer" in kinds and "number" not in kinds else value
