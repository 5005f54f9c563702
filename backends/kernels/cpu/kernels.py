"""The decoder's kernels for float32 on a CPU. These give level `row`."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numba
import numpy as np

from rowmill.backends.kernels.cpu import rowwise
from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.cache import BLOCK, Pool, carry, rotate_and_store
from rowmill.backends.kernels.cpu.linear import LOGIT_DEPTH, PackedMatrix, linear
from rowmill.backends.kernels.cpu.outputs import HostOutputs
from rowmill.backends.kernels.protocol import Attention, Norm, cache_pools
from rowmill.backends.model.architectures import Activation
from rowmill.backends.types.step import Step

_ACTIVATIONS = {"silu": rowwise.SILU, "gelu": rowwise.GELU, "gelu_tanh": rowwise.GELU_TANH, "relu": rowwise.RELU}
_NO_BIAS = np.zeros(0, np.float32)
_NO_HEAD_NORM = Norm(np.zeros((0, 0), np.float32), None, 0.0)


class CpuKernels:
    block_size = BLOCK

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None = None, gated: bool = False) -> PackedMatrix:
        return PackedMatrix.pack(weight, bias, gated)

    def vector(self, values: np.ndarray) -> np.ndarray:
        return values.copy()

    def open_cache(self, layers: Sequence[Attention], width: int) -> None:
        self._layers = layers
        pools = {Pool(len(members), *shape): members for shape, members in cache_pools(layers).items()}
        # Each layer's pool, and its place among that pool's layers.
        self._places = {layer: (pool, at) for pool, members in pools.items() for at, layer in enumerate(members)}
        self._pools = list(pools)

    def reserve(self, blocks: int) -> None:
        for pool in self._pools:
            pool.grow(blocks)

    def run(self, step: Step, layers: Callable[[], np.ndarray]) -> np.ndarray:
        for move in step.moves:
            for layer, (pool, at) in self._places.items():
                rotation = rowwise.rotary_table(np.array([-move.shift]), self._layers[layer].rotary.frequencies, 1.0)[0]
                tables = (pool.slabs(np.array(blocks), at) for blocks in (move.sources, move.targets))
                carry(*pool.flat, *tables, move.sinks, move.shift, move.length, rotation)
        for pool in self._pools:
            for source, target in step.copies:
                pool.copy(source, target)
        self._step, self._tables, self._visible = step, step.tables.astype(np.int64), cache(step.visible)
        # Layers of one kind share these.
        self._angles = cache(lambda rotary: rowwise.rotary_table(step.positions, rotary.frequencies, rotary.scale))
        self._tiles = cache(partial(plan_tiles, step.offsets, self._tables, step.starts // BLOCK))
        return layers()

    def embed(self, tokens: PackedMatrix, positions: PackedMatrix | None) -> np.ndarray:
        step = self._step
        x = tokens.rows(step.tokens)
        if len(step.virtual):
            x[step.virtual] = step.embeddings
        if positions is not None:
            x += positions.rows(step.positions)
        return x

    def linear(self, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix)

    def norm(self, x: np.ndarray, norm: Norm) -> np.ndarray:
        return rowwise.normalize(x, norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon)

    def activated(self, x: np.ndarray, matrix: PackedMatrix, activation: Activation) -> np.ndarray:
        return linear(x, matrix, activation=_ACTIVATIONS[activation])

    def added(self, residual: np.ndarray, x: np.ndarray, matrix: PackedMatrix) -> np.ndarray:
        return linear(x, matrix, residual=residual)

    def attend(self, qkv: np.ndarray, layer: int) -> np.ndarray:
        step, attention, (pool, at) = self._step, self._layers[layer], self._places[layer]
        shape, norm, (keys, values) = attention.shape, attention.head_norm or _NO_HEAD_NORM, pool.flat
        heads = qkv.reshape(len(qkv), -1, shape.head_size)
        slots = pool.slabs(step.slots // BLOCK, at) * BLOCK + step.slots % BLOCK
        rotate_and_store(heads, norm.weight, norm.epsilon, self._angles(attention.rotary), slots, keys, values)
        tiles = self._tiles(shape.group)
        if layer == len(self._layers) - 1:
            tiles = tiles[np.unique(np.searchsorted(tiles[:, 1], step.outputs, side="right"))]
        visible, tables, threads = self._visible(shape.window), pool.slabs(self._tables, at), numba.get_num_threads()
        return attend(heads, visible, step.spans, tiles, tables, shape.scale, keys, values, threads).reshape(
            len(qkv), -1
        )

    def select_outputs(self, x: np.ndarray) -> np.ndarray:
        return x[self._step.outputs]

    def outputs(self, states: np.ndarray, head: PackedMatrix) -> HostOutputs:
        return HostOutputs(states, lambda some: self.logits(some, head))

    def logits(self, x: np.ndarray, head: PackedMatrix) -> np.ndarray:
        return linear(x, head, LOGIT_DEPTH)
