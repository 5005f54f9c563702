"""The keys of a job as paths, and what kind of value each holds."""

from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]

# Keys that hold one string, so that an override such as prompt.template={{ q }} is not read as a mapping.
TEXT_KEYS = (
    "prompt.template", "prompt.system", "prompt.examples.template", "prompt.examples.separator", "task.continuation",
    "task.delimiter", "metrics.regex", "metrics.target_regex", "metrics.ignore", "sampling.regex",
)  # fmt: skip
_TEXT_LIST_KEYS = ("sampling.stop", "sampling.choices", "task.choices")
# One value, though it holds keys: it is never merged, and a null in it is a value.
SCHEMA_KEY = ("sampling", "json_schema")
# They hold JSON data, or name a file that does.
DATA_KEYS = (SCHEMA_KEY, ("prompt", "tools"))
PATH_KEYS = (
    "input.uri",
    "output.uri",
    "output.reuse_from",
    "prompt.template_file",
    "prompt.tools",
    "prompt.examples.uri",
    "task.image_roots",
    "conditioning.codebooks",
    "sampling.json_schema",
)
HUB_OR_PATH_KEYS = ("model.uri", "model.tokenizer", "model.adapter", "input.chunk.tokenizer")
# How the name of a model in one file ends. No hub name does.
GGUF = ".gguf"
# They name a function as FILE:NAME.
PYTHON_KEYS = ("metrics.function", "python")


def setting_of(key: Key) -> Key:
    """The key of a single job that a key under `steps` or `matrix` stands for."""
    if key[:1] == ("matrix",) and len(key) > 2:
        key = (*key[1].split("."), *key[3:])
    return key[2:] if key[:1] == ("steps",) else key


def dotted(key: Key) -> str:
    """The name of a setting, without the positions in lists."""
    return ".".join(part for part in setting_of(key) if not part.isdigit())


def is_data(key: Key) -> bool:
    return setting_of(key)[:2] in DATA_KEYS


def is_literal(key: Key) -> bool:
    """Text meant for the model, or a pattern: no interpolation, and outside a schema no value is read as a number."""
    return is_data(key) or dotted(key) in TEXT_KEYS + _TEXT_LIST_KEYS


def leaves(container: Any, key: Key = ()) -> Iterator[tuple[Any, Any, Key]]:
    """Each scalar as (its container, its name or index there, its key)."""
    for name, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            yield from leaves(value, (*key, str(name)))
        else:
            yield container, name, (*key, str(name))
