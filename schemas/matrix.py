"""`matrix`: from one file to a job for each combination of values."""

import json
import math
import posixpath
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any

from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.layers import COMMAND_LINE, Layer, Origin
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.steps import Steps, inside, job_or_steps, whole_of
from rowmill.schemas.stored import digest

_MOST_COMBINATIONS = 1000
_WORD_LENGTH, _NAME_LENGTH = 24, 80


@dataclass(frozen=True)
class Combination:
    # Of its folder. It follows from its own values alone, so it stays when the matrix grows.
    name: str
    # By key, as they were written, without secrets.
    values: dict[str, Any]
    work: Job | Steps


@dataclass(frozen=True)
class Matrix:
    # Its output is that of the whole.
    whole: Job
    combinations: tuple[Combination, ...]


def matrix_of(layer: Layer, axes: Any, now: datetime) -> Matrix:
    _check(layer, axes)
    layers, combinations = [], []
    for chosen in product(*(enumerate(values) for values in axes.values())):
        own = layer.copy()
        for key, (at, value) in zip(axes, chosen, strict=True):
            own.update(layer.moved(value, ("matrix", key, str(at)), tuple(key.split("."))))
        layers.append((own, {key: value for key, (_, value) in zip(axes, chosen, strict=True)}))
    whole = _whole_of(layers[0][0], now)
    if _whole_of(layers[-1][0], now).output.uri != whole.output.uri:
        raise JobError("output.uri: it changes with the matrix. Give one folder; each combination gets its own in it.")
    for own, values in layers:
        shown = json.loads(json.dumps(values), object_hook=_without_secrets)
        name, output = _name_of(values, shown), own.values["output"]
        output["uri"] = inside(str(output["uri"]), name)
        if earlier := output.get("reuse_from"):
            output["reuse_from"] = [inside(uri, name) for uri in (earlier if isinstance(earlier, list) else [earlier])]
        combinations.append(Combination(name, shown, job_or_steps(own, now)))
    return Matrix(whole, tuple(combinations))


def _whole_of(layer: Layer, now: datetime) -> Job:
    return whole_of(Layer({name: value for name, value in layer.values.items() if name != "steps"}, layer.origins), now)


def _check(layer: Layer, axes: Any) -> None:
    def wrong(key: tuple[str, ...], reason: str) -> JobError:
        return JobError(f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}.")

    if not isinstance(axes, dict):
        raise wrong(("matrix",), "it holds keys with their values. Write matrix: {model.uri: [a, b]}")
    for key, values in axes.items():
        where, parts = ("matrix", key), tuple(key.split("."))
        if not (isinstance(values, list) and values and all(parts)):
            raise wrong(where, "give a dotted key and a list of values, as in model.uri: [a, b]")
        if len(set(map(digest, values))) < len(values):
            raise wrong(where, "a value is there twice. Keep one")
        if parts[0] in ("output", "matrix", "extends"):
            raise wrong(where, "it is the same for all combinations. Move it out of the matrix")
        if layer.origins.get(parts, Origin("", "")).label == COMMAND_LINE:
            raise JobError(f"{COMMAND_LINE}: {key}: the matrix sets it. Write matrix.{key}=[VALUE].")
    if (count := math.prod(map(len, axes.values()))) > _MOST_COMBINATIONS:
        raise wrong(("matrix",), f"it has {count:,} combinations, and the most is {_MOST_COMBINATIONS:,}. Split it")


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    hidden = {key: "***" for key in values if "storage_options" in key}
    return {key: hide_uri_secrets(value) if isinstance(value, str) else value for key, value in values.items()} | hidden


def _name_of(values: dict[str, Any], shown: dict[str, Any]) -> str:
    words = (posixpath.basename(str(shown[key]).rstrip("/")) for key in sorted(shown))
    plain = "_".join("-".join(re.findall(r"[A-Za-z0-9.]+", word))[:_WORD_LENGTH] for word in words)
    return f"{plain[:_NAME_LENGTH]}-{digest(values)[:6]}".lstrip("_.-")
