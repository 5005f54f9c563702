"""Runs text encoders on the CUDA kernels. Embeddings, pooling and heads run on the GPU too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rowmill.backends.kernels.cuda.device import Rows, open_device
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.kernels.cuda.linear import CudaMatrix
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.protocol import Norm
from rowmill.backends.model.decoders.architectures import ACTIVATIONS
from rowmill.backends.torch.encoder_layers import EncoderLayers, encoder_step, reads_first_token
from rowmill.backends.torch.invariance_check import check_encoder
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.sequence import blocks_for

# By model type and task, as transformers names them: the head's dense layer, its activation (None for the config's),
# its norm, and its last layer.
_ROBERTA = {
    "classify": ("classifier.dense", "tanh", None, "classifier.out_proj"),
    "fill_mask": ("lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.decoder"),
}
_HEADS: dict[str, dict[str, tuple[Any, ...]]] = {
    "bert": {
        "classify": ("bert.pooler.dense", "tanh", None, "classifier"),
        "fill_mask": ("cls.predictions.transform.dense", None, "cls.predictions.transform.LayerNorm",
                      "cls.predictions.decoder"),
    },
    "distilbert": {
        "classify": ("pre_classifier", "relu", None, "classifier"),
        "fill_mask": ("vocab_transform", None, "vocab_layer_norm", "vocab_projector"),
    },
    "modernbert": {
        task: ("head.dense", None, "head.norm", "decoder" if task == "fill_mask" else "classifier")
        for task in ("classify", "fill_mask", "tag")
    },
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}  # fmt: skip


class _TaskHead(NamedTuple):
    dense: CudaMatrix | None
    activation: Any
    norm: Norm | None
    last: CudaMatrix


class CudaEncoder:
    """A BERT-like encoder with its task's head, on one GPU."""

    def __init__(
        self,
        model: Any,
        execution: ExecutionConfig,
        device: str,
        context: int,
        poolings: tuple[str, ...],
        skipped: int = 0,
    ) -> None:
        """`model` is the transformers model, in float32 on the host. `poolings` and `skipped` come from a `Pooler`."""
        self._skipped = skipped
        self._gpu, self._task, config = open_device(device), execution.task.kind, model.requires_grad_(False).config
        # A row is never cut between steps.
        rows, tokens = execution.limits.max_batch_rows, max(execution.limits.max_batch_tokens, context)
        self._kernels = kernels = CudaKernels(
            self._gpu, getattr(torch, execution.dtype), rows, tokens, execution.cuda_graphs
        )
        self._layers = EncoderLayers(model, kernels)
        self._load_embeddings(model.base_model.embeddings)
        self._head = None if self._task == "embed" else self._load_head(model)
        self._poolings = ("mean",) if self._task == "classify" and not reads_first_token(config) else poolings
        self._picks_tokens = self._task == "fill_mask" or (self._task == "classify" and not self._poolings)
        kernels.reserve(rows + blocks_for(tokens, BLOCK))
        kernels.reserve_tables(blocks_for(tokens, BLOCK))
        self._gpu.compile(lambda: self._results(kernels.launch_every_size(self._run)[:1]))
        for size in reversed(kernels.graphs.sizes if self._gpu.is_real else ()):
            kernels.rehearse(size, self._run)
        check_encoder(self, execution, config.vocab_size, context)

    def __call__(self, batch: list[EncodeRequest]) -> Pending[list[np.ndarray]]:
        """Launch a batch.

        Each row's result is in float32: its pooled states, or the logits of the row, masks or tokens.
        """
        step = self._step_of(batch)
        states = self._kernels.run(step, self._run)
        pending = self._results(states)
        if self._task in ("embed", "classify"):
            return lambda: list(pending())
        return lambda: np.split(pending(), np.searchsorted(step.outputs, step.offsets[1:-1]))

    def _results(self, states: torch.Tensor) -> Pending[np.ndarray]:
        if self._head is None:
            return self._kernels.outputs(states, None).states()
        last, size = self._head.last, self._kernels.logit_rows
        # Few labels leave room for the logits of all tokens at once.
        pieces = states.split(size if last.outputs > size else len(states))
        logits = torch.cat([self._kernels.logits(piece, last)[:, : last.outputs] for piece in pieces])
        return self._kernels.outputs(logits, None).states()

    def _run(self) -> Rows:
        kernels, head = self._kernels, self._head
        x = self._layers(kernels.norm(kernels.embed(*self._tables, use_virtual=False), self._norm), self._picks_tokens)
        if self._poolings:
            x = kernels.pool(x, self._poolings, wide=head is None, skipped=self._skipped)
        if head and head.dense:
            x = kernels.linear_activation(x, head.dense, head.activation)
        return kernels.norm(x, head.norm) if head and head.norm else x

    def _step_of(self, batch: list[EncodeRequest]) -> ForwardBatch:
        step = encoder_step(batch, BLOCK)
        learned, starts = step.coordinates[:, 0], step.offsets[:-1]
        if (pad := self._padding_position) is not None:
            counted = (step.tokens != pad).cumsum()
            learned[:] = (counted - np.append(0, counted)[starts][step.spans]) * (step.tokens != pad) + pad
        for start, request in zip(starts.tolist(), batch, strict=True) if self._types > 1 else ():
            if request.types:
                learned[start : start + len(request.types)] += self._positions * np.array(request.types)
        if self._task == "fill_mask":
            masks = [start + np.array(request.masks) for start, request in zip(starts, batch, strict=True)]
            return replace(step, outputs=np.concatenate(masks))
        return replace(step, outputs=starts) if self._task in ("embed", "classify") else step

    def _load_embeddings(self, embeddings: Any) -> None:
        """Load the tables. Token types and positions share one, which has all positions of each type in turn."""
        words = getattr(embeddings, "word_embeddings", None) or embeddings.tok_embeddings
        positions, types = (getattr(embeddings, f"{name}_embeddings", None) for name in ("position", "token_type"))
        learned = positions and (positions.weight + (types.weight[:, None] if types else 0)).flatten(0, -2).numpy()
        matrix: Callable[..., CudaMatrix] = self._kernels.matrix
        self._tables = matrix(words.weight.numpy()), None if learned is None else matrix(learned)
        self._positions, self._types = (len(table.weight) if table else 0 for table in (positions, types))
        # RoBERTa counts positions on from its pad id, and skips that token.
        self._padding_position: int | None = getattr(embeddings, "padding_idx", None)
        norm = self._layers.norm(getattr(embeddings, "LayerNorm", None) or embeddings.norm)
        assert norm is not None
        self._norm = norm

    def _load_head(self, model: Any) -> _TaskHead:
        dense, activation, norm, last = _HEADS[model.config.model_type].get(
            self._task, (None, None, None, "classifier")
        )
        module, layers = model.get_submodule, self._layers
        if model.config.model_type == "modernbert":
            activation = ACTIVATIONS[model.config.classifier_activation]
        matrices = dense and layers.matrix(module(dense)), layers.matrix(module(last))
        return _TaskHead(matrices[0], activation or layers.activation, norm and layers.norm(module(norm)), matrices[1])
