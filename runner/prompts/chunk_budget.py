"""The size of a chunk under `input.chunk.tokens: auto`."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import pyarrow as pa

from rowmill.backends.configure import capabilities_of, choose_window
from rowmill.backends.model.facts import max_text_tokens, read_facts
from rowmill.backends.model.families import DECODING
from rowmill.backends.model.sources import ModelSources, content_of
from rowmill.backends.model.text import load_tokenizer
from rowmill.runner.prompts.examples import Examples
from rowmill.runner.prompts.prompter import Prompter
from rowmill.runner.prompts.source import PromptSource
from rowmill.runner.prompts.templates import Template, load_template
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowError
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.job import Job, Model
from rowmill.schemas.stored import ModelPin

# A margin, since tokens may merge differently where a real chunk meets the template.
_JOIN_TOKENS = 2


class ChunkBudget:
    """How many tokens a chunk may have so that its prompt fits the model. The model's files load on first use."""

    def __init__(self, job: Job, earlier: ModelPin | None) -> None:
        assert job.input.chunk is not None
        self._arguments, self._column = (job, earlier), job.input.chunk.column
        if not capabilities_of(job).loads_model:  # For a server, the tokenizer's model gives the context length.
            model = Model(uri=job.input.chunk.tokenizer or job.model.uri, storage_options=job.model.storage_options)
            job = job.model_copy(update={"model": model, "hardware": Hardware()})
        self._job, self._sources, self._template = job, ModelSources(job, earlier), load_template(job)
        texts = filter(None, [*job.task.choices, job.task.continuation])
        self._endings = [Template("task", text, job.params) for text in texts]
        templates = filter(None, [self._template, *self._endings])
        named = job.task.pair_column, job.task.choices_column, getattr(job.prompt.examples, "match_column", None)
        # The other columns that take up room.
        self.columns: set[str] = {*filter(None, named)}.union(*(template.variables() for template in templates))
        self.columns -= {self._column, "examples"}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkBudget, self._arguments

    @property
    def version(self) -> str:
        """A digest of whatever decides the budget."""
        job, template = self._job, self._template and self._template.settings("")
        settings = job.model_dump(mode="json", include={"task", "xl_memory"})
        prompt = job.prompt.model_dump(mode="json", exclude={"template_file": True, "examples": {"uri"}})
        files = [content_of(self._sources.pinned[0], "weights"), content_of(self._sources.pinned[1], "chat template")]
        return digest(settings, prompt, template, job.sampling.max_new_tokens, files)

    def tokens(self, values: dict[str, Any]) -> int | None:
        """The budget of a row with these values in `columns`. None means no limit."""
        return self._measure(values) if self.columns else self._for_any_row

    @cached_property
    def _for_any_row(self) -> int | None:
        return self._measure({})

    def _measure(self, values: dict[str, Any]) -> int | None:
        prompter, room = self._model
        if prompter is None or (room is None and not self._job.prompt.max_tokens):
            return None
        tokenizer, values = prompter.text_tokenizer, values | {self._column: "a"}
        try:
            # A chunk of one token and one of two show how often the template inserts it.
            one, two = (len(prompter.encode(prompter.read(values | {self._column: text}))) for text in ("a", "a a"))
            endings = [template.render(values) for template in self._endings]
        except RowError:
            return None  # The row will fail, whatever its chunks.
        choices, pair = (values.get(name or "") for name in (self._job.task.choices_column, self._job.task.pair_column))
        endings += list(map(str, choices)) if isinstance(choices, list) else []
        follows = max((len(tokenizer.encode(" " + ending)) for ending in endings), default=0)
        follows += len(tokenizer.encode(pair)) + _JOIN_TOKENS if isinstance(pair, str) else 0
        room = prompter.within_limit(room and room - follows)
        if room is None or not (uses := two - one):
            return None
        is_framed = self._template is not None or prompter.chat
        return (room - one) // uses + 1 - _JOIN_TOKENS * is_framed

    @cached_property
    def _model(self) -> tuple[Prompter | None, int | None]:
        """A prompter, if the chunks go into text prompts, and the most tokens that a prompt may have."""
        job, files = self._job, self._sources.fetch(tensors=False)
        facts, tokenizer, prompt = read_facts(files), load_tokenizer(files), job.prompt
        reads_other_column = prompt.messages_column or prompt.tokens_column or prompt.column not in (None, self._column)
        if tokenizer is None or reads_other_column:
            return None, None
        prompt = prompt.model_copy(update={"tools_column": False, "column": None if self._template else self._column})
        schema = pa.schema(dict.fromkeys([self._column, *sorted(self.columns)], pa.string()))
        source = PromptSource(prompt, self._template, Examples(job) if prompt.examples else None, schema)
        prompter = Prompter(job, source, tokenizer, facts, datetime(2000, 9, 27, tzinfo=UTC))
        if job.task.kind not in DECODING:
            return prompter, max_text_tokens(facts, tokenizer.longest, job.task.kind)
        if choose_window(job, facts) or not facts.context:
            return prompter, None
        generates = job.task.kind == "generate" and facts.family != "seq2seq"
        return prompter, facts.context - generates * job.sampling.reserved_tokens(facts.context, prompter.chat)
