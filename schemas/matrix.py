"""`matrix`: from one file to a job for each combination of values."""

import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from pydantic import ValidationError

from rowmill.schemas.catalogs import public_properties, secret_properties
from rowmill.schemas.digests import canonical_json, digest
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.fields import Names, Section
from rowmill.schemas.job import Job
from rowmill.schemas.keys import is_server_variable, leaves
from rowmill.schemas.layers import COMMAND_LINE, Layer, Origin
from rowmill.schemas.resolving import Loading
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.steps import Steps, inside, job_or_steps, whole_of

_MAX_KEYS, _MAX_COMBINATIONS, _MAX_STEPS_IN_ALL = 100, 1000, 10_000
_WORD_LENGTH, _NAME_LENGTH = 24, 80


class Summary(Section):
    """How a matrix's metrics are summed up. Changing it computes no row again."""

    over: Names = ()
    """Keys of the matrix that results.parquet averages over, such as `sampling.seed`."""


@dataclass(frozen=True)
class Combination:
    """One value for each key of a matrix, and the job that results."""

    # The name of its folder. That follows from its values alone, so it stays when the matrix grows.
    name: str
    # By key, as they were written, without secrets.
    values: dict[str, Any]
    work: Job | Steps
    # By key: the position of its value in the key's list.
    choices: dict[str, int]


@dataclass(frozen=True)
class Matrix:
    """A job file with a `matrix`."""

    # A job with the output of the whole file.
    whole: Job
    combinations: tuple[Combination, ...]
    # The keys that its results average over, in the matrix's order.
    over: tuple[str, ...] = ()


def matrix_of(layer: Layer, axes: Any, loading: Loading) -> Matrix:
    _check(layer, axes)
    over = take_summary(layer, axes)
    origins = {key: origin for key, origin in layer.origins.items() if key[:1] not in (("matrix",), ("summary",))}
    shared = Layer(layer.values, origins)

    def combined(choices: Sequence[int]) -> Layer:
        merged = shared.copy()
        for key, at in zip(axes, choices, strict=True):
            merged.update(layer.moved(axes[key][at], ("matrix", key, str(at)), tuple(key.split("."))))
        return merged

    whole, combinations = _whole_of(combined([0] * len(axes)), loading), []
    if _whole_of(combined([len(values) - 1 for values in axes.values()]), loading).output.uri != whole.output.uri:
        raise JobError("output.uri: it changes with the matrix. Give one folder; each combination gets its own in it.")
    names: set[str] = set()
    shown = {key: _numbered_if_alike([_public({key: value})[key] for value in axes[key]]) for key in axes}
    for choices in product(*(range(len(values)) for values in axes.values())):
        merged, chosen = combined(choices), dict(zip(axes, choices, strict=True))
        values = {key: axes[key][at] for key, at in chosen.items()}
        name = _name_of(values, _public(values))
        # Some disks ignore case, and six digits of a digest may be another combination's too.
        name += digest(values)[6:] if name.casefold() in names else ""
        names.add(name.casefold())
        _place(merged.values["output"], name)
        work = job_or_steps(merged, loading)
        for job in [work] if isinstance(work, Job) else (step.job for step in work.steps):
            job._enclosing += (whole.output.uri,)
            if job.output.publish:
                raise JobError(
                    "output.publish: each combination of the matrix would replace the rows of the one before. "
                    "Set it to null, and publish one combination from a job without `matrix`."
                )
        combinations.append(Combination(name, {key: shown[key][at] for key, at in chosen.items()}, work, chosen))
    return Matrix(whole, tuple(combinations), over)


def take_summary(layer: Layer, axes: dict[str, Any]) -> tuple[str, ...]:
    """Remove `summary` from the layer, so that no job holds it, and return the keys of `axes` that it averages over."""
    try:
        over = Summary.model_validate(layer.values.pop("summary", {})).over
    except ValidationError:
        label = layer.origin_of(("summary",)).label
        raise JobError(f"{label}: summary: its one key is `over`. Write summary: {{over: [sampling.seed]}}.") from None
    for key in (key for key in over if key not in axes):
        fix = suggest(key, list(axes)) if axes else "List its values under `matrix`, or set summary to null."
        label = layer.origin_of(("summary", "over")).label
        raise JobError(f"{label}: summary.over: {key!r} is not a key of the matrix. {fix}")
    return tuple(key for key in axes if key in over)


