"""The `generate` task."""

import json
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from pydantic import ValidationError

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.thought_markers import after_prompt, likely_markers, split_thought
from rowmill.backends.model.traits import end_tokens
from rowmill.backends.output_processors.generation import CompletionFactory
from rowmill.backends.types.prompts import is_continued, options_of, text_of
from rowmill.backends.types.requests import (
    SAMPLER_VERSION,
    Constraint,
    GenerateRequest,
    Sample,
    SamplingParams,
    Thinking,
    packed_ids,
)
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.prompter import WITHOUT_TOOLS
from rowmill.runner.prompts.source import OPTIONS
from rowmill.runner.prompts.tools import job_tools
from rowmill.runner.tasks import alternatives
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.defaults import awaits_server_thoughts, lets_reply_end
from rowmill.runner.tasks.prompt_digest import tokens_digest
from rowmill.runner.tasks.structured import JsonColumn, constraint_of, flaw_of, job_constraint
from rowmill.runner.tasks.tool_calls import CALLS, Offer, ToolCalling, offer_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CHAT_TOKENS, CONSTRAINTS, THINKING_TOKENS, Sampling, TemperatureRange

THOUGHT_FIELDS = {"reasoning": pa.string(), "reasoning_tokens": pa.int32()}


class Asked(NamedTuple):
    """A slot's detail: what its result is read by."""

    decoding: SamplingParams
    offer: Offer | None


class GenerateTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("reasoning", "text", "tool_calls")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._sampling, self._constraint = job.sampling, job_constraint(job)
        self._awaits_thoughts = awaits_server_thoughts(job)
        self._own_markers: Thinking | None = None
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
        if job.sampling.value_of("reasoning") or self._awaits_thoughts:
            fields |= THOUGHT_FIELDS
        self.fields = pa.schema(fields | ({"json": self._json.type} if self._json else {}))
        self._has_tools = False
        if job.prompt.tools or job.prompt.tools_column:
            self.expect_tools()

    def expect_tools(self) -> None:
        if not self._has_tools:
            self._has_tools, self.added_columns = True, ("tool_calls",)
            self.fields = self.fields.append(pa.field("tool_calls", CALLS))

    def settings(self) -> dict[str, Any]:
        schema = (
            {"sampling.json_schema": own.full_schema or own.source} if (own := self._constraint) and self._json else {}
        )
        thoughts = {"sampling.reasoning": True} if self._awaits_thoughts else {}
        return super().settings() | schema | thoughts | {"sampler version": SAMPLER_VERSION}

    def input_columns(self, schema: pa.Schema) -> set[str]:
        for setting, column in self._sampling.columns.items():
            require_column(f"sampling.columns.{setting}", column, schema)
        return set(self._sampling.columns.values())

    def prepare_reading(self, model: ModelView) -> None:
        """Finds how the model marks thoughts and writes calls. Refuses a job that needs markers which it lacks."""
        self._calling, self._tokenizer = ToolCalling(model.prompter), model.tokenizer
        # An encoder-decoder model's text does not follow its prompt's.
        self.continues_prompt = model.facts.family != "seq2seq"
        self.completions = CompletionFactory(model.tokenizer, end_tokens(model.facts, model.tokenizer))
        if tokenizer := model.tokenizer:
            usual = {getattr(tokenizer.inner, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
            self._markers = frozenset(tokenizer.special_ids.values()) - usual - model.facts.eos_ids
            self._own_markers = model.prompter.markers or likely_markers(tokenizer)
        self._decoding = self._decoding_of(self._sampling, self._constraint)
        if problem := self._unmarked(model):
            raise JobError(f"sampling.{problem}")

    def _decoding_of(self, sampling: Sampling, constraint: Constraint | None) -> SamplingParams:
        decoding = SamplingParams.of(sampling, constraint, self._own_markers)
        is_guess = self._awaits_thoughts and not decoding.thinking
        return replace(decoding, thinking=Thinking(is_guess=True)) if is_guess else decoding

    @property
    def knows_markers(self) -> bool:
        return self._own_markers is not None

    def _unmarked(self, model: ModelView) -> str | None:
        sampling = self._sampling
        if not (sampling.value_of("reasoning") and model.prompter.tokenises):
            return None
        if model.tokenizer is None:
            return "reasoning: the model has no tokenizer. Set model.tokenizer."
        if not (self._own_markers or getattr(sampling.reasoning, "end", None)):
            return (
                "reasoning: the model has no markers for a thought. Give them, as in {start: <think>, end: </think>}."
            )
        return None

    def check(self, model: ModelView) -> None:
        self.prepare_reading(model)
        sampling = self._sampling
        if "max_new_tokens" in sampling.columns:
            sampling = sampling.model_copy(update={"max_new_tokens": 1})
        if problem := self._unfit(sampling, model):
            raise JobError(f"sampling.{problem}")
        voting = [metric.kind for metric in self.job.metrics if metric.kind in ("pass_at_k", "majority_vote")]
        if voting and sampling.n > 1 and sampling.temperature == "auto" and sampling.is_greedy:
            raise JobError(
                f"sampling.temperature: without it all samples are the same, so {voting[0]} says nothing. Set it."
            )
        if not model.prompter.source.tools_column:
            self._check_tool_choice()

    def _check_tool_choice(self) -> None:
        """Where all rows have the same tools."""
        tools, choice = job_tools(self.job), self._sampling.tool_choice
        try:
            self._calling.constraint(offer_of(tools if choice != "none" else [], self._sampling), choice == "required")
        except RowError as error:
            key = "sampling." if error.args[1].startswith("tool_choice") else "prompt.tools: "
            raise JobError(key + error.args[1]) from None
        if not tools and (self._sampling.tool_choice == "none" or "tool_choice" in self._sampling.columns):
            raise JobError("sampling.tool_choice: no tool is offered. Give prompt.tools, or remove the key.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        return self.prepare_with(*self._for_row(values), values, identity, model)

    def prepare_with(
        self, sampling: Sampling, own: dict[str, Any], values: dict[str, Any], identity: Identity, model: ModelView,
        several_calls: bool = True,
    ) -> RowWork:  # fmt: skip
        """`own` is where the row's settings depart from the job's."""
        if (own or self._sampling.columns) and (problem := self._unfit(sampling, model)):
            raise RowError("bad_setting", problem)
        decoding = self._decoding
        if own:
            constraint = constraint_of(sampling) if own.keys() & CONSTRAINTS else self._constraint
            decoding = self._decoding_of(sampling, constraint)
        if sampling.tool_choice == "none":
            values = values | {WITHOUT_TOOLS: True}
        condition, content, known = model.condition(values), None, {}
        prompt: list[int] = []
        if not model.prompter.tokenises:
            content = model.prompter.content(values)
        else:
            # An encoder-decoder model writes in positions of its own.
            follows = condition.length + (0 if model.facts.family == "seq2seq" else self._reserved(sampling, model))
            prompt, truncated = model.prompter.tokens(values, model.context and model.context - follows)
            prompt = condition.apply(prompt)
            known = {"prompt_tokens": len(prompt), "truncated_tokens": truncated}
        offer = None
        if model.prompter.chat and (self._has_tools or sampling.requires_call or OPTIONS in values):
            offer = offer_of(options_of(model.prompter.read(values)).get("tools", []), sampling, prompt)
            if constraint := self._calling.constraint(offer, several_calls and sampling.tool_choice == "required"):
                decoding = replace(decoding, constraint=constraint)
            # A template may leave out some of what decides how a call is read.
            own = own | {"tools": json.dumps(offer.schemas, default=str)} if offer else own
        if model.tokenizer and (markers := decoding.thinking or (offer and self._own_markers)):
            markers = _after_prompt(markers, model, values, prompt)
            decoding = replace(decoding, thinking=markers) if decoding.thinking else decoding
            offer = offer and offer._replace(markers=markers)
        if self._lets_end(sampling, model):
            decoding = _with_auto_limit(decoding, model, len(prompt))
        ids = packed_ids(prompt)
        if ids:
            seen = tokens_digest(model.fingerprint, ids, own)
        else:
            seen = digest(model.fingerprint, content, own | options_of(content))
        slots, samples, asked, heat = [], {}, Asked(decoding, offer), sampling.value_of("temperature")
        for index in range(sampling.n):
            sample = Sample(seen)
            if heat != 0:
                entropy = digest(sampling.seed, identity, index)
                temperature = _temperature(heat, int(entropy[16:], 16) / 2**64)
                sample = Sample(digest(seen, identity, index), temperature, int(entropy[:16], 16))
            samples[sample.key] = sample
            cells = {"truncated_tokens": 0, **known, "sample_index": index, "temperature": sample.temperature}
            slots.append(Slot(sample.key, cells, asked))
        request = GenerateRequest(ids, decoding, tuple(samples.values()), condition.values, content)
        loose = decoding.constraint and decoding.constraint.unenforced
        return RowWork(slots, request, (("loose_schema", ", ".join(loose)),) if loose else ())

    def _lets_end(self, sampling: Sampling, model: ModelView) -> bool:
        return model.prompter.chat and lets_reply_end(self.job, sampling)

    def _reserved(self, sampling: Sampling, model: ModelView) -> int:
        return sampling.reserved_tokens(model.context, self._lets_end(sampling, model))

    def _unfit(self, sampling: Sampling, model: ModelView) -> str | None:
        return _unfit(sampling, self._reserved(sampling, model), model)

    def failed_cells(self, index: int) -> Cells:
        return {"sample_index": index}

    def cells(self, result: Generation, slot: Slot) -> Cells:
        decoding, offer = slot.detail
        result, constraint = self._with_unopened_thought(result, decoding), decoding.constraint
        cells: Cells = {
            "text": result.text,
            "token_ids": result.token_ids,
            "token_logprobs": result.token_logprobs,
            "logprob": None if result.token_logprobs is None else math.fsum(result.token_logprobs),
            "finish_reason": result.finish_reason,
        }
        if thought := result.thought:
            cells |= {"reasoning": thought.text, "reasoning_tokens": thought.tokens}
        if offer:
            cells |= self._calling.cells(result, offer)
        elif self._has_tools:
            cells["tool_calls"] = []
        notes, explained = list(result.notes), (thought and thought.tokens) or cells.get("tool_calls")
        if self._markers and not (explained or self._markers.isdisjoint((result.token_ids or ())[:-1])):
            notes.append("hidden_markers")
            cells["error"] = cells.get("error") or self._hidden_thought(result)
        if result.usage:
            cells |= {"prompt_tokens": result.usage.prompt_tokens, "new_tokens": result.usage.new_tokens}
        cells |= {"notes": " ".join(notes) or None, **alternatives.alternative_cells(result.top)}
        flaw = flaw_of(result, constraint) if constraint and constraint.kind != "calls" else None
        ends_with_call = cells.get("tool_calls") and result.finish_reason != "length"
        if flaw := flaw or (None if ends_with_call else _cut_short(result, decoding)):
            return cells | {"error": flaw}
        return cells | self._json.cells(result.text or "") if self._json else cells

    def _with_unopened_thought(self, result: Generation, decoding: SamplingParams) -> Generation:
        """Some models leave out the opening marker, so that only the closing one shows a thought."""
        markers, tokenizer = decoding.thinking, self._tokenizer
        if not (markers and tokenizer and result.thought) or result.thought.tokens or decoding.constraint:
            return result
        if not split_thought(tokenizer.decode(result.token_ids or ()), markers).thought:
            return result
        opened = replace(decoding, thinking=replace(markers, phase="thought", budget=None))
        return self.completions.reread(result, (), opened) or result

    def _hidden_thought(self, result: Generation) -> str | None:
        """The row's error, if its text runs a thought and an answer together, and the job has not asked for that."""
        markers, tokenizer = self._own_markers, self._tokenizer
        if self._sampling.reasoning != "auto" or not (markers and tokenizer):
            return None
        if tokenizer.special_ids.get(markers.end) not in (result.token_ids or ()):
            return None
        return "bad_output: the reply has a thought that the chat template does not mark. Set sampling.reasoning: true."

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


def _with_auto_limit(decoding: SamplingParams, model: ModelView, prompt_tokens: int) -> SamplingParams:
    """For a server, the limit holds only where that does not report its context."""
    thinking = decoding.thinking or model.prompter.markers
    most = THINKING_TOKENS if model.tokenizer and thinking and thinking.phase != "answer" else CHAT_TOKENS
    left = model.context - (1 if model.facts.family == "seq2seq" else prompt_tokens) if model.context else most
    return _limited(decoding, min(most, left))


@lru_cache(4096)
def _limited(decoding: SamplingParams, limit: int) -> SamplingParams:
    """Rows then share the object, which is pickled once for all of them."""
    return replace(decoding, max_new_tokens=limit, has_auto_limit=True)


def _cut_short(result: Generation, decoding: SamplingParams) -> str | None:
    is_cut, fix = result.finish_reason == "length", "Set a higher sampling.max_new_tokens"
    if result.thought and not result.thought.is_finished:
        if is_cut:
            return f"cut_short: the token limit came within the thought. {fix}, or sampling.reasoning.budget."
        return "cut_short: the reply ended within its thought, and has no answer. Try another seed or prompt."
    if is_cut and decoding.has_auto_limit:
        return "cut_short: the reply ran on without ending. Set sampling.max_new_tokens to accept replies that are cut."
    return None


def _temperature(setting: float | TemperatureRange, uniform: float) -> float:
    return setting.min + uniform * (setting.max - setting.min) if isinstance(setting, TemperatureRange) else setting


def _unfit(sampling: Sampling, new_tokens: int, model: ModelView) -> str | None:
    if not model.prompter.tokenises:
        return None
    context, vocabulary, tokenizer = model.context, model.facts.vocabulary, model.tokenizer
    if context is not None and new_tokens >= context:
        return f"max_new_tokens: {new_tokens} leaves no room in the model's {context} positions. Lower it."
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
