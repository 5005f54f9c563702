"""The program that runs a job's Python tools and its environment. Each episode has one process of it."""

import ast
import asyncio
import gc
import inspect
import math
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from rowmill.runner.tools.arguments import InvalidCall
from rowmill.runner.tools.host import Channel
from rowmill.runner.tools.replies import (
    SetupError,
    ToolFailure,
    ToolReply,
    checked_text,
    error_reply,
    text_of,
    without_addresses,
)
from rowmill.runner.tools.seeding import Seeder
from rowmill.runner.tools.signatures import BadSignature, Signature, definition_of, named_parameters
from rowmill.runner.tools.sources import ModuleSource, SourceFinder

TOOLS, ENVIRONMENT = "episode.tools", "episode.environment"
_NOT_THE_USERS = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), "<frozen", "<string>")


class Reference(NamedTuple):
    """A module of `PythonTools.sources`, or a name in it. Without a module, `name` is a key of the pickled dict."""

    module: str | None
    name: str | None


@dataclass
class PythonTools:
    """All that it takes to run the job's Python on any machine."""

    tools: list[Reference]
    environment: Reference | None
    sources: dict[str, ModuleSource]
    # Where else to look for modules.
    path: list[str]
    # The functions and classes of a job's dict, and pairs of a function and its resolved hints.
    pickled: bytes | None

    @property
    def key(self) -> str:
        return TOOLS if self.tools else ENVIRONMENT

    def load(self) -> None:
        self._loaded = _Loaded(self)

    def serve(self, channel: Channel) -> None:
        episode = _Episode(self, getattr(self, "_loaded", None))
        while request := channel.receive():
            with channel.answering(request) as values:
                values.append(getattr(episode, request.method)(*request.arguments))
        episode.close()


class _Loaded:
    """The user's files, once they have run."""

    def __init__(self, program: PythonTools) -> None:
        self._program = program
        sys.meta_path.insert(0, SourceFinder(program.sources))
        sys.path += [folder for folder in program.path if folder not in sys.path]
        self.seeder, path = Seeder(), set(sys.path)
        self.seeder.seed(0)  # A file may draw at its top.
        self._objects: dict[str | None, Any]
        with _setting_up(program.key):
            self._objects, hints = pickle.loads(program.pickled) if program.pickled else ({}, [])
        for function, resolved in hints:
            function.__annotations__ = resolved
        self.functions: dict[str, Callable[..., Any]] = {}
        # By name, for the functions and for the environment's methods.
        self.signatures: dict[str, Signature] = {}
        for name, function in (pair for reference in program.tools for pair in self._functions(reference)):
            self.add(TOOLS, name, function)
            self.functions[name] = function
        self.factory = program.environment and self._resolve(ENVIRONMENT, program.environment)
        if inspect.isclass(self.factory):
            for name in _method_names(self.factory):
                method = getattr(self.factory, name)
                is_static = isinstance(inspect.getattr_static(self.factory, name), staticmethod)
                self.add(ENVIRONMENT, name, method if is_static else MethodType(method, self.factory))
        self.added_folders = [str(Path(folder).absolute()) for folder in sys.path if folder not in path]
        if "numpy" in sys.modules:
            import_module("numpy.random")  # NumPy leaves that until its first use, which would be in every episode.

    def add(self, key: str, name: str, function: Callable[..., Any]) -> None:
        try:
            if name in self.signatures:
                raise BadSignature("another tool has that name. Rename one of them, or name it only once")
            self.signatures[name] = Signature(name, function)
        except BadSignature as error:
            raise SetupError(f"{key}: {_place_of(function)}{name}: {error}.") from None

    def _module(self, key: str, name: str) -> ModuleType:
        with _setting_up(key):
            return import_module(name)

    def _resolve(self, key: str, reference: Reference) -> Any:
        if reference.module is None:
            return self._objects[reference.name]
        module = self._module(key, reference.module)
        if not callable(found := vars(module).get(reference.name or "")):
            own = [name for name, value in vars(module).items() if callable(value) and _is_defined_in(module, value)]
            raise SetupError(
                f"{key}: {Path(module.__file__ or '').name} has no function or class {reference.name!r}. "
                f"Choose from {', '.join(own) or 'those of another file'}."
            )
        return found

    def _functions(self, reference: Reference) -> list[tuple[str, Any]]:
        if reference.module and not reference.name:
            return self._public_functions(reference.module)
        function = self._resolve(TOOLS, reference)
        name = reference.name if reference.module and reference.name else _name_of(function)
        if inspect.isclass(function):
            raise SetupError(f"{TOOLS}: {name} is a class. Name it under {ENVIRONMENT}, or name a function.")
        return [(name, function)]

    def _public_functions(self, name: str) -> list[tuple[str, Any]]:
        module, source = self._module(TOOLS, name), self._program.sources[name]
        members, file = vars(module), Path(source.file or "").name
        if (names := members.get("__all__")) is None:
            # A decorator may hide where a function is from, but not its `def`.
            kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
            written = {node.name for node in ast.parse(source.text).body if isinstance(node, kinds)}
            public = {name: value for name, value in members.items() if not name.startswith("_")}
            names = [name for name, value in public.items() if name in written or _is_function_of(module, value)]
            if hidden := [name for name in names if not callable(members[name])]:
                raise SetupError(f"{TOOLS}: in {file}: {hidden[0]} is no longer a function. Remove its decorator.")
        elif absent := [name for name in names if name not in members]:
            raise SetupError(f"{TOOLS}: in {file}: __all__ lists {absent[0]!r}, which is not there. Remove it.")
        functions = [(name, members[name]) for name in names]
        if not (functions := [pair for pair in functions if callable(pair[1]) and not inspect.isclass(pair[1])]):
            raise SetupError(
                f"{TOOLS}: {file} defines no public function. Write one, or name a class as {ENVIRONMENT}."
            )
        return functions


