"""Reads job files and overrides into plain data, and stacks them, remembering where each key was written.

YAML 1.1 would read `no` as false, `12:30` as 750 and `1234e56` as a number. Here a bare value becomes a number or a
boolean only when nothing is lost; the rest stays text, and the schema converts it where a key wants another type.
"""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from rowmill.schemas.encodings import decode, without_code_fence
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.fields import CALLABLE
from rowmill.schemas.job import PROMPT_SOURCES
from rowmill.schemas.keys import (
    PYTHON_KEYS,
    SCHEMA_KEY,
    TEXT_KEYS,
    Key,
    dotted,
    is_data,
    is_literal,
    leaves,
    setting_of,
)
from rowmill.schemas.secrets import hide_uri_secrets

COMMAND_LINE = "command line"
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_NO_BREAK_SPACE = re.compile(r"^ *(\xa0|\w+:\xa0)", re.MULTILINE)
_RETYPE = "It has a no-break space, as text from a web page may. Type an ordinary one."
# Aliases and `extends` can make a small file expand without bound, so these hold for a job with all of its files.
_MAX_VALUES, _MAX_CHARACTERS, _MAX_FILES = 100_000, 16 << 20, 256
_MAX_BYTES = 4 << 20
# JSON does not pass through OmegaConf, which needs many stack frames for each level.
_DEEPEST_YAML, _DEEPEST_JSON = 48, 120


class Callables(dict[str, Any]):
    """A job's functions by the text that stands for each. Pickling empties it, since no worker process calls them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Callables, ()

    def add(self, function: Any) -> str:
        """Returns the text for `function`, which names it for people and is unique in the job."""
        named = function.func if isinstance(function, partial) else function
        named = named if hasattr(named, "__name__") else type(named)
        module, name = getattr(named, "__module__", None), named.__name__.strip("<>")
        texts = (
            f"{CALLABLE}{module}{f'/{n}' if n > 1 else ''}:{name if name.isidentifier() else 'f'}" for n in count(1)
        )
        return next(text for text in texts if self.setdefault(text, function) is function)


@dataclass(frozen=True)
class Origin:
    """Where a key was written."""

    label: str  # "job.yaml:12" or "command line"
    folder: str  # what a relative path written there is relative to
    # Whether the file is part of an output folder, or was reached through one.
    is_stored: bool = False
    callables: Callables = field(default_factory=Callables, compare=False)


@dataclass
class _Usage:
    """What a job's files have used of the limits above."""

    values: int = 0
    characters: int = 0
    files: int = 0


