"""All that exists only so that the folders of earlier releases open and resume.

Old records are upgraded as they are read. Old parts belong to no current plan, so a run writes them again through the
reuse join, which asks here which rows are still right and what the others come to without asking the model.

A correction that changes a prompt changes the row's key, so its old result is simply not found. The corrections here
leave the key as it is: they read the same tokens, or the same reply of a server, in another way.
"""

import asyncio
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from rowmill.backends.model.decoders.quantized import read_quantization
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.outputs import activation_of, end_tokens
from rowmill.backends.model.sources import has_tokenizer
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.server.replies import FILTERED, with_thought
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.requests import GenerateRequest, Request
from rowmill.backends.types.results import Bundled, Generation, Scores, Thought, ToolCall, Usage
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.tasks.base import Cells, RowWork, Slot, Task, softmax
from rowmill.runner.tasks.choose import ChooseTask
from rowmill.runner.tasks.generate import GenerateTask
from rowmill.runner.tasks.openai_batch import OpenAiBatchTask
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RunError
from rowmill.schemas.hardware import Server
from rowmill.schemas.job import Job
from rowmill.schemas.stored import (
    RULES_VERSION,
    FileStamp,
    Fingerprint,
    Manifest,
    ModelPin,
    PartFooter,
    Plan,
    Versioned,
)

# The columns that follow from a result's tokens or scores, with the notices that come with it.
_DERIVED = (
    "text", "reasoning", "reasoning_tokens", "tool_calls", "json", "finish_reason", "response", "error", "notes",
    "choice", "choice_index", "choice_probabilities",
)  # fmt: skip
# Ollama may have cut the prompt; the reply's calls were not stored; the reply ended within a thought that was not.
_LOST = {"server_defaults", "server_tool_calls", "server_no_answer"}
# How far `verify` lets a number be off in the first release's int8, which moves log-probabilities by several tenths.
OLD_INT8_TOLERANCE = 1.0
# A trait of every job in int8. Rows without it were quantised by the first release, with no Hadamard transform.
INT8_METHOD = "int8 method"
# The files of a model's folder that the first release put into a fingerprint.
_FIRST_PATTERNS = (
    "chat_template.*", "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model",
    "*.tiktoken", "*config.json", "*.index.json", "*.py", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin",
    "shard_*/*.npz", "modules.json", "config_sentence_transformers.json",
)  # fmt: skip
_FIRST_FILES = f"(?!additional_chat_templates/)(?:{'|'.join(map(fnmatch.translate, _FIRST_PATTERNS))})"

Stored = TypeVar("Stored", bound=Versioned)


def upgraded(record: Stored) -> Stored:
    """A stored plan, footer or manifest, with what the first release left out or named differently."""
    changes: dict[str, Any] = {}
    if isinstance(record, Plan):
        changes = dict(_changes_to_plan(record))
    elif isinstance(record, PartFooter) and "accelerator" not in record.model_fields_set:
        # Neither the accelerator nor the kernels were named, and JAX's engine was called left_pad.
        kernels = "reference 1" if record.engine == "packed" else None
        if _ran_on_jax(record):
            changes, kernels = {"engine": "paged"}, "jax 1"
        elif record.level == "row":
            changes, kernels = {"accelerator": "cpu"}, "cpu 1"
        changes["environments"] = tuple(old.model_copy(update={"kernels": kernels}) for old in record.environments)
    elif isinstance(record, Manifest) and record.engines == ("left_pad",) and _ran_on_jax(record):
        changes = {"engines": ("paged",)}
    elif isinstance(record, Manifest) and record.engines == ("left_pad", "packed"):
        changes = {"reproducibility": "none"}  # It claimed level `batch` for a table of two engines.
    return record.model_copy(update=changes) if changes else record


def _changes_to_plan(plan: Plan) -> Iterator[tuple[str, Any]]:
    if (limits := plan.batch_limits) and limits.cache_bytes and limits.prefix_sharing is None:
        # Two of the limits were stored only in the job.
        hardware = plan.job["hardware"]
        stored = {"cache_is_ceiling": hardware["cache_memory"] == "auto", "prefix_sharing": hardware["prefix_sharing"]}
        yield "batch_limits", limits.model_copy(update=stored)
    sources = {name: getattr(plan.model, name) for name in ("weights", "tokenizer", "adapter")}
    if first := {
        name: source for name, source in sources.items() if source and source.digests and source.holds is None
    }:
        marked = {name: source.model_copy(update={"covers": _FIRST_FILES}) for name, source in first.items()}
        yield "model", plan.model.model_copy(update=marked)
    if "encodings" not in plan.model_fields_set and not all(stamp.path.endswith(".parquet") for stamp in plan.inputs):
        # Windows-1252 was the only guess, also for Central European text.
        yield "encodings", None