class _Episode:
    """One episode's state. The public methods are the requests that the worker may make."""

    def __init__(self, program: PythonTools, loaded: _Loaded | None) -> None:
        self._program, self._inherited = program, loaded
        self._environment: Any = None

    @cached_property
    def _loaded(self) -> _Loaded:
        return self._inherited or _Loaded(self._program)

    @cached_property
    def _runner(self) -> asyncio.Runner:
        return asyncio.Runner()

    def start(self, seed: int) -> None:
        try:
            self._loaded.seeder.seed(seed)
        except (
            SetupError
        ) as error:  # In a run the files have loaded before, so this may pass, as a locked database does.
            raise ToolFailure("tool_crashed", str(error), retryable=True) from None

    def describe(self) -> dict[str, Any]:
        """The tools and what `reset` takes. As in TRL, one environment is made to look at, and never reset."""
        loaded, columns, required = self._loaded, [], []
        takes_any = False
        if loaded.factory:
            with _setting_up(ENVIRONMENT, "Mend it; it is called without arguments"):
                self._make_environment()
            kind = type(self._environment)
            if not callable(reset := getattr(self._environment, "reset", None)):
                raise SetupError(f"{ENVIRONMENT}: {kind.__name__} has no method reset. Add reset(self, **row).")
            takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(reset).parameters.values())
            columns = [one.name for one in named_parameters(reset)]
            required = [one.name for one in named_parameters(reset) if one.default is one.empty]
            if self._grader and any(one.default is one.empty for one in named_parameters(self._grader)):
                raise SetupError(
                    f"{ENVIRONMENT}: {_place_of(self._grader)}get_reward is given no arguments. "
                    "Keep what it needs in reset."
                )
        return {
            "tools": [signature.tool for signature in loaded.signatures.values()],
            "has_reward": bool(self._grader),
            "reset_columns": None if takes_any else columns,
            "required_columns": required,
            "folders": loaded.added_folders,
        }

    def reset(self, row: dict[str, Any]) -> str | None:
        with _failing_as("making the environment"):
            self._make_environment()
        with _failing_as("reset"):
            observation = self._run(self._environment.reset, **row)
            return None if observation is None else checked_text(text_of(observation, "reset"), "reset")

    def call(self, name: str, arguments: str) -> ToolReply:
        if name not in self._loaded.functions and self._environment is None:
            raise ToolFailure("environment_failed", f"{name} was called before reset. Reset the environment first.")
        try:
            positional, keywords = self._loaded.signatures[name].bind(arguments)
            function = self._loaded.functions[name] if name in self._loaded.functions else self._method(name)
            reply = ToolReply(text_of(self._run(function, *positional, **keywords), name))
        except ToolFailure:
            raise
        except InvalidCall as refusal:
            reply = error_reply(str(refusal))
        except BaseException as error:
            print(f"{name} raised an exception: {_located(error)}", file=sys.stderr)  # For the log.
            is_telling = isinstance(error, Exception) and _message(error)
            reply = error_reply(_message(error) if is_telling else _with_type(error))
        return reply._replace(text=checked_text(reply.text, name))

    def reward(self) -> float:
        with _failing_as("get_reward"):
            reward = self._run(self._grader)
            if hasattr(reward, "__float__") and not isinstance(reward, str) and math.isfinite(reward):
                return float(reward)
            shown = without_addresses(ascii(reward))[:80]
        raise ToolFailure("environment_failed", f"get_reward returned {shown}. Make it return a finite number.", True)

    def close(self) -> None:
        """Let go of all that is the episode's own, so that its files are flushed and its `__del__` methods run."""
        if "_runner" in vars(self):
            self._runner.close()
        self._environment = None
        gc.collect()
        if not self._inherited:
            for name in self._program.sources.keys() & sys.modules.keys():
                vars(sys.modules[name]).clear()
            vars(self).clear()
            gc.collect()

    @property
    def _grader(self) -> Any:
        return getattr(self._environment, "get_reward", None)

    def _method(self, name: str) -> Any:
        return getattr(self._environment, name)

    def _make_environment(self) -> None:
        self._environment = self._run(self._loaded.factory)
        if not inspect.isclass(self._loaded.factory):
            for name in _method_names(type(self._environment)):
                self._loaded.add(ENVIRONMENT, name, self._method(name))

    def _run(self, function: Any, /, *positional: Any, **keywords: Any) -> Any:
        """Call a sync or an async function. A sync one runs outside the loop, so that it may start one of its own."""

        async def awaited() -> Any:
            return await result

        result = function(*positional, **keywords)
        return self._runner.run(awaited()) if inspect.isawaitable(result) else result


