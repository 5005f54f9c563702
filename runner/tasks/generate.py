"""The `generate` task."""

import hashlib
import json
import math
from array import array
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from rowmill.backends.configure import capabilities_of
from rowmill.backends.model.outputs import end_tokens
from rowmill.backends.model.thought_markers import after_prompt, likely_markers, split_thought
from rowmill.backends.output_processors.generation import CompletionFactory
from rowmill.backends.server import anthropic_messages
from rowmill.backends.server.provider_checks import ANTHROPIC_TEMPERATURE
from rowmill.backends.types.prompts import Messages, is_continued, options_of, text_of
from rowmill.backends.types.requests import (
    SAMPLER_VERSION,
    Constraint,
    GenerateRequest,
    Request,
    Sample,
    SamplingParams,
    Thinking,
    packed_ids,
)
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.messages import job_tools
from rowmill.runner.prompts.prompter import WITHOUT_TOOLS
from rowmill.runner.prompts.source import OPTIONS
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.defaults import has_auto_limit, is_for_anthropic, served_limit
from rowmill.runner.tasks.score import TOP_FIELDS, top_cells, top_logprobs_error
from rowmill.runner.tasks.spelling import misspelling
from rowmill.runner.tasks.structured import JsonColumn, constraint_of, job_constraint, output_error
from rowmill.runner.tasks.tool_calls import CALLS, ToolCalling, ToolOffer, offer_of
from rowmill.schemas.digests import canonical_json, digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CHAT_TOKENS, CONSTRAINTS, THINKING_TOKENS, Sampling, TemperatureRange

THOUGHT_FIELDS = {"reasoning": pa.string(), "reasoning_tokens": pa.int32()}
# An id of up to this many bits, in decimal and with a comma, fits into eight bytes.
_MAX_TABLE_BITS = 20


class ReplyContext(NamedTuple):
    """What `cells` must know of a request to read its reply. It travels as the slot's `detail`."""

    params: SamplingParams
    offer: ToolOffer | None


class RowSampling(NamedTuple):
    """One row's own sampling settings."""

    sampling: Sampling
    # Where `sampling` departs from the job's, for the row's key.
    overrides: dict[str, Any]
    parallel_calls: bool = True


