"""A job's settings without its secrets, as data to store and as a job file that loads to the same values."""

import json
import re
from collections.abc import Callable
from typing import Any

import yaml

from rowmill.schemas.catalogs import public_properties, secret_properties
from rowmill.schemas.job import Job, redactor_of
from rowmill.schemas.keys import (
    CATALOG_KEYS,
    DATA_KEYS,
    HUB_OR_PATH_KEYS,
    PATH_KEYS,
    PYTHON_KEYS,
    dotted,
    is_literal,
    is_server_variable,
    leaves,
    setting_of,
)
from rowmill.schemas.secrets import is_credential

# Stored settings are read back, so only these are changed. The others are fixed words, names or text for the model.
_MAY_HOLD_SECRETS = (
    *PATH_KEYS, *HUB_OR_PATH_KEYS, "model.revision", "model.subfolder", "params", "prompt.chat_options",
    *PYTHON_KEYS, "input.where", "sql", "hardware.server.urls", "hardware.server.model", "hardware.server.api_key_env",
    "episode.mcp.command", "hardware.server.extra_body", *CATALOG_KEYS,
)  # fmt: skip


def hider(job: Job, *names: str) -> Callable[[Any], Any]:
    """A function that removes secrets from a value that comes from the settings with these dotted names."""
    if not any(_within(name, other) for name in names for other in _MAY_HOLD_SECRETS):
        return lambda value: value
    computed = any(_within(name, other) or _within(other, name) for name in names for other in job._interpolated)
    return redactor_of(job, job._environment if computed else {}).clean


def public_settings(job: Job, exclude_defaults: bool = False) -> dict[str, Any]:
    """The resolved job as JSON data, without its secrets."""
    hidden = {section: {"storage_options"} for section in ("input", "model", "output")}
    settings = job.model_dump(mode="json", exclude=hidden, exclude_defaults=exclude_defaults)
    if job.input.catalog is not None:
        settings["input"]["catalog"] = public_properties(job.input.catalog)
    for entry in settings.get("errors", {}).get("fallback", ()):
        (entry.get("model") or {}).pop("storage_options", None)
    for container, name, key in leaves(settings):
        is_file = setting_of(key) in DATA_KEYS and not str(container[name]).lstrip().startswith("{")
        is_in_body = _within(dotted(key), "hardware.server.extra_body")
        if is_server_variable(key) or (is_in_body and is_credential(name, container[name])):
            container[name] = "***"
        elif isinstance(container[name], str) and (is_file or not is_literal(key)):
            container[name] = hider(job, dotted(key))(container[name])
    return settings


def error_cleaner(job: Job) -> Callable[[str], str]:
    """A function that removes secrets from a row error, whose sentence may quote a setting."""
    stored = json.dumps(public_settings(job))
    clean = redactor_of(job, {name: value for name, value in job._environment.items() if f":{name}}}" in stored}).clean

    def cleaned(error: str) -> str:
        code, separator, sentence = error.partition(": ")
        return code + separator + clean(sentence)

    return cleaned


def _within(name: str, section: str) -> bool:
    return name == section or name.startswith(f"{section}.")


class _Dumper(yaml.SafeDumper):
    """Spells numbers as JSON does, and quotes text that looks like a number."""


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = '"' if re.search("[\x85\xa0\u2028\u2029]", text) else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(float, lambda dumper, number: dumper.represent_scalar("tag:yaml.org,2002:float", repr(number)))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), "-0123456789")


def job_file_text(job: Job, settings: dict[str, Any]) -> str:
    """The YAML for `public_settings(job)`. Only the references to its environment variables stay unescaped."""
    references = {f"${{oc.env:{name}}}" for name in job._environment}

    def escaped(match: re.Match[str]) -> str:
        return match[1] * 2 + ("" if match[2] in references else "\\") + match[2]

    for container, name, key in leaves(settings):
        if isinstance(container[name], str) and not is_literal(key):
            container[name] = re.sub(r"(\\*)(\$\{(?:oc\.env:\w+\})?)", escaped, container[name])
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def add_catalog_references(job: Job, settings: dict[str, Any]) -> None:
    """Add to `public_settings(job)` the catalogue's credentials that came from the environment, as references."""
    if job.input.catalog is not None:
        settings["input"]["catalog"] |= storage_references(job, secret_properties(job.input.catalog))


def storage_references(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    """The storage options that came from environment variables, as references to those variables."""
    names = {value: name for name, value in job._environment.items()}
    references: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, dict) and (inner := storage_references(job, value)):
            references[key] = inner
        elif isinstance(value, str) and value in names:
            references[key] = f"${{oc.env:{names[value]}}}"
    return references