@dataclass
class Layer:
    """A job's settings as plain data, with the origin of each key."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)

    def origin_of(self, key: Key) -> Origin:
        """Where the key, or the nearest mapping around it, was written."""
        return next(self.origins[key[:depth]] for depth in range(len(key), -1, -1) if key[:depth] in self.origins)

    def update(self, above: "Layer") -> None:
        """Lay `above` over this layer: null clears a key, and a new prompt source replaces the old."""
        _merge(self.values, above.values, ())
        self.origins.update(above.origins)

    def copy(self) -> "Layer":
        return Layer(json.loads(json.dumps(self.values)), dict(self.origins))

    def moved(self, value: Any, source: Key, target: Key) -> "Layer":
        """A layer that gives the key `target` the value that was written at `source`."""
        below = [key for _, _, key in leaves(value)] if isinstance(value, dict | list) else []
        inner = {
            target + key[:depth]: self.origin_of(source + key[:depth]) for key in below for depth in range(len(key) + 1)
        }
        for part in reversed(target):
            value = {part: value}
        return Layer(value, {target: self.origin_of(source)} | inner).copy()


def _merge(below: dict[str, Any], above: dict[str, Any], key: Key) -> None:
    if setting_of(key) == ("prompt",) and any(above.get(source) is not None for source in PROMPT_SOURCES):
        for source in PROMPT_SOURCES:
            below.pop(source, None)
    for name, value in above.items():
        inner, old = (*key, name), below.get(name)
        # A step's null has yet to clear the default that it is laid over.
        if value is None and not (key[:1] == ("steps",) and (len(key) > 1 or old is None)):
            below.pop(name, None)
        elif not isinstance(value, dict) or setting_of(inner) == SCHEMA_KEY:
            below[name] = value
        elif isinstance(old, list) and value and value.keys() <= set(map(str, range(len(old)))):
            _merge(items := {str(at): item for at, item in enumerate(old)}, value, inner)
            below[name] = list(items.values())
        else:
            below[name] = old if isinstance(old, dict) else {}
            _merge(below[name], value, inner)


def locate(path: str, folder: str) -> str:
    """`path` as an absolute path or URI."""
    if "://" in path:
        return path
    if "://" in folder and not path.startswith(("/", "~")):
        protocol, rest = folder.split("://", 1)
        return f"{protocol}://{posixpath.normpath(posixpath.join(rest, path))}"
    return posixpath.normpath(Path(folder) / posixpath.expanduser(path))  # As in a shell, `~draft` may be a name.


def read_text(uri: str) -> str:
    """Read a small text file, local or remote, in UTF-8, UTF-16 or Windows-1252. Raises JobError."""
    try:
        if len(data := _read_remote(uri) if "://" in uri else _read_local(uri)) > _MAX_BYTES:
            raise JobError(
                f"{uri}: it is larger than {_MAX_BYTES >> 20} MiB. Check the path, and keep data in the input."
            )
        return decode(data, hide_uri_secrets(uri)).replace("\r\n", "\n")
    except FileNotFoundError:
        raise JobError(f"{uri}: no such file. Check the path.") from None
    except UnicodeDecodeError as error:
        raise JobError(f"{uri}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except ImportError:
        raise JobError(f"{uri}: its storage needs an extra of rowmill: `s3`, `gcs` or `azure`. Install it.") from None
    except (JobError, RunError):
        raise
    except Exception as error:  # Each storage library raises other exceptions.
        raise JobError(f"{uri}: cannot read it: {describe(error)}.") from None


def _read_local(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(_MAX_BYTES + 1)


def _read_remote(uri: str) -> bytes:
    import fsspec

    from rowmill.schemas.retries import fault_of, retried

    filesystem, path = fsspec.url_to_fs(uri)
    try:
        return retried(lambda: filesystem.cat_file(path))
    except Exception as error:
        if fault_of(error) != "passing":
            raise
        raise RunError(hide_uri_secrets(f"Cannot read {uri}: {describe(error)}. Run the command again.")) from None


def file_layer(uri: str, children: tuple[str, ...] = (), usage: _Usage | None = None) -> Layer:
    """A job file laid over the files that it extends. `children` are the files that extend this one."""
    if uri in children:
        raise JobError(f"{children[-1]}: extends: {uri} leads back to itself. Remove one of the `extends` keys.")
    folder = posixpath.dirname(uri)
    usage = usage or _Usage()
    usage.files += 1
    if usage.files > _MAX_FILES:
        raise JobError(f"{children[0]}: extends: it leads to over {_MAX_FILES} files. Name each base only once.")
    reader = _YamlReader(uri, folder, numbered=True, usage=usage)
    values = reader.parse(read_text(uri), ())
    if not isinstance(values, dict):
        raise JobError(f"{uri}: a job file holds keys such as input, model and output. `rowmill init` writes one.")
    layer = _bases(values, uri, folder, children, usage)
    is_stored = any("/_rowmill/" in file for file in (*children, uri))
    layer.update(Layer(values, {key: replace(origin, is_stored=is_stored) for key, origin in reader.origins.items()}))
    return layer


def _bases(values: dict[str, Any], name: str, folder: str, children: tuple[str, ...], usage: _Usage) -> Layer:
    """The stacked files that `values` extends. The key `extends` is removed from `values`."""
    parents = values.pop("extends", None) or []
    layer = Layer()
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise JobError(f"{name}: extends: give a path or a list of paths.")
        layer.update(file_layer(locate(parent, folder), (*children, name), usage))
    return layer


def dict_layer(settings: Mapping[str, Any]) -> Layer:
    """A job given as a dict. Relative paths start from the current folder."""
    origin = Origin("the job", str(Path.cwd()))

    def plain(value: Any) -> Any:
        if callable(value):
            return origin.callables.add(value)
        if isinstance(value, BaseModel):
            return value.model_dump(mode="json", exclude_unset=True)
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    try:
        values = json.loads(json.dumps(dict(settings), default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise JobError(f"the job: {describe(error)}. Give text, numbers, paths, lists and dicts.") from None
    for container, name, key in leaves(values):
        if container[name] in origin.callables and dotted(key) not in PYTHON_KEYS:
            raise JobError(
                f"the job: {'.'.join(key)}: only a step's `python`, a metric's `function`, and an episode's `tools` "
                "and `environment` take a function."
            )
    layer = _bases(values, origin.label, origin.folder, (), _Usage())
    layer.update(Layer(values, dict.fromkeys([(), *(key for _, _, key in leaves(values))], origin)))
    return layer


def parse_data(text: str, name: str) -> Any:
    """Parse JSON or YAML. `name` stands for the text in errors."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return _YamlReader(name, "", numbered=True).parse(text, SCHEMA_KEY)
    level = [data]
    for _ in range(_DEEPEST_JSON):
        inner = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [item for items in inner for item in items]
    if level:
        raise _too_deep(name, _DEEPEST_JSON)
    return data


def _too_deep(name: str, limit: int) -> JobError:
    return JobError(f"{name}: it is nested too deeply (over {limit} levels), or an alias contains itself. Flatten it.")


