"""Text encoders on the packed engine's kernels: no padding, and level `row`."""

from array import array
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Kernels, Matrix, Norm, Rows
from rowmill.backends.memory import reuse_freed_memory
from rowmill.backends.model.decoders.architectures import ACTIVATIONS
from rowmill.backends.model.decoders.rotary import rotary_of
from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.model.facts import encoder_activation
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.sequence import Batch, Sequence, Span
from rowmill.backends.types.step import Step

# The list of layers; then, within one: attention out, its norm, MLP in, MLP out, its norm, and query, key and value.
_BERT = (
    "encoder.layer", "attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense",
    "output.LayerNorm", "attention.self.query", "attention.self.key", "attention.self.value",
)  # fmt: skip
_NAMES = {
    "distilbert": (
        "transformer.layer", "attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
        "attention.q_lin", "attention.k_lin", "attention.v_lin",
    ),
    "modernbert": ("layers", "attn.Wo", "attn_norm", "mlp.Wi", "mlp.Wo", "mlp_norm", "attn.Wqkv"),
}  # fmt: skip


@dataclass(frozen=True)
class _Layer:
    # Which of the kernels' attentions it takes. Layers of one kind write over one another's keys and values.
    kind: int
    qkv: Matrix
    attention_out: Matrix
    attention_norm: Norm | None
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_norm: Norm | None


class PackedEncoder:
    """Embeddings and heads stay transformers' own, on the host. A head takes one row at a time, to keep its bits."""

    def __init__(self, model: Any, kernels: Kernels, task: str) -> None:
        """`model` is in float32."""
        self._model, self._kernels, config = model.requires_grad_(False), kernels, model.config
        self._distilled, self._modern = config.model_type == "distilbert", config.model_type == "modernbert"
        self._activation = ACTIVATIONS[encoder_activation(config)]
        self._first_only = task == "classify" and not (self._modern and config.classifier_pooling == "mean")
        stack, *names = _NAMES.get(config.model_type, _BERT)
        blocks, self._layers = attrgetter(stack)(model.base_model), []
        shapes = [_attention_shape(config, index) for index in range(len(blocks))]
        kinds, rotary = list(dict.fromkeys(shapes)), cache(partial(rotary_of, config))
        for shape in shapes:
            out, first, up, down, second, *qkv = attrgetter(*names)(blocks.pop(0))
            matrices = self._fused(qkv), self._fused([out]), self._fused([up], gated=self._modern), self._fused([down])
            self._layers.append(
                _Layer(kinds.index(shape), *matrices[:2], self._norm(first), *matrices[2:], self._norm(second))
            )
        self._final_norm = self._norm(model.base_model.final_norm) if self._modern else None
        self._no_table = kernels.matrix(np.zeros((1, config.hidden_size), np.float32))
        attentions = [Attention(shape, rotary(shape.rotated, shape.rotary_kind)) for shape in kinds]
        kernels.open_cache(attentions, CacheLayout.of(kinds), config.hidden_size)
        self._blocks = 0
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
        """For a classifier that reads only each row's first, just that one."""
        kernels, step = self._kernels, self._step_of(batch)
        found = kernels.outputs(kernels.run(step, self._run_layers), None).states()()
        # Each gets memory of its own: torch's sums can follow an address's alignment.
        return [torch.tensor(own) for own in np.split(found, np.searchsorted(step.outputs, step.offsets[1:-1]))]

    def _step_of(self, batch: list[EncodeRequest]) -> Step:
        """Every token is given by its embedding, and sees its whole row."""
        size, spans, used = self._kernels.block_size, [], 0
        for length in (len(request.prompt) for request in batch):
            blocks = array("i", range(used, used := used + blocks_for(length, size)))
            spans.append(Span(Sequence(0, [0] * length, 0, 0, blocks=blocks), 0, length, length))
        if used > self._blocks:
            self._kernels.reserve(2 * used)
            self._blocks = 2 * used
        step = Step.of(Batch(spans), size)
        return replace(
            step,
            virtual=step.outputs,
            embeddings=np.concatenate([self._embed(list(alike)) for _, alike in groupby(batch, _shape_of)]),
            stops=np.diff(step.offsets)[step.spans],
            outputs=step.offsets[:-1] if self._first_only else step.outputs,
        )

    def _run_layers(self) -> Rows:
        kernels, x = self._kernels, self._kernels.embed(self._no_table, None)

        def normed(values: Rows, norm: Norm | None, applies: bool) -> Rows:
            return kernels.norm(values, norm) if norm and applies else values

        # ModernBERT norms what goes into each half of a layer, and the others what comes out.
        before, after = self._modern, not self._modern
        for layer in self._layers:
            only_outputs = self._first_only and layer is self._layers[-1]
            qkv = kernels.linear(normed(x, layer.attention_norm, before), layer.qkv)
            attended = kernels.attend(qkv, layer.kind, only_outputs)
            if only_outputs:
                x, attended = kernels.select_outputs(x), kernels.select_outputs(attended)
            x = normed(kernels.added(x, attended, layer.attention_out), layer.attention_norm, after)
            inner = kernels.activated(normed(x, layer.mlp_norm, before), layer.mlp_in, self._activation)
            x = normed(kernels.added(x, inner, layer.mlp_out), layer.mlp_norm, after)
        return normed(x, self._final_norm, before)

    def _embed(self, alike: list[EncodeRequest]) -> np.ndarray:
        """Rows of one length. Each token is looked up and normed by itself, so its neighbours change no bit."""
        inputs = {"input_ids": torch.tensor([request.prompt for request in alike])}
        if alike[0].types and not (self._distilled or self._modern):
            inputs["token_type_ids"] = torch.tensor([request.types for request in alike])
        return self._model.base_model.embeddings(**inputs).flatten(0, 1).numpy()

    def _fused(self, linears: list[Any], gated: bool = False) -> Matrix:
        bias = None if linears[0].bias is None else np.concatenate([linear.bias for linear in linears])
        return self._kernels.matrix(np.concatenate([linear.weight for linear in linears]), bias, gated)

    def _norm(self, module: Any) -> Norm | None:
        if not isinstance(module, torch.nn.LayerNorm):
            return None
        bias = torch.zeros_like(module.weight) if module.bias is None else module.bias
        return Norm(self._kernels.vector(module.weight.numpy()), self._kernels.vector(bias.numpy()), module.eps)


def _shape_of(request: EncodeRequest) -> tuple[int, bool]:
    return len(request.prompt), bool(request.types)


def _attention_shape(config: Any, layer: int) -> AttentionShape:
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    if config.model_type != "modernbert":
        return AttentionShape(heads, heads, size, 0, size**-0.5)
    kind = config.layer_types[layer]
    ahead = config.sliding_window if kind == "sliding_attention" else None
    return AttentionShape(heads, heads, size, size, size**-0.5, ahead and ahead + 1, ahead, rotary_kind=kind)