def _place(output: dict[str, Any], name: str) -> None:
    """Give a combination its own folder inside the output, and inside each folder of `reuse_from`."""
    output["uri"] = inside(str(output["uri"]), name)
    if (earlier := output.get("reuse_from")) is not None:
        output["reuse_from"] = [inside(str(uri), name) for uri in (earlier if isinstance(earlier, list) else [earlier])]


def _whole_of(layer: Layer, loading: Loading) -> Job:
    return whole_of(
        Layer({name: value for name, value in layer.values.items() if name != "steps"}, layer.origins), loading
    )


def _check(layer: Layer, axes: Any) -> None:
    def wrong(key: tuple[str, ...], reason: str) -> JobError:
        return JobError(f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}.")

    if not isinstance(axes, dict) or len(axes) > _MAX_KEYS:
        raise wrong(
            ("matrix",), f"it holds at most {_MAX_KEYS} keys with their values. Write matrix: {{model.uri: [a, b]}}"
        )
    for key, values in axes.items():
        where, parts = ("matrix", key), tuple(key.split("."))
        if not (isinstance(values, list) and values and all(parts)):
            raise wrong(where, "give a dotted key and a list of values, as in model.uri: [a, b]")
        if len(set(map(digest, values))) < len(values):
            raise wrong(where, "a value is there twice. Keep one")
        if parts[0] in ("output", "budget", "matrix", "summary", "extends"):
            raise wrong(where, "it is the same for all combinations. Move it out of the matrix")
        if layer.origins.get(parts, Origin("", "")).label == COMMAND_LINE:
            raise JobError(f"{COMMAND_LINE}: {key}: the matrix sets it. Write matrix.{key}=[VALUE].")
    if (count := math.prod(map(len, axes.values()))) > _MAX_COMBINATIONS:
        raise wrong(("matrix",), f"it has {count:,} combinations, and the most is {_MAX_COMBINATIONS:,}. Split it")
    if isinstance(steps := layer.values.get("steps"), dict) and count * len(steps) > _MAX_STEPS_IN_ALL:
        raise wrong(("matrix",), f"its combinations have over {_MAX_STEPS_IN_ALL:,} steps in all. Split it")


def _public(values: dict[str, Any]) -> dict[str, Any]:
    """Values by the matrix's keys, as they may be shown."""
    shown = _without_secrets(values)
    for holder, field, key in leaves(shown):
        if is_server_variable((*str(key[0]).split("."), *key[1:])):
            holder[field] = "***"
    return shown


def _numbered_if_alike(shown: list[Any]) -> list[Any]:
    """One key's values. If some differ only in a secret, all are numbered, so that results tell them apart."""
    if len(set(map(digest, shown))) == len(shown):
        return shown
    return [f"#{at} {value if isinstance(value, str) else canonical_json(value)}" for at, value in enumerate(shown, 1)]


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shown(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return hide_uri_secrets(value) if isinstance(value, str) else value


def _shown(key: str, value: Any) -> Any:
    """The value of a key of the matrix, or of one inside such a value, without its secrets."""
    *_, is_catalog, name = f".{key}.".rpartition(".catalog.")
    if is_catalog and not name and isinstance(value, dict):
        return _without_secrets(public_properties(value)) | dict.fromkeys(secret_properties(value), "***")
    is_secret = "storage_options" in key or (is_catalog and name and secret_properties({name[:-1]: value}))
    return "***" if is_secret else _without_secrets(value)


def _name_of(values: dict[str, Any], shown: dict[str, Any]) -> str:
    words = (posixpath.basename(str(shown[key]).rstrip("/")) for key in sorted(shown))
    plain = "_".join("-".join(re.findall(r"[A-Za-z0-9.]+", word))[:_WORD_LENGTH] for word in words)
    return f"{plain[:_NAME_LENGTH]}-{digest(values)[:6]}".lstrip("_.-")
