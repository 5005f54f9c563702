"""From stacked layers to one checked `Job`: references, paths and types."""

import json
import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.catalogs import locate_catalog
from rowmill.schemas.errors import JobError
from rowmill.schemas.explain import explain
from rowmill.schemas.interpolation import NOW, Interpolator
from rowmill.schemas.job import Job
from rowmill.schemas.keys import (
    CATALOG_KEYS,
    FALLBACK,
    HUB_OR_PATH_KEYS,
    PATH_KEYS,
    PYTHON_KEYS,
    Key,
    dotted,
    is_data,
    is_gguf,
    is_literal,
    leaves,
    setting_of,
)
from rowmill.schemas.layers import Callables, Layer, locate
from rowmill.schemas.secrets import Redactor

# The placeholder URI of an input that has none, or gets one later.
NOWHERE = "none://"
Kind = TypeVar("Kind", bound=Job)
_ENVIRONMENT_NAME = re.compile(r"oc\.env:\s*\\?['\"]?(\w+)")
_LEADING_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
# Each step and combination has its own copy of the shared keys.
_MAX_VALUES_IN_ALL, _MAX_CHARACTERS_IN_ALL = 500_000, 128 << 20


@dataclass
class Loading:
    """The state that all the jobs of one file share while they are loaded, to bound their total size."""

    interpolator: Interpolator = field(default_factory=Interpolator)
    values: int = 0
    characters: int = 0

    def count(self, layer: Layer) -> None:
        is_first = not self.values
        sizes = [len(str(at[name])) for at, name, _ in leaves(layer.values)]
        self.values += max(len(sizes), len(layer.origins))
        self.characters += sum(sizes)
        if not is_first and (self.values > _MAX_VALUES_IN_ALL or self.characters > _MAX_CHARACTERS_IN_ALL):
            raise JobError(
                f"{layer.origin_of(()).label}: its steps and combinations come to over {_MAX_VALUES_IN_ALL:,} values "
                f"or {_MAX_CHARACTERS_IN_ALL:,} characters. Split the file, and keep data in the input."
            )


def resolve_job(layer: Layer, kind: type[Kind], loading: Loading, only: Container[str] | None = None) -> Kind:
    """Build and validate a job. With `only`, just these sections are kept, and model and input need no URI."""
    loading.count(layer)
    names = _ENVIRONMENT_NAME.findall(json.dumps(layer.values))
    environment = {name: os.environ[name] for name in names if name in os.environ}
    try:
        values = loading.interpolator.resolve(layer)
        _locate_paths(values, layer)
        for key in CATALOG_KEYS:
            _locate_catalog(values, layer, tuple(key.split(".")))
        stored_servers = {key[: key.index("mcp") + 2] for key in _server_keys(values) if layer.origin_of(key).is_stored}
        _locate_servers(values, layer)
        if only is not None:
            values = {name: value for name, value in values.items() if name in only} | {"model": {"uri": "none"}}
            if isinstance(values.setdefault("input", {}), dict):
                values["input"].setdefault("uri", NOWHERE)
        try:
            job = kind.model_validate({"input": {}, "model": {}, "output": {}} | values)
        except ValidationError as error:
            raise JobError(explain(error, layer)) from None
        attempts = attempt_jobs(job, layer) if job.errors.fallback else [job]
    except JobError as error:
        raise JobError(Redactor(environment, []).clean(str(error))) from None
    job._environment = environment
    job._interpolated = frozenset(dotted(key) for at, name, key in leaves(layer.values) if "${" in str(at[name]))
    job._reads_clock = any(NOW.search(str(at[name])) for at, name, key in leaves(layer.values) if not is_literal(key))
    functions = [(at[name], layer.origin_of(key)) for at, name, key in leaves(values) if dotted(key) in PYTHON_KEYS]
    job._stored_python = frozenset(name for name, origin in functions if origin.is_stored)
    job._stored_python |= _stored_commands(attempts, stored_servers)
    job._callables = Callables({name: origin.callables[name] for name, origin in functions if name in origin.callables})
    return job


def _locate_paths(values: dict[str, Any], layer: Layer) -> None:
    written = {key: at[name] for at, name, key in leaves(layer.values)}
    for container, name, key in leaves(values):
        if (
            dotted(key) in PATH_KEYS + PYTHON_KEYS + HUB_OR_PATH_KEYS
            and type(container[name]) in (str, int)
            and container[name] != ""
            and not (is_data(key) and (len(setting_of(key)) > 2 or str(container[name]).lstrip().startswith("{")))
        ):
            text = str(container[name])
            path = locate(text, _folder_of(key, layer, written))
            is_path = dotted(key) not in HUB_OR_PATH_KEYS or text.startswith((".", "~"))
            if is_path or (os.path.isfile(path) and is_gguf(text)) or os.path.isdir(path):  # noqa: PTH112, PTH113  Unlike pathlib, they never raise.
                container[name] = path


def _locate_catalog(values: dict[str, Any], layer: Layer, key: Key) -> None:
    catalog: Any = values
    for name in key:
        catalog = catalog.get(name) if isinstance(catalog, dict) else None
    if isinstance(catalog, dict):
        written = {leaf: at[name] for at, name, leaf in leaves(layer.values)}
        locate_catalog(catalog, lambda name, path: locate(path, _folder_of((*key, name), layer, written)))


def _server_keys(values: dict[str, Any]) -> list[Key]:
    """The keys that decide what an MCP server runs. Its folder and its variables do, as much as its command."""
    settings = {key: setting_of(key) for _, _, key in leaves(values)}
    of_servers = {key: inner for key, inner in settings.items() if inner[:2] == ("episode", "mcp") and len(inner) > 3}
    return [key for key, inner in of_servers.items() if inner[2].isdecimal() and inner[3] in ("command", "cwd", "env")]


def _stored_commands(attempts: Sequence[Job], stored: set[Key]) -> set[str]:
    """The commands of the MCP servers that an output folder has a say in. `stored` are the keys of those servers."""
    commands = set()
    for number, job in enumerate(attempts):
        for at, server in enumerate(job.episode.mcp):
            key = ("episode", "mcp", str(at))
            commands |= {server.reference} if stored & {key, (*FALLBACK, str(number - 1), *key)} else set()
    return commands


def _locate_servers(values: dict[str, Any], layer: Layer) -> None:
    """Let each MCP server start in the folder where its command was written, which its relative paths start from."""
    for key in _server_keys(values):
        server: Any = values
        for name in key[: key.index("mcp") + 2]:
            server = server[int(name) if isinstance(server, list) else name]
        if setting_of(key)[3] == "command" and "://" not in (folder := layer.origin_of(key).folder):
            server["cwd"] = server.get("cwd") or folder


def _folder_of(key: Key, layer: Layer, written: dict[Key, Any]) -> str:
    """A path that starts with ${other.key} is relative to wherever that other key was given."""
    if reference := _LEADING_REFERENCE.match(str(written.get(key))):
        source = tuple(reference[1].split("."))
        if source in layer.origins:
            return _folder_of(source, layer, written)
    return layer.origin_of(key).folder