def parse_schema(text: str, name: str) -> dict[str, Any]:
    schema = parse_data(text, name)
    if not isinstance(schema, dict):
        raise JobError(f'{name} holds no schema. Write one such as {{"type": "object", "properties": {{...}}}}.')
    return schema


def override_layer(override: str) -> Layer:
    """The layer of `a.b=value`. A value in brackets, braces or quotes is YAML; any other is one bare value."""
    if len(override) > _MAX_BYTES:
        raise JobError(f"command line: an override is larger than {_MAX_BYTES >> 20} MiB. Keep data in the input.")
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    if key[0] == "matrix" and len(key) > 1 and all(key):
        key = ("matrix", ".".join(key[1:]))
    if setting_of(key)[:2] == SCHEMA_KEY and len(setting_of(key)) > 2:
        raise JobError("command line: sampling.json_schema is one value. Give the whole schema, or its file.")
    if len(key) > _DEEPEST_YAML:
        raise _too_deep("command line", _DEEPEST_YAML)
    if not equals or not all(key):
        raise JobError(f"command line: {name!r} is not an override. Write key=value, as in sampling.seed=1.")
    reader = _YamlReader(COMMAND_LINE, str(Path.cwd()), numbered=False)
    enclosed = text[:1] + text[-1:] if len(text) > 1 else ""
    if enclosed in ("''", '""') or (enclosed in ("[]", "{}") and dotted(key) not in TEXT_KEYS):
        value = reader.parse(text, key)
    else:
        value = _bare_value(text, key)
    origins = {**reader.origins, key: reader.origins[()]}
    del origins[()]
    for part in reversed(key):
        value = {part: value}
    return Layer(value, origins)


def _bare_value(text: str, key: Key) -> Any:
    if text in _NULLS:
        return None
    in_schema = is_data(key)
    if is_literal(key) and not in_schema:
        return text
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    try:
        number = json.loads(text) if text[-1].isdigit() else None
    except ValueError:
        return text
    return number if repr(number) == text or (in_schema and number is not None) else text


class _YamlReader:
    """Turns YAML nodes into plain data, noting the line of each key."""

    def __init__(self, name: str, folder: str, numbered: bool, usage: _Usage | None = None) -> None:
        self._name, self._folder, self._numbered = name, folder, numbered
        self._usage = usage or _Usage()
        self.origins: dict[Key, Origin] = {(): Origin(name, folder)}

    def parse(self, text: str, key: Key) -> Any:
        try:
            node = yaml.compose(without_code_fence(text), yaml.SafeLoader)
            return None if node is None else self._build(node, key)
        except yaml.MarkedYAMLError as error:
            hint = "Indent with spaces, and put quotes around text that holds ': ', '#' or starts with '{'."
            if text.lstrip().startswith("```"):
                hint = "Remove the Markdown code fence around it."
            elif _NO_BREAK_SPACE.search(text):
                hint = _RETYPE
            raise JobError(f"{self._label(error.problem_mark)}: not valid YAML: {error.problem}. {hint}") from None
        except yaml.YAMLError as error:
            raise JobError(f"{self._name}: not valid YAML: {describe(error)}. Save it as UTF-8 text.") from None
        except RecursionError:
            raise _too_deep(self._name, _DEEPEST_YAML) from None

    def _label(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if self._numbered and mark else self._name

    def _build(self, node: yaml.Node, key: Key) -> Any:
        usage = self._usage
        usage.values += 1
        usage.characters += len(node.value) + len(key[-1] if key else "")
        if usage.values > _MAX_VALUES or usage.characters > _MAX_CHARACTERS:
            raise JobError(
                f"{self._name}: it expands to over {_MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters. "
                "Keep data in the input."
            )
        if len(key) > _DEEPEST_YAML:
            raise _too_deep(self._label(node.start_mark), _DEEPEST_YAML)
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and not is_literal(key) and _NO_BREAK_SPACE.match(node.value):
                raise JobError(f"{self._label(node.start_mark)}: this line is not `key: value`. {_RETYPE}")
            return _bare_value(node.value, key) if node.style is None else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*key, str(index))) for index, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for name, value in node.value:
            label = self._label(name.start_mark)
            if not isinstance(name, yaml.ScalarNode):
                raise JobError(f"{label}: {'.'.join(key)}: put quotes around a value that starts with '{{'.")
            if "\xa0" in name.value and not is_literal(key):
                raise JobError(f"{label}: {name.value!r} is not a valid key. {_RETYPE}")
            if name.value == "<<":
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise JobError(f"{label}: `<<` takes a mapping or a list of mappings.")
                    merged |= self._build(source, key)
                continue
            inner = (*key, name.value)
            if name.value in mapping:
                raise JobError(f"{label}: {'.'.join(inner)} is given twice. Keep one.")
            self.origins[inner] = Origin(label, self._folder)
            mapping[name.value] = self._build(value, inner)
        return merged | mapping