class GenerateTask(Task):
    """Writes `sampling.n` replies to every prompt, each as an output row."""

    headline: ClassVar[tuple[str, ...]] = ("reasoning", "text", "tool_calls")
    draws_text = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._sampling, self._constraint, self.results_per_row = job.sampling, job_constraint(job), job.sampling.n
        is_server = not capabilities_of(job).takes_tokens
        is_plain = job.prompt.chat is False or job.prompt.tokens_column
        # Only its replies can show whether a server's model thinks.
        self._may_think = job.sampling.reasoning == "auto" and is_server and not is_plain
        self._json = JsonColumn(self._constraint) if self._constraint and job.sampling.json_schema is not None else None
        self._has_tools, self._is_for_anthropic = False, is_for_anthropic(job)
        fields = {
            "sample_index": pa.int32(),
            "text": pa.string(),
            "token_ids": pa.list_(pa.int32()),
            "logprob": pa.float64(),
            "finish_reason": pa.string(),
            "temperature": pa.float64(),
        }
        fields |= {"token_logprobs": pa.list_(pa.float32())} if job.sampling.logprobs else {}
        fields |= {"new_tokens": pa.int32()} if is_server else {}
        fields |= TOP_FIELDS if job.sampling.top_logprobs else {}
        fields |= THOUGHT_FIELDS if job.sampling.value_of("reasoning") or self._may_think else {}
        self.fields = pa.schema(fields | ({"json": self._json.type} if self._json else {}))
        if job.prompt.tools or job.prompt.tools_column:
            self.expect_tools()

    def expect_tools(self) -> None:
        if not self._has_tools:
            self._has_tools = True
            self.fields = self.fields.append(pa.field("tool_calls", CALLS))

    def settings(self) -> dict[str, Any]:
        schema = {"sampling.json_schema": self._json.schema} if self._json else {}
        thoughts = {"sampling.reasoning": True} if self._may_think else {}
        if self._is_for_anthropic and self._sampling.value_of("reasoning"):
            thoughts["thinking is asked for"] = True
        return super().settings() | schema | thoughts | {"sampler version": SAMPLER_VERSION}

    def input_columns(self, schema: pa.Schema) -> set[str]:
        for setting, column in self._sampling.columns.items():
            require_column(f"sampling.columns.{setting}", column, schema)
        return set(self._sampling.columns.values())

    def attach(self, model: ModelView) -> None:
        """Find how the model marks thoughts and writes tool calls. Refuses `reasoning` without markers."""
        self._tokenizer = tokenizer = model.tokenizer
        self._calling = ToolCalling(model.prompter)
        # An encoder-decoder model writes in positions of its own.
        self.continues_prompt = model.facts.family != "seq2seq"
        self.completions = CompletionFactory(tokenizer, end_tokens(model.facts, tokenizer))
        self.markers = (model.prompter.markers or likely_markers(tokenizer)) if tokenizer else None
        # Special tokens that mean something inside a reply, although its text leaves them out.
        self._hidden_ids: set[int] = set()
        if tokenizer:
            usual = {getattr(tokenizer.inner, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
            self._hidden_ids = set(tokenizer.special_ids.values()) - usual - model.facts.eos_ids
        self._params = self._params_of(self._sampling, self._constraint)
        if self._sampling.value_of("reasoning") and model.prompter.tokenises:
            if tokenizer is None:
                raise JobError("sampling.reasoning: the model has no tokenizer. Set model.tokenizer.")
            if not (self.markers or getattr(self._sampling.reasoning, "end", None)):
                raise JobError(
                    "sampling.reasoning: the model has no markers for a thought. "
                    "Give them, as in {start: <think>, end: </think>}."
                )

    def check(self, model: ModelView) -> None:
        self.attach(model)
        sampling = self._sampling
        shortest = {"max_new_tokens": 1} if "max_new_tokens" in sampling.columns else {}
        if reason := self._unsupported_reason(sampling.model_copy(update=shortest), model):
            raise JobError(f"sampling.{reason}")
        if self._is_for_anthropic and self._constraint:
            try:
                anthropic_messages.schema_of(self._constraint)
            except RowError as error:
                raise JobError(f"sampling.json_schema: {error.args[1]}") from None
        is_greedy = sampling.temperature == "auto" and sampling.is_greedy and not self._is_for_anthropic
        voting = [metric.kind for metric in self.job.metrics if metric.kind in ("pass_at_k", "majority_vote")]
        if voting and sampling.n > 1 and is_greedy:
            raise JobError(
                f"sampling.temperature: without it all samples are the same, so {voting[0]} says nothing. Set it."
            )
        if model.prompter.source.tools_column:
            return  # Each row's tools are checked with the row.
        tools, choice = job_tools(self.job), sampling.tool_choice
        tools_key = "episode" if self.job.episode.has_tools else "prompt.tools"
        try:
            self._calling.constraint(offer_of(tools if choice != "none" else [], sampling), choice == "required")
        except RowError as error:
            key = "sampling." if error.args[1].startswith("tool_choice") else f"{tools_key}: "
            raise JobError(key + error.args[1]) from None
        if not tools and (choice == "none" or "tool_choice" in sampling.columns):
            raise JobError("sampling.tool_choice: no tool is offered. Give prompt.tools, or remove the key.")

    def _unsupported_reason(self, sampling: Sampling, model: ModelView) -> str | None:
        """Why the model cannot honour these settings, starting with the key within `sampling`."""
        if self._is_for_anthropic and sampling.temperature not in ("auto", ANTHROPIC_TEMPERATURE):
            return "temperature: Anthropic's API samples at 1, and has no setting for that. Remove it."
        if not model.prompter.tokenises:
            return None
        context, vocabulary, tokenizer = model.context, model.facts.vocabulary, model.tokenizer
        if context is not None and (reserved := self._reserved_tokens(sampling, model)) >= context:
            return f"max_new_tokens: {reserved} leaves no room in the model's {context} positions. Lower it."
        for key in ("stop_token_ids", "logit_bias"):
            if outside := [token for token in getattr(sampling, key) if token >= vocabulary]:
                return f"{key}: {outside[0]} is not below the vocabulary's {vocabulary}. Remove it."
        if reason := top_logprobs_error(sampling.top_logprobs, model):
            return reason
        if sampling.stop and tokenizer is None:
            return "stop: the model has no tokenizer. Set model.tokenizer, or use stop_token_ids."
        constraints = [key for key in CONSTRAINTS if getattr(sampling, key) not in (None, ())]
        if constraints and not (tokenizer and tokenizer.is_compiled and tokenizer.eos_id is not None):
            return f"{constraints[0]}: it needs a tokenizer.json with an end-of-sequence token. Set model.tokenizer."
        return None

    def _reserved_tokens(self, sampling: Sampling, model: ModelView) -> int:
        return sampling.reserved_tokens(model.context, model.prompter.chat and has_auto_limit(self.job, sampling))

    def _params_of(self, sampling: Sampling, constraint: Constraint | None) -> SamplingParams:
        params = SamplingParams.of(sampling, constraint, self.markers)
        return replace(params, thinking=Thinking(is_guess=True)) if self._may_think and not params.thinking else params

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        columns, sampling = self._sampling.columns, self._sampling
        overrides: dict[str, Any] = {
            setting: values[column] if setting in ("regex", "tool_choice") else nested(values[column])
            for setting, column in columns.items()
            if values[column] not in (None, "")
        }
        if overrides:
            try:
                checked = Sampling.model_validate(overrides)
            except ValidationError as error:
                problem: Any = error.errors()[0]
                key = problem["loc"][0]
                raise RowError("bad_setting", f"{key} from column {columns[key]}: {problem['msg']}.") from None
            sampling = sampling.model_copy(update={setting: getattr(checked, setting) for setting in overrides})
            overrides = checked.model_dump(mode="json", include=set(overrides))
        return self.prepare_with(RowSampling(sampling, overrides), values, identity, model)

    def prepare_with(self, own: RowSampling, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        """`prepare` under a row's own sampling settings."""
        sampling, overrides, parallel_calls = own
        if (overrides or self._sampling.columns) and (reason := self._unsupported_reason(sampling, model)):
            raise RowError("bad_setting", reason)
        params, prompter = self._params, model.prompter
        if overrides:
            constraint = constraint_of(sampling) if overrides.keys() & CONSTRAINTS else self._constraint
            params = self._params_of(sampling, constraint)
        if sampling.tool_choice == "none":
            values = values | {WITHOUT_TOOLS: True}
        condition, content, known, prompt = model.condition(values), None, {"truncated_tokens": 0}, list[int]()
        if prompter.tokenises:
            reserved = condition.length + (self._reserved_tokens(sampling, model) if self.continues_prompt else 0)
            prompt, truncated = prompter.tokens(values, model.context and model.context - reserved)
            prompt = condition.apply(prompt)
            known = {"prompt_tokens": len(prompt), "truncated_tokens": truncated}
        else:
            content = prompter.content(values)
        offer = None
        if prompter.chat and (self._has_tools or sampling.requires_call or OPTIONS in values):
            offer = offer_of(options_of(prompter.read(values)).get("tools", []), sampling, prompt)
            if constraint := self._calling.constraint(offer, parallel_calls and sampling.tool_choice == "required"):
                params = replace(params, constraint=constraint)
            # The schemas decide how a call is read, and a template may leave parts of them out of the prompt.
            overrides = overrides | {"tools": json.dumps(offer.schemas, default=str)} if offer else overrides
        if prompter.chat and has_auto_limit(self.job, sampling):
            params = _with_auto_limit(params, CHAT_TOKENS)
        is_read = prompter.chat and (params.thinking or offer)
        context = self.after_prompt(
            ReplyContext(params, offer), prompt, prompter.read(values) if is_read else [], model
        )
        params = context.params
        if ids := packed_ids(prompt):
            key = tokens_digest(model.fingerprint, ids, overrides)
        else:
            key = digest(model.fingerprint, content, overrides | options_of(content))
        slots, samples = [], {}
        for index in range(sampling.n):
            is_left_to_api = self._is_for_anthropic and sampling.temperature == "auto"
            sample = self._providers_sample(key, index) if is_left_to_api else _sample(key, sampling, identity, index)
            samples[sample.key] = sample
            slots.append(Slot(sample.key, {**known, "sample_index": index, "temperature": sample.temperature}, context))
        request = GenerateRequest(ids, params, tuple(samples.values()), condition.values, content)
        unenforced = params.constraint and params.constraint.unenforced
        return RowWork(slots, request, (("loose_schema", ", ".join(unenforced)),) if unenforced else ())

    def _providers_sample(self, prompt_key: str, index: int) -> Sample:
        """A sample that the provider draws without a seed. Equal prompts share it, and so are bought once."""
        assert self.job.hardware.server is not None
        given = self.job.hardware.server.extra_body.get("temperature")
        return Sample(digest(prompt_key, index), given if isinstance(given, int | float) else ANTHROPIC_TEMPERATURE)

    def after_prompt(self, context: ReplyContext, prompt: list[int], chat: Messages, model: ModelView) -> ReplyContext:
        """`context` with what the prompt decides: whether the reply begins in a thought, and an automatic limit."""
        params, offer = context
        if model.tokenizer and (markers := params.thinking or (offer and self.markers)):
            prefill = text_of(chat[-1]["content"]) if chat and is_continued(chat) else ""
            markers = after_prompt(markers, model.tokenizer, prompt if self.continues_prompt else [], prefill)
            params = replace(params, thinking=markers) if params.thinking else params
            offer = offer and offer._replace(markers=markers)
        if params.has_auto_limit:
            thinking = params.thinking or model.prompter.markers
            thinks = model.tokenizer and thinking and thinking.phase != "answer"
            limit = THINKING_TOKENS if thinks else served_limit(self.job, self._sampling)
            room = model.context - (len(prompt) if self.continues_prompt else 1) if model.context else limit
            params = _with_auto_limit(params, min(limit, room))
        return ReplyContext(params, offer)

    def failed_cells(self, index: int) -> Cells:
        return {"sample_index": index}

    def inconsistency(self, stored: Cells, request: Request, model: ModelView) -> str | None:
        if not (model.tokenizer and isinstance(request, GenerateRequest) and stored["token_ids"]):
            return None
        prompt = () if model.facts.family == "seq2seq" else request.prompt
        return misspelling(stored, model.tokenizer, prompt, request.params.stop)

    def cells(self, result: Any, slot: Slot) -> Cells:
        return self.reply_cells(result, slot.detail)

    def reply_cells(self, result: Generation, context: ReplyContext) -> Cells:
        params, offer = context
        result, constraint = self._with_unopened_thought(result, params), params.constraint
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
        if self._hidden_ids and not (explained or self._hidden_ids.isdisjoint((result.token_ids or ())[:-1])):
            notes.append("hidden_markers")
            cells["error"] = cells.get("error") or self._hidden_thought_error(result)
        if result.usage:
            cells |= {"prompt_tokens": result.usage.prompt_tokens, "new_tokens": result.usage.new_tokens}
        cells |= {"notes": " ".join(notes) or None, **top_cells(result.top)}
        error = output_error(result, constraint) if constraint and constraint.kind != "calls" else None
        ends_with_call = cells.get("tool_calls") and result.finish_reason != "length"
        if error := error or (None if ends_with_call else _cut_short_error(result, params)):
            return cells | {"error": error}
        return cells | self._json.cells(result.text or "") if self._json else cells

    def _with_unopened_thought(self, result: Generation, params: SamplingParams) -> Generation:
        """Split the reply again if it closes a thought that it never opened, as some models do."""
        markers, tokenizer = params.thinking, self._tokenizer
        if not (markers and tokenizer and result.thought) or result.thought.tokens or params.constraint:
            return result
        if not split_thought(tokenizer.decode(result.token_ids or ()), markers).thought:
            return result
        opened = replace(params, thinking=replace(markers, phase="thought", budget=None))
        return self.completions.reread(result, (), opened) or result

    def _hidden_thought_error(self, result: Generation) -> str | None:
        """The row's error if its text runs a thought and an answer together, and the job has not asked for that."""
        end = self._tokenizer.special_ids.get(self.markers.end) if self.markers and self._tokenizer else None
        if self._sampling.reasoning != "auto" or end not in (result.token_ids or ()):
            return None
        return "bad_output: the reply has a thought that the chat template does not mark. Set sampling.reasoning: true."


def _sample(prompt_key: str, sampling: Sampling, identity: Identity, index: int) -> Sample:
    """Greedy samples of one prompt share a key. Others have a key and a seed of their own."""
    if (temperature := sampling.value_of("temperature")) == 0:
        return Sample(prompt_key)
    entropy = digest(sampling.seed, identity, index)
    if isinstance(temperature, TemperatureRange):
        temperature = temperature.min + int(entropy[16:], 16) / 2**64 * (temperature.max - temperature.min)
    return Sample(digest(prompt_key, identity, index), temperature, int(entropy[:16], 16))


@lru_cache(4096)
def _with_auto_limit(params: SamplingParams, limit: int) -> SamplingParams:
    """Cached so that rows share the object, which is then pickled once for all of them."""
    return replace(params, max_new_tokens=limit, has_auto_limit=True)


def _cut_short_error(result: Generation, params: SamplingParams) -> str | None:
    is_cut, fix = result.finish_reason == "length", "Set a higher sampling.max_new_tokens"
    if result.thought and not result.thought.is_finished:
        if is_cut:
            return f"cut_short: the token limit came within the thought. {fix}, or sampling.reasoning.budget."
        return "cut_short: the reply ended within its thought, and has no answer. Try another seed or prompt."
    if is_cut and params.has_auto_limit:
        return "cut_short: the reply ran on without ending. Set sampling.max_new_tokens to accept replies that are cut."
    return None


def tokens_digest(fingerprint: str, tokens: "array[int]", settings: dict[str, Any]) -> str:
    """A fast `digest(fingerprint, list(tokens), settings)`. Stored row keys depend on the two being equal."""
    ids = np.frombuffer(tokens, np.int64)
    if (bits := tokens[ids.argmax()].bit_length()) > _MAX_TABLE_BITS:  # On a short array, `max` takes far longer.
        return digest(fingerprint, tokens.tolist(), settings)
    listed = _decimal_table(bits).take(ids).tobytes().translate(None, b"\0")[1:]
    text = b'["%b",[%b],%b]' % (fingerprint.encode(), listed, canonical_json(settings).encode() if settings else b"{}")
    return hashlib.sha256(text).hexdigest()[:32]


@cache
def _decimal_table(bits: int) -> np.ndarray:
    """For every number of so many bits, a comma and its digits, padded with zeros to eight bytes."""
    return np.array([b",%d" % number for number in range(1 << bits)], "S8").view(np.int64)
