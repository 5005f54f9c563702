"""Turning input rows into requests for the model."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from rowmill.backends.configure import choose_window
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.processor import Processor
from rowmill.backends.model.sources import ModelSources
from rowmill.backends.model.text import Tokenizer, load_tokenizer
from rowmill.backends.types.requests import Request, ScoreRequest
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.inputs.identity import row_identity
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.plan.binding import Binding
from rowmill.runner.prompts.images import PromptImages
from rowmill.runner.prompts.prompter import Prompter
from rowmill.runner.tasks.base import ModelView, RowWork, Slot, check_embedded
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError


class RequestBuilder:
    """Renders, tokenises and keys rows. Each worker is sent a copy."""

    def __init__(
        self,
        binding: Binding,
        sources: ModelSources,
        facts: ModelFacts,
        fingerprint: str,
        clock: datetime,
        has_images: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """Raises JobError for settings that this model cannot honour. `tokenizer` is the model's, if it is loaded."""
        self.binding, self.sources, self._tokenizer = binding, sources, tokenizer
        # transformers' config would bring torch along, or a model's own code.
        self._arguments = (binding, sources, replace(facts, config=None), fingerprint, clock, has_images)
        binding.task.fit(facts)
        # None for an input without rows: it has nothing to ask of the model.
        self.model: ModelView | None = None
        # Whether the model's own tokenizer has tokens without an embedding.
        self._has_spare_tokens = False
        if binding.has_rows:
            loaded = tokenizer or load_tokenizer(sources.fetch(tensors=False))
            images = _images(binding, sources, facts) if has_images else None
            self.model = _view(binding, loaded, facts, fingerprint, clock, images)
            self._has_spare_tokens = bool(loaded and loaded.vocabulary > facts.vocabulary > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Loading a tokenizer from its files imports torch, which would cost each worker seconds and 250 MB.
        tokenizer = self._tokenizer if self._tokenizer and self._tokenizer.is_self_contained else None
        return RequestBuilder, (*self._arguments, tokenizer)

    def prepare(self, rows: list[Values], positions: Sequence[int]) -> list[RowWork]:
        """The request and the output slots of each row. A row that fails has its error in its slots."""
        readable = [row for row in rows if not isinstance(row, RowError)]
        with self.binding.task.lock:
            if self.model and self.model.own_prompter:
                self.model.prompter.encode_ahead(readable)
            self.binding.task.look_ahead(readable)
            return self._prepare(rows, positions, self.model)

    def keys_under(self, fingerprint: str, rows: list[Values], positions: Sequence[int]) -> Sequence[str]:
        """The keys that the output rows would have under that fingerprint, with today's prompts. Follows `prepare`."""
        with self.binding.task.lock:
            works = self._prepare(rows, positions, self.model and replace(self.model, fingerprint=fingerprint))
        return [slot.key for work in works for slot in work.slots]

    def _prepare(self, rows: list[Values], positions: Sequence[int], model: ModelView | None) -> list[RowWork]:
        task, settings, works = self.binding.task, self.binding.job.input, []
        for position, values in zip(positions, rows, strict=True):
            assert model is not None
            try:
                if isinstance(values, RowError):
                    raise values
                work = task.prepare(values, row_identity(values, position, settings), model)
                if self._has_spare_tokens and work.request:
                    _check_tokens(work.request, model)
                if model.own_prompter and not task.has_own_prompts:
                    work.notes += model.prompter.notes(values)
                works.append(work)
            except RowError as error:
                key, text = digest(model.fingerprint, error.keyed_text), task.clean_error(str(error))
                cells = (task.failed_cells(index) | {"error": text} for index in range(task.results_per_row))
                works.append(RowWork([Slot(key, sample) for sample in cells]))
        return works


def _check_tokens(request: Request, model: ModelView) -> None:
    for part in unbundle(request):
        for tokens in [text.tokens for text in part.passages] if isinstance(part, ScoreRequest) else [part.prompt]:
            check_embedded(tokens, model)


def _images(binding: Binding, sources: ModelSources, facts: ModelFacts) -> PromptImages:
    assert binding.images is not None and facts.vision is not None
    if binding.conditioner:
        raise JobError("conditioning: it cannot be used in prompts with images. Remove it.")
    return PromptImages(binding.images, Processor(sources.fetch(tensors=False), facts.vision.token))


def _view(
    binding: Binding,
    tokenizer: Tokenizer | None,
    facts: ModelFacts,
    fingerprint: str,
    clock: datetime,
    images: PromptImages | None,
) -> ModelView:
    job, source = binding.job, binding.source
    if job.model.tokenizer and tokenizer and tokenizer.vocabulary > facts.vocabulary:
        raise JobError(
            f"model.tokenizer: it has {tokenizer.vocabulary} tokens, and the model only {facts.vocabulary}. "
            "Use the tokenizer that the model was trained with."
        )
    context = None if choose_window(job, facts) else facts.context
    if facts.reads_images and source:
        raise JobError("task.image_column: the model takes images. Name the column that holds them.")
    if binding.conditioner:
        binding.conditioner.fit(facts, tokenizer)
    prompter = Prompter(job, source, tokenizer, facts, clock, images) if source else None
    view = ModelView(facts, context, fingerprint, prompter, binding.conditioner)
    binding.task.check(view)
    return view
