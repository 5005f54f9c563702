"""Turns a job's `episode` into programs that can run anywhere, each with a digest of all that it is made of."""

import importlib.util
import inspect
import posixpath
import re
import sys
import typing
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from rowmill.runner.tools.mcp_tools import McpTools, digest_of_file
from rowmill.runner.tools.python_tools import ENVIRONMENT, TOOLS, PythonTools, Reference
from rowmill.runner.tools.signatures import definition_of
from rowmill.runner.tools.sources import ModuleSource
from rowmill.runner.user_code import may_run
from rowmill.runner.user_code.callables import callable_version, is_installed
from rowmill.runner.user_code.scripts import Script, find_top_module, is_library, is_library_module
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, describe
from rowmill.schemas.fields import CALLABLE, names_a_function
from rowmill.schemas.job import Job
from rowmill.schemas.layers import read_text

# A new credential changes no result, but any other variable may.
CREDENTIAL = re.compile(r"(?i)(?:^|_)(?:\w*KEY|\w*TOKEN|SECRET|PASSWORD|PASSWD|PAT|CREDENTIALS?)$")
_SHORTEST_CREDENTIAL = 6
# The password in a URI or in a connection string.
_PASSWORD = re.compile(r"(?i)(?:(?<=://)[^/@\s:]*:(?=[^/\s]+@)|(?:password|pwd|key|token|sig)=)([^/;&@\s]+)")
_SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


def python_program(job: Job, folders: list[str]) -> tuple[PythonTools, str]:
    """The program for `tools` and `environment`, and its version. `folders` are those that they add to `sys.path`."""
    named = [(TOOLS, text) for text in job.episode.tools]
    named += [(ENVIRONMENT, job.episode.environment)] if job.episode.environment else []
    for key, text in named:
        if not may_run(job, text):
            raise _stored(key, "Python", f"{key}={'FILE.py' if key == TOOLS else 'FILE.py:NAME'}")
    callables = {text: job._callables[text] for _, text in named if text.startswith(CALLABLE)}
    files = {text: _file_and_name(text) for _, text in named if text not in callables}
    keys = {files[text][0]: key for key, text in named if text in files}
    sources, modules, path = _collect(keys, folders)
    references = [
        Reference(modules[files[text][0]], files[text][1]) if text in files else Reference(None, text)
        for _, text in named
    ]
    hints = [pair for value in callables.values() for pair in _resolved_hints(value)]
    version = digest(
        [(key, reference if reference.module else None) for (key, _), reference in zip(named, references, strict=True)],
        {name: source.text for name, source in sources.items()},
        callables and callable_version([list(callables.values()), [hint for _, hint in hints]], named[0][0]),
    )
    program = PythonTools(
        tools=references[: len(job.episode.tools)],
        environment=references[-1] if job.episode.environment else None,
        sources=sources,
        path=[*(str(Path(folder).absolute()) for folder in sys.path), *path],
        pickled=_pickled((callables, hints), named[0][0]) if callables else None,
    )
    return program, version


def _stored(key: str, what: str, override: str) -> JobError:
    return JobError(
        f"{key}: an output folder names this {what}, so it is not run. If you trust it, name it again: "
        f"add {override} to the command."
    )


def _file_and_name(text: str) -> tuple[str, str | None]:
    file, _, name = text.rpartition(":")
    return (file, name) if names_a_function(text) else (text, None)


