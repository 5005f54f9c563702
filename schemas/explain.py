"""Turns pydantic's validation errors into lines that name the file, the key and the fix."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError

from rowmill.schemas.errors import closest, suggest
from rowmill.schemas.fields import Section
from rowmill.schemas.job import Job
from rowmill.schemas.keys import Key, is_catalog_property, is_server_variable
from rowmill.schemas.layers import Layer
from rowmill.schemas.search import Dedupe, Nearest

# What other tools call our settings.
_OTHER_NAMES = {
    "max_tokens": "sampling.max_new_tokens",
    "max_length": "sampling.max_new_tokens",
    "num_return_sequences": "sampling.n",
    "do_sample": "sampling.temperature",
    "batch_size": "hardware.max_batch_rows",
    "device": "hardware.accelerator",
    "workers": "hardware.data_parallel",
    "torch_dtype": "model.dtype",
}
# One-word keys that mean the same in whichever section they are put. `format`, `columns` or `name` do not.
_UNMISTAKABLE = ("temperature", "seed", "stop", "dtype", "quantize", "template", "system", "backend", "threads")
_OTHER_TOP_KEYS = ["extends", "steps", "matrix", "summary"]
_STEP_SECTIONS: dict[Key, type[Section]] = {("nearest",): Nearest, ("dedupe",): Dedupe}
_NAMES_FOR_URI = ("path", "name", "url", "file", "dir")
# pydantic puts the branch of a union into an error's location, among the keys.
_UNION_BRANCH = re.compile(r"[\[(]|^(bool|int|float|str|constrained-\w+|function-\w+|TemperatureRange)$")


def explain(error: ValidationError, layer: Layer, under: Key = ()) -> str:
    """`under` is the key in `layer` at which the validated settings were written."""
    reasons: dict[Key, list[str]] = {}
    inputs: dict[Key, Any] = {}
    for problem in error.errors():
        *inner, last = (str(part) for part in problem["loc"] or [""])
        key = tuple(part for part in inner if not _UNION_BRANCH.search(part))
        if problem["type"] == "extra_forbidden":
            reasons[(*key, last)] = [f"unknown key. {suggest_key(key, last, _child_names(key))}"]
            continue
        if last and not _UNION_BRANCH.search(last):
            key = (*key, last)
        if problem["type"] == "wrong_key":
            reasons[(*key, *problem["ctx"]["key"].split("."))] = [re.sub(r"(?<![.?])$", ".", problem["ctx"]["reason"])]
        elif problem["type"] == "missing":
            reasons[key] = ["it is required. Add it."]
        elif problem["type"] == "tuple_type" and key == ("metrics",):
            reasons[key] = ["it is a list. Write metrics: [{kind: ...}]."]
        elif problem["type"] == "model_type" and len(key) == 1:
            example = "uri" if key[0] in ("input", "model", "output") else _child_names(key)[0]
            reasons[key] = [f"it holds keys, not one value. Write {key[0]}: {{{example}: ...}}."]
        else:
            reasons.setdefault(key, []).append(_expectation(problem))
            inputs[key] = problem["input"]
    lines = []
    for key, expectations in reasons.items():
        # Where one branch of a union got further than the others, only that branch's error is useful.
        if any(len(other) > len(key) and other[: len(key)] == key for other in reasons):
            continue
        reason = " or ".join(dict.fromkeys(expectations)).replace(" or it should be ", " or ")
        if key in inputs:
            reason += _about_value(key, inputs[key], reason)
        lines.append(f"{layer.origin_of(under + key).label}: {'.'.join(under + key)}: {reason}")
    return "\n".join(lines)


def _expectation(problem: Any) -> str:
    if problem["type"] == "model_type":
        return "it should be a mapping"
    message = problem["msg"].removeprefix("Value error, ").split(", unable to")[0]
    message = re.sub(r"^(Input|String|Value|Tuple) should", "it should", message).replace("a valid ", "a ")
    return message.replace("a integer", "a whole number").replace("a tuple", "a list").replace(" after validation", "")


def _about_value(key: Key, value: Any, reason: str) -> str:
    is_secret = (
        {"storage_options", "api_key_env"}.intersection(key) or is_server_variable(key) or is_catalog_property(key)
    )
    if is_secret or not isinstance(value, str | int | float):
        return "."
    close = closest(str(value), re.findall(r"'([^']+)'", reason))
    return f" (got {value!r:.80})." + (f" Did you mean {close!r}?" if close else "")


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The sections that a field's type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _all_keys(section: type[Section] = Job, parent: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*parent, name)
        for inner in sections_in(field.annotation):
            yield from _all_keys(inner, (*parent, name))


def _child_names(parent: Key) -> list[str]:
    named = tuple(part for part in parent if not part.isdigit())
    if named in _STEP_SECTIONS:
        return list(_STEP_SECTIONS[named].model_fields)
    return [key[-1] for key in _all_keys() if key[:-1] == named] + ([] if parent else _OTHER_TOP_KEYS)


def suggest_key(parent: Key, name: str, siblings: list[str]) -> str:
    """A sentence on what the unknown key `name` may mean. `siblings` are the keys that `parent` takes."""
    if name in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[name]}?"
    if name in _NAMES_FOR_URI and "uri" in siblings:
        return "Did you mean 'uri'?"
    elsewhere = [key for key in _all_keys() if key[-1] == name and (not parent or "_" in name or name in _UNMISTAKABLE)]
    if elsewhere and not (parent and closest(name, siblings)):
        depth = min(map(len, elsewhere))
        return f"Did you mean {' or '.join(dict.fromkeys('.'.join(key) for key in elsewhere if len(key) == depth))}?"
    return suggest(name, siblings)
