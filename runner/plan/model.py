"""A job held against its model: the pinned files, the fingerprint, the route. Knows nothing of the rows' storage."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Protocol, TypeVar

from rowmill.backends.configure import capabilities_of, choose_dtype
from rowmill.backends.devices import Machine
from rowmill.backends.model.chat_traits import chat_traits_of
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.families import check_fit
from rowmill.backends.model.sources import ModelSources, NamedModel
from rowmill.backends.model.text import Tokenizer, load_tokenizer
from rowmill.backends.model.traits import INT8_METHOD, traits_of
from rowmill.backends.registry import open_backend
from rowmill.backends.server import configure as server_configure
from rowmill.backends.torch.configure import require_peft
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.requests import EncodeRequest, RequestGroup
from rowmill.backends.types.results import Encoding
from rowmill.runner.metrics import check_metrics
from rowmill.runner.output.migrations import has_old_int8
from rowmill.runner.output.parts import result_schema
from rowmill.runner.plan.binding import Binding, bind
from rowmill.runner.plan.dtypes import allows_int16, kept_dtype, reusable_dtypes
from rowmill.runner.plan.fingerprint import is_only_more_automatic, is_related, make_fingerprint
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.runner.prompts.prompter import is_chat
from rowmill.runner.tasks.base import Task
from rowmill.runner.tasks.defaults import chat_settings, with_model_settings
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.job import Dtype, Job
from rowmill.schemas.stored import ChatTraits, Fingerprint, Manifest, ModelPin, Plan, Source

Value = TypeVar("Value")


class Site(Protocol):
    """Where the model would run. Each executor is one."""

    def machine(self, job: Job) -> Machine: ...

    def execution(
        self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool
    ) -> ExecutionConfig: ...

    def near_storage(self, shared: bool, call: Callable[[], Value]) -> Value: ...

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value: ...


class ResolvedModel:
    """Whatever needs torch or transformers waits until it is used: a job with nothing left to do imports neither."""

    def __init__(
        self, binding: Binding, site: Site, earlier: Plan | None, finds_images: Callable[[], bool] | None = None,
        manifest: Manifest | None = None, computes: bool = False,
    ) -> None:  # fmt: skip
        """What `earlier` pinned stays pinned. `finds_images` tells whether any chat has one; else `earlier` does.

        Where the plan is lost, the folder's `manifest` still has its dtype. A job that `computes` rows cannot keep the
        first release's int8.
        """
        self._record, self._computes = earlier or manifest, computes
        self._finds_images = finds_images or (lambda: bool(earlier and earlier.has_images))
        self._written, self._site, self._earlier = binding, site, earlier
        # As it was written. That of `binding` has the model's own settings in place of `auto`.
        self.job, self.columns = binding.job, binding.columns

    @cached_property
    def binding(self) -> Binding:
        binding = self._bound_to(self.pin)
        check_metrics(binding.job, binding.schema if binding.has_rows else None, result_schema(binding.task))
        return binding

    @property
    def task(self) -> Task:
        return self.binding.task

    def is_upgrade_of(self, record: Plan | Manifest) -> bool:
        """Whether an earlier release ran this very job there, with other defaults or a misread model."""
        if has_old_int8(record) and is_only_more_automatic(record.fingerprint, self.fingerprint, [INT8_METHOD]):
            return True
        kept_thoughts = "sampling.reasoning" not in record.fingerprint.digests
        if record.model.chat is not None or (kept_thoughts and self.job.sampling.reasoning is True):
            return False
        return is_only_more_automatic(record.fingerprint, self.fingerprint, self.pin.traits or ())

    @cached_property
    def pin(self) -> ModelPin:
        weights, tokenizer, adapter = self.sources.pinned
        pin = ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=self._dtype(weights))
        return pin.model_copy(update=self._described(pin))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self._fingerprint_of(self.pin)

    @cached_property
    def clock(self) -> datetime:
        if self._earlier and self._earlier.fingerprint.id == self.fingerprint.id:
            return self._earlier.clock
        # The start of the day, so that tasks which start together agree on it.
        return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

    @cached_property
    def has_images(self) -> bool:
        """Whether any prompt has one."""
        images = self._written.images
        return bool(images and (images.column or self._finds_images()))

    @cached_property
    def execution(self) -> ExecutionConfig:
        return self.execution_with()

    def execution_with(self, **hardware: Any) -> ExecutionConfig:
        """With these settings of `hardware` in place of the job's."""
        assert self.pin.dtype is not None
        job = self.binding.job.model_copy(update={"hardware": self.job.hardware.model_copy(update=hardware)})
        execution = self._site.execution(
            job, self.facts, self.pin.dtype, self._machine_for(self.pin.dtype), self.has_images
        )
        conditioner = self.binding.conditioner
        return replace(execution, codebooks=conditioner.codebooks) if conditioner else execution

    @cached_property
    def preparer(self) -> RequestBuilder:
        return RequestBuilder(
            self.binding,
            self.sources,
            self.facts,
            self.fingerprint.id,
            self.clock,
            self.has_images,
            lambda: self._tokenizer,
        )

    @cached_property
    def facts(self) -> ModelFacts:
        if self._small_files.adapter and self.job.hardware.backend == "torch":
            require_peft()
        facts = self._remember("facts", lambda: read_facts(self._small_files))
        check_fit(facts.family, self.job.task.kind, self.job.hardware.backend)
        if self.job.prompt.image_column and not facts.vision:
            raise JobError(
                "prompt.image_column: the model takes no images. Use a vision-language model, or remove the key."
            )
        self._written.task.fit(facts)
        return facts

    @cached_property
    def sources(self) -> ModelSources:
        """An earlier job's pin spares asking the hub, and reading files that have not changed."""
        last: list[ModelPin | None] = self._site.remember(("pin", self.job.model.model_dump_json()), lambda: [None])
        sources = ModelSources(self.job, self._earlier.model if self._earlier else last[0])
        weights, tokenizer, adapter = sources.pinned
        if not self._earlier:  # What one folder has pinned is not the model's latest version.
            last[0] = ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=None)
        return sources

    def _remember(self, what: str, make: Callable[[], Value]) -> Value:
        return self._site.remember((what, self.sources.identity), make)

    @cached_property
    def _small_files(self) -> ModelFiles:
        return self._remember("files", lambda: self.sources.fetch(tensors=False))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self._remember("tokenizer", lambda: load_tokenizer(self._small_files))

    def _described(self, pin: ModelPin) -> dict[str, Any]:
        """Its traits and labels. They are those of the earlier plan if the files and the job are."""
        earlier, old_int8 = self._earlier, bool(self._earlier and has_old_int8(self._earlier))
        if earlier and earlier.model.chat is not None and not (old_int8 and self._computes):
            known = {name: getattr(earlier.model, name) for name in ("traits", "labels", "chat")}
            if self._fingerprint_of(pin.model_copy(update=known)).id == earlier.fingerprint.id and (
                not (pin.adapter and earlier.model.adapter) or pin.adapter.digests == earlier.model.adapter.digests
            ):
                return known
        traits = traits_of(self.job, self.facts, self._small_files, self._tokenizer)
        chat = chat_traits_of(self.job, self._small_files, self._tokenizer, self.facts.vocabulary)
        described = {"traits": traits, "labels": self.facts.labels, "chat": chat}
        if earlier and old_int8 and not self._computes:
            as_it_was = described | {"traits": {name: each for name, each in traits.items() if name != INT8_METHOD}}
            if self._fingerprint_of(pin.model_copy(update=as_it_was)).id == earlier.fingerprint.id:
                return as_it_was
        if earlier and chat.sampling and not (earlier.model.chat and earlier.model.chat.sampling):
            # A folder that was begun without the model's sampling goes on without it.
            greedy = described | {"chat": chat.model_copy(update={"sampling": {}})}
            if is_related(earlier.fingerprint, self._fingerprint_of(pin.model_copy(update=greedy))):
                return greedy
        return described

    def _bound_to(self, pin: ModelPin) -> Binding:
        written, job = self._written, with_model_settings(self.job, pin.chat)
        return written if job is self.job else bind(job, written.schema, written.has_rows)

    def _fingerprint_of(self, pin: ModelPin) -> Fingerprint:
        binding = self._bound_to(pin)
        parts = (binding.task, binding.examples, binding.conditioner)
        others = {name: value for part in parts if part for name, value in part.settings().items()}
        # An input without rows has no column to tell by, and its folder has no result to protect.
        source = binding.source.key if binding.source else "column"
        has_template = bool(pin.chat and pin.chat.has_template) or bool(self.job.prompt.image_column)
        others |= chat_settings(binding.job) if is_chat(binding.job, source, has_template) else {}
        return make_fingerprint(binding.job, pin, binding.template, others)

    def _machine_for(self, dtype: str) -> Machine:
        """int16 keeps a job on the CPU, so that it has the same bits on a machine with a GPU."""
        job = self.job
        if dtype == "int16" and job.hardware.accelerator == "auto":
            job = job.model_copy(update={"hardware": job.hardware.model_copy(update={"accelerator": "cpu"})})
        return self._site.machine(job)

    def _dtype(self, weights: Source) -> Dtype | None:
        job = self.job
        if job.model.dtype == "float32":
            return "float32"
        # Whether chats have images is found only later, by the fingerprint that this is part of.
        may_have_images = bool(self._written.images)
        return kept_dtype(job, weights, self._record) or choose_dtype(
            job, self.facts, self._machine_for(job.model.dtype), may_have_images and bool(self.facts.vision),
            reusable_dtypes(job, weights), allows_int16(job),
        )  # fmt: skip


