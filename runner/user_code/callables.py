"""The version of a function that a job's dict holds: a digest of its code and of all that it refers to, in memory."""

import copyreg
import dataclasses
import dis
import hashlib
import os
import pkgutil
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from loguru import logger

from rowmill.runner.user_code.scripts import USER_CODE_LOCK, find_top_module, is_library_module
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import describe

_PLAIN = (type(None), bool, int, float, complex, str)
# The flag of a compiled class.
_IMMUTABLE_TYPE = 1 << 8
# Where code is written changes no result, so its file and lines are left out.
_CODE = ("code", "consts", "names", "varnames", "freevars", "argcount", "kwonlyargcount", "flags", "exceptiontable")
_ENVIRONMENT = ("environ", "environb", "getenv", "getenvb", "expandvars")
# Methods that look the names in a text up among their caller's variables, as in `frame.query("x > @limit")`.
_EVALUATING = ("eval", "query", "sql")
# What Python keeps for itself in a class or a module.
_BOOKKEEPING = (
    "__builtins__", "__cached__", "__dict__", "__file__", "__firstlineno__", "__loader__", "__path__", "__slotnames__",
    "__spec__", "__warningregistry__", "__weakref__", "_abc_impl",
)  # fmt: skip


def callable_version(function: Any, key: str) -> str:
    """Equal in any process for an unchanged function. New each time if it refers to a value that cannot be read."""
    try:
        with USER_CODE_LOCK:
            return _digest(function, {})
    except Exception as error:  # An object's own `__reduce__` may raise anything.
        logger.info("{}: no result is reused, since changes to the function cannot be seen: {}", key, describe(error))
        return uuid.uuid4().hex


def _digest(value: Any, seen: dict[int, tuple[str, Any]]) -> str:
    """`seen` has digests by id. It also holds each value, so that no other gets its id."""
    if type(value) in _PLAIN:
        return repr(value)
    if type(value) in (bytes, bytearray):
        return hashlib.sha256(value).hexdigest()
    if id(value) not in seen:
        seen[id(value)] = f"cycle through {getattr(value, '__qualname__', '')}", value
        parts = [_digest(part, seen) for part in _parts(value)]
        is_unordered = type(value) in (set, frozenset)
        seen[id(value)] = digest(type(value).__name__, sorted(parts) if is_unordered else parts), value
    return seen[id(value)][0]


def _parts(value: Any) -> Iterable[Any]:
    """What decides how a value behaves. A library's modules, classes and functions count by name."""
    if type(value) in (tuple, list, set, frozenset):
        return value
    if type(value) in (dict, MappingProxyType):
        return [*value, *value.values()]
    if value is os.environ or value is os.getenv:
        return sorted(os.environ.items())
    match value:
        case CodeType():
            return [getattr(value, f"co_{name}") for name in _CODE]
        case ModuleType():
            return [value.__name__] if is_installed(value.__name__) else _members(value)
        case type() | FunctionType() if _is_from_library(value):
            return value.__module__, value.__qualname__
        case type() if "__pydantic_fields__" in vars(value):
            return value.__bases__, *_model_parts(value)
        case type():
            return value.__bases__, _members(value)
        case FunctionType():
            return _function_parts(value)
        case MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return value.fget, value.fset
        case cached_property():
            return [value.func]
    # Any other object counts as what pickle would store of it.
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A name, as for a compiled function or one under functools.cache.
        return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return [*parts, getattr(value, "__wrapped__", None)]


def _members(owner: type | ModuleType) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in sorted(vars(owner).items()) if name not in _BOOKKEEPING]


def _model_parts(model: Any) -> list[Any]:
    """A pydantic model as it was written. What pydantic derives from that holds memory addresses."""
    derived = ("__pydantic_", "__signature__")
    members = [(name, value) for name, value in _members(model) if not name.startswith(derived)]
    fields = {name: field.asdict() for name, field in model.__pydantic_fields__.items()}
    kinds = (
        getattr(model.__pydantic_decorators__, kind.name) for kind in dataclasses.fields(model.__pydantic_decorators__)
    )
    return [members, fields, [(name, decorator.info) for kind in kinds for name, decorator in kind.items()]]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    if is_installed(function.__globals__.get("__name__")):  # A library's wrapper, as from a decorator.
        return
    instructions = list(_instructions(function.__code__))
    for at, instruction in enumerate(instructions):
        name, is_global = instruction.argval, instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if name == "import_module" or (is_global and name in ("eval", "exec", "globals", "__import__")):
            raise TypeError(f"it calls {name}()")
        if is_global:
            yield function.__globals__.get(name)
        elif _is_attribute(instruction, _ENVIRONMENT):
            keys = _literal_arguments(instructions[at + 1 :]) if name in ("environ", "getenv") else None
            yield os.environ.get(str(keys[0])) if keys else os.environ
        elif _is_attribute(instruction, _EVALUATING):
            if (texts := _literal_arguments(instructions[at + 1 :])) is None:
                raise TypeError(f"it calls .{name}() with more than literals")
            words = (word for text in texts for word in re.findall(r"\w+", str(text)))
            yield [function.__globals__.get(word) for word in words]
        elif instruction.opname == "IMPORT_NAME":
            level, names = instructions[at - 2].argval, instructions[at - 1].argval
            if level or not is_installed(name):
                yield __import__(name, function.__globals__, None, names, level)


def _is_attribute(instruction: dis.Instruction, names: Sequence[str]) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and instruction.argval in names


def _literal_arguments(following: list[dis.Instruction]) -> list[Any] | None:
    """The arguments of the call, `.get` or subscript that these instructions make. None unless all are literals."""
    literals = []
    for instruction in following:
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            literals.append(instruction.argval)
        elif instruction.opname not in ("KW_NAMES", "PRECALL", "PUSH_NULL") and not _is_attribute(instruction, ["get"]):
            is_complete = instruction.opname in ("CALL", "CALL_KW", "BINARY_SUBSCR") or instruction.argrepr == "[]"
            return literals if is_complete else None
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and of the functions inside it."""
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_from_library(value: type | FunctionType) -> bool:
    """`__module__` alone does not tell, since `functools.wraps` copies it."""
    if isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE:
        return True
    with suppress(ValueError, AttributeError):
        return (
            is_installed(value.__module__) and pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__}") is value
        )
    return False


def is_installed(module: str | None) -> bool:
    """Whether the module of this name is Python's, rowmill's or an installed package's, and so not the user's."""
    top = (module or "").partition(".")[0]
    return top != "__main__" and is_library_module(top, find_top_module(top))