def _method_names(kind: type) -> list[str]:
    """The methods that are tools, in TRL's order."""
    names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def _is_defined_in(module: ModuleType, value: Any) -> bool:
    return getattr(value, "__module__", None) == module.__name__


def _is_function_of(module: ModuleType, value: Any) -> bool:
    return callable(value) and inspect.isfunction(inspect.unwrap(value)) and _is_defined_in(module, value)


def _name_of(function: Any) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _place_of(function: Any) -> str:
    code = getattr(definition_of(function), "__code__", None)
    return f"in {Path(code.co_filename).name}, line {code.co_firstlineno}: " if code else ""


@contextmanager
def _setting_up(key: str, fix: str = "Mend the file") -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except BaseException as error:
        raise SetupError(f"{key}: {_located(error)}. {fix}.") from None


@contextmanager
def _failing_as(step: str) -> Iterator[None]:
    try:
        yield
    except (ToolFailure, SetupError):
        raise
    except BaseException as error:
        sentence = f"{step} failed: {_located(error)}. Mend the environment, or this row."
        raise ToolFailure("environment_failed", sentence, retryable=True) from None


def _located(error: BaseException) -> str:
    """An exception as one line, with the last line of the user's code that it passed."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "<string>", error.lineno or 1))
    library = f"-packages{os.sep}"
    own = [(file, line) for file, line in places if not file.startswith(_NOT_THE_USERS) and library not in file]
    text = " ".join(without_addresses(_with_type(error)[:500]).split()).rstrip(".")
    place = f"in {Path(own[-1][0]).name}, line {own[-1][1]}: " if own else ""
    return (place + text).encode(errors="backslashreplace").decode()


def _with_type(error: BaseException) -> str:
    return ": ".join(filter(None, [type(error).__name__, _message(error)]))


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # Its own `__str__` failed.
        return ""
