"""The packed decoder: one transformer over a flat batch of tokens, written against a small set of kernels."""

import numpy as np

from rowmill.backends.kernels.protocol import Array, FlatBatch, Kernels, Weights
from rowmill.backends.types.conditions import FIRST_STAND_IN
from rowmill.backends.types.sequence import Step


class PackedDecoder:
    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self._weights, self._kernels = weights, kernels

    def forward(self, step: Step) -> Array:
        weights, kernels = self._weights, self._kernels
        batch = FlatBatch.of(step.spans)
        kernels.begin(weights, step, batch)
        given = batch.tokens >= FIRST_STAND_IN
        x = kernels.lookup(weights.embedding, np.where(given, 0, batch.tokens))
        if given.any():
            x[np.flatnonzero(given)] = kernels.like(step.embeddings(batch.tokens[given]), x)
        if weights.learned_positions is not None:
            x += kernels.lookup(weights.learned_positions, batch.positions)
        for index, layer in enumerate(weights.layers):
            qkv = kernels.linear(kernels.norm(x, layer.attention_norm), layer.qkv)
            attended = kernels.attend(qkv, index, layer.attention)
            if layer is weights.layers[-1]:
                # The other tokens have left their keys and values, and nothing else of them is needed.
                x, attended = x[batch.outputs], attended[batch.outputs]
            if weights.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, attended, layer.attention_out)
            if not weights.parallel_residual:
                normed = kernels.norm(x, layer.mlp_norm)
            x = kernels.added(x, kernels.activated(normed, layer.mlp_in, weights.activation), layer.mlp_out)
        return kernels.norm(x, weights.final_norm)

    def logits(self, states: Array) -> np.ndarray:
        return self._kernels.logits(states, self._weights.head)
