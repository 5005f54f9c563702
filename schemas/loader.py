"""From a job file and overrides to a checked `Job`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rowmill.schemas.errors import JobError
from rowmill.schemas.explain import explain
from rowmill.schemas.job import Job
from rowmill.schemas.layers import LITERAL_KEYS, Key, Layer, file_layer, locate, override_layer
from rowmill.schemas.secrets import Redactor

_PATH_KEYS: tuple[Key, ...] = (("input", "uri"), ("output", "uri"), ("prompt", "template_file"))
_HUB_OR_PATH_KEYS: tuple[Key, ...] = (("model", "uri"), ("model", "tokenizer"), ("model", "adapter"))
_NOW = re.compile(r"(?<!\\)\$\{now(?::([^}]*))?\}")
_ENVIRONMENT_NAME = re.compile(r"oc\.env:\s*\\?['\"]?(\w+)")
_LEADING_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def load_job(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Job:
    """Read a job file, apply `key=value` overrides, and check the result. Raises `JobError` if it is wrong."""
    environment: dict[str, str] = {}
    try:
        layer = file_layer(locate(os.fspath(path), str(Path.cwd())))
        for override in overrides:
            layer.update(override_layer(override))
        names = _ENVIRONMENT_NAME.findall(json.dumps(layer.values))
        environment = {name: os.environ[name] for name in names if name in os.environ}
        values = _interpolate(layer)
        _locate_paths(values, layer)
        try:
            job = Job.model_validate({"input": {}, "model": {}, "output": {}} | values)
        except ValidationError as error:
            raise JobError(explain(error, layer)) from None
    except JobError as error:
        raise JobError(Redactor(environment, []).clean(str(error))) from None
    job._environment = environment
    return job


def _leaves(container: Any, key: Key = ()) -> Iterator[tuple[Any, Any, Key]]:
    """Each scalar as (its container, its name or index there, its key)."""
    for name, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            yield from _leaves(value, (*key, str(name)))
        else:
            yield container, name, (*key, str(name))


def _interpolate(layer: Layer) -> dict[str, Any]:
    values = json.loads(json.dumps(layer.values))
    literals = {
        (section, name): values[section].pop(name)
        for section, name in LITERAL_KEYS
        if isinstance(values.get(section), dict) and name in values[section]
    }
    # `now` is filled in here: an OmegaConf resolver is global, and would collide with Hydra's of that name.
    now = datetime.now(UTC)
    for container, name, key in _leaves(values):
        if container[name] == "???":
            dotted = ".".join(key)
            raise JobError(f"{layer.origin_of(key).label}: {dotted} must be given. Add {dotted}=VALUE to the command.")
        if isinstance(container[name], str):
            container[name] = _NOW.sub(lambda m: now.strftime((m[1] or "%Y-%m-%d").strip("'\"")), container[name])
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
        reason = str(error).splitlines()[0].split("while resolving interpolation: ")[-1].strip('"')
        raise JobError(
            f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}. "
            "${...} takes another key, oc.env:NAME or now:FORMAT; write \\${ for the characters themselves."
        ) from None
    for (section, name), value in literals.items():
        resolved[section][name] = value
    return resolved


def _locate_paths(values: dict[str, Any], layer: Layer) -> None:
    for container, name, key in _leaves(values):
        if key[:2] in _PATH_KEYS + _HUB_OR_PATH_KEYS and type(container[name]) in (str, int) and container[name] != "":
            text = str(container[name])
            path = locate(text, _folder_of(key, layer))
            if key[:2] in _PATH_KEYS or text.startswith((".", "~")) or Path(path).is_dir():
                container[name] = path


def _folder_of(key: Key, layer: Layer) -> str:
    """A path that starts with ${other.key} is relative to wherever that other key was given."""
    written = next((container[name] for container, name, found in _leaves(layer.values) if found == key), None)
    if isinstance(written, str) and (reference := _LEADING_REFERENCE.match(written)):
        source = tuple(reference[1].split("."))
        if source in layer.origins:
            return _folder_of(source, layer)
    return layer.origin_of(key).folder


def job_file_schema() -> dict[str, Any]:
    """The JSON Schema of a job file, for editors."""
    schema = Job.model_json_schema()
    schema["properties"]["extends"] = {
        "description": "Job files that this one is laid over, in order. null clears an inherited key.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    # Any key may be inherited, cleared with null or filled in by ${...}.
    deferred = [{"type": "null"}, {"type": "string", "pattern": r"\$\{|^\?\?\?$"}]
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        for name, entry in section["properties"].items():
            notes = {note: entry.pop(note) for note in ("description", "default") if note in entry}
            entry.pop("title", None)
            section["properties"][name] = notes | {"anyOf": entry.get("anyOf", [entry]) + deferred}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
