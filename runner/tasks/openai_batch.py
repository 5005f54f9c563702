"""The task for `input.format: openai_batch`."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.types.requests import Bundle
from rowmill.backends.types.results import Bundled
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.source import OPTIONS
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.encode import EmbedTask
from rowmill.runner.tasks.generate import GenerateTask
from rowmill.runner.tasks.openai_replies import reply_body
from rowmill.runner.tasks.openai_requests import BatchRequest
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, Prompt


class _Line(NamedTuple):
    request: BatchRequest
    # The inner task's slots, by prompt and sample.
    slots: list[list[Slot]]


class OpenAiBatchTask(Task):
    """Runs each line through `generate` or `embed`. `response` has its body, and the other columns its first choice."""

    has_own_prompts = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.inner = GenerateTask(job) if job.task.kind == "generate" else EmbedTask(job)
        self._views: dict[str, ModelView | JobError] = {}

    @property
    def fields(self) -> pa.Schema:
        return self.inner.fields.append(pa.field("response", pa.string()))

    @property
    def prompt(self) -> Prompt:
        return self.job.prompt.model_copy(update={"column": "body"})

    def settings(self) -> dict[str, Any]:
        return self.inner.settings() | {"input.format": "openai_batch"}

    def input_columns(self, schema: pa.Schema) -> set[str]:
        return {"method", "url"}

    def fit(self, facts: ModelFacts) -> None:
        self.inner.fit(facts)

    def check(self, model: ModelView) -> None:
        self._model = model
        # The job's sampling settings are only defaults, so they are checked with each line.
        (self.inner.attach if isinstance(self.inner, GenerateTask) else self.inner.check)(model)

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        request = BatchRequest(values, self.job)
        view, inner = self._view(request.source), self.inner
        if isinstance(inner, GenerateTask):
            rows = [_prepare_generation(inner, request, prompt, identity, view) for prompt in request.prompts]
        else:
            size, asked = inner.fields.field("embedding").type.list_size, request.dimensions
            if not (asked is None or (type(asked) is int and 0 < asked <= size)):
                raise RowError("unsupported_parameter", f"dimensions: the model's embeddings have {size}.")
            request.dimensions = None if asked == size else asked
            rows = [inner.prepare({"cell": prompt}, identity, view) for prompt in request.prompts]
        # As in a fingerprint, what is at its default is left out of the key.
        form = request.url, request.logprobs, request.base64, *filter(None, [request.dimensions])
        key = digest([[slot.key for slot in row.slots] for row in rows], *form)
        known = dict(rows[0].slots[0].cells)
        for name in known.keys() & {"prompt_tokens", "truncated_tokens"}:
            known[name] = sum(row.slots[0].cells[name] for row in rows)
        distinct: Any = tuple({row.slots[0].key: row.request for row in rows}.values())
        notes = tuple(dict.fromkeys([*request.notes, *(note for row in rows for note in row.notes)]))
        return RowWork([Slot(key, known, _Line(request, [row.slots for row in rows]))], Bundle(key, distinct), notes)

    def cells(self, result: Bundled, slot: Slot) -> Cells:
        request, slots = slot.detail
        choices = [self.inner.cells(result.results[one.key], one) | one.cells for samples in slots for one in samples]
        prompt_tokens = sum(cells["prompt_tokens"] or 0 for cells in choices[:: len(slots[0])])
        if failed := next((cells for cells in choices if cells.get("error")), None):
            return failed | {"prompt_tokens": prompt_tokens}
        notes = " ".join(dict.fromkeys(code for cells in choices for code in (cells.get("notes") or "").split()))
        body = reply_body(request, choices, prompt_tokens, slot.key, self._model.tokenizer)
        totals = {"prompt_tokens": prompt_tokens, "notes": notes or None}
        return choices[0] | totals | {"response": json.dumps(body, ensure_ascii=False)}

    def _view(self, source: str) -> ModelView:
        """The model with a prompter for this kind of prompt. Raises RowError if the model takes no such prompts."""
        if source not in self._views:
            try:
                self._views[source] = replace(self._model, own_prompter=self._model.prompter.for_cells(source))
            except JobError as error:
                self._views[source] = error
        if isinstance(view := self._views[source], JobError):
            raise RowError("bad_request", str(view).partition(": ")[2].partition(". ")[0] + ".")
        return view


def _prepare_generation(
    task: GenerateTask, request: BatchRequest, prompt: Any, identity: Identity, model: ModelView
) -> RowWork:
    values, prompter, changes = {"cell": prompt, OPTIONS: request.options}, model.prompter, dict[str, Any]()
    can_think = task.markers or not prompter.tokenises
    if "reasoning_effort" in request.options and can_think and not request.sampling.value_of("reasoning"):
        changes["reasoning"] = True
    notes = prompter.notes(values)
    if unused := prompter.unread_options(sorted(request.options.keys() - {"tools"})):
        notes += (("unused_options", unused[0]),)
    # Lines are often written for a model with a longer context, so their limit is lowered to fit.
    limit = request.sampling.value_of("max_new_tokens")
    if model.context and (not prompter.overflow.startswith("truncate") or limit >= model.context):
        length = len(prompter.tokens(values, model.context - 1)[0]) if task.continues_prompt else 1
        if limit > model.context - length:
            changes["max_new_tokens"] = model.context - length
            notes += (("lowered_limit", ""),)
    sampling, overrides = request.sampling.model_copy(update=changes), request.overrides | changes
    overrides |= {"parallel_tool_calls": False} if "tools" in request.options and not request.parallel_calls else {}
    work = task.prepare_with(sampling, overrides, values, identity, model, request.parallel_calls)
    return replace(work, notes=work.notes + notes)
