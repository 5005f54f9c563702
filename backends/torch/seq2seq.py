"""Runs encoder-decoder models in the decoders' engine: the prompt goes to the encoder, and the decoder generates."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.types.batch import OutputProcessor, PaddingRules, ScheduledBatch, StepUpdates
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.requests import Passage, ScoreRequest
from rowmill.backends.types.results import Result
from rowmill.backends.types.sequence import Sequence, SequenceTable
from rowmill.schemas.errors import JobError


class Seq2SeqOutputProcessor:
    """Makes each request's prompt the encoder's input, and starts the decoder with the model's start tokens."""

    def __init__(self, inner: OutputProcessor, model: Any) -> None:
        self._inner = inner
        configs = (model.generation_config, model.config)
        starts = (
            getattr(config, key, None) for key in ("decoder_start_token_id", "bos_token_id") for config in configs
        )
        if (start := next((token for token in starts if token is not None), None)) is None:
            raise JobError("model.uri: its config has no decoder_start_token_id. Add the one that it was trained with.")
        self._start, self._forced = start, model.generation_config.forced_bos_token_id

    def start(self, table: SequenceTable, group: int, request: Any) -> list[Sequence]:
        if isinstance(request, ScoreRequest):
            source = request.prompt[: -request.passages[0].scored]
            targets = (passage.tokens[-passage.scored :] for passage in request.passages)
            passages = (Passage((self._start, *target), len(target)) for target in targets)
            request = replace(request, passages=tuple(passages))
        else:
            source = request.prompt
            request = replace(request, prompt=(self._start,) if self._forced is None else (self._start, self._forced))
        sequences = self._inner.start(table, group, request)
        for sequence in sequences:
            sequence.source = tuple(source)
        return sequences

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        return self._inner.submit(batch, outputs)

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return self._inner.fail(sequence, error, retryable)


class Seq2SeqModel(PaddedModel):
    """The model runner of an encoder-decoder. It pads on the right, and encodes a batch's sources once."""

    _first_side = "right"

    def _probe(self) -> PaddingRules:
        self._sources: dict[tuple[int, ...], int] = {}
        return PaddingRules()

    def _inputs(self, batch: ScheduledBatch, tokens: torch.Tensor) -> dict[str, Any]:
        sources = [span.sequence.source for span in batch.spans]
        if not self._sources.keys() >= set(sources):
            distinct = list(dict.fromkeys(sources))
            self._sources = {}
            ids, self._source_mask = self._pad([list(source) for source in distinct], "right")
            self._encoded = self._model.get_encoder()(input_ids=ids, attention_mask=self._source_mask).last_hidden_state
            self._sources = {source: row for row, source in enumerate(distinct)}
            self._chosen = list(range(len(distinct)))
            self._selected = self._encoded, self._source_mask
        if (rows := [self._sources[source] for source in sources]) != self._chosen:
            self._chosen, self._selected = rows, (self._encoded[rows], self._source_mask[rows])
        states, mask = self._selected
        return {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(states), "attention_mask": mask}

    def forward(self, batch: ScheduledBatch) -> torch.Tensor:
        if batch.spans[0].start == 0:
            self._sources = {}  # What an earlier batch encoded had other padding, and so other bits.
        states = super().forward(batch)
        if not self._mask.all():
            self._cache = None  # The cache holds padding, which the next tokens would come after.
        return states

    def _any_input(self, token: torch.Tensor) -> dict[str, Any]:
        return {"input_ids": token, "decoder_input_ids": token}
