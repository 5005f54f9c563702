"""The decoder's kernels in plain torch: for any device and type, and the readable twin of the CPU kernels."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from rowmill.backends.kernels.cpu.rowwise import rotary_table
from rowmill.backends.kernels.protocol import Attention, FlatBatch, Norm, Weights
from rowmill.backends.model.facts import Activation
from rowmill.backends.types.paging import BLOCK, slots_of
from rowmill.backends.types.sequence import Move, Step

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


class TorchMatrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    gated: bool


class TorchKernels:
    def __init__(self, device: str) -> None:
        self._device = device
        # [layers, keys and values, blocks * BLOCK, kv_heads, head_size]
        self._cache = torch.zeros(0, 0, 0)

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False) -> TorchMatrix:
        return TorchMatrix(self.vector(weight), None if bias is None else self.vector(bias), gated)

    def vector(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device).contiguous()

    def lookup(self, matrix: TorchMatrix, indices: np.ndarray) -> torch.Tensor:
        return matrix.weight[self._from_host(indices)]

    def linear(self, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        return F.linear(x, matrix.weight, matrix.bias)

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if norm.bias is None:
            return F.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon).to(x.dtype) * norm.weight
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)

    def activated(self, x: torch.Tensor, matrix: TorchMatrix, activation: Activation) -> torch.Tensor:
        if not matrix.gated:
            return _ACTIVATIONS[activation](self.linear(x, matrix))
        gate, signal = self.linear(x, matrix).chunk(2, dim=-1)
        return _ACTIVATIONS[activation](gate) * signal

    def added(self, residual: torch.Tensor, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def begin(self, weights: Weights, step: Step, batch: FlatBatch) -> None:
        if step.blocks * BLOCK > (used := self._cache.shape[2]):
            shape = (len(weights.layers), 2, step.blocks * BLOCK, weights.kv_heads, weights.head_size)
            cache = weights.head.weight.new_empty(shape)
            if used:
                cache[:, :, :used] = self._cache
            self._cache = cache
        for move in step.moves:
            self._carry(move, weights)
        blocks = self._cache.unflatten(2, (-1, BLOCK))
        for source, target in step.copies:
            blocks[:, :, target] = blocks[:, :, source]
        table = rotary_table(batch.positions, weights.frequencies, weights.rotary_scale)
        self._rotary = self._from_host(table).to(self._cache.dtype).split(1, dim=1)  # each [tokens, 1, half]
        self._batch, self._slots = batch, self._from_host(batch.slots)
        # [spans, positions]: where each position of each span's sequence lies in the cache
        self._history = self._from_host(batch.tables[:, :, None] * BLOCK + np.arange(BLOCK)).flatten(1)

    def attend(self, qkv: torch.Tensor, layer: int, attention: Attention) -> torch.Tensor:
        cache = self._cache[layer]
        kv_heads, size = cache.shape[2:]
        heads = qkv.unflatten(1, (-1, size))
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norm := attention.head_norm:
            query = self.norm(query, Norm(norm.weight[0], None, norm.epsilon))
            key = self.norm(key, Norm(norm.weight[1], None, norm.epsilon))
        query = _rotate(query, *self._rotary).transpose(0, 1)  # [heads, tokens, size]
        cache[0, self._slots], cache[1, self._slots] = _rotate(key, *self._rotary), value
        visible = self._from_host(self._batch.visible(attention.window))
        attended = []
        for span, (start, stop) in enumerate(pairwise(self._batch.borders.tolist())):
            length = int(self._batch.positions[stop - 1]) + 1
            keys, values = cache[:, self._history[span, :length]].transpose(1, 2)  # each [kv_heads, length, size]
            seen = torch.arange(length, device=self._device)
            mask = (seen >= visible[start:stop, :1]) & (seen < visible[start:stop, 1:])
            attended.append(
                F.scaled_dot_product_attention(
                    query[None, :, start:stop], keys[None], values[None], mask, scale=attention.scale, enable_gqa=True
                )[0]
            )
        return torch.cat(attended, dim=1).transpose(0, 1).flatten(1)

    def like(self, values: np.ndarray, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(values).to(x)

    def logits(self, x: torch.Tensor, head: TorchMatrix) -> np.ndarray:
        return self.linear(x, head).float().cpu().numpy()

    def _from_host(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _carry(self, move: Move, weights: Weights) -> None:
        def slots(blocks: list[int], positions: np.ndarray) -> torch.Tensor:
            return self._from_host(slots_of(blocks, positions))

        positions = np.arange(move.length)
        held = self._cache[:, :, slots(move.sources, positions + move.shift * (positions >= move.sinks))]
        turn = self._from_host(rotary_table(np.array([-move.shift]), weights.frequencies, 1.0)[0])
        held[:, 0, move.sinks :] = _rotate(held[:, 0, move.sinks :].float(), *turn)
        self._cache[:, :, slots(move.targets, positions)] = held


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
