"""The task for `input.format: openai_batch`, and its response bodies. `export` adds their model, ids and time."""

import base64
import json
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Bundle
from rowmill.backends.types.results import Bundled
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.source import OPTIONS
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.encode import EmbedTask, truncate_embedding
from rowmill.runner.tasks.generate import GenerateTask, RowSampling
from rowmill.runner.tasks.openai_requests import CHAT, EMBEDDINGS, RESPONSES, BatchRequest
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, Prompt

Body = dict[str, Any]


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
        self.draws_text = self.inner.draws_text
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
            size, asked = getattr(inner.fields.field("embedding").type, "list_size", None), request.dimensions
            if not (asked is None or (type(asked) is int and 0 < asked <= (size or asked))):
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

    def choices(self, result: Bundled, slot: Slot) -> list[Cells]:
        """The cells of each of a line's choices or embeddings."""
        slots = slot.detail.slots
        return [self.inner.cells(result.results[one.key], one) | one.cells for samples in slots for one in samples]

    def cells(self, result: Bundled, slot: Slot) -> Cells:
        (request, slots), choices = slot.detail, self.choices(result, slot)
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
    work = task.prepare_with(RowSampling(sampling, overrides, request.parallel_calls), values, identity, model)
    return replace(work, notes=work.notes + notes)


def reply_body(request: BatchRequest, choices: list[Cells], prompt: int, key: str, tokenizer: Tokenizer | None) -> Body:
    """`choices` has the cells of every choice or embedding, and `prompt` is the number of prompt tokens."""
    if request.url == EMBEDDINGS:
        data = [_embedding(index, cells["embedding"], request) for index, cells in enumerate(choices)]
        return {"object": "list", "data": data, "usage": {"prompt_tokens": prompt, "total_tokens": prompt}}
    new = sum(cells.get("new_tokens") or len(cells.get("token_ids") or ()) for cells in choices)
    thought = {"reasoning_tokens": sum(cells.get("reasoning_tokens") or 0 for cells in choices)}
    bodies = [_choice(index, cells, request, key, tokenizer) for index, cells in enumerate(choices)]
    if request.url == RESPONSES:
        read = {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        written = {"output_tokens": new, "output_tokens_details": thought}
        return _response(bodies[0], request) | {"usage": read | written | {"total_tokens": prompt + new}}
    usage: Body = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    usage |= {"completion_tokens_details": thought} if "reasoning" in choices[0] else {}
    kind = "chat.completion" if request.url == CHAT else "text_completion"
    return {"object": kind, "choices": bodies, "usage": usage}


def _embedding(index: int, embedding: Iterable[float], request: BatchRequest) -> Body:
    values = truncate_embedding(list(map(float, embedding)), request.dimensions)
    vector = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode() if request.base64 else values
    return {"object": "embedding", "index": index, "embedding": vector}


def _choice(index: int, cells: Cells, request: BatchRequest, key: str, tokenizer: Tokenizer | None) -> Body:
    calls = (cells.get("tool_calls") or [])[: None if request.parallel_calls else 1]
    reason = "length" if cells["finish_reason"] == "length" else "tool_calls" if calls else "stop"
    logprobs = _logprobs(cells, request, tokenizer) if request.logprobs and tokenizer else None
    # The name that DeepSeek's API, SGLang and llama.cpp give it.
    thought = {"reasoning_content": cells["reasoning"]} if cells.get("reasoning") else {}
    if request.url not in (CHAT, RESPONSES):
        return {"index": index, "finish_reason": reason, "text": cells["text"], **thought, "logprobs": logprobs}
    message = {"role": "assistant", "content": cells["text"] or (None if calls else ""), **thought}
    for at, call in enumerate(calls):
        entry = {"id": f"call_{digest(key, index, at)[:24]}", "type": "function", "function": call}
        message.setdefault("tool_calls", []).append(entry)
    return {"index": index, "finish_reason": reason, "message": message, "logprobs": logprobs}


def _logprobs(cells: Cells, request: BatchRequest, tokenizer: Tokenizer) -> Body:
    # The end token is no part of the text, nor is a thought.
    count = len(cells["token_ids"])
    kept = slice(cells.get("reasoning_tokens") or 0, count - (cells["finish_reason"] == "eos"))
    empty: list[list[Any]] = [[]] * count
    ids, values = (cells[name].as_py() if name in cells else empty for name in ("top_token_ids", "top_logprobs"))

    def decode(tokens: list[int], logprobs: list[float]) -> list[tuple[str, float]]:
        return [(tokenizer.decode([token]), value) for token, value in zip(tokens, logprobs, strict=True)]

    def entry(text: str, value: float) -> Body:
        return {"token": text, "logprob": value, "bytes": list(text.encode()) if request.url == RESPONSES else None}

    chosen = decode(cells["token_ids"][kept], cells["token_logprobs"][kept])
    tops = list(map(decode, ids[kept], values[kept]))
    if request.url in (CHAT, RESPONSES):
        pairs = zip(chosen, tops, strict=True)
        return {"content": [entry(*pair) | {"top_logprobs": [entry(*other) for other in top]} for pair, top in pairs]}
    body: Body = {"tokens": [text for text, _ in chosen], "token_logprobs": [value for _, value in chosen]}
    # Of tokens that decode to the same text, the likeliest is kept.
    best = [{text: max(value for same, value in top if same == text) for text, _ in top} for top in tops]
    return body | ({"top_logprobs": best} if "top_logprobs" in cells else {})


def _response(choice: Body, request: BatchRequest) -> Body:
    """A chat completion's choice in the form of /v1/responses."""
    message, is_cut = choice["message"], choice["finish_reason"] == "length"
    status, output = "incomplete" if is_cut else "completed", []
    if thought := message.get("reasoning_content"):
        output.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        text |= {"logprobs": choice["logprobs"]["content"]} if choice["logprobs"] else {}
        output.append({"type": "message", "role": "assistant", "status": status, "content": [text]})
    for call in message.get("tool_calls", ()):
        output.append({"type": "function_call", "call_id": call["id"], "status": "completed", **call["function"]})
    named = request.sampling.tool_choice
    functions = (tool.get("function", tool) for tool in request.options.get("tools", ()))
    return {
        "object": "response",
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "parallel_tool_calls": request.parallel_calls and "tools" in request.options,
        "tool_choice": named if named in ("auto", "none", "required") else {"type": "function", "name": named},
        "tools": [{"parameters": None, "strict": None} | function | {"type": "function"} for function in functions],
    }
