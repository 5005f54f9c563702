"""The decoder's kernels in plain torch: for any device and type, and the readable twin of the fast ones."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from rowmill.backends.kernels.cpu.outputs import HostOutputs
from rowmill.backends.kernels.protocol import Attention, Norm
from rowmill.backends.kernels.reference.cache import TorchCache, rotate
from rowmill.backends.model.architectures import Activation
from rowmill.backends.model.tensors import to_torch
from rowmill.backends.types.step import Step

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


class ReferenceKernels:
    def __init__(self, device: str, dtype: torch.dtype, block_size: int = 16) -> None:
        self._device, self._dtype, self.block_size = device, dtype, block_size

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None = None, gated: bool = False) -> TorchMatrix:
        return TorchMatrix(self.vector(weight), None if bias is None else self.vector(bias), gated)

    def vector(self, values: np.ndarray) -> torch.Tensor:
        return to_torch(values).to(self._device, self._dtype).contiguous()

    def open_cache(self, layers: Sequence[Attention], width: int) -> None:
        empty = partial(torch.empty, dtype=self._dtype, device=self._device)
        self._layers, self._cache = layers, TorchCache(layers, self.block_size, empty, self._upload)

    def reserve(self, blocks: int) -> None:
        self._cache.grow(blocks)

    def run(self, step: Step, layers: Callable[[], torch.Tensor]) -> torch.Tensor:
        for move in step.moves:
            self._cache.carry(move)
        for pool in self._cache.pools:
            for source, target in step.copies.tolist():
                pool[:, target] = pool[:, source]
        self._step = step
        return layers()

    def embed(self, tokens: TorchMatrix, positions: TorchMatrix | None) -> torch.Tensor:
        step = self._step
        x = tokens.weight[self._upload(step.tokens)]
        if len(step.virtual):
            x[self._upload(step.virtual)] = self.vector(step.embeddings)
        return x if positions is None else x + positions.weight[self._upload(step.positions)]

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

    def attend(self, qkv: torch.Tensor, layer: int) -> torch.Tensor:
        step, attention, cache = self._step, self._layers[layer], self._cache.by_layer[layer]
        shape, rotary = attention.shape, attention.rotary
        query, key, value = qkv.unflatten(1, (-1, shape.head_size)).split([shape.heads, *[shape.kv_heads] * 2], dim=1)
        if norm := attention.head_norm:
            query = self.norm(query, Norm(norm.weight[0], None, norm.epsilon))
            key = self.norm(key, Norm(norm.weight[1], None, norm.epsilon))
        # [tokens, 1, half], rounded to float32 as in training
        angles = (step.positions[:, None, None].astype(np.float32) * rotary.frequencies).astype(np.float64)
        cos, sin = (self.vector((part(angles) * rotary.scale).astype(np.float32)) for part in (np.cos, np.sin))
        query = rotate(query, cos, sin).transpose(0, 1)  # [heads, tokens, size]
        blocks, offsets = self._upload(np.stack(np.divmod(step.slots, self.block_size)))
        cache[blocks, :, :, offsets] = torch.stack([rotate(key, cos, sin), value], dim=1)
        visible, tables = self._upload(step.visible(shape.window)), self._upload(step.tables).long()
        attended = []
        for table, (start, stop) in zip(tables, pairwise(step.offsets.tolist()), strict=True):
            seen = torch.arange(int(step.positions[stop - 1]) + 1, device=self._device)
            held = cache[table[seen // self.block_size], :, :, seen % self.block_size]
            keys, values = held.permute(1, 2, 0, 3)  # each [kv_heads, positions, size]
            mask = (seen >= visible[start:stop, :1]) & (seen < visible[start:stop, 1:])
            attended.append(
                F.scaled_dot_product_attention(
                    query[None, :, start:stop], keys[None], values[None], mask, scale=shape.scale, enable_gqa=True
                )[0]
            )
        return torch.cat(attended, dim=1).transpose(0, 1).flatten(1)

    def select_outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._upload(self._step.outputs)]

    def outputs(self, states: torch.Tensor, head: TorchMatrix) -> HostOutputs:
        return HostOutputs(states, lambda some: self.linear(some, head).float().cpu().numpy())

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
