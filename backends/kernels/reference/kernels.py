"""The decoder's kernels in plain torch: a fallback for any device and type, and a readable reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from rowmill.backends.kernels.cpu.outputs import HostOutputs
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Experts, Norm, Recurrence
from rowmill.backends.kernels.reference.cache import TorchCache, rotate
from rowmill.backends.model.decoders.quantized import FP8_LARGEST, Module, widened
from rowmill.backends.model.decoders.shapes import Activation
from rowmill.backends.model.tensors import to_torch
from rowmill.backends.types.batch import ForwardBatch

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class TorchMatrix:
    """A weight matrix, or a stack of them for experts."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    gated: bool
    # Whether inputs are rounded to FP8, with the product in float32.
    fp8: bool = False
    scale: float = 1.0
    cap: float | None = None

    def of_expert(self, index: int) -> "TorchMatrix":
        return replace(self, weight=self.weight[index], bias=None if self.bias is None else self.bias[index])


class ReferenceKernels:
    """`Kernels` in plain torch operations."""

    def __init__(self, device: str, dtype: torch.dtype, block_size: int = 16) -> None:
        self._device, self._dtype, self.block_size = device, dtype, block_size

    def matrix(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        gated: bool = False,
        scales: np.ndarray | None = None,
        wide: bool = False,
    ) -> TorchMatrix:
        if scales is None:
            return TorchMatrix(self._typed(weight), None if bias is None else self._typed(bias), gated)
        if Module(weight, None, scales).is_mxfp4:
            return self.matrix(widened(Module(weight, None, scales), np.dtype(np.float32)).weight, bias, gated)
        exact = widened(Module(weight, None, scales), np.dtype(np.float32)).weight
        return TorchMatrix(self.vector(exact), None if bias is None else self.vector(bias), gated, fp8=True)

    def vector(self, values: np.ndarray) -> torch.Tensor:
        return self._upload(np.array(values, np.float32, order="C"))

    def open_cache(self, layers: Sequence[Attention | Recurrence], layout: CacheLayout, virtual_width: int) -> None:
        empty = partial(torch.empty, device=self._device)
        self._cache = TorchCache(layers, layout, self.block_size, self._dtype, empty, self._upload)

    def reserve(self, blocks: int, states: int = 0) -> None:
        self._cache.grow(blocks, states)

    def run(self, step: ForwardBatch, layers: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._cache.carry(step.moves)
        for source, target in step.copies.tolist():
            self._cache.pool[target] = self._cache.pool[source]
        self._step = step
        return layers()

    def embed(self, tokens: TorchMatrix, positions: TorchMatrix | None, use_virtual: bool = True) -> torch.Tensor:
        step = self._step
        x = tokens.weight[self._upload(step.tokens)] * tokens.scale
        if use_virtual and len(step.virtual):
            x[self._upload(step.virtual)] = self._typed(step.embeddings[:, : x.shape[1]])
        return x if positions is None else x + positions.weight[self._upload(step.positions)]

    def add_virtual_embeddings(self, x: torch.Tensor, part: int) -> None:
        if len(virtual := self._step.virtual):
            x[self._upload(virtual)] += self._typed(self._step.embeddings).split(x.shape[1], dim=1)[part]

    def linear(self, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        if matrix.fp8:
            scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_LARGEST
            x = (x / scales).to(torch.float8_e4m3fn).float() * scales
        product = F.linear(x, matrix.weight, matrix.bias) * matrix.scale
        return ((product / matrix.cap).tanh() * matrix.cap if matrix.cap else product).to(self._dtype)

    def norm(self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None) -> torch.Tensor:
        if norm.bias is None:
            normed = (F.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon).to(x.dtype) * norm.weight).to(x.dtype)
        else:
            normed = F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.epsilon)
        return normed if residual is None else (normed + residual) * norm.scale

    def norm_runs(self, x: torch.Tensor, norm: Norm, start: int, runs: int) -> None:
        columns = x[:, start : start + runs * len(norm.weight)].unflatten(1, (runs, -1))
        columns[:] = self.norm(columns, norm)

    def linear_activation(self, x: torch.Tensor, matrix: TorchMatrix, activation: Activation) -> torch.Tensor:
        if not matrix.gated:
            return _ACTIVATIONS[activation](self.linear(x, matrix))
        gate, signal = self.linear(x, matrix).chunk(2, dim=-1)
        return _ACTIVATIONS[activation](gate) * signal

    def linear_add(self, residual: torch.Tensor, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def linear_multiply(
        self, factors: torch.Tensor, x: torch.Tensor, matrix: TorchMatrix, activation: Activation
    ) -> torch.Tensor:
        return factors * self.linear_activation(x, matrix, activation)

    def attend(self, qkv: torch.Tensor, layer: int, only_outputs: bool = False) -> torch.Tensor:
        step, attention, cache = self._step, self._cache.attentions[layer], self._cache.by_layer[layer]
        shape, rotary, group = attention.shape, attention.rotary, self._cache.group_of(layer)
        heads = qkv.unflatten(1, (-1, shape.head_size))
        query, key, value = heads.split([shape.heads, *[shape.stored_heads] * 2], dim=1)
        if norm := attention.head_norm:
            query = self.norm(query, Norm(norm.weight[0], None, norm.epsilon))
            key = self.norm(key, Norm(norm.weight[1], None, norm.epsilon))
        angles = rotary.angles(step.coordinates)[:, None].astype(np.float64)  # [tokens, 1, half]
        cos, sin = (self._typed((part(angles) * rotary.scale).astype(np.float32)) for part in (np.cos, np.sin))
        query = rotate(query, cos, sin).transpose(0, 1)  # [heads, tokens, size]
        if shape.growth:
            query = query * self._typed(step.query_scales(*shape.growth))[:, None]
        if shape.stored_heads:
            pages, offsets = self._upload(np.stack(np.divmod(step.slots[group], self.block_size)))
            cache[pages, :, :, offsets] = torch.stack([rotate(key, cos, sin), value], dim=1)
        visible, attended = step.visible(*shape.reach), []
        for table, (start, stop) in zip(self._upload(step.pages[group]), pairwise(step.offsets.tolist()), strict=True):
            seen, bounds = (
                torch.arange(visible[start, 0], visible[stop - 1, 1], device=self._device),
                visible[start:stop],
            )
            entries = cache[table[seen // self.block_size], :, :, seen % self.block_size]
            keys, values = entries.permute(1, 2, 0, 3)  # each [kv_heads, positions, size]
            mask = (seen >= self._upload(bounds[:, :1])) & (seen < self._upload(bounds[:, 1:]))
            attended.append(_attend(attention, query[:, start:stop], keys, values, mask))
        return torch.cat(attended, dim=1).transpose(0, 1).flatten(1)

    def recur(self, x: torch.Tensor, rates: torch.Tensor, layer: int) -> torch.Tensor:
        step, (histories, memories), read = self._step, self._cache.states[layer], []
        for (source, target), (start, stop) in zip(step.states.tolist(), pairwise(step.offsets.tolist()), strict=True):
            before = [torch.zeros_like(tensor[0]) if source < 0 else tensor[source] for tensor in (histories, memories)]
            span_read, histories[target], memories[target] = _recur_span(
                self._cache.recurrences[layer], x[start:stop], rates[start:stop], *before
            )
            read.append(span_read)
        return torch.cat(read)

    def mix_experts(
        self, x: torch.Tensor, router_input: torch.Tensor, experts: Experts, residual: torch.Tensor | None
    ) -> torch.Tensor:
        shape, scores = experts.shape, self.linear(router_input, experts.router).float()
        best, chosen = (tensor[:, : shape.chosen] for tensor in scores.sort(dim=1, descending=True, stable=True))
        weights = {"chosen": best.softmax(1), "all": scores.softmax(1).gather(1, chosen), "sigmoid": best.sigmoid()}
        results = x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero().T
            if shape.clamp:
                (slope, limit), (gate, signal) = (
                    shape.clamp,
                    self.linear(x[tokens], experts.up.of_expert(expert)).chunk(2, 1),
                )
                gate = gate.clamp(max=limit)
                inner = gate * (slope * gate).sigmoid() * (signal.clamp(-limit, limit) + 1)
            else:
                inner = self.linear_activation(x[tokens], experts.up.of_expert(expert), experts.activation)
            results[tokens, ranks] = self.linear(inner, experts.down.of_expert(expert))
        mixed = (results * (weights[shape.weighting] * experts.scales[chosen])[..., None]).sum(1).to(x.dtype)
        return mixed if residual is None else residual + mixed

    def in_place(self, x: torch.Tensor, change: Callable[[Any], None]) -> None:
        change(x)

    def select_outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._upload(self._step.outputs)]

    def outputs(self, states: torch.Tensor, lm_head: TorchMatrix) -> HostOutputs:
        return HostOutputs(states, lambda rows: self.linear(rows, lm_head).float().cpu().numpy())

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _typed(self, values: np.ndarray) -> torch.Tensor:
        return to_torch(values).to(self._device, self._dtype).contiguous()


def _attend(
    layer: Attention, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    shape = layer.shape
    if not shape.cap and layer.sinks is None:
        return F.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=shape.scale, enable_gqa=True
        )[0]
    keys, values = (tensor.repeat_interleave(shape.group, dim=0) for tensor in (keys, values))
    scores = (query @ keys.mT).float() * shape.scale
    scores = ((scores / shape.cap).tanh() * shape.cap if shape.cap else scores).masked_fill(~mask, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(mask), 1)], dim=-1)
    return scores.softmax(-1)[..., : mask.shape[1]].to(values.dtype) @ values


