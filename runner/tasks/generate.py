"""The `generate` task."""

import json
import math
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import ValidationError

from rowmill.backends.model.thought_markers import after_prompt, find_markers
from rowmill.backends.route import capabilities_of
from rowmill.backends.types.chats import is_continued, options_of, text_of
from rowmill.backends.types.requests import SAMPLER_VERSION, Decoding, GenerateRequest, Sample, Thinking, packed_ids
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.prompter import WITHOUT_TOOLS
from rowmill.runner.prompts.source import OPTIONS
from rowmill.runner.prompts.tools import job_tools
from rowmill.runner.tasks import alternatives
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.prompt_digest import tokens_digest
from rowmill.runner.tasks.structured import JsonColumn, constraint_of, flaw_of, job_constraint
from rowmill.runner.tasks.tool_calls import CALLS, ToolCalling, offer_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CONSTRAINTS, Sampling, TemperatureRange


class GenerateTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("reasoning", "text", "tool_calls")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._sampling, self._constraint = job.sampling, job_constraint(job)
        self._decoding = Decoding.of(job.sampling, self._constraint)
        self._own_markers: Thinking | None = None
        self._calling = ToolCalling(None)
        self.results_per_row = job.sampling.n
        # Special tokens that mean something inside a result, and that its text leaves out.
        self._markers: frozenset[int] = frozenset()
        fields = {
            "sample_index": pa.int32(),
            "text": pa.string(),
            "token_ids": pa.list_(pa.int32()),
            "logprob": pa.float64(),
            "finish_reason": pa.string(),
            "temperature": pa.float64(),
        }
        self._json = (
            JsonColumn(self._constraint) if self._constraint and self._constraint.kind == "json_schema" else None
        )
        fields |= {"token_logprobs": pa.list_(pa.float32())} if job.sampling.logprobs else {}
        fields |= {} if capabilities_of(job).takes_tokens else {"new_tokens": pa.int32()}
        fields |= alternatives.FIELDS if job.sampling.top_logprobs else {}
        fields |= {"reasoning": pa.string(), "reasoning_tokens": pa.int32()} if job.sampling.reasoning else {}
        self.fields = pa.schema(fields | ({"json": self._json.type} if self._json else {}))
        if job.prompt.tools or job.prompt.tools_column:
            self.expect_tools()

    def expect_tools(self) -> None:
        if not self.added_columns:
            self.fields, self.added_columns = self.fields.append(pa.field("tool_calls", CALLS)), ("tool_calls",)

    def settings(self) -> dict[str, Any]:
        schema = {"sampling.json_schema": own.whole or own.source} if (own := self._constraint) and self._json else {}
        return super().settings() | schema | {"sampler version": SAMPLER_VERSION}

    def input_columns(self, schema: pa.Schema) -> set[str]:
        for setting, column in self._sampling.columns.items():
            require_column(f"sampling.columns.{setting}", column, schema)
        return set(self._sampling.columns.values())

    def note_markers(self, model: ModelView) -> None:
        if tokenizer := model.tokenizer:
            usual = {getattr(tokenizer.inner, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
            self._markers = frozenset(tokenizer.special_ids.values()) - usual - model.facts.eos_ids
            self._own_markers, self._calling = find_markers(tokenizer), ToolCalling(tokenizer)
            self._decoding = Decoding.of(self._sampling, self._constraint, self._own_markers)
        if problem := self._unmarked(model):
            raise JobError(f"sampling.{problem}")

    @property
    def knows_markers(self) -> bool:
        return self._own_markers is not None

    def _unmarked(self, model: ModelView) -> str | None:
        sampling = self._sampling
        if not (sampling.reasoning and model.prompter.tokenises):
            return None
        if model.tokenizer is None:
            return "reasoning: the model has no tokenizer. Set model.tokenizer."
        if not (self._own_markers or getattr(sampling.reasoning, "end", None)):
            return (
                "reasoning: the model has no markers for a thought. Give them, as in {start: <think>, end: </think>}."
            )
        return None

    def check(self, model: ModelView) -> None:
        self.note_markers(model)
        sampling = self._sampling
        if "max_new_tokens" in sampling.columns:
            sampling = sampling.model_copy(update={"max_new_tokens": 1})
        if problem := _unfit(sampling, model):
            raise JobError(f"sampling.{problem}")
        if not model.prompter.source.tools_column:
            self._check_tool_choice()

    def _check_tool_choice(self) -> None:
        """Where all rows have the same tools."""
        tools = job_tools(self.job)
        try:
            self._calling.constraint(offer_of(tools, self._sampling), self._sampling.tool_choice == "required")
        except RowError as error:
            raise JobError(f"sampling.{error.args[1]}") from None
        if not tools and (self._sampling.tool_choice == "none" or "tool_choice" in self._sampling.columns):
            raise JobError("sampling.tool_choice: no tool is offered. Give prompt.tools, or remove the key.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        return self.prepare_with(*self._for_row(values), values, identity, model)

    def prepare_with(
        self, sampling: Sampling, own: dict[str, Any], values: dict[str, Any], identity: Identity, model: ModelView,
        several_calls: bool = True,
    ) -> RowWork:  # fmt: skip
        """`own` is where the row's settings depart from the job's."""
        if (own or self._sampling.columns) and (problem := _unfit(sampling, model)):
            raise RowError("bad_setting", problem)
        decoding = self._decoding
        if own:
            constraint = constraint_of(sampling) if own.keys() & CONSTRAINTS else self._constraint
            decoding = Decoding.of(sampling, constraint, self._own_markers)
        if sampling.tool_choice == "none":
            values = values | {WITHOUT_TOOLS: True}
        condition, content, known = model.condition(values), None, {}
        prompt: list[int] = []
        if not model.prompter.tokenises:
            content = model.prompter.content(values)
        else:
            # An encoder-decoder model writes in positions of its own.
            follows = condition.length + (0 if model.facts.family == "seq2seq" else sampling.max_new_tokens)
            prompt, truncated = model.prompter.tokens(values, model.context and model.context - follows)
            prompt = condition.apply(prompt)
            known = {"prompt_tokens": len(prompt), "truncated_tokens": truncated}
        offer = None
        if model.prompter.chat and (self.added_columns or sampling.requires_call or OPTIONS in values):
            offer = offer_of(options_of(model.prompter.read(values)).get("tools", []), sampling, prompt)
            if constraint := self._calling.constraint(offer, several_calls and sampling.tool_choice == "required"):
                decoding = replace(decoding, constraint=constraint)
            # A template may leave out some of what decides how a call is read.
            own = own | {"tools": json.dumps(offer.schemas, default=str)} if offer else own
        if decoding.thinking and model.tokenizer:
            decoding = replace(decoding, thinking=_after_prompt(decoding.thinking, model, values, prompt))
        ids = packed_ids(prompt)
        if ids:
            seen = tokens_digest(model.fingerprint, ids, own)
        else:
            seen = digest(model.fingerprint, content, own | options_of(content))
        slots, samples = [], {}
        for index in range(sampling.n):
            sample = Sample(seen)
            if sampling.temperature != 0:
                entropy = digest(sampling.seed, identity, index)
                temperature = _temperature(sampling.temperature, int(entropy[16:], 16) / 2**64)
                sample = Sample(digest(seen, identity, index), temperature, int(entropy[:16], 16))
            samples[sample.key] = sample
            cells = {"truncated_tokens": 0, **known, "sample_index": index, "temperature": sample.temperature}
            slots.append(Slot(sample.key, cells, (decoding.constraint, offer)))
        request = GenerateRequest(ids, decoding, tuple(samples.values()), condition.values, content)
        loose = decoding.constraint and decoding.constraint.unenforced
        return RowWork(slots, request, (("loose_schema", ", ".join(loose)),) if loose else ())

    def failed_cells(self, index: int) -> Cells:
        return {"sample_index": index}

    def cells(self, result: Generation, slot: Slot) -> Cells:
        cells: Cells = {
            "text": result.text,
            "token_ids": result.token_ids,
            "token_logprobs": result.token_logprobs,
            "logprob": None if result.token_logprobs is None else math.fsum(result.token_logprobs),
            "finish_reason": result.finish_reason,
        }
        (constraint, offer), notes = slot.detail, list(result.notes)
        if thought := result.thought:
            cells |= {"reasoning": thought.text, "reasoning_tokens": thought.tokens}
            notes += [] if thought.is_finished else ["unfinished_thought"]
        if offer:
            cells |= self._calling.cells(result, offer)
            notes += [cells.pop("notes")] if "notes" in cells else []
        elif self.added_columns:
            cells["tool_calls"] = []
        explained = thought or cells.get("tool_calls")
        if self._markers and not (explained or self._markers.isdisjoint((result.token_ids or ())[:-1])):
            notes.append("hidden_markers")
        if result.usage:
            cells |= {"prompt_tokens": result.usage.prompt_tokens, "new_tokens": result.usage.new_tokens}
        cells |= {"notes": " ".join(notes) or None, **alternatives.alternative_cells(result.top)}
        if constraint and constraint.kind != "calls" and (flaw := flaw_of(result, constraint)):
            return cells | {"error": flaw}
        return cells | self._json.cells(result.text or "") if self._json else cells

    def _for_row(self, values: dict[str, Any]) -> tuple[Sampling, dict[str, Any]]:
        """The job's settings with the row's own laid over them, and those of the row."""
        columns = self._sampling.columns
        own: dict[str, Any] = {
            setting: values[column] if setting in ("regex", "tool_choice") else nested(values[column])
            for setting, column in columns.items()
            if values[column] not in (None, "")
        }
        if not own:
            return self._sampling, {}
        try:
            checked = Sampling.model_validate(own)
        except ValidationError as error:
            problem = error.errors()[0]
            setting: Any = problem["loc"][0]
            raise RowError("bad_setting", f"{setting} from column {columns[setting]}: {problem['msg']}.") from None
        update: dict[str, Any] = {setting: getattr(checked, setting) for setting in own}
        return self._sampling.model_copy(update=update), checked.model_dump(mode="json", include=set(own))


def _after_prompt(thinking: Thinking, model: ModelView, values: dict[str, Any], prompt: list[int]) -> Thinking:
    chat = model.prompter.read(values) if model.prompter.chat else None
    prefill = text_of(chat[-1]["content"]) if chat and is_continued(chat) else ""
    return after_prompt(
        thinking, model.prompter.text_tokenizer, [] if model.facts.family == "seq2seq" else prompt, prefill
    )


def _temperature(setting: float | TemperatureRange, uniform: float) -> float:
    return setting.min + uniform * (setting.max - setting.min) if isinstance(setting, TemperatureRange) else setting


def _unfit(sampling: Sampling, model: ModelView) -> str | None:
    if not model.prompter.tokenises:
        return None
    context, vocabulary, tokenizer = model.context, model.facts.vocabulary, model.tokenizer
    if context is not None and sampling.max_new_tokens >= context:
        return f"max_new_tokens: {sampling.max_new_tokens} leaves no room in the model's {context} positions. Lower it."
    if outside := [token for token in sampling.stop_token_ids if token >= vocabulary]:
        return f"stop_token_ids: {outside[0]} is not below the vocabulary's {vocabulary}. Remove it."
    if outside := [token for token in sampling.logit_bias if token >= vocabulary]:
        return f"logit_bias: {outside[0]} is not below the vocabulary's {vocabulary}. Remove it."
    if problem := alternatives.too_many(sampling.top_logprobs, model):
        return problem
    if sampling.stop and tokenizer is None:
        return "stop: the model has no tokenizer. Set model.tokenizer, or use stop_token_ids."
    constraints = [key for key in CONSTRAINTS if getattr(sampling, key) not in (None, ())]
    if constraints and not (tokenizer and tokenizer.is_compiled and tokenizer.eos_id is not None):
        return f"{constraints[0]}: it needs a tokenizer.json with an end-of-sequence token. Set model.tokenizer."
    return None
