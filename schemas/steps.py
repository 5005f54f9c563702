"""`steps`: from one file to the ordinary jobs that it stands for."""

import re
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from rowmill.schemas.episodes import EPISODE_SOURCES, Episode
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.explain import suggest_key
from rowmill.schemas.fields import Function, Name, Names, Section, wrong
from rowmill.schemas.job import Job
from rowmill.schemas.layers import Layer
from rowmill.schemas.resolving import NOWHERE, Loading, resolve_job
from rowmill.schemas.search import Dedupe, Nearest

# What `from` and SQL call the job's own input.
INPUT = "input"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_MAX_STEPS = 100
_FOR_MODELS = ("model", "prompt", "task", "sampling", "episode", "xl_memory", "conditioning", "hardware")
# The keys that make a step one without a model, and those of them that name the tables which it reads.
_TABLE_KINDS, _NAMING_TABLES = ("sql", "python", "nearest", "dedupe"), ("sql", "nearest")
_FOR_WHOLE_FILE = ("steps", "matrix", "summary", "extends", "budget")


class StepKeys(Section):
    """What a step may have beside the keys of a job."""

    source: Name | None = Field(None, alias="from")
    """The step whose rows it reads, or `input`. By default the one before."""
    sql: Name | None = None
    """A DuckDB query. The earlier steps and `input` are its tables."""
    python: Function | None = None
    """`FILE:NAME` of a function from a row to a dict, a list of dicts or None."""
    nearest: Nearest | None = None
    """For each row of one earlier step, the rows of another that have the most similar vectors."""
    dedupe: Dedupe | None = None
    """Drops the rows whose text or vector repeats that of an earlier row."""
    id_column: Names = ()
    """For a step without a model: the columns that identify a row of the result."""


class TableJob(Job):
    """The job of a step that runs no model. `model.uri` is the key that says what it does, such as `sql`."""

    sql: Name | None = None
    python: Function | None = None
    nearest: Nearest | None = Field(None, exclude_if=lambda settings: settings is None)
    dedupe: Dedupe | None = Field(None, exclude_if=lambda settings: settings is None)
    id_column: Names = ()
    # For `try` and estimates: `nearest` takes only this many queries.
    _sampled_queries: int | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(kinds := [kind for kind in _TABLE_KINDS if getattr(self, kind)]) > 1:
            raise wrong(kinds[1], f"the step already has `{kinds[0]}`. Make it two steps")
        if (self.python or self.dedupe) and self.input.chunk and not self.input.chunk.tokenizer:
            raise wrong("input.chunk.tokenizer", "this step has no model to count tokens. Name one")
        return self


@dataclass(frozen=True)
class Step:
    """One named job of a file with `steps`."""

    name: str
    job: Job
    # The step whose folder is its input. None: it has an input of its own, or names its tables.
    source: str | None
    # Whether its metrics are those of the whole file, of which it takes the ones that fit.
    inherits_metrics: bool


@dataclass(frozen=True)
class Steps:
    """A job file with `steps`."""

    # A job with the input and the output of the whole file.
    whole: Job
    steps: tuple[Step, ...]


def is_sql(job: Job) -> bool:
    return isinstance(job, TableJob) and bool(job.sql)


def nearest_of(job: Job) -> Nearest | None:
    return job.nearest if isinstance(job, TableJob) else None


def names_tables(job: Job) -> bool:
    """Whether a step's settings name the tables that it reads, so that it has no single source."""
    return is_sql(job) or bool(nearest_of(job))


