"""From a job file and overrides to a checked `Job`."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.keys import FALLBACK_SECTIONS, is_literal, leaves
from rowmill.schemas.layers import Layer, Origin, dict_layer, file_layer, locate, override_layer
from rowmill.schemas.matrix import Matrix, Summary, matrix_of, take_summary
from rowmill.schemas.resolving import Loading, resolve_job
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.steps import StepKeys, Steps, TableJob, job_or_steps

Work = Job | Steps | Matrix


def load_job(path: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Work:
    """Read a job file or a dict, apply `key=value` overrides, and check the result. Raises `JobError` if it is wrong.

    With `steps` or `matrix` the result is several jobs, which `run_job` takes just as it takes one.
    """
    return work_of(layer_of(path, overrides))


def layer_of(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Layer:
    layer = dict_layer(job) if isinstance(job, Mapping) else file_layer(locate(os.fspath(job), str(Path.cwd())))
    return _overridden(layer, overrides)


def work_of(layer: Layer) -> Work:
    if (axes := layer.values.pop("matrix", {})) != {}:
        return matrix_of(layer, axes, Loading())
    take_summary(layer, axes)
    return job_or_steps(layer, Loading())


def jobs_of(work: Work) -> list[Job]:
    if isinstance(work, Matrix):
        return [job for combination in work.combinations for job in jobs_of(combination.work)]
    return [step.job for step in work.steps] if isinstance(work, Steps) else [work]


def with_each_job(work: Work, change: Callable[[Job], Job]) -> Work:
    if isinstance(work, Matrix):
        changed = (replace(one, work=with_each_job(one.work, change)) for one in work.combinations)  # type: ignore[arg-type]
        return replace(work, combinations=tuple(changed))
    if isinstance(work, Steps):
        return replace(work, steps=tuple(replace(step, job=change(step.job)) for step in work.steps))
    return change(work)


def stored_job(settings: dict[str, Any], overrides: Sequence[str]) -> Job:
    """The job that an output folder records. It may be a stranger's, so it reads no environment variable, and runs
    no code unless an override allows or names that."""
    values = json.loads(json.dumps(settings))
    values["model"]["trust_remote_code"] = False
    for container, name, key in leaves(values):
        if isinstance(container[name], str) and not is_literal(key):
            container[name] = re.sub(r"(\\*)\$\{", r"\1\1\\${", container[name])
    layer = _overridden(Layer(values, {(): Origin("the stored job", str(Path.cwd()), is_stored=True)}), overrides)
    return resolve_job(layer, TableJob if "sql" in values else Job, Loading())


def _overridden(layer: Layer, overrides: Sequence[str]) -> Layer:
    for override in overrides:
        try:
            layer.update(override_layer(override))
        except JobError as error:
            raise JobError(hide_uri_secrets(str(error))) from None
    return layer


def job_file_schema() -> dict[str, Any]:
    """The JSON Schema of a job file, for editors."""
    schema = Job.model_json_schema()
    schema["properties"]["extends"] = {
        "description": "Job files that this one is laid over, in order. null clears an inherited key.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    shared = {name: {"$ref": f"#/properties/{name}"} for name in Job.model_fields}
    step = StepKeys.model_json_schema()
    schema["$defs"]["Step"] = step | {"properties": step["properties"] | shared}
    schema["$defs"] |= schema["$defs"]["Step"].pop("$defs")
    entry = schema["$defs"]["Fallback"]["properties"]
    entry |= {name: {"description": entry[name]["description"], **shared[name]} for name in FALLBACK_SECTIONS}
    schema["properties"]["steps"] = {
        "description": "Jobs that run in order, each on the rows of the one before. The other keys are their defaults.",
        "type": "object",
        "additionalProperties": {"$ref": "#/$defs/Step"},
    }
    schema["properties"]["matrix"] = {
        "description": "Dotted keys, each with a list of values. Every combination is run.",
        "type": "object",
        "additionalProperties": {"type": ["array", "null"]},
    }
    schema["$defs"]["Summary"] = Summary.model_json_schema()
    schema["properties"]["summary"] = {"description": Summary.__doc__, "$ref": "#/$defs/Summary"}
    # Any key may be inherited, cleared with null or filled in by ${...}.
    deferred = [{"type": "null"}, {"type": "string", "pattern": r"\$\{|^\?\?\?$"}]
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        for name, entry in section.get("properties", {}).items():
            notes = {note: entry.pop(note) for note in ("description", "default") if note in entry}
            entry.pop("title", None)
            section["properties"][name] = notes | {"anyOf": entry.get("anyOf", [entry]) + deferred}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
