"""Steps a vision-language model through its own code, a row at a time: each has rules of its own for padding."""

from typing import Any

import torch

from rowmill.backends.model.processor import Processor
from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.types.batch import PaddingRules, ScheduledBatch
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN


class PaddedImageModel(PaddedModel):
    def __init__(self, model: Any, rotary_threshold: int | None, processor: Processor) -> None:
        self._processor = processor
        super().__init__(model, rotary_threshold)

    def _probe(self) -> PaddingRules:
        return PaddingRules(alone_above=0)

    def _inputs(self, batch: ScheduledBatch, tokens: torch.Tensor) -> dict[str, Any]:
        (span,) = batch.spans
        if span.start == 0 and hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = None  # Where the last row's images left its positions.
        if not (span.sequence.images and (tokens >= FIRST_VIRTUAL_TOKEN).any()):
            return {"input_ids": tokens}
        return self._processor.model_inputs(tokens, span.sequence.images.images, self._model.dtype)