def job_or_steps(layer: Layer, loading: Loading) -> Job | Steps:
    steps_by_name = layer.values.pop("steps", {})
    if steps_by_name == {}:
        return resolve_job(layer, Job, loading)
    if not isinstance(steps_by_name, dict) or len(steps_by_name) > _MAX_STEPS:
        raise _wrong(layer, ("steps",), f"it holds at most {_MAX_STEPS} steps by name. Write steps: {{draft: {{...}}}}")
    whole = whole_of(layer, loading)
    if "prefix" in whole.output.model_fields_set:
        raise _wrong(layer, ("output", "prefix"), "each step's prefix is its name. Remove it, or give it to one step")
    steps: list[Step] = []
    for name, settings in steps_by_name.items():
        taken = [INPUT, *(step.name.casefold() for step in steps)]
        if not _NAME.fullmatch(name) or name.casefold() in taken:
            reason = "a name is letters, digits and _, starts with a letter, and is not `input` or another step's"
            raise _wrong(layer, ("steps", name), f"{reason}. Rename it")
        if not isinstance(settings, dict):
            raise _wrong(layer, ("steps", name), "write prompt, sql or python under it, or {} for the defaults alone")
        if _section(settings, "output").get("publish") and name != [*steps_by_name][-1]:
            reason = "only the last step publishes. Move it there, or to the top of the file"
            raise _wrong(layer, ("steps", name, "output", "publish"), reason)
        steps.append(_step(layer, whole, name, settings, [step.name for step in steps], loading))
    return Steps(whole, tuple(steps))


def whole_of(layer: Layer, loading: Loading) -> Job:
    """The input and output that a file's jobs share. Its other keys may be incomplete without a step's own."""
    return resolve_job(layer, Job, loading, only=("params", "input", "output"))


def _placed_under(whole: Job, job: Job, name: str) -> Job:
    """The job with its output folder, and the folders that it reuses from, moved into those of the whole file."""
    inherited = set(whole.output.reuse_from)
    earlier = tuple(inside(uri, name) if uri in inherited else uri for uri in job.output.reuse_from)
    place = {"uri": inside(whole.output.uri, name), "reuse_from": earlier}
    job = job.model_copy(update={"output": job.output.model_copy(update=place)})
    job._enclosing = (whole.output.uri,)
    return job


def inside(uri: str, name: str) -> str:
    return f"{uri.rstrip('/')}/{name}"


def _step(layer: Layer, whole: Job, name: str, settings: dict[str, Any], earlier: list[str], loading: Loading) -> Step:
    key, settings = ("steps", name), dict(settings)
    source = settings.pop("from", None)
    kind = next((kind for kind in _TABLE_KINDS if settings.get(kind) not in (None, "")), None)
    _check_keys(layer, key, settings, kind, source)
    if source is not None and source not in (INPUT, *earlier):
        raise _wrong(
            layer, (*key, "from"), f"no earlier step is called that. {suggest(str(source), [*earlier, INPUT])}"
        )
    has_input = bool(_section(settings, "input").get("uri"))
    source = None if has_input or kind in _NAMING_TABLES or source == INPUT else source or next(reversed(earlier), None)
    merged = _defaults(layer, settings, kind)
    # A step that names its tables keeps the job's input, which is one of them.
    if source or has_input or (kind in _NAMING_TABLES and not _section(layer.values, "input").get("uri")):
        merged.values["input"] = {"uri": NOWHERE}
    merged.update(layer.moved(settings, key, ()))
    try:
        job = _placed_under(whole, resolve_job(merged, TableJob if kind else Job, loading), name)
    except JobError as error:
        raise JobError(f"step {name}: {error}") from None
    for side in ("queries", "corpus") if kind == "nearest" else ():
        if (table := getattr(nearest_of(job), side)) not in (INPUT, *earlier):
            reason = f"no earlier step is called that. {suggest(table, [*earlier, INPUT])}"
            raise _wrong(layer, (*key, "nearest", side), reason)
    if "prefix" not in job.output.model_fields_set:
        job = job.model_copy(update={"output": job.output.model_copy(update={"prefix": f"{name}_"})})
    if source:
        update = {"uri": (inside(whole.output.uri, source),), "storage_options": whole.output.storage_options}
        # Stacking drops a null, but `error_column: null` must count as set, to switch the default off.
        explicit = {"error_column": job.input.error_column} if "error_column" in _section(settings, "input") else {}
        job = job.model_copy(update={"input": job.input.model_copy(update={**update, **explicit})})
        job._interpolated |= {"input.uri"} if "output.uri" in whole._interpolated else set()
    return Step(name, job, source, "metrics" not in settings)


