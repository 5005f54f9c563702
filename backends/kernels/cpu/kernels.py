"""The decoder's kernels for float32 on a CPU. These give level `row`."""

from functools import cache
from typing import Any

import numba
import numpy as np

from rowmill.backends.kernels.cpu import rowwise
from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.cache import carry, rotate_and_store
from rowmill.backends.kernels.cpu.linear import LOGIT_DEPTH, PackedMatrix, linear
from rowmill.backends.kernels.cpu.simd import LANES, aligned_zeros, round_up
from rowmill.backends.kernels.protocol import Attention, FlatBatch, Norm, Weights
from rowmill.backends.model.facts import Activation
from rowmill.backends.types.paging import BLOCK
from rowmill.backends.types.sequence import Step

_ACTIVATIONS = {"silu": rowwise.SILU, "gelu": rowwise.GELU, "gelu_tanh": rowwise.GELU_TANH, "relu": rowwise.RELU}
_NO_BIAS = np.zeros(0, np.float32)
_NO_HEAD_NORM = Norm(np.zeros((0, 0), np.float32), None, 0.0)


class CpuKernels:
    def __init__(self) -> None:
        # [blocks, layers, ...]; the rest of the shapes is in the cache module. With blocks outermost, the part
        # in use is contiguous, and the system commits no huge page for the rest.
        self._keys: np.ndarray = np.zeros(0, np.float32)
        self._values = self._keys

    def matrix(self, weight: Any, bias: Any = None, gated: bool = False) -> PackedMatrix:
        return PackedMatrix.pack(np.asarray(weight), None if bias is None else np.asarray(bias), gated)

    def vector(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor).copy()

    def lookup(self, matrix: PackedMatrix, indices: np.ndarray) -> np.ndarray:
        return matrix.rows(indices)

    def linear(self, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix)

    def norm(self, x: np.ndarray, norm: Norm) -> np.ndarray:
        return rowwise.normalize(x, norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon)

    def activated(self, x: np.ndarray, matrix: PackedMatrix, activation: Activation) -> np.ndarray:
        return linear(x, matrix, activation=_ACTIVATIONS[activation])

    def added(self, residual: np.ndarray, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix, residual=residual)

    def begin(self, weights: Weights, step: Step, batch: FlatBatch) -> None:
        if step.blocks > len(self._keys):
            self._grow(weights, step.blocks)
        for move in step.moves:
            turn = rowwise.rotary_table(np.array([-move.shift]), weights.frequencies, 1.0)[0]
            tables = np.array(move.sources), np.array(move.targets)
            carry(self._keys, self._values, *tables, move.sinks, move.shift, move.length, turn)
        for source, target in step.copies:
            self._keys[target], self._values[target] = self._keys[source], self._values[source]
        heads = weights.layers[0].qkv.outputs // weights.head_size - 2 * weights.kv_heads
        settled = batch.positions[batch.borders[:-1]] // BLOCK
        self._tiles = tiles = plan_tiles(batch.borders, batch.tables, settled, heads // weights.kv_heads)
        self._output_tiles = tiles[np.unique(np.searchsorted(tiles[:, 1], batch.outputs, side="right"))]
        self._spans, self._visible = batch.spans, cache(batch.visible)
        layers = len(weights.layers)
        self._tables, self._slots = batch.tables * layers, batch.slots // BLOCK * layers * BLOCK + batch.slots % BLOCK
        self._rotary = rowwise.rotary_table(batch.positions, weights.frequencies, weights.rotary_scale)

    def attend(self, qkv: np.ndarray, layer: int, attention: Attention) -> np.ndarray:
        # To the kernels, each layer's share of a block is a block of its own.
        keys, values = (array.reshape(-1, *array.shape[2:]) for array in (self._keys, self._values))
        tables, slots = self._tables + layer, self._slots + layer * BLOCK
        heads = qkv.reshape(len(qkv), -1, keys.shape[2])
        norm = attention.head_norm or _NO_HEAD_NORM
        rotate_and_store(heads, norm.weight, norm.epsilon, self._rotary, slots, keys, values)
        visible, threads = self._visible(attention.window), numba.get_num_threads()
        tiles = self._output_tiles if layer == self._keys.shape[1] - 1 else self._tiles
        attended = attend(heads, visible, self._spans, tiles, tables, attention.scale, keys, values, threads)
        return attended.reshape(len(qkv), -1)

    def like(self, values: np.ndarray, x: np.ndarray) -> np.ndarray:
        return values

    def logits(self, x: np.ndarray, head: PackedMatrix) -> np.ndarray:
        return linear(x, head, LOGIT_DEPTH)

    def _grow(self, weights: Weights, blocks: int) -> None:
        outer = (blocks, len(weights.layers), weights.kv_heads)
        keys = aligned_zeros(*outer, weights.head_size, BLOCK)
        values = aligned_zeros(*outer, BLOCK, round_up(weights.head_size, LANES))
        if used := len(self._keys):
            keys[:used], values[:used] = self._keys, self._values
        self._keys, self._values = keys, values
