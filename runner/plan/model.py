"""Resolving a job's model: its pinned files, its dtype, the fingerprint, and how it runs on this machine."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from rowmill.backends.configure import capabilities_of, choose_dtype
from rowmill.backends.devices import Machine
from rowmill.backends.model.chat_traits import chat_traits_of
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.families import check_fit
from rowmill.backends.model.sources import ModelSources, NamedModel
from rowmill.backends.model.text import Tokenizer, load_tokenizer
from rowmill.backends.registry import open_backend
from rowmill.backends.server import configure as server_configure
from rowmill.backends.torch.configure import require_peft
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.backends.types.funds import Funds
from rowmill.backends.types.requests import EncodeRequest, RequestGroup
from rowmill.backends.types.results import Encoding
from rowmill.runner.metrics import check_metrics
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.migrations import earlier_pins, has_old_int8, traits_of
from rowmill.runner.output.parts import result_schema
from rowmill.runner.plan.binding import Binding, bind
from rowmill.runner.plan.fingerprint import make_fingerprint
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.runner.prompts.prompter import is_chat
from rowmill.runner.tasks.base import Task
from rowmill.runner.tasks.costs import may_be_billed
from rowmill.runner.tasks.defaults import chat_settings, with_model_settings
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.job import Dtype, Job
from rowmill.schemas.stored import ChatTraits, Fingerprint, Manifest, ModelPin, Plan, Source

Value = TypeVar("Value")


class Site(Protocol):
    """What the planner may ask of the place where a model would run. Every executor is a site."""

    def machine(self, job: Job) -> Machine: ...

    def configure(
        self, job: Job, facts: ModelFacts, dtype: Dtype, machine: Machine, images: bool
    ) -> ExecutionConfig: ...

    def paying(self) -> AbstractContextManager[Funds]: ...

    def near_storage(self, shared: bool, call: Callable[[], Value]) -> Value: ...

    def remember(self, key: Hashable, make: Callable[[], Value]) -> Value: ...


class ResolvedModel:
    """A job's model. Whatever needs torch or transformers waits until it is used, so a finished job imports neither."""

    def __init__(
        self, binding: Binding, site: Site, earlier: Plan | None, manifest: Manifest | None = None,
        keeps_old_int8: bool = True, is_dry: bool = False,
    ) -> None:  # fmt: skip
        """What the `earlier` plan pinned stays pinned. Where that is lost, the folder's `manifest` has its dtype."""
        self._written, self.site, self._earlier = binding, site, earlier
        self._record, self._keeps_old_int8, self._is_dry = earlier or manifest, keeps_old_int8, is_dry
        self._chats_have_images = bool(earlier and earlier.has_images)
        # The job as it was written. In `binding`, the model's own settings stand in place of `auto`.
        self.job = binding.job

    def with_chat_images(self, chats_have_images: bool) -> Self:
        """A copy that knows whether the input's chats have images. Until then, the earlier plan is believed."""
        model = copy(self)
        model._chats_have_images = chats_have_images
        return model

    @cached_property
    def binding(self) -> Binding:
        binding = self._bound_to(self.pin)
        check_metrics(binding.job, binding.schema if binding.has_rows else None, result_schema(binding.task))
        return binding

    @property
    def task(self) -> Task:
        return self.binding.task

    @cached_property
    def pin(self) -> ModelPin:
        weights, tokenizer, adapter = self.sources.pinned
        return self._with_traits(
            ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=self._dtype(weights))
        )

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self._fingerprint_of(self.pin)

    @cached_property
    def clock(self) -> datetime:
        """The time that chat templates take for the present."""
        if self._earlier and self._earlier.fingerprint.id == self.fingerprint.id:
            return self._earlier.clock
        # The start of the day, so that tasks which start together agree on it.
        return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

    @property
    def has_images(self) -> bool:
        """Whether any prompt has an image."""
        images = self._written.images
        return bool(images and (images.column or self._chats_have_images))

    @cached_property
    def execution(self) -> ExecutionConfig:
        return self.execution_with()

    def execution_with(self, **hardware: Any) -> ExecutionConfig:
        """The execution configuration, with these settings of `hardware` in place of the job's."""
        assert self.pin.dtype is not None
        job = self.binding.job.model_copy(update={"hardware": self.job.hardware.model_copy(update=hardware)})
        execution = self.site.configure(
            job, self.facts, self.pin.dtype, self._machine_for(self.pin.dtype), self.has_images
        )
        conditioner = self.binding.conditioner
        return replace(execution, codebooks=conditioner.codebooks) if conditioner else execution

    @cached_property
    def request_builder(self) -> RequestBuilder:
        return RequestBuilder(
            self.binding,
            self.sources,
            self.facts,
            self.fingerprint.id,
            self.clock,
            self.has_images,
            self._tokenizer if self.binding.has_rows else None,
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
        """Where the model's files are. An earlier job's pin spares asking the hub, and reading unchanged files."""
        last: list[ModelPin | None] = self.site.remember(("pin", self.job.model.model_dump_json()), lambda: [None])
        sources = ModelSources(self.job, self._earlier.model if self._earlier else last[0])
        weights, tokenizer, adapter = sources.pinned
        if not self._earlier:  # What one folder has pinned is not the model's latest version.
            last[0] = ModelPin(weights=weights, tokenizer=tokenizer, adapter=adapter, dtype=None)
        return sources

    def _remember(self, what: str, make: Callable[[], Value]) -> Value:
        return self.site.remember((what, self.sources.identity), make)

    @cached_property
    def _small_files(self) -> ModelFiles:
        return self._remember("files", lambda: self.sources.fetch(tensors=False))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self._remember("tokenizer", lambda: load_tokenizer(self._small_files))

    def _with_traits(self, pin: ModelPin) -> ModelPin:
        """Add what the model's files tell. If those and the job are unchanged, the earlier plan has it already."""
        earlier = self._earlier
        if earlier and earlier.model.chat is not None and (self._keeps_old_int8 or not has_old_int8(earlier)):
            known = pin.model_copy(update={name: getattr(earlier.model, name) for name in ("traits", "labels", "chat")})
            if self._fingerprint_of(known).id == earlier.fingerprint.id and (
                not (pin.adapter and earlier.model.adapter) or pin.adapter.digests == earlier.model.adapter.digests
            ):
                return known
        traits = traits_of(self.job, self.facts, self._small_files, self._tokenizer)
        chat = chat_traits_of(self.job, self._small_files, self._tokenizer, self.facts.vocabulary)
        pin = pin.model_copy(update={"traits": traits, "labels": self.facts.labels, "chat": chat})
        for variant in earlier_pins(pin, earlier, self._keeps_old_int8) if earlier else ():
            if earlier and earlier.fingerprint.is_related_to(self._fingerprint_of(variant)):
                return variant
        return pin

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
        """The machine to run on. int16 keeps a job on the CPU, so that it has the same bits on a machine with a GPU."""
        job = self.job
        if dtype == "int16" and job.hardware.accelerator == "auto":
            job = job.model_copy(update={"hardware": job.hardware.model_copy(update={"accelerator": "cpu"})})
        return self.site.machine(job)

    def _dtype(self, weights: Source) -> Dtype | None:
        job = self.job
        if job.model.dtype == "float32":
            return "float32"
        # Whether chats have images is found only later, by the fingerprint that this is part of.
        may_have_images = bool(self._written.images or job.prompt.image_column)
        return kept_dtype(job, weights, self._record) or choose_dtype(
            job, self.facts, self._machine_for(job.model.dtype), may_have_images and bool(self.facts.vision),
            reusable_dtypes(job, weights), allows_int16(job),
        )  # fmt: skip


class _ServedModel(ResolvedModel):
    """A server's model, of which only the name is known, and for embeddings the width."""

    @cached_property
    def sources(self) -> ModelSources:
        return NamedModel(self.job, None)

    @cached_property
    def execution(self) -> ExecutionConfig:
        return server_configure.configure_execution(self.job)

    @cached_property
    def facts(self) -> ModelFacts:
        if (earlier := self._earlier) and earlier.embedding_width and earlier.fingerprint.id == self.fingerprint.id:
            return self._fitted(earlier.embedding_width)
        width = 0
        if self.job.task.kind == "embed" and not (self._is_dry and may_be_billed(self.job)):
            probe = RequestGroup(0, [EncodeRequest("", (), content="Hello")])
            with self.site.paying() as funds:
                reports = open_backend(self._small_files, self.execution, 0, funds).run([probe])
                (result,) = (result for report in reports for _, result in report.results)
            if not isinstance(result, Encoding):
                raise RunError(f"The server gave no embedding: {getattr(result, 'error', result)}")
            width = len(result.values)
        return self._fitted(width)

    def _fitted(self, width: int) -> ModelFacts:
        facts = ModelFacts(None, 0, None, frozenset(), None, None, 0, width=width)
        self._written.task.fit(facts)
        return facts

    def _with_traits(self, pin: ModelPin) -> ModelPin:
        return pin.model_copy(update={"chat": ChatTraits(has_template=True)})

    def _dtype(self, weights: Source) -> None:
        return None


def resolve_model(
    binding: Binding, site: Site, earlier: Plan | None, manifest: Manifest | None = None, keeps_old_int8: bool = True,
    is_dry: bool = False,
) -> ResolvedModel:  # fmt: skip
    kind = ResolvedModel if capabilities_of(binding.job).loads_model else _ServedModel
    return kind(binding, site, earlier, manifest, keeps_old_int8, is_dry)


def kept_dtype(job: Job, weights: Source, record: Plan | Manifest | None) -> Dtype | None:
    """The dtype in the record of the job's own folder, if its rows are of this model and the job allows that type."""
    if not (record and _has_same_model(job, weights, record)):
        return None
    asked, pinned = job.model.dtype, record.model.dtype
    is_allowed = asked in (pinned, record.job["model"]["dtype"]) or (asked == "auto" and pinned in ("float32", "int16"))
    return pinned if is_allowed else None


def reusable_dtypes(job: Job, weights: Source) -> Iterator[Dtype]:
    """The dtypes of the folders in `output.reuse_from` whose rows are of this model, as far as the job allows them."""
    for uri in job.output.reuse_from:
        plan = OutputFolder(uri, job.output.storage_options, key="output.reuse_from").plan()
        dtype = plan.model.dtype if plan and _has_same_model(job, weights, plan) else None
        if dtype and job.model.dtype in ("auto", dtype):
            yield dtype


def allows_int16(job: Job) -> bool:
    """False for a step or a combination of a job that was begun while a CPU's default was float32."""
    overviews = (OutputFolder(uri, job.output.storage_options).overview() for uri in job._enclosing)
    return all(overview.allows_int16 for overview in overviews if overview)


def _has_same_model(job: Job, weights: Source, record: Plan | Manifest) -> bool:
    pinned, digests, quantize = record.model.weights, record.fingerprint.digests, job.model.quantize
    return (
        (pinned.commit, pinned.digests) == (weights.commit, weights.digests)
        and digests.get("hardware.backend") == digest(job.hardware.backend)
        and digests.get("model.quantize") == (quantize and digest(quantize))
    )
