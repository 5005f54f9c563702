"""Writes settings as a job file that the loader reads back to the same values."""

import re
from typing import Any

import yaml

from rowmill.schemas.job import Job
from rowmill.schemas.keys import is_literal, leaves


class _Dumper(yaml.SafeDumper):
    """Numbers are spelt as in JSON, and text that looks like one gets quotes."""


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    style = '"' if re.search("[\x85\xa0\u2028\u2029]", text) else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(float, lambda dumper, number: dumper.represent_scalar("tag:yaml.org,2002:float", repr(number)))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), "-0123456789")


def job_file_text(job: Job, settings: dict[str, Any]) -> str:
    """`settings` are the job's, without secrets. Where they name its environment variables, those are read again."""
    references = {f"${{oc.env:{name}}}" for name in job._environment}

    def escaped(found: re.Match[str]) -> str:
        return found[1] * 2 + ("" if found[2] in references else "\\") + found[2]

    for container, name, key in leaves(settings):
        if isinstance(container[name], str) and not is_literal(key):
            container[name] = re.sub(r"(\\*)(\$\{(?:oc\.env:\w+\})?)", escaped, container[name])
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def storage_references(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    """Those of the options that are an environment variable's value, as references to it."""
    names = {value: name for name, value in job._environment.items()}
    found: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, dict) and (inner := storage_references(job, value)):
            found[key] = inner
        elif isinstance(value, str) and value in names:
            found[key] = f"${{oc.env:{names[value]}}}"
    return found
