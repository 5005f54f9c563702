"""The keys of a job as paths, and what kind of value each holds."""

from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]

# Keys that hold one string, so that an override such as prompt.template={{ q }} is not read as a mapping.
TEXT_KEYS = (
    "prompt.template", "prompt.system", "prompt.examples.template", "prompt.examples.separator", "task.continuation",
    "task.delimiter", "metrics.regex", "metrics.target_regex", "metrics.ignore", "sampling.regex",
    "episode.user.system",
)  # fmt: skip
_TEXT_LIST_KEYS = ("sampling.stop", "sampling.choices", "task.choices")
# A JSON Schema is one value: layers never merge it, and a null in it clears nothing.
SCHEMA_KEY = ("sampling", "json_schema")
# Keys that hold JSON data, or name a file that does.
DATA_KEYS = (SCHEMA_KEY, ("prompt", "tools"))
PATH_KEYS = (
    "input.uri",
    "output.uri",
    "output.reuse_from",
    "output.publish.uri",
    "prompt.template_file",
    "prompt.tools",
    "prompt.examples.uri",
    "task.image_roots",
    "task.audio_roots",
    "conditioning.codebooks",
    "sampling.json_schema",
    "episode.mcp.cwd",
)
HUB_OR_PATH_KEYS = ("model.uri", "model.tokenizer", "model.adapter", "input.chunk.tokenizer")
# Keys that name a function or a class as FILE:NAME, or a whole file of functions.
PYTHON_KEYS = ("metrics.function", "python", "episode.tools", "episode.environment")
# Keys that hold the properties of an Iceberg catalogue.
CATALOG_KEYS = ("input.catalog", "output.publish.catalog")
# The key of the list of fallbacks, and the sections of a job that an entry may change.
FALLBACK, FALLBACK_SECTIONS = ("errors", "fallback"), ("model", "prompt", "sampling", "episode", "hardware")


def setting_of(key: Key) -> Key:
    """The key of a single job that a key under `steps`, `matrix` or an entry of `errors.fallback` stands for."""
    if key[:1] == ("matrix",) and len(key) > 2:
        key = (*key[1].split("."), *key[3:])
    key = key[2:] if key[:1] == ("steps",) else key
    return key[3:] if key[:2] == FALLBACK and len(key) > 3 and key[3] in FALLBACK_SECTIONS else key


def dotted(key: Key) -> str:
    """The name of a setting, without the positions in lists."""
    return ".".join(part for part in setting_of(key) if not part.isdigit())


def is_data(key: Key) -> bool:
    return setting_of(key)[:2] in DATA_KEYS


def is_server_variable(key: Key) -> bool:
    """Whether the key is under an MCP server's `env`, whose values are never shown."""
    return dotted(key).split(".")[:3] == ["episode", "mcp", "env"]


def is_catalog_property(key: Key) -> bool:
    """Whether the key is under an Iceberg catalogue, whose values may be credentials."""
    return dotted(key).startswith(tuple(f"{name}." for name in CATALOG_KEYS))


def is_literal(key: Key) -> bool:
    """Whether the key holds text for the model, a pattern or JSON data, in which `${` is not a reference."""
    return is_data(key) or dotted(key) in TEXT_KEYS + _TEXT_LIST_KEYS


def leaves(container: Any, key: Key = ()) -> Iterator[tuple[Any, Any, Key]]:
    """Yield (container, name or index, key) for each scalar in nested dicts and lists."""
    for name, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            yield from leaves(value, (*key, str(name)))
        else:
            yield container, name, (*key, str(name))


def is_gguf(uri: str) -> bool:
    """Whether a model's URI names a GGUF file, and so neither a folder nor a model on the hub."""
    return uri.lower().endswith(".gguf")
