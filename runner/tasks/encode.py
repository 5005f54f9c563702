"""The tasks that take one forward pass over a text or an image: `classify`, `fill_mask` and `embed`."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts, max_text_tokens, sentence_settings
from rowmill.backends.model.outputs import activation_of
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.results import Encoding
from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.prompts.images import ImageSource
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer, softmax
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError

_LABEL = pa.struct({"label": pa.string(), "index": pa.int32(), "score": pa.float64()})
_TOKEN = pa.struct({"token": pa.string(), "token_id": pa.int32(), "score": pa.float64()})


class _EncodingTask(Task):
    _images: ImageSource | None = None

    def input_columns(self, schema: pa.Schema) -> set[str]:
        task = self.job.task
        if task.image_column or (task.kind != "fill_mask" and schema.names == ["image"]):
            if changed := self.job.prompt.model_dump(exclude_defaults=True):
                raise JobError(f"prompt.{min(changed)}: a job on images has no prompt. Remove the key.")
            self._column = task.image_column or "image"
            self._images = ImageSource(self.job, schema, "task.image_column", self._column)
            self.reads_prompts, self.reads_outside = False, self._images.column_points_outside
            return {self._column}
        if task.pair_column:
            require_column("task.pair_column", task.pair_column, schema)
        return {task.pair_column} if task.pair_column else set()

    def outside_version(self, shards: Iterable[list[dict[str, Any]]]) -> str:
        assert self._images is not None
        return self._images.version(shards)

    def look_ahead(self, rows: list[dict[str, Any]]) -> None:
        if self._images:
            self._images.fetch_ahead(rows)

    def check(self, model: ModelView) -> None:
        task = self.job.task
        if model.facts.reads_images and not self._images:
            raise JobError("task.image_column: the model takes images. Name the column that holds them.")
        if self._images and not model.facts.reads_images:
            raise JobError("task.image_column: the model takes no images. Give it text, or use an image model.")
        if self._images and (task.pair_column or task.pooling != "auto"):
            raise JobError(f"task.{'pair_column' if task.pair_column else 'pooling'}: it applies to text. Remove it.")
        if task.pair_column and model.prompter.chat and self.job.prompt.chat == "auto" and model.facts.sentence:
            raise JobError(
                "task.pair_column: this model reads a pair through its chat template. Give each pair in "
                "prompt.messages_column, as two messages with the roles `query` and `document`."
            )
        if task.pair_column and not model.prompter.is_plain_text:
            raise JobError("task.pair_column: it needs a prompt of plain text. Use prompt.column or prompt.template.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        if self._images:
            image = self._images.read(values[self._column], self._column)
            request = EncodeRequest(digest(model.fingerprint, hashlib.sha256(image).hexdigest()), (0,), image=image)
            cells = {"prompt_tokens": 0, "truncated_tokens": 0}
        elif model.prompter.tokenises:
            tokens, types, truncated = self._tokenise(values, model)
            request = EncodeRequest(digest(model.fingerprint, tokens, types), tuple(tokens), tuple(types))
            cells = {"prompt_tokens": len(tokens), "truncated_tokens": truncated}
        else:
            content, cells = model.prompter.content(values), {"truncated_tokens": 0}
            request = EncodeRequest(digest(model.fingerprint, content), (), content=content)
        return RowWork([Slot(request.key, cells)], request)

    def _tokenise(self, values: dict[str, Any], model: ModelView) -> tuple[list[int], list[int], int]:
        """The token ids, for a pair their token types, and how many tokens were cut off."""
        prompter, column = model.prompter, self.job.task.pair_column
        longest = model.tokenizer.longest if model.tokenizer else None
        room = prompter.within_limit(max_text_tokens(model.facts, longest, self.job.task.kind))
        if not column:
            tokens, truncated = prompter.tokens(values, room)
            return tokens, [], truncated
        if not isinstance(second := values[column], str):
            raise RowError("null_value" if second is None else "bad_value", f"{column} is not text.")
        uncut, types = prompter.text_tokenizer.encode_pair(first := prompter.read(values), second)
        if room is None or len(uncut) <= room:
            return uncut, types, 0
        if prompter.overflow == "error":
            raise RowError("prompt_too_long", f"the pair has {len(uncut)} tokens, and there is room for {room}.")
        tokens, types = prompter.text_tokenizer.encode_pair(first, second, room, prompter.overflow == "truncate_left")
        return tokens, types, len(uncut) - len(tokens)


class ClassifyTask(_EncodingTask):
    """Gives the likeliest labels of a text, a pair of texts or an image."""

    headline = ("label", "score")
    fields = pa.schema(
        {"label": pa.string(), "label_index": pa.int32(), "score": pa.float64()}
        | {"top": pa.list_(_LABEL), "logits": pa.list_(pa.float32())}
    )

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
        ranking = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.job.task.top_n]
        top = [{"label": self._labels[index], "index": index, "score": scores[index]} for index in ranking]
        best = ranking[0]
        return {"label": self._labels[best], "label_index": best, "score": scores[best], "top": top, "logits": logits}


class FillMaskTask(_EncodingTask):
    """Gives the likeliest tokens for every mask token of a text."""

    headline, fields = ("top",), pa.schema({"top": pa.list_(pa.list_(_TOKEN))})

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

        return {"top": [[guess(*pair) for pair in mask] for mask in result.values]}


class EmbedTask(_EncodingTask):
    """Gives the embedding of a text or an image."""

    headline, fields = ("embedding",), pa.schema({"embedding": pa.list_(pa.float32())})

    def fit(self, facts: ModelFacts) -> None:
        settings = sentence_settings(facts, self.job.task)
        self._width = settings.dense[-1][1]["out_features"] if settings.dense else facts.width * len(settings.poolings)
        if not self._width:  # A dry run does not pay a server to tell it.
            return
        if (self.job.task.dimensions or 0) > self._width:
            raise JobError(f"task.dimensions: the model's embeddings have only {self._width}. Lower it.")
        size = min(self._width, settings.dimensions or self._width)
        self.fields = pa.schema({"embedding": pa.list_(pa.float32(), size)})

    def cells(self, result: Encoding, slot: Slot) -> Cells:
        if result.usage is None:  # A local model has applied `task.dimensions` itself.
            return {"embedding": result.values}
        if len(result.values) != self._width:
            return {"error": f"bad_output: the server gave {len(result.values)} numbers, and {self._width} before."}
        values = truncate_embedding(result.values, self.job.task.dimensions)
        return {"embedding": values, "prompt_tokens": result.usage.prompt_tokens}


def truncate_embedding(embedding: list[float], dimensions: int | None) -> list[float]:
    """The first `dimensions` values, normalised again if the embedding was normalised."""
    if not dimensions or dimensions == len(embedding):
        return embedding
    norm = math.hypot(*embedding[:dimensions]) if math.isclose(math.hypot(*embedding), 1, abs_tol=1e-2) else 1
    return [value / (norm or 1) for value in embedding[:dimensions]]