def _ran_on_jax(record: PartFooter | Manifest) -> bool:
    return any("jaxlib" in environment.versions for environment in record.environments)


def has_old_int8(record: Plan | Manifest) -> bool:
    """Whether the rows are in the first release's int8. No such row can be computed today, or stand beside new ones."""
    return record.fingerprint.shown.get("model.quantize") == "int8" and INT8_METHOD not in record.fingerprint.digests


def traits_of(job: Job, facts: ModelFacts, files: ModelFiles, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The fingerprint's entries for what this job's model was once read without, by name.

    The files' digests cover all of it. But earlier releases read the same files without applying it, so a job that has
    such a trait needs another fingerprint than it had then.
    """
    traits: dict[str, Any] = {}
    kind, ends = job.task.kind, end_tokens(facts, tokenizer)
    may_end = not job.sampling.ignore_eos or "ignore_eos" in job.sampling.columns or job.input.format == "openai_batch"
    if kind == "generate" and may_end and facts.eos_ids and (ends != facts.eos_ids or facts.has_wrapper_eos):
        traits["end tokens"] = sorted(ends)
    if not isinstance(facts.config, dict | None) and read_quantization(facts.config).method == "modelopt":
        traits["scales of the weights"] = "modelopt"
    if job.model.quantize == "int8":
        traits[INT8_METHOD] = "Hadamard"
    if kind == "embed" and facts.sentence and facts.sentence.dimensions:
        traits["embedding size"] = facts.sentence.dimensions
    if kind == "classify" and activation_of(facts) != activation_of(replace(facts, activation=None)):
        traits["activation"] = facts.activation
    if tokenizer and files.tokenizer == files.adapter and not job.model.tokenizer:
        # Training often saves an unchanged copy.
        base = Tokenizer(replace(files, tokenizer=files.weights)) if has_tokenizer(Path(files.weights)) else None
        if base is None or _behaviour(base) != _behaviour(tokenizer):
            traits["adapter's tokenizer"] = _behaviour(tokenizer)
    return traits


def _behaviour(tokenizer: Tokenizer) -> str:
    """A digest of everything that decides how the tokenizer encodes."""
    inner = tokenizer.inner
    rules = tokenizer.to_json() if tokenizer.is_compiled else (type(inner).__name__, inner.get_vocab())
    named = {name: token for name, token in inner.special_tokens_map.items() if name != "pad_token"}
    return digest(rules, inner.chat_template, named, tokenizer.longest, tokenizer.frame([]))


def earlier_pins(pin: ModelPin, earlier: Plan, keeps_old_int8: bool) -> Iterator[ModelPin]:
    """Variants of today's `pin` that an existing folder may go on with."""
    if keeps_old_int8 and has_old_int8(earlier):
        traits = {name: value for name, value in (pin.traits or {}).items() if name != INT8_METHOD}
        yield pin.model_copy(update={"traits": traits})
    # A folder that was begun without a thinking model's own sampling stays greedy.
    if pin.chat and pin.chat.sampling and not (earlier.model.chat and earlier.model.chat.sampling):
        yield pin.model_copy(update={"chat": pin.chat.model_copy(update={"sampling": {}})})


def is_upgrade(record: Plan | Manifest, job: Job, pin: ModelPin, fingerprint: Fingerprint) -> bool:
    """Whether an earlier release ran this very job there, with other defaults or a misread model."""
    if has_old_int8(record) and record.fingerprint.differs_only_by_auto(fingerprint, [INT8_METHOD]):
        return True
    kept_thoughts = "sampling.reasoning" not in record.fingerprint.digests
    if record.model.chat is not None or (kept_thoughts and job.sampling.reasoning is True):
        return False
    return record.fingerprint.differs_only_by_auto(fingerprint, pin.traits or ())


def reason_to_overwrite(earlier: Plan, job: Job, pin: ModelPin, inputs: Sequence[FileStamp]) -> str | None:
    """Why a job's results differ from an earlier release's in a way that no migration can mend."""
    if earlier.model.traits is None and pin.adapter and not job.model.adapter and earlier.model.adapter is None:
        return "an earlier release, which misread this model's adapter."
    skipped = earlier.rules_version < 2 and "skipped_formats" in earlier.notices
    if skipped and any(stamp.path.lower().endswith(".pdf") for stamp in inputs):
        return "a release that skipped PDF files. Their pages are rows now, which moves the others."
    return None


def added_columns(task: Task) -> set[str]:
    """The task's result columns that the first release did not write, though it ran such jobs."""
    added = {"choice_probabilities", "logits", "tool_calls"} | (
        {"token_ids"} if task.job.task.kind == "score" else set()
    )
    return added.intersection(task.fields.names)


def with_added_columns(stored: pa.Table, schema: pa.Schema) -> pa.Table:
    """Stored results with all columns of `schema`. One that an earlier release did not write is derived, or null."""
    columns = dict(zip(stored.column_names, stored.columns, strict=True))
    if "choice_probabilities" in schema.names and "choice_probabilities" not in columns:
        rows = [logprobs and softmax(logprobs) for logprobs in stored["choice_logprobs"].to_pylist()]
        columns["choice_probabilities"] = pa.array(rows, pa.list_(pa.float64()))
    return pa.table({name: columns.get(name, pa.nulls(len(stored))) for name in schema.names}).cast(schema)


def has_earlier_rules(plan: Plan) -> bool:
    """Whether the table may hold misread rows. It must still open, so unclear targets are left out and not refused."""
    return plan.rules_version < RULES_VERSION


def added_figures(plan: Plan) -> set[str]:
    """The fields of a metric that the table's manifest lacks."""
    return {"low", "high", "rows_cut"} if has_earlier_rules(plan) else set()


def lacks_lists_as_text(plan: Plan) -> bool:
    """Whether the plan does not record which columns of a JSON input were written as text."""
    return not plan.rules_version


def labels_in(entries: Iterable[dict[str, Any]]) -> tuple[str, ...]:
    """A classifier's labels from the entries of its column `top`, for a plan that did not record them."""
    labels = {entry["index"]: entry["label"] for entry in entries}
    return tuple(labels.get(index, f"LABEL_{index}") for index in range(max(labels, default=0) + 1))


def old_call_value(tag: str, value: Any, input_row: dict[str, Any]) -> datetime | timedelta | None:
    """A Python step's stored `duration` or `datetime`. No zone was stored, but a passed-on cell's is in the input."""
    if tag == "duration":
        return timedelta(microseconds=value)
    passed = (cell for cell in input_row.values() if isinstance(cell, datetime) and cell.isoformat() == value)
    return next(passed, None) or (None if value == "NaT" else datetime.fromisoformat(value))


def may_read_otherwise(task: Task) -> bool:
    """Whether today's rules may make other cells of the same results."""
    has_read_columns = {"reasoning", "tool_calls", "new_tokens"} & set(task.fields.names) and not task.has_turns
    return isinstance(task, ChooseTask) or bool(has_read_columns)


def may_need_the_model(task: Task) -> bool:
    """Whether `revised` may find that a row of a local model must be computed again."""
    return isinstance(task, OpenAiBatchTask) or (isinstance(task, GenerateTask) and may_read_otherwise(task))


def _was_asked_wrongly(request: Request, server: Server) -> bool:
    """Whether the first release put this request to llama.cpp in a way that gave another result.

    Stored results do not say which kind of server gave them, so today's servers stand for those.
    """
    from rowmill.backends.server.protocol import is_continued

    def depends_on_dialect(part: Request) -> bool:
        if not isinstance(part, GenerateRequest):
            return False
        filters = part.params.top_p < 1 or part.params.min_p > 0
        is_tempered = any(sample.temperature not in (0, 1) for sample in part.samples)
        return is_continued(part) or part.params.repetition_penalty != 1 or (filters and is_tempered)

    return any(map(depends_on_dialect, unbundle(request))) and _has_llama_cpp(server)


@cache
def _has_llama_cpp(server: Server) -> bool:
    import aiohttp  # Only a job with a server waits for it.

    from rowmill.backends.server.endpoint import Endpoint
    from rowmill.backends.server.gates import Gates
    from rowmill.backends.server.protocol import LLAMA_CPP
    from rowmill.backends.server.transports import Fault

    async def ask() -> bool:
        async with aiohttp.ClientSession() as session:
            return LLAMA_CPP in [await Endpoint(url, server, session, Gates()).find_dialect() for url in server.urls]

    try:
        return asyncio.run(ask())
    except Fault as fault:
        raise RunError(
            f"hardware.server.urls: a server {fault}. Rows that an earlier release got from llama.cpp must be asked "
            "again, so its kind must be known. Start it, and run the command again."
        ) from None


def revised(
    task: Task, row: RowWork, slot: Slot, stored: Cells, rules_version: int, server: Server | None
) -> Cells | None:
    """A stored row's cells by today's rules. None if the row must be computed again."""
    notes = set((stored["notes"] or "").split())
    if notes & _LOST or (server and row.request and not rules_version and _was_asked_wrongly(row.request, server)):
        return None
    if "server_filtered" in notes:
        return stored | {"error": f"server_refused: {FILTERED}", "notes": None}
    if isinstance(task, ChooseTask) and stored["choice_logprobs"]:
        cells = task.cells(Scores(slot.key, [[logprob] for logprob in stored["choice_logprobs"]], []), slot)
    elif not stored.get("finish_reason"):
        return stored  # It failed, or nothing was generated.
    elif isinstance(task, OpenAiBatchTask):
        if (cells := _line(task, row, slot, stored, notes, rules_version)) is None:
            return None
    else:
        assert isinstance(task, GenerateTask) and isinstance(row.request, GenerateRequest)
        if (result := _generation(task, row.request, slot.key, stored, notes, rules_version)) is None:
            return None
        cells = result if isinstance(result, dict) else task.cells(result, slot)
    # The server sent a thought, and it was not stored.
    cells |= {"reasoning": None, "notes": "server_reasoning"} if "server_reasoning" in notes else {}
    return stored | {name: cells.get(name) for name in _DERIVED if name in stored}


def _line(task: OpenAiBatchTask, row: RowWork, slot: Slot, stored: Cells, notes: set[str], version: int) -> Any:
    """The cells of a batch file's line, which has columns for its first choice alone, and no log-probabilities."""
    assert row.request is not None and isinstance(task.inner, GenerateTask)
    (first, *others), asked = unbundle(row.request), slot.detail.slots[0][0].detail
    assert isinstance(first, GenerateRequest)
    if others or len(first.samples) > 1 or slot.detail.request.logprobs:
        is_split_anew = asked.params.thinking and stored["token_ids"] and stored.get("reasoning") is None
        return None if is_split_anew or notes or (asked.offer and stored["token_ids"]) else stored
    result = _generation(task.inner, first, first.keys[0], stored, notes, version)
    return task.cells(Bundled(slot.key, {result.key: result}), slot) if isinstance(result, Generation) else result


def _generation(
    task: GenerateTask, request: GenerateRequest, key: str, stored: Cells, notes: set[str], rules_version: int
) -> Generation | Cells | None:
    """The result as the model would give it today; or the stored cells, if they hold as they are; or else None."""
    params, thought = request.params, stored.get("reasoning")
    result = Generation(key, stored["text"], stored["token_ids"], None, stored["finish_reason"])
    if result.token_ids is not None:
        if params.constraint:
            # The constraint then held from the first token, and left no room for a thought.
            could_not_think = params.thinking and params.thinking.phase != "answer" and thought is None
            return None if could_not_think else stored
        prompt = request.prompt if task.continues_prompt else ()
        return task.completions.reread(result, prompt, params)
    if not (result.text or rules_version):
        return None  # The first release did not note why a reply was empty.
    calls = tuple(ToolCall(**call) for call in stored.get("tool_calls") or ())
    result = replace(result, calls=calls, usage=Usage(stored["prompt_tokens"], stored["new_tokens"]))
    if thought is not None:
        return replace(result, thought=Thought(thought, stored["reasoning_tokens"], "unfinished_thought" not in notes))
    result = with_thought(result, params.thinking, "", None) if params.thinking else result
    is_stopped_early = result.thought and not result.thought.is_finished and params.stop
    return None if is_stopped_early else result