def _recur_span(
    layer: Recurrence, x: torch.Tensor, rates: torch.Tensor, history: torch.Tensor, memory: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gated delta rule over one span. Returns what the queries read, and the new history and memory."""
    shape, inputs = layer.shape, torch.cat([history, x.float()])
    mixed = F.silu((inputs.unfold(0, shape.taps, 1) * layer.convolution.T).sum(-1))
    keyed, values = mixed.tensor_split([2 * shape.key_heads * shape.key_size], dim=1)
    keyed = keyed.unflatten(1, (2, shape.key_heads, -1)).repeat_interleave(shape.value_heads // shape.key_heads, dim=2)
    queries, keys = (keyed * (keyed.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
    writes, decays = rates.float().chunk(2, dim=1)
    fades, read = (layer.decay_scale * F.softplus(decays + layer.decay_bias)).exp(), []
    tokens = zip(queries, keys, values.unflatten(1, (shape.value_heads, -1)), writes.sigmoid(), fades, strict=True)
    for query, key, value, write, fade in tokens:
        memory = memory * fade[:, None, None]
        delta = (value - (key[..., None] * memory).sum(1)) * write[:, None]
        memory = memory + key[..., None] * delta[:, None]
        read.append((query[..., None] * memory).sum(1).flatten() * shape.key_size**-0.5)
    return torch.stack(read).to(x.dtype), inputs[len(x) :], memory
