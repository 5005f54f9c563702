"""The decoder's kernels for bfloat16 and float16 on CUDA. These give level `row`."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch

from rowmill.backends.kernels.cuda import rowwise
from rowmill.backends.kernels.cuda.attention import attend
from rowmill.backends.kernels.cuda.cache import copy_blocks, rotary_angles, rotate_and_store
from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.graphs import Graphs
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.linear import TILES, CudaMatrix, Tile, multiply
from rowmill.backends.kernels.cuda.outputs import CudaOutputs
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.protocol import Attention, Norm
from rowmill.backends.kernels.reference.cache import TorchCache
from rowmill.backends.model.architectures import Activation
from rowmill.backends.model.rotary import Rotary
from rowmill.backends.model.tensors import to_torch
from rowmill.backends.types.step import Step

# Logits are as wide as the vocabulary. With this many rows of them, their product no longer waits for the weights.
LOGIT_ROWS = 512


class CudaKernels:
    block_size = BLOCK

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        max_rows: int,
        max_tokens: int,
        graphs: bool = True,
        tiles: Sequence[Tile] = TILES,
    ) -> None:
        self._gpu, self._dtype, self._tiles = gpu, dtype, tiles
        self.graphs = Graphs(gpu, max_tokens, enabled=graphs)
        self._max_rows, self.logit_rows = max_rows, LOGIT_ROWS
        # Any count of rows, as a number on the device.
        self._numbers = gpu.upload(np.arange(LOGIT_ROWS + 1, dtype=np.int32))

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None = None, gated: bool = False) -> CudaMatrix:
        return CudaMatrix.pack(self.vector(weight), None if bias is None else self.vector(bias), gated)

    def vector(self, values: np.ndarray) -> torch.Tensor:
        return to_torch(values).to(self._gpu.place, self._dtype).contiguous()

    def open_cache(self, layers: Sequence[Attention], width: int) -> None:
        gpu, tokens = self._gpu, self.graphs.sizes[-1]
        self._layers = layers
        self._cache = TorchCache(layers, BLOCK, partial(gpu.empty, dtype=self._dtype), gpu.upload)
        self._frequencies = {each.rotary: gpu.upload(each.rotary.frequencies) for each in layers if each.shape.rotated}
        shapes = [layer.shape for layer in layers]
        self._inputs = StepInputs(gpu, shapes, width, self._dtype, tokens, min(tokens, self._max_rows))

    def reserve(self, blocks: int) -> None:
        if self._cache.grow(blocks):
            self.graphs.forget()  # They hold the old addresses.

    def reserve_tables(self, blocks_per_row: int) -> None:
        if self._inputs.make_room_for_tables(blocks_per_row):
            self.graphs.forget()

    def run(self, step: Step, layers: Callable[[], Rows]) -> torch.Tensor:
        self.reserve_tables(step.tables.shape[1])
        for move in step.moves:
            self._cache.carry(move)
        if len(step.copies):
            self._copy(step.copies)
        self._inputs.fill(step)
        return self.graphs.run(len(step.tokens), partial(self._in_room, layers)).values[: len(step.outputs)]

    def rehearse(self, tokens: int, layers: Callable[[], Rows]) -> torch.Tensor:
        """Compile and capture what a step of this size needs, and take its memory, but compute nothing."""
        self._copy(np.zeros((1, 2), np.int64))
        self._inputs.clear()
        return self.graphs.run(tokens, partial(self._in_room, layers)).values

    def embed(self, tokens: CudaMatrix, positions: CudaMatrix | None) -> Rows:
        return rowwise.embed(self._gpu, self._inputs, self._room, tokens, positions)

    def linear(self, x: Rows, matrix: CudaMatrix) -> Rows:
        return self.activated(x, matrix, None)

    def norm(self, x: Rows, norm: Norm) -> Rows:
        return rowwise.normalize(self._gpu, x, norm)

    def activated(self, x: Rows, matrix: CudaMatrix, activation: Activation | None) -> Rows:
        out = self._gpu.empty(len(x.values), matrix.outputs, dtype=self._dtype)
        return multiply(self._gpu, self._tiles, x, matrix, out, activation)

    def added(self, residual: Rows, x: Rows, matrix: CudaMatrix) -> Rows:
        return multiply(self._gpu, self._tiles, x, matrix, residual.values, add=True)

    def attend(self, qkv: Rows, layer: int) -> Rows:
        attention, own = self._layers[layer], self._cache.by_layer[layer]
        angles = self._angles(attention.rotary) if attention.shape.rotated else None
        queries = rotate_and_store(self._gpu, qkv, attention, angles, self._inputs["slots"], own)
        return Rows(attend(self._gpu, queries, own, attention.shape, self._inputs), qkv.used)

    def select_outputs(self, x: Rows) -> Rows:
        return rowwise.select(self._gpu, x, self._inputs["outputs"], self._inputs.count("outputs"))

    def outputs(self, states: torch.Tensor, head: CudaMatrix) -> CudaOutputs:
        logits, vocabulary = partial(self.logits, head=head), head.outputs if head else 0
        return CudaOutputs(self._gpu, states, logits, vocabulary, self.logit_rows, self._inputs.drawn)

    def logits(self, states: torch.Tensor, head: CudaMatrix) -> torch.Tensor:
        """In float32, and as wide as the head's padding."""
        x = Rows(states, self._numbers[len(states) :])
        out = self._gpu.empty(len(states), len(head.weight), dtype=torch.float32)
        return multiply(self._gpu, self._tiles, x, head, out).values

    def _in_room(self, layers: Callable[[], Rows], room: int) -> Rows:
        """Runs `layers` with arrays of so many rows."""
        self._room, self._angles = room, cache(self._rotary_angles)
        try:
            return layers()
        finally:
            self._angles.cache_clear()

    def _rotary_angles(self, rotary: Rotary) -> torch.Tensor:
        positions = Rows(self._inputs["positions"][: self._room], self._inputs.count("tokens"))
        return rotary_angles(self._gpu, positions, self._frequencies[rotary], rotary.scale)

    def _copy(self, copies: np.ndarray) -> None:
        on_device = self._gpu.upload(copies)
        for pool in self._cache.pools:
            copy_blocks(self._gpu, pool, on_device)
