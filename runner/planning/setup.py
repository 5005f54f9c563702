"""A job held against its model: the pinned files, the fingerprint, the route. Knows nothing of the rows' storage."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from rowmill.backends.devices import Machine
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.families import check_fit
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.registry import open_backend
from rowmill.backends.route import auto_dtype, check_settings, choose_window
from rowmill.backends.server import route as server_route
from rowmill.backends.types.requests import EncodeRequest, Group
from rowmill.backends.types.results import Encoding
from rowmill.backends.types.route import ModelFiles, Route
from rowmill.runner.inputs.identity import identity
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.planning.fingerprint import make_fingerprint
from rowmill.runner.prompts.conditioning import Conditioner
from rowmill.runner.prompts.examples import Examples
from rowmill.runner.prompts.prompter import Prompter
from rowmill.runner.prompts.source import PromptSource
from rowmill.runner.prompts.templates import load_template
from rowmill.runner.tasks import task_of
from rowmill.runner.tasks.base import ModelView, RowWork, Slot
from rowmill.schemas.errors import JobError, RowError, RunError
from rowmill.schemas.job import Dtype, Job
from rowmill.schemas.stored import Fingerprint, ModelPin, Plan, Source, digest


class Site(Protocol):
    """Where the model would run. Each executor is one."""

    def machine(self, job: Job) -> Machine: ...

    def route(self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine) -> Route: ...


class Setup:
    """Whatever needs torch or transformers waits until it is used: a job with nothing left to do imports neither."""

    def __init__(self, job: Job, site: Site, earlier: Plan | None, schema: pa.Schema | None) -> None:
        """What `earlier` pinned stays pinned. `schema` is None for an input without rows."""
        check_settings(job)
        self.job, self._site, self._earlier = job, site, earlier
        self.task = task_of(job)
        self._template = load_template(job)
        self._examples = Examples(job) if job.prompt.examples else None
        self._conditioner = Conditioner(job) if job.conditioning else None
        self._source: PromptSource | None = None
        self._has_rows = schema is not None
        # The input columns that decide a row's result.
        self.columns: set[str] = set()
        if schema is not None:
            self.columns = {*self.task.input_columns(schema), *job.input.id_column}
            if self.task.reads_prompts:
                self._source = PromptSource(self.task.prompt, self._template, self._examples, schema)
                self.columns |= self._source.columns | (
                    self._conditioner.columns(schema) if self._conditioner else set()
                )

    @cached_property
    def pin(self) -> ModelPin:
        weights, tokenizer, adapter = self.sources.pinned
        return ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=self._dtype(weights))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        others = self.task.settings() | (self._examples.settings() if self._examples else {})
        others |= self._conditioner.settings() if self._conditioner else {}
        return make_fingerprint(self.job, self.pin, self._template, others)

    @cached_property
    def clock(self) -> datetime:
        if self._earlier and self._earlier.fingerprint.id == self.fingerprint.id:
            return self._earlier.clock
        # The start of the day, so that tasks which start together agree on it.
        return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

    @cached_property
    def route(self) -> Route:
        return self.route_with()

    def route_with(self, **hardware: Any) -> Route:
        """With these settings of `hardware` in place of the job's."""
        assert self.pin.dtype is not None
        job = self.job.model_copy(update={"hardware": self.job.hardware.model_copy(update=hardware)})
        route = self._site.route(job, self.facts, self.pin.dtype, self._machine)
        return replace(route, codebooks=self._conditioner.codebooks) if self._conditioner else route

    @cached_property
    def model(self) -> ModelView | None:
        """None for an input without rows: it has nothing to ask of the model."""
        if not self._has_rows:
            return None
        files, facts = self._small_files, self.facts
        tokenizer = Tokenizer(files) if files.tokenizer else None
        if self.job.model.tokenizer and tokenizer and tokenizer.vocabulary > facts.vocabulary:
            raise JobError(
                f"model.tokenizer: it has {tokenizer.vocabulary} tokens, and the model only {facts.vocabulary}. "
                "Use the tokenizer that the model was trained with."
            )
        context = None if self.job.hardware.server or choose_window(self.job, facts) else facts.context
        if facts.reads_images and self._source:
            raise JobError("task.image_column: the model takes images. Name the column that holds them.")
        if self._conditioner:
            self._conditioner.fit(facts, tokenizer)
        prompter = Prompter(self.job, self._source, tokenizer, facts.vocabulary, self.clock) if self._source else None
        view = ModelView(facts, context, self.fingerprint.id, prompter, self._conditioner)
        self.task.check(view)
        return view

    @cached_property
    def facts(self) -> ModelFacts:
        facts = read_facts(self._small_files)
        check_fit(facts.family, self.job.task.kind, self.job.hardware.backend)
        self.task.fit(facts)
        return facts

    def prepare(self, rows: list[Values], first: int) -> list[RowWork]:
        readable = [row for row in rows if not isinstance(row, RowError)]
        if self.model and self.model.own_prompter:
            self.model.prompter.encode_ahead(readable)
        self.task.look_ahead(readable)
        return [self._prepare(values, position) for position, values in enumerate(rows, first)]

    def _prepare(self, values: Values, position: int) -> RowWork:
        task, model = self.task, self.model
        assert model is not None
        try:
            if isinstance(values, RowError):
                raise values
            return task.prepare(values, identity(values, position, self.job.input.id_column), model)
        except RowError as error:
            key = digest(model.fingerprint, str(error))
            cells = (task.failed_cells(index) | {"error": str(error)} for index in range(task.results_per_row))
            return RowWork([Slot(key, each) for each in cells])

    @cached_property
    def sources(self) -> ModelSources:
        return ModelSources(self.job, self._earlier.model if self._earlier else None)

    @cached_property
    def _small_files(self) -> ModelFiles:
        return self.sources.fetch(tensors=False)

    @cached_property
    def _machine(self) -> Machine:
        return self._site.machine(self.job)

    def _dtype(self, weights: Source) -> Dtype | None:
        if self.job.model.dtype != "auto":
            return self.job.model.dtype
        pinned = self._earlier.model if self._earlier and self._earlier.job["model"]["dtype"] == "auto" else None
        if pinned and (pinned.weights.commit, pinned.weights.digests) == (weights.commit, weights.digests):
            return pinned.dtype
        return auto_dtype(self.facts, self._machine)


class _ServedSetup(Setup):
    """All that is known of a server's model is its name, and for embeddings the size of one."""

    @cached_property
    def route(self) -> Route:
        return server_route.choose_route(self.job)

    @cached_property
    def facts(self) -> ModelFacts:
        width = 0
        if self.job.task.kind == "embed":
            probe = Group(0, [EncodeRequest("", (), content="Hello")])
            reports = open_backend(self._small_files, self.route, 0).run([probe])
            (result,) = (result for report in reports for _, result in report.results)
            if not isinstance(result, Encoding):
                raise RunError(f"The server gave no embedding: {getattr(result, 'error', result)}")
            width = len(result.values)
        facts = ModelFacts(None, 0, None, frozenset(), None, None, 0, width=width)
        self.task.fit(facts)
        return facts

    def _dtype(self, weights: Source) -> None:
        return None


def open_setup(job: Job, site: Site, earlier: Plan | None, schema: pa.Schema | None) -> Setup:
    return (_ServedSetup if job.hardware.server else Setup)(job, site, earlier, schema)
