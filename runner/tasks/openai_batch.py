"""The lines of an OpenAI Batch file: each is one row, with its own parameters, and its reply in `out_response`."""

import json
from dataclasses import dataclass, replace
from typing import Any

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
from rowmill.runner.tasks.openai_requests import BatchRequest, read_request
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, Prompt


@dataclass(frozen=True)
class _Line:
    request: BatchRequest
    # For each of its prompts, the slot of each sample.
    slots: list[list[Slot]]


class OpenAiBatchTask(Task):
    """The usual result columns hold a line's first choice or embedding."""

    has_own_prompts = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.inner = GenerateTask(job) if job.task.kind == "generate" else EmbedTask(job)
        self.added_columns = self.inner.added_columns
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
        if isinstance(self.inner, EmbedTask):
            self.inner.check(model)  # The job's max_new_tokens is only a default, so each line's is checked.
        else:
            self.inner.prepare_reading(model)

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        request = read_request(values, self.job)
        view, inner = self._view(request.source), self.inner
        if isinstance(inner, GenerateTask):
            rows = [
                _generating(inner, request, {"cell": each, OPTIONS: request.options}, identity, view)
                for each in request.prompts
            ]
        else:
            size, asked = inner.fields.field("embedding").type.list_size, request.dimensions
            if not (asked is None or (type(asked) is int and 0 < asked <= size)):
                raise RowError("unsupported_parameter", f"dimensions: the model's embeddings have {size}.")
            request = replace(request, dimensions=None) if asked == size else request
            rows = [inner.prepare({"cell": each}, identity, view) for each in request.prompts]
        slots = [row.slots for row in rows]
        # As in a fingerprint, what is at its default is left out.
        form = request.url, request.logprobs, request.base64, *filter(None, [request.dimensions])
        key = digest([[slot.key for slot in own] for own in slots], *form)
        known = slots[0][0].cells | {
            name: sum(own[0].cells[name] for own in slots)
            for name in ("prompt_tokens", "truncated_tokens")
            if name in slots[0][0].cells
        }
        distinct: Any = tuple({row.slots[0].key: row.request for row in rows}.values())
        notes = dict.fromkeys([*request.notes, *(note for row in rows for note in row.notes)])
        return RowWork([Slot(key, known, _Line(request, slots))], Bundle(key, distinct), tuple(notes))

    def cells(self, result: Bundled, slot: Slot) -> Cells:
        line: _Line = slot.detail
        found = [[self.inner.cells(result.results[each.key], each) | each.cells for each in own] for own in line.slots]
        choices = [cells for own in found for cells in own]
        counted = sum(own[0]["prompt_tokens"] or 0 for own in found)
        notes = dict.fromkeys(code for cells in choices for code in (cells.get("notes") or "").split())
        first: Cells = choices[0] | {"prompt_tokens": counted, "notes": " ".join(notes) or None}
        if failed := next((cells for cells in choices if cells.get("error")), None):
            return failed | {"prompt_tokens": counted}
        body = reply_body(line.request, choices, counted, slot.key, self._model.tokenizer)
        return first | {"response": json.dumps(body, ensure_ascii=False)}

    def _view(self, source: str) -> ModelView:
        if source not in self._views:
            try:
                self._views[source] = replace(self._model, own_prompter=self._model.prompter.for_cells(source))
            except JobError as error:
                self._views[source] = error
        if isinstance(view := self._views[source], JobError):
            raise RowError("bad_request", str(view).partition(": ")[2].partition(". ")[0] + ".")
        return view


def _generating(
    task: GenerateTask, request: BatchRequest, values: dict[str, Any], identity: Identity, model: ModelView
) -> RowWork:
    """Lines are often written for a model with a longer context, so their limit is lowered to fit."""
    sampling, own, prompter = request.sampling, request.own, model.prompter
    if (
        "reasoning_effort" in request.options
        and not sampling.value_of("reasoning")
        and (task.knows_markers or not prompter.tokenises)
    ):
        sampling, own = sampling.model_copy(update={"reasoning": True}), own | {"reasoning": True}
    own = own if request.several_calls or "tools" not in request.options else own | {"parallel_tool_calls": False}
    notes = prompter.notes(values)
    notes += tuple(
        ("unused_options", name) for name in prompter.unread_options(sorted(request.options.keys() - {"tools"}))[:1]
    )
    limit = sampling.value_of("max_new_tokens")
    if model.context and (not prompter.overflow.startswith("truncate") or limit >= model.context):
        prompt = 0 if model.facts.family == "seq2seq" else len(prompter.tokens(values, model.context - 1)[0])
        if limit > (room := model.context - max(1, prompt)):
            sampling, own = sampling.model_copy(update={"max_new_tokens": room}), own | {"max_new_tokens": room}
            notes += (("lowered_limit", ""),)
    work = task.prepare_with(sampling, own, values, identity, model, request.several_calls)
    return replace(work, notes=work.notes + notes)
