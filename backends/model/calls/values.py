"""Parses a call's argument values: JSON, its Python and Gemma spellings, and unquoted text typed by a schema."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_GEMMA_QUOTE = '<|"|>'
_SPACE, _WORD = re.compile(r"\s*"), re.compile("|".join(_WORDS))
# Some templates escape nothing, so a quote ends a string only where the value can end.
_QUOTED = re.compile(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
_NOT_JSON = re.compile(r"""\\["\\/bfnrtu]|(\\'|\\|")""")
_AS_JSON = {"\\'": "'", "\\": "\\\\", '"': '\\"'}
_BARE_KEY = re.compile(r"""[^\s'"<{}\[\](),:=][^{}\[\](),:=]*""")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_TYPE_NAMES = {"str": "string", "text": "string", "int": "integer", "float": "number", "bool": "boolean"}
_JSON_TYPES = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, type(None): {"null"},
    list: {"array"}, dict: {"object"},
}  # fmt: skip
_MAX_SCHEMA_DEPTH = 8


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def json_at(text: str, at: int) -> tuple[Any, int]:
    """The JSON value that starts at `at`, and where it ends. Raises ValueError if there is none."""
    return DECODER.raw_decode(text, after_space(text, at))


def literal_at(text: str, at: int) -> tuple[Any, int]:
    """Like `json_at`, but the value may also be spelt as in Python, or with bare keys as in Gemma 4."""
    at = after_space(text, at)
    if text.startswith(_GEMMA_QUOTE, at):
        end = text.index(_GEMMA_QUOTE, start := at + len(_GEMMA_QUOTE))
        return text[start:end], end + len(_GEMMA_QUOTE)
    if word := _WORD.match(text, at):
        return _WORDS[word[0]], word.end()
    with suppress(ValueError):
        return json_at(text, at)
    if quoted := _QUOTED.match(text, at):
        body = _NOT_JSON.sub(lambda match: _AS_JSON.get(match[1], match[0]), quoted[2])
        return json.loads(f'"{body}"', strict=False), quoted.end()
    if text.startswith("{", at):
        return pairs_at(text, at, ":")
    if not text.startswith(("[", "("), at):
        raise ValueError("there is no value")
    items, closer, at = [], _CLOSERS[text[at]], at + 1
    while not text.startswith(closer, at := after_space(text, at)):
        item, at = literal_at(text, at)
        items.append(item)
        at = _after_item(text, at, closer)
    return items, at + 1


def pairs_at(text: str, at: int, separator: str) -> tuple[dict[str, Any], int]:
    """The keys and values within the bracket at `at`, and where it ends. `separator` follows each key."""
    pairs, closer, at = {}, _CLOSERS[text[at]], at + 1
    while not text.startswith(closer, at := after_space(text, at)):
        key, at = (bare[0].strip(), bare.end()) if (bare := _BARE_KEY.match(text, at)) else literal_at(text, at)
        if not text.startswith(separator, at := after_space(text, at)):
            raise ValueError("a key has no value")
        pairs[str(key)], at = literal_at(text, at + 1)
        at = _after_item(text, at, closer)
    return pairs, at + 1


def _after_item(text: str, at: int, closer: str) -> int:
    if not text.startswith((",", closer), at := after_space(text, at)):
        raise ValueError("a value is not followed by a comma or a closing bracket")
    return at + text.startswith(",", at)


def typed(text: str, name: str, parameters: dict[str, Any]) -> Any:
    """The value of an argument that is written as bare text. `parameters` is the schema of its tool's arguments."""
    types = _types_of(parameters, name)
    with suppress(ValueError):
        value, end = literal_at(text, 0)
        # Where text is allowed, `94110` is a number only if a number is too, and quotes are part of the text.
        allowed = types - {"string"} if types <= {"string", "null"} else types
        if not text[end:].strip() and ("string" not in types or _JSON_TYPES[type(value)] & allowed):
            return value
    return text


def text_schema(name: str, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """An argument's schema if it allows only strings, and perhaps null. Otherwise None."""
    if _types_of(parameters, name) - {"null"} != {"string"}:
        return None
    return next(branch for branch in _branches_of(parameters, name) if "string" in _declared_types(branch))


def _types_of(parameters: dict[str, Any], name: str) -> set[str]:
    """The JSON types that an argument may have. Empty where the schema does not say."""
    return set().union(*map(_declared_types, _branches_of(parameters, name)))


def _declared_types(schema: dict[str, Any]) -> set[str]:
    if kinds := schema.get("type"):
        names = (str(kind or "null").lower() for kind in (kinds if isinstance(kinds, list) else [kinds]))
        return {_TYPE_NAMES.get(name, name) for name in names} | ({"null"} if schema.get("nullable") else set())
    values = [schema["const"]] if "const" in schema else schema.get("enum") or ()
    return set().union(*(_JSON_TYPES.get(type(value), ()) for value in values))


def _branches_of(parameters: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    for branch in _branches(parameters, parameters):
        listed = branch.get("properties")
        schema = listed.get(name) if isinstance(listed, dict) else None
        yield from _branches(schema or branch.get("additionalProperties"), parameters)


def _branches(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """A schema, its alternatives, and what they refer to."""
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return
    yield schema
    lists = (schema.get(key) for key in ("anyOf", "oneOf", "allOf"))
    inner = [branch for listed in lists if isinstance(listed, list) for branch in listed]
    if str(reference := schema.get("$ref")).startswith("#/"):
        target: Any = root
        for step in str(reference).split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        inner.append(target)
    for branch in inner:
        yield from _branches(branch, root, depth + 1)
