"""The packed engine's kernels on a CPU, in float32 or with integer products and cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from rowmill.backends.kernels.cpu import experts as routing
from rowmill.backends.kernels.cpu import rowwise
from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.cache import PagePool, carry
from rowmill.backends.kernels.cpu.linear import ADD, LOGIT_DEPTH, MULTIPLY, linear
from rowmill.backends.kernels.cpu.matrices import PackedMatrix
from rowmill.backends.kernels.cpu.outputs import HostOutputs
from rowmill.backends.kernels.cpu.page_tiles import BLOCK
from rowmill.backends.kernels.cpu.recurrence import STRIP, convolve, recur
from rowmill.backends.kernels.cpu.simd import aligned_empty, aligned_zeros
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Experts, Norm, Recurrence, by_kind
from rowmill.backends.model.decoders.shapes import Activation
from rowmill.backends.model.tensors import to_torch
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.weight_format import WeightFormat

_ACTIVATIONS = {
    "silu": rowwise.SILU, "gelu": rowwise.GELU, "gelu_tanh": rowwise.GELU_TANH, "relu": rowwise.RELU,
    "sigmoid": rowwise.SIGMOID,
}  # fmt: skip
_WEIGHTINGS = {"chosen": routing.OVER_CHOSEN, "all": routing.OVER_ALL, "sigmoid": routing.SIGMOID}
_NO_VALUES, _NO_ROWS = np.zeros(0, np.float32), np.zeros((0, 0), np.float32)
_NO_HEAD_NORM = Norm(_NO_ROWS, None, 0.0)


@cache
def _no_sinks(heads: int) -> np.ndarray:
    return np.full(heads, -np.inf, np.float32)


class CpuKernels:
    """`Kernels` compiled by Numba. A row's result does not depend on its batch, which gives level `row`."""

    block_size = BLOCK

    def __init__(self, weights: WeightFormat = WeightFormat.FLOAT) -> None:
        # Read once per step, since `get_num_threads` takes as long as a small product.
        self._weights, self._threads = weights, numba.get_num_threads()

    def matrix(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        gated: bool = False,
        scales: np.ndarray | None = None,
        wide: bool = False,
    ) -> PackedMatrix:
        assert scales is None, "a CPU gets FP8 weights widened"
        weights = WeightFormat.INT16 if wide and self._weights.is_integer else self._weights
        return PackedMatrix.pack(weight, bias, gated, weights)

    def compile_products(self) -> None:
        """Compile the product and norm kernels, ahead of their first use."""
        x = np.zeros((1, 1), np.float32)
        self.linear(self.norm(x, Norm(x[0], None, 1.0)), self.matrix(x))

    def vector(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, np.float32, order="C")

    def open_cache(self, layers: Sequence[Attention | Recurrence], layout: CacheLayout, virtual_width: int) -> None:
        (self._attentions, self._recurrences), self._locations = by_kind(layers), layout.locations
        shapes = {index: layer.shape for index, layer in self._attentions.items()}
        self._pool = PagePool(shapes, layout, in_int16=self._weights.is_integer)
        # By recurrent layer: its convolution histories and its memories.
        self._states: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._state_slots = 0

    @property
    def token_bytes(self) -> int:
        """A token's size in the open cache, including its scales."""
        return self._pool.block_bytes // BLOCK

    def reserve(self, blocks: int, states: int = 0) -> None:
        self._pool.grow(blocks)
        if states > self._state_slots:
            for index, shape in ((index, layer.shape) for index, layer in self._recurrences.items()):
                memories = aligned_zeros(
                    states, shape.value_heads, -(-shape.value_size // STRIP), shape.key_size, STRIP
                )
                self._states[index] = aligned_zeros(states, shape.taps - 1, shape.channels), memories
            self._state_slots = states

    def run(self, step: ForwardBatch, layers: Callable[[], np.ndarray]) -> np.ndarray:
        pool, self._threads = self._pool, numba.get_num_threads()
        for index, layer in self._attentions.items() if any(step.moves) else ():
            for move in step.moves[self._locations[index][0]] if layer.shape.source is None else ():
                rotation = rowwise.rotary_table(layer.rotary.angles_back(np.array([move.shift])), 1.0)[0]
                geometry, tables = (
                    (pool.page_slices[index], layer.shape.head_size),
                    map(np.array, (move.sources, move.targets)),
                )
                carry(pool.pages, *geometry, *tables, move.sinks, move.shift, move.length, rotation)
        for source, target in step.copies:
            pool.pages[target] = pool.pages[source]
        self._step, self._pages, self._visible = step, step.pages.astype(np.int64), cache(step.visible)
        # Layers of one kind share these.
        self._angles = cache(lambda rotary: rowwise.rotary_table(rotary.angles(step.coordinates), rotary.scale))
        self._tiles = cache(partial(plan_tiles, step.offsets, step.tables.astype(np.int64), step.starts // BLOCK))
        self._slots = np.ascontiguousarray(step.slots)
        return layers()

    def embed(self, tokens: PackedMatrix, positions: PackedMatrix | None, use_virtual: bool = True) -> np.ndarray:
        step = self._step
        all_virtual = use_virtual and len(step.virtual) == len(step.tokens)
        x = aligned_empty(len(step.tokens), tokens.inputs) if all_virtual else tokens.rows(step.tokens)
        if use_virtual and len(step.virtual):
            x[step.virtual] = step.embeddings[:, : x.shape[1]]
        if positions is not None:
            x += positions.rows(step.positions)
        return x

    def add_virtual_embeddings(self, x: np.ndarray, part: int) -> None:
        if len(virtual := self._step.virtual):
            x[virtual] += self._step.embeddings[:, part * x.shape[1] : (part + 1) * x.shape[1]]

    def linear(self, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix, self._threads)

    def norm(self, x: np.ndarray, norm: Norm, residual: np.ndarray | None = None) -> np.ndarray:
        bias, residual = _NO_VALUES if norm.bias is None else norm.bias, _NO_ROWS if residual is None else residual
        return rowwise.normalize(x, norm.weight, bias, norm.epsilon, residual, norm.scale)

    def norm_runs(self, x: np.ndarray, norm: Norm, start: int, runs: int) -> None:
        rowwise.normalize_runs(x, norm.weight, norm.epsilon, start, runs)

    def linear_activation(self, x: np.ndarray, matrix: PackedMatrix, activation: Activation) -> np.ndarray:
        return linear(x, matrix, self._threads, _ACTIVATIONS[activation])

    def linear_add(self, residual: np.ndarray, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix, self._threads, onto=residual, combine=ADD)

    def linear_multiply(
        self, factors: np.ndarray, x: np.ndarray, matrix: PackedMatrix, activation: Activation
    ) -> np.ndarray:
        return linear(x, matrix, self._threads, _ACTIVATIONS[activation], factors, MULTIPLY)

    def attend(self, qkv: np.ndarray, layer: int, only_outputs: bool = False) -> np.ndarray:
        step, attention, pool, group = self._step, self._attentions[layer], self._pool, self._locations[layer][0]
        shape, norm, tiles = attention.shape, attention.head_norm or _NO_HEAD_NORM, self._tiles(attention.shape.group)
        if only_outputs:
            tiles = tiles[np.unique(np.searchsorted(tiles[:, 1], step.outputs, side="right"))]
        growth = step.query_scales(*shape.growth) if shape.growth else _NO_VALUES
        sinks = _no_sinks(shape.heads) if attention.sinks is None else attention.sinks
        return attend(
            qkv, shape.head_size, norm.weight, norm.epsilon, self._angles(attention.rotary), growth, self._slots[group],
            self._visible(*shape.reach), step.spans, tiles, self._pages[group], float(shape.scale),
            float(shape.cap or 0), sinks, pool.pages, pool.page_slices[layer], self._threads,
        )  # fmt: skip

    def recur(self, x: np.ndarray, rates: np.ndarray, layer: int) -> np.ndarray:
        step, recurrence, (histories, memories) = self._step, self._recurrences[layer], self._states[layer]
        shape, spans = recurrence.shape, (step.offsets, step.states)
        mixed = convolve(x, recurrence.convolution, step.spans, *spans, histories, shape.key_heads, shape.key_size)
        out = np.empty((len(x), shape.value_heads, shape.value_size), np.float32)
        recur(
            mixed,
            rates,
            recurrence.decay_scale,
            recurrence.decay_bias,
            *spans,
            memories,
            shape.key_heads,
            out,
            self._threads,
        )
        return out.reshape(len(x), -1)

    def mix_experts(
        self, x: np.ndarray, router_input: np.ndarray, experts: Experts, residual: np.ndarray | None
    ) -> np.ndarray:
        shape, scores = experts.shape, self.linear(router_input, experts.router)
        chosen, weights = routing.route(scores, shape.chosen, _WEIGHTINGS[shape.weighting], experts.scales)
        starts, tokens, rows = routing.group_by_expert(chosen, shape.count)
        activation = rowwise.CLAMPED_SILU if shape.clamp else _ACTIVATIONS[experts.activation]
        slope, limit = map(float, shape.clamp or (0, 0))
        inner = linear(x[tokens], experts.up, self._threads, activation, shape=(slope, limit), starts=starts)
        out = np.zeros_like(x) if residual is None else residual
        routing.add_weighted(linear(inner, experts.down, self._threads, starts=starts), rows, weights, out)
        return out

    def in_place(self, x: np.ndarray, change: Callable[[Any], None]) -> None:
        change(to_torch(x))

    def select_outputs(self, x: np.ndarray) -> np.ndarray:
        return x[self._step.outputs]

    def outputs(self, states: np.ndarray, lm_head: PackedMatrix) -> HostOutputs:
        return HostOutputs(states, lambda rows: self.logits(rows, lm_head))

    def logits(self, x: np.ndarray, lm_head: PackedMatrix) -> np.ndarray:
        activation = rowwise.SOFT_CAP if lm_head.cap else rowwise.NO_ACTIVATION
        return linear(x, lm_head, self._threads, activation, shape=(0.0, float(lm_head.cap or 0)), chain=LOGIT_DEPTH)
