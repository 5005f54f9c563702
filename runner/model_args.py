"""Turns the model arguments of another evaluation tool into a job without input or output."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.job import Job
from rowmill.schemas.loader import layer_of
from rowmill.schemas.resolving import NOWHERE, Loading, resolve_job

# The key of a job for each argument that such tools give to a model of transformers.
_MODEL_KEYS = ("revision", "subfolder", "tokenizer", "dtype", "trust_remote_code")
_SHORT_KEYS = {"peft": "model.adapter", "seed": "sampling.seed"} | {key: f"model.{key}" for key in _MODEL_KEYS}


def job_from_model_args(
    base: Mapping[str, Any], arguments: Mapping[str, Any], flag: str, sections: Sequence[str]
) -> Job:
    """The job `base`, overridden by `arguments`: short names, or dotted keys within `sections`.

    `flag` is the tool's option that gives the arguments, for errors.
    """
    for key in arguments:
        if key not in _SHORT_KEYS and key.partition(".")[0] not in sections:
            known = [*_SHORT_KEYS, *(f"{section}.KEY" for section in sections)]
            raise JobError(f"{flag}: rowmill has no {key}. {suggest(key, known)}")
    overrides = [
        f"{_SHORT_KEYS.get(key, key)}={json.dumps(value) if isinstance(value, dict | list) else value}"
        for key, value in arguments.items()
        if value is not None
    ]
    ends = {name: {"uri": NOWHERE, **base.get(name, {})} for name in ("input", "output")}
    return resolve_job(layer_of({**base, **ends}, overrides), Job, Loading())
