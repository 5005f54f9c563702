"""The packed decoder: one transformer over a flat batch of tokens, written against a small set of kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rowmill.backends.kernels.protocol import Attention, Kernels, Matrix, Norm, Rows
from rowmill.backends.model.architectures import QKV
from rowmill.backends.model.weights import Weights
from rowmill.backends.types.outputs import Outputs
from rowmill.backends.types.sequence import Batch
from rowmill.backends.types.step import Step


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


class PackedDecoder:
    def __init__(self, weights: Weights, kernels: Kernels, with_head: bool = True) -> None:
        """Hands each module to the kernels as it is read."""
        self._architecture, self._weights, self._kernels = weights.architecture, weights, kernels
        tied = with_head and weights.tied_head
        self._embedding = self._matrix(None, "embedding")
        self._head = self._embedding if tied else self._matrix(None, "head") if with_head else None
        self._positions = self._matrix(None, "positions") if self._architecture.positions else None
        self._layers = [self._layer(index) for index in range(len(self._architecture.layers))]
        self._final_norm = self._norm(None, "final_norm")
        del self._weights
        kernels.open_cache([layer.attention for layer in self._layers], self._architecture.width)

    def reserve(self, blocks: int) -> None:
        self._kernels.reserve(blocks)

    def forward(self, batch: Batch) -> Outputs:
        return self.outputs(self._kernels.run(Step.of(batch, self._kernels.block_size), self.layers))

    def outputs(self, states: Any) -> Outputs:
        return self._kernels.outputs(states, self._head)

    def layers(self) -> Rows:
        """From the tokens of the kernels' current step to the final states of its outputs."""
        kernels, activation = self._kernels, self._architecture.activation
        x = kernels.embed(self._embedding, self._positions)
        for index, layer in enumerate(self._layers):
            attended = kernels.attend(kernels.linear(kernels.norm(x, layer.attention_norm), layer.qkv), index)
            if layer is self._layers[-1]:
                # The other tokens have left their keys and values, and nothing else of them is needed.
                x, attended = kernels.select_outputs(x), kernels.select_outputs(attended)
            if self._architecture.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, attended, layer.attention_out)
            if not self._architecture.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, kernels.activated(normed, layer.mlp_in, activation), layer.mlp_out)
        return kernels.norm(x, self._final_norm)

    def _layer(self, index: int) -> _Layer:
        shape, roles, head_norm = self._architecture.layers[index], self._architecture.layer_roles, None
        if "query_norm" in roles:
            both = np.stack([self._weights.module(role, index).weight for role in ("query_norm", "key_norm")])
            head_norm = Norm(self._kernels.vector(both), None, self._architecture.epsilon)
        return _Layer(
            self._norm(index, "attention_norm"),
            self._matrix(index, *QKV),
            Attention(shape, self._weights.rotary(shape.rotated), head_norm),
            self._matrix(index, "out"),
            self._norm(index, "mlp_norm"),
            self._matrix(index, "gate", "up") if "gate" in roles else self._matrix(index, "up"),
            self._matrix(index, "down"),
        )

    def _matrix(self, layer: int | None, *roles: str) -> Matrix:
        """One product for several modules."""
        weights, biases = zip(*(self._weights.module(role, layer) for role in roles), strict=True)
        weight = np.concatenate(weights) if len(weights) > 1 else weights[0]
        return self._kernels.matrix(weight, None if biases[0] is None else np.concatenate(biases), "gate" in roles)

    def _norm(self, layer: int | None, role: str) -> Norm:
        weight, bias = self._weights.module(role, layer)
        vector = self._kernels.vector
        return Norm(vector(weight), None if bias is None else vector(bias), self._architecture.epsilon)
