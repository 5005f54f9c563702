"""A job's settings as they may be stored. They are read back, so only those that can hold a secret are changed."""

import json
from collections.abc import Callable
from typing import Any

from rowmill.schemas.job import Job, redactor_of
from rowmill.schemas.keys import DATA_KEYS, HUB_OR_PATH_KEYS, PATH_KEYS, PYTHON_KEYS, dotted, is_literal, leaves

# Any other setting is a choice among fixed words, a column's name or text for the model.
_MAY_HOLD_SECRETS = (
    *PATH_KEYS, *HUB_OR_PATH_KEYS, "model.revision", "model.subfolder", "params", "prompt.chat_options",
    *PYTHON_KEYS, "input.where", "sql", "hardware.server.urls", "hardware.server.model", "hardware.server.api_key_env",
)  # fmt: skip


def hider(job: Job, *names: str) -> Callable[[Any], Any]:
    """Takes the secrets out of a value that comes from the settings of these dotted names."""
    if not any(_within(name, other) for name in names for other in _MAY_HOLD_SECRETS):
        return lambda value: value
    computed = any(_within(name, other) or _within(other, name) for name in names for other in job._interpolated)
    return redactor_of(job, job._environment if computed else {}).clean


def public_settings(job: Job, exclude_defaults: bool = False) -> dict[str, Any]:
    """The resolved job as JSON data, without its secrets."""
    hidden = {section: {"storage_options"} for section in ("input", "model", "output")}
    settings = job.model_dump(mode="json", exclude=hidden, exclude_defaults=exclude_defaults)
    for container, name, key in leaves(settings):
        is_file = key in DATA_KEYS and not str(container[name]).lstrip().startswith("{")
        if isinstance(container[name], str) and (is_file or not is_literal(key)):
            container[name] = hider(job, dotted(key))(container[name])
    return settings


def error_cleaner(job: Job) -> Callable[[str], str]:
    """For a row's error, whose sentence may quote a setting, as a template's does."""
    stored = json.dumps(public_settings(job))
    clean = redactor_of(job, {name: value for name, value in job._environment.items() if f":{name}}}" in stored}).clean

    def cleaned(error: str) -> str:
        code, separator, sentence = error.partition(": ")
        return code + separator + clean(sentence)

    return cleaned


def _within(name: str, section: str) -> bool:
    return name == section or name.startswith(f"{section}.")
