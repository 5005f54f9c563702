"""Runs text encoders on the CPU kernels, without padding and at level `row`."""

from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.protocol import Kernels
from rowmill.backends.memory import reuse_freed_memory
from rowmill.backends.torch.encoder_layers import EncoderLayers, encoder_step, reads_first_token
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.requests import EncodeRequest


class PackedEncoder:
    """An encoder whose layers run on rowmill's kernels, and whose embeddings and head stay transformers' modules.

    The head takes one row at a time, so that its bits do not depend on the batch.
    """

    def __init__(self, model: Any, kernels: Kernels, task: str) -> None:
        """`model` is in float32."""
        self._model, self._kernels, config = model.requires_grad_(False), kernels, model.config
        self._distilled, self._modern = config.model_type == "distilbert", config.model_type == "modernbert"
        self._first_only = task == "classify" and reads_first_token(config)
        self._layers = EncoderLayers(model, kernels)
        self._no_table, self._blocks = kernels.matrix(np.zeros((1, config.hidden_size), np.float32)), 0
        self.states([EncodeRequest("", (0,))])  # Compiles the kernels now, as part of loading.
        reuse_freed_memory()

    def classify(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        model, rows = self._model, [states[None] for states in self.states(batch)]
        if self._distilled:
            return [model.classifier(model.pre_classifier(first[:, 0]).relu())[0] for first in rows]
        if self._modern:
            return [model.classifier(model.head(states.mean(1)))[0] for states in rows]
        pooler = model.base_model.pooler
        return [model.classifier(pooler(first) if pooler else first)[0] for first in rows]

    def tag(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        model = self._model
        return [model.classifier(model.head(states) if self._modern else states) for states in self.states(batch)]

    def fill(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        model = self._model
        steps: tuple[Any, ...]
        if self._distilled:
            steps = attrgetter("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector")(model)
        else:
            steps = (model.head, model.decoder) if self._modern else (getattr(model, "cls", None) or model.lm_head,)
        head = torch.nn.Sequential(*steps)
        return [head(states[list(request.masks)]) for states, request in zip(self.states(batch), batch, strict=True)]

    def states(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        """Each row's final states. For a classifier that reads only the first token, only that token's."""
        kernels, step = self._kernels, self._step_of(batch)
        states = kernels.run(step, lambda: self._layers(kernels.embed(self._no_table, None), self._first_only))
        flat = kernels.outputs(states, None).states()()
        # Copy each row: torch's sums can depend on an address's alignment.
        return [torch.tensor(row) for row in np.split(flat, np.searchsorted(step.outputs, step.offsets[1:-1]))]

    def _step_of(self, batch: list[EncodeRequest]) -> ForwardBatch:
        """A step in which every token comes as an input embedding."""
        step = encoder_step(batch, self._kernels.block_size)
        if (used := int(step.tables.max()) + 1) > self._blocks:
            self._kernels.reserve(2 * used)
            self._blocks = 2 * used
        return replace(
            step,
            virtual=step.outputs,
            embeddings=np.concatenate([self._embed(list(alike)) for _, alike in groupby(batch, _shape_of)]),
            outputs=step.offsets[:-1] if self._first_only else step.outputs,
        )

    def _embed(self, alike: list[EncodeRequest]) -> np.ndarray:
        """Embed rows of one length.

        Each token is looked up and normalised by itself, so its neighbours change no bit.
        """
        inputs = {"input_ids": torch.tensor([request.prompt for request in alike])}
        if alike[0].types and not (self._distilled or self._modern):
            inputs["token_type_ids"] = torch.tensor([request.types for request in alike])
        return self._model.base_model.embeddings(**inputs).flatten(0, 1).numpy()


def _shape_of(request: EncodeRequest) -> tuple[int, bool]:
    return len(request.prompt), bool(request.types)