def _collect(keys: dict[str, str], folders: list[str]) -> tuple[dict[str, ModuleSource], dict[str, str], list[str]]:
    """The user's modules by name, the module of each file in `keys`, and the folders that hold those files.

    All of them share one process, so a file that is both named and imported is one module.
    """
    sources: dict[str, ModuleSource] = {}
    scripts = []
    for file, key in keys.items():
        try:
            scripts.append(script := Script(file, read_text(file), folders + _folders_of(file)))
        except JobError as error:
            raise JobError(f"{key}: {error}") from None
        for name, spec in script.specs.items():
            locations = spec.submodule_search_locations
            source = ModuleSource(
                spec.origin, script.imported.get(name, ""), None if locations is None else list(locations)
            )
            if (other := sources.setdefault(name, source)).file != source.file:
                raise JobError(f"{key}: both {other.file} and {source.file} are imported as {name}. Rename one.")
    modules = {}
    for script in scripts:
        name = next((name for name, source in sources.items() if source.file == script.file), "")
        if not name:
            name = re.sub(r"\W", "_", posixpath.basename(script.file).removesuffix(".py"))
            while name in ("", "__main__", *sources) or is_library_module(name, find_top_module(name)):
                name += "_"
            sources[name] = ModuleSource(script.file, script.source)
        modules[script.file] = name
    return sources, modules, [folder for file in keys for folder in _folders_of(file)]


def _folders_of(file: str) -> list[str]:
    return [] if "://" in file else [posixpath.dirname(file)]


def _resolved_hints(value: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each function's hints as objects. Pickling leaves out the globals that only a hint in quotes names."""
    while isinstance(value, partial):
        value = value.func
    methods = [method for _, method in inspect.getmembers(value, inspect.isfunction)] if inspect.isclass(value) else []
    for function in map(definition_of, methods or [value]):
        if inspect.isfunction(function) and not is_installed(function.__module__):
            with suppress(Exception):  # Describing the tool reports it.
                yield function, typing.get_type_hints(function, include_extras=True)


def _pickled(value: Any, key: str) -> bytes:
    """The user's own functions go as they are in memory, since their files may have changed, or be elsewhere."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in sys.modules.copy().items():
            is_top = "." not in name and inspect.ismodule(module) and module.__name__ == name
            if is_top and name not in registered and not is_installed(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise JobError(
                f"{key}: tools run in processes of their own, and a function uses what cannot be copied there: "
                f"{describe(error)}. Make that inside the function, or name the function as FILE:NAME."
            ) from None


def mcp_program(job: Job, position: int) -> tuple[McpTools, str]:
    """The program for one of `episode.mcp`, and its version."""
    server, key = job.episode.mcp[position], f"episode.mcp.{position}"
    if not may_run(job, server.reference):
        raise _stored(key, "command", "'episode.mcp=[{command: [...]}]'")
    if importlib.util.find_spec("mcp") is None:
        raise JobError(f"{key}: MCP servers need the extra `mcp`. Run: pip install 'rowmill[mcp]'.")
    files = _files_of(server.command, Path(server.cwd or Path.cwd()))
    digests = {file: digest_of_file(file) or "" for file in files}
    credentials = {name: value for name, value in server.env.items() if CREDENTIAL.search(name)}
    passwords = [password for value in server.env.values() for password in _PASSWORD.findall(value)]
    program = McpTools(
        key=key,
        command=list(server.command),
        cwd=server.cwd,
        env=dict(server.env),
        shared=server.shared,
        credentials=[value for value in (*credentials.values(), *passwords) if len(value) >= _SHORTEST_CREDENTIAL],
        files={file: text for file, text in digests.items() if file.endswith(_SOURCE_SUFFIXES)},
    )
    variables = {name: value for name, value in server.env.items() if name not in credentials}
    return program, digest(server.command, variables, list(digests.values()), server.shared)


def _files_of(command: tuple[str, ...], folder: Path) -> list[str]:
    """The user's files that a command names, as in `server.py`, `--config=a.json` or `-m shop`, and their imports."""
    files, scripts = [], []
    for before, word in zip(("", *command), command, strict=False):
        path = folder / (word.partition("=")[2] if word.startswith("-") else word)
        with suppress(OSError, ValueError):  # The word is no path.
            if path.is_file() and not is_library(str(path)):
                files.append(str(path))
                if path.suffix == ".py":
                    scripts.append(Script(str(path), read_text(str(path)), [str(path.parent), str(folder)]))
        if before == "-m":
            scripts.append(Script(word, f"import {word}.__main__", [str(folder)]))
    imported = [spec.origin for script in scripts for _, spec in sorted(script.specs.items()) if spec.origin]
    return list(dict.fromkeys(files + imported))
