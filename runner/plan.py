"""Settles everything about a job before any row is computed. Writes nothing."""

import base64
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

import pyarrow as pa
from loguru import logger

from rowmill.backends.api import ModelFiles, Route
from rowmill.backends.devices import Machine, find_machine
from rowmill.backends.route import auto_dtype, check_settings, choose_route
from rowmill.backends.sources import ModelSources
from rowmill.backends.support import ModelFacts, read_facts
from rowmill.backends.text import Tokenizer
from rowmill.runner.columns import kept_columns
from rowmill.runner.fingerprint import differences, make_fingerprint
from rowmill.runner.folder import OutputFolder
from rowmill.runner.inputs import Inputs
from rowmill.runner.parts import result_schema
from rowmill.runner.prompts import Prompter, PromptSource, load_template
from rowmill.runner.tasks import TASKS
from rowmill.runner.tasks.base import ModelView
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype, Job, public_settings
from rowmill.schemas.stored import BatchLimits, ModelPin, Plan, Source, digest

# (up to this many input rows, rows per part)
_PART_SIZES = ((1_000, 64), (10_000, 256), (100_000, 1024), (1_000_000, 4096))
_LARGEST_PART = 16384


def auto_rows_per_part(rows: int) -> int:
    return next((size for most, size in _PART_SIZES if rows <= most), _LARGEST_PART)


class Preparation:
    """A job held against its input, its model and its output folder.

    Cheap checks come first, and whatever needs torch or transformers waits until it is used: a job with nothing
    left to do imports neither.
    """

    def __init__(self, job: Job, overwrite: bool = False) -> None:
        check_settings(job)
        self.job, self._overwrite = job, overwrite
        self.task = TASKS[job.task.kind](job)
        self._template = load_template(job)
        self.folder = OutputFolder(job.output.uri, job.output.storage_options)
        self.earlier = earlier = self.folder.plan()
        if earlier is None:
            self.folder.check_unused()
        self.inputs = Inputs(job, self.folder.uri)
        layout = job.input.model_dump(mode="json", exclude={"uri", "storage_options"}, exclude_defaults=True)
        self._layout = digest(layout, job.output.prefix)
        self._same_input = bool(earlier and (earlier.inputs, earlier.layout) == (self.inputs.stamps, self._layout))
        if earlier and self._same_input:
            self._rows = earlier.input_rows
            self.input_schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(earlier.input_schema)))
        else:
            self._rows, self.input_schema = self.inputs.survey()
        self._check_columns()

    @cached_property
    def plan(self) -> Plan:
        job, earlier = self.job, self.earlier
        weights, tokenizer, adapter = self._sources.pinned
        model = ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=self._dtype(weights))
        fingerprint = make_fingerprint(job, model, self._template, self.task.settings())
        if earlier and earlier.fingerprint.id != fingerprint.id:
            self._check_replaceable("other settings:\n  " + "\n  ".join(differences(earlier.fingerprint, fingerprint)))
            earlier = None
        if earlier and earlier.input_rows - self._rows > job.output.max_removed_fraction * earlier.input_rows:
            self._check_replaceable(
                f"{earlier.input_rows:,} input rows, and this run has {self._rows:,}. That removes more than "
                "output.max_removed_fraction allows. Check input.uri and input.limit."
            )
        rows_per_part = job.output.rows_per_part
        if rows_per_part == "auto":
            rows_per_part = earlier.rows_per_part if earlier and self._same_input else auto_rows_per_part(self._rows)
        stamps = [stamp.model_dump() for stamp in self.inputs.stamps]
        return Plan(
            id=digest(fingerprint.id, stamps, self._layout, rows_per_part),
            fingerprint=fingerprint,
            model=model,
            job=public_settings(job),
            clock=earlier.clock if earlier else datetime.now(UTC).replace(microsecond=0),
            inputs=self.inputs.stamps,
            layout=self._layout,
            input_schema=base64.b64encode(self.input_schema.serialize()).decode(),
            input_rows=self._rows,
            results_per_row=self.task.results_per_row,
            rows_per_part=rows_per_part,
            batch_limits=earlier.batch_limits if earlier else None,
        )

    @cached_property
    def route(self) -> Route:
        frozen, hardware = self.plan.batch_limits, self.job.hardware
        route = choose_route(hardware, self._facts, self.plan.model.dtype, self._machine)
        if route.level != "batch" or frozen is None or frozen == route.limits or not self.folder.footers():
            return route
        if self._overwrite or bool(frozen.cache_bytes) != bool(route.limits.cache_bytes):
            return route
        asked = ("max_batch_rows", "max_batch_tokens", "threads", "cache_memory")
        for key, field in zip(asked, BatchLimits.model_fields, strict=True):
            if getattr(hardware, key) not in ("auto", getattr(frozen, field)):
                logger.warning(
                    "hardware.{} stays {}: at level `batch` it decides bits, so the plan froze it. "
                    "--overwrite takes the new value for the remaining parts, at level `none`.",
                    key,
                    getattr(frozen, field),
                )
        return replace(route, limits=frozen)

    @cached_property
    def model(self) -> ModelView | None:
        """None for an input without rows: it has nothing to ask of the model."""
        if self._prompt_source is None:
            return None
        files, facts = self._small_files, self._facts
        tokenizer = Tokenizer(files) if files.tokenizer else None
        if self.job.model.tokenizer and tokenizer and tokenizer.vocabulary > facts.vocabulary:
            raise JobError(
                f"model.tokenizer: it has {tokenizer.vocabulary} tokens, and the model only {facts.vocabulary}. "
                "Use the tokenizer that the model was trained with."
            )
        prompter = Prompter(self.job.prompt, self._prompt_source, tokenizer, facts.vocabulary, self.plan.clock)
        view = ModelView(prompter, facts, self.plan.fingerprint.id)
        self.task.check(view)
        return view

    def model_files(self) -> ModelFiles:
        """With the weights, downloaded if need be."""
        return self._sources.fetch(tensors=True)

    def _check_columns(self) -> None:
        job, schema = self.job, self.input_schema
        self._prompt_source: PromptSource | None = None
        self.value_columns: set[str] = set()
        if self._rows:
            self._prompt_source = PromptSource(job.prompt, self._template, schema)
            self.value_columns = {*self._prompt_source.columns, *self.task.input_columns(schema), *job.input.id_column}
        self.kept = kept_columns(job, schema, result_schema(self.task)) if self._rows or schema.names else pa.schema([])

    def _check_replaceable(self, what_it_has: str) -> None:
        # A run that never finished a row has left nothing to protect.
        if not self._overwrite and self.folder.holds_results():
            raise JobError(
                f"{self.folder.name} holds results of {what_it_has}\n"
                "Choose another output.uri, or add --overwrite to replace them."
            )

    @cached_property
    def _sources(self) -> ModelSources:
        return ModelSources(self.job, self.earlier.model if self.earlier else None)

    @cached_property
    def _small_files(self) -> ModelFiles:
        return self._sources.fetch(tensors=False)

    @cached_property
    def _facts(self) -> ModelFacts:
        return read_facts(self._small_files)

    @cached_property
    def _machine(self) -> Machine:
        return find_machine(self.job.hardware.accelerator)

    def _dtype(self, weights: Source) -> Dtype:
        if self.job.model.dtype != "auto":
            return self.job.model.dtype
        pinned = self.earlier.model if self.earlier and self.earlier.job["model"]["dtype"] == "auto" else None
        if pinned and (pinned.weights.commit, pinned.weights.digests) == (weights.commit, weights.digests):
            return pinned.dtype
        return auto_dtype(self._facts, self._machine)
