"""BERT-like encoders on the packed engine's CPU kernels: no padding, and level `row`."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numba
import numpy as np
import torch

from rowmill.backends.kernels.cpu import attention as paged
from rowmill.backends.kernels.cpu.cache import BLOCK, rotate_and_store
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.simd import LANES, aligned_zeros, round_up
from rowmill.backends.kernels.protocol import Matrix, Norm
from rowmill.backends.memory import reuse_freed_memory
from rowmill.backends.model.architectures import ACTIVATIONS
from rowmill.backends.types.paging import blocks_for
from rowmill.backends.types.requests import EncodeRequest

# The list of layers; then, within one: query, key, value, attention out, its norm, MLP in, MLP out, its norm.
_BERT = (
    "encoder.layer", "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
    "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
)  # fmt: skip
_DISTILBERT = (
    "transformer.layer", "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm",
    "ffn.lin1", "ffn.lin2", "output_layer_norm",
)  # fmt: skip


@dataclass(frozen=True)
class _Layer:
    qkv: Matrix
    attention_out: Matrix
    attention_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_norm: Norm


class PackedEncoder:
    """Embeddings and heads stay transformers' own. They get one row at a time, so no batch decides their bits."""

    def __init__(self, model: Any) -> None:
        self._model, self._kernels = model.requires_grad_(False), CpuKernels()
        config, kernels = model.config, self._kernels
        self._distilled = config.model_type == "distilbert"
        self._activation = ACTIVATIONS[config.activation if self._distilled else config.hidden_act]
        stack, *names = _DISTILBERT if self._distilled else _BERT
        blocks, self._layers = attrgetter(stack)(model.base_model), []
        while len(blocks):
            query, key, value, out, first, up, down, second = attrgetter(*names)(blocks.pop(0))
            self._layers.append(
                _Layer(
                    _fused(kernels, query, key, value), _fused(kernels, out), _norm_of(kernels, first),
                    _fused(kernels, up), _fused(kernels, down), _norm_of(kernels, second),
                )
            )  # fmt: skip
        self.states([EncodeRequest("", (0,))])  # Compiles the kernels now, as part of loading.
        reuse_freed_memory()

    def classify(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        model, firsts = self._model, [states[None] for states in self.states(batch, first_only=True)]
        if self._distilled:
            return [model.classifier(model.pre_classifier(first[:, 0]).relu())[0] for first in firsts]
        pooler = model.base_model.pooler
        return [model.classifier(pooler(first) if pooler else first)[0] for first in firsts]

    def fill(self, batch: list[EncodeRequest]) -> list[torch.Tensor]:
        model = self._model
        steps = ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector")
        head = (
            torch.nn.Sequential(*attrgetter(*steps)(model))
            if self._distilled
            else getattr(model, "cls", None) or model.lm_head
        )
        return [head(states[list(request.masks)]) for states, request in zip(self.states(batch), batch, strict=True)]

    def states(self, batch: list[EncodeRequest], first_only: bool = False) -> list[torch.Tensor]:
        kernels, lengths = self._kernels, np.array([len(request.prompt) for request in batch])
        x = np.concatenate([self._embed(request) for request in batch])
        attend, starts = self._attention(lengths), np.cumsum(lengths) - lengths
        for layer in self._layers:
            attended = attend(kernels.linear(x, layer.qkv))
            if first_only and layer is self._layers[-1]:
                x, attended, starts = x[starts], attended[starts], np.arange(len(batch))
            x = kernels.norm(kernels.added(x, attended, layer.attention_out), layer.attention_norm)
            inner = kernels.activated(x, layer.mlp_in, self._activation)
            x = kernels.norm(kernels.added(x, inner, layer.mlp_out), layer.mlp_norm)
        # Each gets memory of its own: torch's sums can follow an address's alignment.
        return [torch.tensor(own) for own in np.split(x, starts[1:])]

    def _embed(self, request: EncodeRequest) -> np.ndarray:
        types = {"token_type_ids": torch.tensor([request.types])} if request.types and not self._distilled else {}
        return self._model.base_model.embeddings(input_ids=torch.tensor([request.prompt]), **types)[0].numpy()

    def _attention(self, lengths: np.ndarray) -> Any:
        """The decoder's paged attention, over a cache for one layer, with every token seeing its whole row."""
        config, counts = self._model.config, np.array([blocks_for(length, BLOCK) for length in lengths])
        heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        tables = (np.cumsum(counts) - counts)[:, None] + np.arange(counts.max())
        slots = np.concatenate([table[0] * BLOCK + np.arange(n) for table, n in zip(tables, lengths, strict=True)])
        visible = np.stack([np.zeros_like(slots), np.repeat(lengths, lengths)], axis=1)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        tiles = paged.plan_tiles(np.cumsum([0, *lengths]), tables, np.zeros_like(lengths), 1)
        keys = aligned_zeros(counts.sum(), heads, size, BLOCK)
        values = aligned_zeros(counts.sum(), heads, BLOCK, round_up(size, LANES))
        no_norm, no_rotation = np.zeros((0, 0), np.float32), np.zeros((len(slots), 2, 0), np.float32)

        def attend(qkv: np.ndarray) -> np.ndarray:
            split = qkv.reshape(len(qkv), -1, size)
            rotate_and_store(split, no_norm, 0.0, no_rotation, slots, keys, values)
            found = paged.attend(split, visible, rows, tiles, tables, size**-0.5, keys, values, numba.get_num_threads())
            return found.reshape(len(qkv), -1)

        return attend


def _fused(kernels: CpuKernels, *linears: Any) -> Matrix:
    weight, bias = (np.concatenate([getattr(linear, name) for linear in linears]) for name in ("weight", "bias"))
    return kernels.matrix(weight, bias)


def _norm_of(kernels: CpuKernels, module: Any) -> Norm:
    return Norm(kernels.vector(module.weight.numpy()), kernels.vector(module.bias.numpy()), module.eps)