def _check_keys(layer: Layer, key: tuple[str, str], settings: dict[str, Any], kind: str | None, source: Any) -> None:
    if _section(settings, "output").get("uri"):
        raise _wrong(layer, (*key, "output", "uri"), "a step's folder has its name, under the job's own. Remove it")
    if source is not None and (kind in _NAMING_TABLES or _section(settings, "input").get("uri")):
        what = "`nearest`" if kind == "nearest" else "the query or input.uri"
        raise _wrong(layer, (*key, "from"), f"{what} already says what the step reads. Remove it")
    for name in (name for name, value in settings.items() if value is not None):
        if kind and (name in _FOR_MODELS or (kind in _NAMING_TABLES and name == "input")):
            raise _wrong(layer, (*key, name), f"it does not apply to a step with `{kind}`. Remove it")
        if kind and name == "errors" and _section(settings, name).get("fallback"):
            raise _wrong(layer, (*key, name, "fallback"), f"it does not apply to a step with `{kind}`. Remove it")
        if name == "id_column" and not kind:
            raise _wrong(layer, (*key, name), "it is for a step without a model. Write input: {id_column: ...}")
        if name in _FOR_WHOLE_FILE:
            raise _wrong(layer, (*key, name), "it belongs at the top of the file. Move it there")
        if name not in TableJob.model_fields:
            known = [*_TABLE_KINDS, "from", *(known for known in TableJob.model_fields if known not in _FOR_WHOLE_FILE)]
            raise _wrong(layer, (*key, name), f"unknown key. {suggest_key((), name, known)}")
    if not kind:
        _check_empty_kinds(layer, key, settings)


def _check_empty_kinds(layer: Layer, key: tuple[str, str], settings: dict[str, Any]) -> None:
    """A null clears an inherited key. Where nothing then says what the step does, the key was left empty by mistake."""
    if any(settings.get(name) is not None for name in _FOR_MODELS):
        return
    fixes = {"dedupe": "dedupe: {} for its defaults", "nearest": "nearest: {queries: STEP, corpus: STEP}"}
    if not _section(layer.values, "model"):
        fixes |= {"sql": "a query", "python": "FILE:NAME of a function"}
    for name in (name for name in fixes if name in settings):
        raise _wrong(layer, (*key, name), f"it is empty. Write {fixes[name]}")


def _defaults(layer: Layer, settings: dict[str, Any], kind: str | None) -> Layer:
    """The keys at the top, without those that could only be meant for other steps."""
    merged = layer.copy()
    values = merged.values
    if kind:
        merged.values = {name: value for name, value in values.items() if name not in _FOR_MODELS}
        merged.values["model"] = {"uri": kind}
        _section(values, "errors").pop("fallback", None)
        return merged
    if _section(settings, "model").get("uri") not in (None, _section(values, "model").get("uri")):
        for name in ("revision", "subfolder"):
            _section(values, "model").pop(name, None)
    default = _section(values, "task").get("kind", "generate")
    if (task := _section(settings, "task").get("kind", default)) != default:
        values.pop("task", None)
        _section(values, "errors").pop("fallback", None)
    if task != "generate":
        kept = ("logprobs", "top_logprobs") if task == "score" else ()
        values["sampling"] = {name: value for name, value in _section(values, "sampling").items() if name in kept}
    episode = _section(values, "episode") | _section(settings, "episode")
    if isinstance(values.get("episode"), dict) and (task != "generate" or not any(map(episode.get, EPISODE_SOURCES))):
        for name in Episode.model_fields:  # An unknown key stays, to be reported.
            values["episode"].pop(name, None)
    return merged


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    return values[name] if isinstance(values.get(name), dict) else {}


def _wrong(layer: Layer, key: tuple[str, ...], reason: str) -> JobError:
    ending = "" if reason.endswith((".", "?")) else "."
    return JobError(f"{layer.origin_of(key).label}: {'.'.join(key)}: {reason}{ending}")
