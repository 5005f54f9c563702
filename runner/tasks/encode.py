"""The tasks that read a row once: `classify`, `fill_mask` and `embed`."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts, sentence_settings, text_room
from rowmill.backends.model.traits import activation_of
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.results import Encoding
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.images import ImageSource
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer, softmax
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job


class _EncodingTask(Task):
    _images: ImageSource | None = None

    def input_columns(self, schema: pa.Schema) -> set[str]:
        task = self.job.task
        if task.image_column or (task.kind != "fill_mask" and schema.names == ["image"]):
            if changed := self.job.prompt.model_dump(exclude_defaults=True):
                raise JobError(f"prompt.{min(changed)}: a job on images has no prompt. Remove the key.")
            self._column, self.reads_prompts = task.image_column or "image", False
            self._images = ImageSource(self.job, schema, "task.image_column", lambda values: [values[self._column]])
            self.reads_outside = self._images.may_point_outside(
                require_column("task.image_column", self._column, schema)
            )
            return {self._column}
        if task.pair_column:
            require_column("task.pair_column", task.pair_column, schema)
        return {task.pair_column} if task.pair_column else set()

    def outside_version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        assert self._images is not None
        return self._images.versions(shards)

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._images:
            self._images.fetch_ahead(rows)

    def check(self, model: ModelView) -> None:
        task = self.job.task
        if model.facts.reads_images != bool(self._images):
            fix = (
                "Name the column that holds them" if model.facts.reads_images else "Give it text, or use an image model"
            )
            raise JobError(
                f"task.image_column: the model {'takes' if model.facts.reads_images else 'takes no'} images. {fix}."
            )
        if self._images and (task.pair_column or task.pooling != "auto"):
            raise JobError(f"task.{'pair_column' if task.pair_column else 'pooling'}: it applies to text. Remove it.")
        if task.pair_column and model.prompter.chat and self.job.prompt.chat == "auto" and model.facts.sentence:
            raise JobError(
                "task.pair_column: this model reads a pair through its chat template. Give each pair in "
                "prompt.messages_column, as two messages with the roles `query` and `document`."
            )
        if task.pair_column and (model.prompter.chat or model.prompter.source.key not in ("column", "template")):
            raise JobError("task.pair_column: it needs a prompt of plain text. Use prompt.column or prompt.template.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        if self._images:
            image = self._images.read(values[self._column], self._column)
            key = digest(model.fingerprint, hashlib.sha256(image).hexdigest())
            return RowWork(
                [Slot(key, {"prompt_tokens": 0, "truncated_tokens": 0})], EncodeRequest(key, (0,), image=image)
            )
        if not model.prompter.tokenises:
            key = digest(model.fingerprint, content := model.prompter.content(values))
            return RowWork([Slot(key, {"truncated_tokens": 0})], EncodeRequest(key, (), content=content))
        tokens, types, truncated = self._tokens(values, model)
        key = digest(model.fingerprint, tokens, types)
        cells = {"prompt_tokens": len(tokens), "truncated_tokens": truncated}
        return RowWork([Slot(key, cells)], EncodeRequest(key, tuple(tokens), tuple(types)))

    def _tokens(self, values: dict[str, Any], model: ModelView) -> tuple[list[int], list[int], int]:
        prompter, column = model.prompter, self.job.task.pair_column
        room = prompter.within_limit(
            text_room(model.facts, model.tokenizer.longest if model.tokenizer else None, self.job.task.kind)
        )
        if not column:
            tokens, truncated = prompter.tokens(values, room)
            return tokens, [], truncated
        if not isinstance(second := values[column], str):
            raise RowError("null_value" if second is None else "bad_value", f"{column} is not text.")
        first = prompter.read(values)
        whole, types = prompter.text_tokenizer.encode_pair(first, second)
        if room is None or len(whole) <= room:
            return whole, types, 0
        if prompter.overflow == "error":
            raise RowError("prompt_too_long", f"the pair has {len(whole)} tokens, and there is room for {room}.")
        tokens, types = prompter.text_tokenizer.encode_pair(first, second, room, prompter.overflow == "truncate_left")
        return tokens, types, len(whole) - len(tokens)


class ClassifyTask(_EncodingTask):
    headline: ClassVar[tuple[str, ...]] = ("label", "score")
    fields = pa.schema(
        {
            "label": pa.string(),
            "label_index": pa.int32(),
            "score": pa.float64(),
            "top": pa.list_(pa.struct({"label": pa.string(), "index": pa.int32(), "score": pa.float64()})),
            "logits": pa.list_(pa.float32()),
        }
    )
    added_columns = ("logits",)

    def fit(self, facts: ModelFacts) -> None:
        self._labels, self._activation = facts.labels, activation_of(facts)

    def cells(self, result: Encoding, slot: Slot) -> Cells:
        scores = logits = result.values
        if self._activation == "Sigmoid":
            scores = [math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))) for logit in logits]
        elif self._activation == "Tanh":
            scores = list(map(math.tanh, logits))
        elif self._activation == "Softmax":
            scores = softmax(logits)
        best = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.job.task.top_n]
        top = [{"label": self._labels[index], "index": index, "score": scores[index]} for index in best]
        return {
            "label": top[0]["label"],
            "label_index": best[0],
            "score": scores[best[0]],
            "top": top,
            "logits": logits,
        }


class FillMaskTask(_EncodingTask):
    headline: ClassVar[tuple[str, ...]] = ("top",)
    fields = pa.schema(
        {"top": pa.list_(pa.list_(pa.struct({"token": pa.string(), "token_id": pa.int32(), "score": pa.float64()})))}
    )

    def check(self, model: ModelView) -> None:
        super().check(model)
        require_tokenizer("task.kind", model)
        self._tokenizer = model.prompter.text_tokenizer
        if self._tokenizer.mask_id is None:
            raise JobError("model.tokenizer: it has no mask token. Use the one that the model was trained with.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        work, mask = super().prepare(values, identity, model), self._tokenizer.mask_id
        assert isinstance(work.request, EncodeRequest) and mask is not None
        if not (masks := tuple(index for index, token in enumerate(work.request.prompt) if token == mask)):
            raise RowError("no_mask", f"the prompt holds no {self._tokenizer.decode([mask])}.")
        return RowWork(work.slots, replace(work.request, masks=masks))

    def cells(self, result: Encoding, slot: Slot) -> Cells:
        def guess(token: int, logprob: float) -> Cells:
            return {"token": self._tokenizer.decode([token]), "token_id": token, "score": math.exp(logprob)}

        return {"top": [[guess(*each) for each in mask] for mask in result.values]}


class EmbedTask(_EncodingTask):
    headline: ClassVar[tuple[str, ...]] = ("embedding",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.fields = pa.schema({"embedding": pa.list_(pa.float32())})

    def fit(self, facts: ModelFacts) -> None:
        own = sentence_settings(facts, self.job.task)
        self._whole = own.dense[-1][1]["out_features"] if own.dense else facts.width * len(own.poolings)
        if (self.job.task.dimensions or 0) > self._whole:
            raise JobError(f"task.dimensions: the model's embeddings have only {self._whole}. Lower it.")
        size = min(self._whole, own.dimensions or self._whole)
        self.fields = pa.schema({"embedding": pa.list_(pa.float32(), size)})

    def cells(self, result: Encoding, slot: Slot) -> Cells:
        if result.usage is None:
            return {"embedding": result.values}
        if len(result.values) != self._whole:
            return {"error": f"bad_output: the server gave {len(result.values)} numbers, and {self._whole} before."}
        values = shortened(result.values, self.job.task.dimensions)
        return {"embedding": values, "prompt_tokens": result.usage.prompt_tokens}


def shortened(embedding: list[float], dimensions: int | None) -> list[float]:
    """For one that is already finished. If it had the length 1, it gets that again."""
    if not dimensions or dimensions == len(embedding):
        return embedding
    length = math.hypot(*embedding[:dimensions]) if math.isclose(math.hypot(*embedding), 1, abs_tol=1e-2) else 1
    return [value / (length or 1) for value in embedding[:dimensions]]
