"""From a job file and overrides to a checked `Job`."""

import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rowmill.schemas.errors import JobError
from rowmill.schemas.explain import explain
from rowmill.schemas.interpolation import TooCostlyError, resolve
from rowmill.schemas.job import Job
from rowmill.schemas.keys import DATA_KEYS, HUB_OR_PATH_KEYS, PATH_KEYS, Key, dotted, is_literal, leaves
from rowmill.schemas.layers import Layer, Origin, file_layer, locate, override_layer
from rowmill.schemas.secrets import Redactor

_NOW = re.compile(r"(?<!\\)\$\{now(?::([^}\ud800-\udfff]*))?\}")
_ENVIRONMENT_NAME = re.compile(r"oc\.env:\s*\\?['\"]?(\w+)")
_LEADING_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
# OmegaConf parses all of a text that has a reference, at some 500 bytes of memory for each character.
_MOST_PARSED_CHARACTERS = 500_000


def load_job(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Job:
    """Read a job file, apply `key=value` overrides, and check the result. Raises `JobError` if it is wrong."""
    return _resolve(lambda: file_layer(locate(os.fspath(path), str(Path.cwd()))), overrides)


def stored_job(settings: dict[str, Any], overrides: Sequence[str]) -> Job:
    """The job that an output folder records. It may be a stranger's, so it reads no environment variable, and runs
    no code of the model's unless an override allows that."""
    values = json.loads(json.dumps(settings))
    values["model"]["trust_remote_code"] = False
    for container, name, key in leaves(values):
        if isinstance(container[name], str) and not is_literal(key):
            container[name] = re.sub(r"(\\*)\$\{", r"\1\1\\${", container[name])
    return _resolve(lambda: Layer(values, {(): Origin("the stored job", str(Path.cwd()))}), overrides)


def _resolve(read: Callable[[], Layer], overrides: Sequence[str]) -> Job:
    environment: dict[str, str] = {}
    try:
        layer = read()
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
    job._interpolated = frozenset(dotted(key) for at, name, key in leaves(layer.values) if "${" in str(at[name]))
    job._reads_clock = any(_NOW.search(str(at[name])) for at, name, key in leaves(layer.values) if not is_literal(key))
    return job


def _interpolate(layer: Layer) -> dict[str, Any]:
    values = json.loads(json.dumps(layer.values))
    literals = {}
    for container, name, key in leaves(values):
        if is_literal(key):
            literals[key], container[name] = container[name], ""
    # `now` is filled in here: an OmegaConf resolver is global, and would collide with Hydra's of that name.
    now = datetime.now(UTC)
    for container, name, key in leaves(values):
        if container[name] == "???":
            path = ".".join(key)
            raise JobError(f"{layer.origin_of(key).label}: {path} must be given. Add {path}=VALUE to the command.")
        if isinstance(container[name], str):
            container[name] = _NOW.sub(lambda m: now.strftime((m[1] or "%Y-%m-%d").strip("'\"")), container[name])
    texts = [str(container[name]) for container, name, _ in leaves(values)]
    if (parsed := sum(len(text) for text in texts if "${" in text)) > _MOST_PARSED_CHARACTERS:
        raise JobError(
            f"{layer.origin_of(()).label}: its texts with ${{...}} have over {_MOST_PARSED_CHARACTERS:,} characters. "
            "Give a long text a key of its own under params, and refer to that."
        )
    try:
        resolved = resolve(values, len(texts)) if parsed else values
    except (TooCostlyError, RecursionError):
        raise JobError(
            f"{layer.origin_of(()).label}: its ${{...}} references expand to too much, or lie too deep. "
            "Use fewer that refer to other references, and keep data in the input."
        ) from None
    except OmegaConfBaseException as error:
        key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
        reason = str(error).splitlines()[0].split("while resolving interpolation: ")[-1].strip('"')
        raise JobError(
            f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}. "
            "${...} takes another key, oc.env:NAME or now:FORMAT; write \\${ for the characters themselves."
        ) from None
    for container, name, key in leaves(resolved):
        container[name] = literals.get(key, container[name])
    return resolved


def _locate_paths(values: dict[str, Any], layer: Layer) -> None:
    for container, name, key in leaves(values):
        if (
            dotted(key) in PATH_KEYS + HUB_OR_PATH_KEYS
            and type(container[name]) in (str, int)
            and container[name] != ""
            and not (key[:2] in DATA_KEYS and (len(key) > 2 or str(container[name]).lstrip().startswith("{")))
        ):
            text = str(container[name])
            path = locate(text, _folder_of(key, layer))
            if dotted(key) in PATH_KEYS or text.startswith((".", "~")) or os.path.isdir(path):  # noqa: PTH112  It never raises.
                container[name] = path


def _folder_of(key: Key, layer: Layer) -> str:
    """A path that starts with ${other.key} is relative to wherever that other key was given."""
    written = next((container[name] for container, name, found in leaves(layer.values) if found == key), None)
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