class _ServedSetup(ResolvedModel):
    """All that is known of a server's model is its name, and for embeddings the size of one."""

    @cached_property
    def sources(self) -> ModelSources:
        return NamedModel(self.job, None)

    @cached_property
    def execution(self) -> ExecutionConfig:
        return server_configure.configure_execution(self.job)

    @cached_property
    def facts(self) -> ModelFacts:
        width = 0
        if self.job.task.kind == "embed":
            probe = RequestGroup(0, [EncodeRequest("", (), content="Hello")])
            reports = open_backend(self._small_files, self.execution, 0).run([probe])
            (result,) = (result for report in reports for _, result in report.results)
            if not isinstance(result, Encoding):
                raise RunError(f"The server gave no embedding: {getattr(result, 'error', result)}")
            width = len(result.values)
        facts = ModelFacts(None, 0, None, frozenset(), None, None, 0, width=width)
        self._written.task.fit(facts)
        return facts

    def _described(self, pin: ModelPin) -> dict[str, Any]:
        return {"chat": ChatTraits(has_template=True)}

    def _dtype(self, weights: Source) -> None:
        return None


def open_setup(binding: Binding, site: Site, earlier: Plan | None, **options: Any) -> ResolvedModel:
    """`options` are the other arguments of `ResolvedModel`."""
    return (ResolvedModel if capabilities_of(binding.job).loads_model else _ServedSetup)(
        binding, site, earlier, **options
    )
