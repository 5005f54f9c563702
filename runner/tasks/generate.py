"""The `generate` task."""

import math
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import ValidationError

from rowmill.backends.route import capabilities_of
from rowmill.backends.types.chats import options_of
from rowmill.backends.types.requests import SAMPLER_VERSION, Decoding, GenerateRequest, Sample
from rowmill.backends.types.results import Generation
from rowmill.runner.inputs.columns import nested, require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task
from rowmill.runner.tasks.structured import JsonColumn, constraint_of, flaw_of, job_constraint
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job
from rowmill.schemas.sampling import CONSTRAINTS, Sampling, TemperatureRange
from rowmill.schemas.stored import digest, tokens_digest


class GenerateTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("text",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._sampling, self._constraint = job.sampling, job_constraint(job)
        self._decoding = Decoding.of(job.sampling, self._constraint)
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
        self.fields = pa.schema(fields | ({"json": self._json.type} if self._json else {}))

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

    def check(self, model: ModelView) -> None:
        self.note_markers(model)
        sampling = self._sampling
        if "max_new_tokens" in sampling.columns:
            sampling = sampling.model_copy(update={"max_new_tokens": 1})
        if problem := _unfit(sampling, model):
            raise JobError(f"sampling.{problem}")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        return self.prepare_with(*self._for_row(values), values, identity, model)

    def prepare_with(
        self, sampling: Sampling, own: dict[str, Any], values: dict[str, Any], identity: Identity, model: ModelView
    ) -> RowWork:
        """`own` is where the row's settings depart from the job's."""
        if (own or self._sampling.columns) and (problem := _unfit(sampling, model)):
            raise RowError("bad_setting", problem)
        decoding = self._decoding
        if own:
            decoding = Decoding.of(sampling, constraint_of(sampling) if own.keys() & CONSTRAINTS else self._constraint)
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
        is_plain = prompt and not own
        seen = (
            tokens_digest(model.fingerprint, prompt)
            if is_plain
            else digest(model.fingerprint, prompt or content, own | options_of(content))
        )
        slots, samples = [], {}
        for index in range(sampling.n):
            sample = Sample(seen)
            if sampling.temperature != 0:
                entropy = digest(sampling.seed, identity, index)
                temperature = _temperature(sampling.temperature, int(entropy[16:], 16) / 2**64)
                sample = Sample(digest(seen, identity, index), temperature, int(entropy[:16], 16))
            samples[sample.key] = sample
            cells = {"truncated_tokens": 0, **known, "sample_index": index, "temperature": sample.temperature}
            slots.append(Slot(sample.key, cells, decoding.constraint))
        request = GenerateRequest(tuple(prompt), decoding, tuple(samples.values()), condition.values, content)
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
        if self._markers and not self._markers.isdisjoint((result.token_ids or ())[:-1]):
            cells["notes"] = "hidden_markers"
        if result.usage:
            cells["notes"] = " ".join(result.notes) or None
            cells |= {"prompt_tokens": result.usage.prompt_tokens, "new_tokens": result.usage.new_tokens}
        if slot.detail and (flaw := flaw_of(result, slot.detail)):
            return cells | {"error": flaw}
        return cells | self._json.cells(result.text or "") if self._json else cells

    def _for_row(self, values: dict[str, Any]) -> tuple[Sampling, dict[str, Any]]:
        """The job's settings with the row's own laid over them, and those of the row."""
        columns = self._sampling.columns
        own: dict[str, Any] = {
            setting: values[column] if setting == "regex" else nested(values[column])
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
    if sampling.stop and tokenizer is None:
        return "stop: the model has no tokenizer. Set model.tokenizer, or use stop_token_ids."
    constraints = [key for key in CONSTRAINTS if getattr(sampling, key) not in (None, ())]
    if constraints and not (tokenizer and tokenizer.is_compiled and tokenizer.eos_id is not None):
        return f"{constraints[0]}: it needs a tokenizer.json with an end-of-sequence token. Set model.tokenizer."
    return None
