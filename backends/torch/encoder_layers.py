"""The layers of a text encoder, on any set of the packed engine's kernels."""

from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Kernels, Matrix, Norm, Rows
from rowmill.backends.model.decoders.architectures import ACTIVATIONS
from rowmill.backends.model.decoders.rotary import rotary_of
from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.model.facts import encoder_activation
from rowmill.backends.types.batch import ForwardBatch, ScheduledBatch, TokenSpan
from rowmill.backends.types.requests import EncodeRequest
from rowmill.backends.types.sequence import SequenceTable, blocks_for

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
    # An index into the kernels' attentions. Layers of one kind overwrite one another's keys and values.
    kind: int
    qkv: Matrix
    attention_out: Matrix
    attention_norm: Norm | None
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_norm: Norm | None


class EncoderLayers:
    """The transformer layers of a BERT-like model, between its embeddings and its head."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        """Moves the layers out of `model`, a transformers model in float32."""
        self._kernels, config = kernels, model.config
        self._modern, self.activation = config.model_type == "modernbert", ACTIVATIONS[encoder_activation(config)]
        stack, *names = _NAMES.get(config.model_type, _BERT)
        blocks, self._layers = attrgetter(stack)(model.base_model), []
        shapes = [_attention_shape(config, index) for index in range(len(blocks))]
        kinds, rotary = list(dict.fromkeys(shapes)), cache(partial(rotary_of, config))
        for shape in shapes:
            out, first, up, down, second, *qkv = attrgetter(*names)(blocks.pop(0))
            matrices = self.matrix(*qkv), self.matrix(out), self.matrix(up, gated=self._modern), self.matrix(down)
            self._layers.append(
                _Layer(kinds.index(shape), *matrices[:2], self.norm(first), *matrices[2:], self.norm(second))
            )
        self._final_norm = self.norm(model.base_model.final_norm) if self._modern else None
        attentions = [Attention(shape, rotary(shape.rotated, shape.rotary_kind)) for shape in kinds]
        kernels.open_cache(attentions, CacheLayout.of(kinds), config.hidden_size)

    def __call__(self, x: Rows, outputs_only: bool) -> Rows:
        """The final states for the embeddings `x` of the current step: of all tokens, or only of the step's outputs."""
        kernels = self._kernels

        def normed(values: Rows, norm: Norm | None, applies: bool) -> Rows:
            return kernels.norm(values, norm) if norm and applies else values

        # ModernBERT norms what goes into each half of a layer, and the others what comes out.
        before, after = self._modern, not self._modern
        for layer in self._layers:
            only_outputs = outputs_only and layer is self._layers[-1]
            qkv = kernels.linear(normed(x, layer.attention_norm, before), layer.qkv)
            attended = kernels.attend(qkv, layer.kind, only_outputs)
            if only_outputs:
                x, attended = kernels.select_outputs(x), kernels.select_outputs(attended)
            x = normed(kernels.linear_add(x, attended, layer.attention_out), layer.attention_norm, after)
            inner = kernels.linear_activation(normed(x, layer.mlp_norm, before), layer.mlp_in, self.activation)
            x = normed(kernels.linear_add(x, inner, layer.mlp_out), layer.mlp_norm, after)
        return normed(x, self._final_norm, before)

    def matrix(self, *linears: Any, gated: bool = False) -> Matrix:
        """One fused matrix for several of torch's linear modules."""
        bias = None if linears[0].bias is None else np.concatenate([linear.bias for linear in linears])
        return self._kernels.matrix(np.concatenate([linear.weight for linear in linears]), bias, gated)

    def norm(self, module: Any) -> Norm | None:
        if not isinstance(module, torch.nn.LayerNorm):
            return None
        bias = torch.zeros_like(module.weight) if module.bias is None else module.bias
        return Norm(self._kernels.vector(module.weight.numpy()), self._kernels.vector(bias.numpy()), module.eps)


def encoder_step(batch: list[EncodeRequest], block_size: int) -> ForwardBatch:
    """A step in which every token sees its whole row and is an output. The rows take the cache's blocks in order."""
    table, spans, used = SequenceTable(), [], 0
    for request in batch:
        spans.append(TokenSpan(sequence := table.add(0, request.prompt, 0, 0), 0, sequence.length, sequence.length))
        sequence.block_table = list(range(used, used := used + blocks_for(sequence.length, block_size)))
    step = ForwardBatch.of(ScheduledBatch.of(spans), block_size)
    return replace(step, stops=np.diff(step.offsets)[step.spans])


def reads_first_token(config: Any) -> bool:
    """Whether the model's classifier takes the first token's state, rather than the mean of all."""
    return config.model_type != "modernbert" or config.classifier_pooling != "mean"


def _attention_shape(config: Any, layer: int) -> AttentionShape:
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    if config.model_type != "modernbert":
        return AttentionShape(heads, heads, size, 0, size**-0.5)
    kind = config.layer_types[layer]
    ahead = config.sliding_window if kind == "sliding_attention" else None
    return AttentionShape(heads, heads, size, size, size**-0.5, ahead and ahead + 1, ahead, rotary_kind=kind)
