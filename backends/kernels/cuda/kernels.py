"""The packed engine's kernels on CUDA, in bfloat16 or float16."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.cuda import experts as routing
from rowmill.backends.kernels.cuda import pooling, rowwise
from rowmill.backends.kernels.cuda.attention import attend
from rowmill.backends.kernels.cuda.cache import Angles, copy_pages, rotate_and_store
from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.graphs import Graphs
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.linear import TILES, CudaMatrix, Epilogue, Grouping, Product, Tile
from rowmill.backends.kernels.cuda.outputs import CudaOutputs
from rowmill.backends.kernels.cuda.recurrence import recur
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.cuda.tuning import Tuner
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Experts, Norm, Recurrence
from rowmill.backends.kernels.reference.cache import TorchCache
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import Activation
from rowmill.backends.model.tensors import to_torch
from rowmill.backends.types.batch import ForwardBatch

# Logits are as wide as the vocabulary, so they are computed in chunks. This many rows make the product compute-bound.
LOGIT_ROWS = 512


class CudaKernels:
    """`Kernels` in Triton. A row's result does not depend on its batch, which gives level `row`."""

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
        self._gpu, self._dtype, self.tuner = gpu, dtype, Tuner(gpu, tiles)
        self.graphs = Graphs(gpu, max_tokens, enabled=graphs)
        self._max_rows, self.logit_rows = max_rows, LOGIT_ROWS
        # The current step's RoPE tables, shared by layers with the same rotary settings.
        self._angles: dict[Rotary, torch.Tensor] = {}
        # 0, 1, 2... on the device, so that any row count can be passed by pointer.
        self._numbers = gpu.upload(np.arange(max(LOGIT_ROWS, max_tokens) + 1, dtype=np.int32))

    def matrix(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        gated: bool = False,
        scales: np.ndarray | None = None,
        wide: bool = False,
    ) -> CudaMatrix:
        device_weight = to_torch(weight).to(self._gpu.place, self._dtype if scales is None else None)
        device_scales = None if scales is None else to_torch(np.ascontiguousarray(scales)).to(self._gpu.place)
        self.tuner.add(
            matrix := CudaMatrix.pack(device_weight, None if bias is None else self.vector(bias), gated, device_scales)
        )
        return matrix

    def vector(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(values, np.float32, order="C")).to(self._gpu.place)

    def open_cache(self, layers: Sequence[Attention | Recurrence], layout: CacheLayout, virtual_width: int) -> None:
        gpu, tokens = self._gpu, self.graphs.sizes[-1]
        self._cache = TorchCache(layers, layout, BLOCK, self._dtype, gpu.empty, gpu.upload)
        attentions = self._cache.attentions.values()
        self._rotaries = {layer.rotary: Angles(gpu, layer.rotary) for layer in attentions if layer.shape.rotated}
        shapes, spans = [layer.shape for layer in attentions], min(tokens, self._max_rows)
        self._inputs = StepInputs(gpu, shapes, len(layout.groups), virtual_width, self._dtype, tokens, spans)

    def reserve(self, blocks: int, states: int = 0) -> None:
        if self._cache.grow(blocks, states):
            self.graphs.forget()  # The graphs hold the old addresses.

    def reserve_tables(self, blocks_per_row: int) -> None:
        if self._inputs.make_room_for_tables(blocks_per_row):
            self.graphs.forget()

    def run(self, step: ForwardBatch, layers: Callable[[], Rows]) -> torch.Tensor:
        self.reserve_tables(step.tables.shape[1])
        self._cache.carry(step.moves)
        if len(step.copies):
            self._copy(step.copies)
        self._inputs.fill(step)
        return self.graphs.run(len(step.tokens), partial(self._run_layers, layers)).values[: len(step.outputs)]

    def rehearse(self, tokens: int, layers: Callable[[], Rows]) -> torch.Tensor:
        """Compile and capture what a step of this size needs, and take its memory, but compute nothing."""
        self._copy(np.zeros((1, 2), np.int64))
        self._inputs.clear()
        return self.graphs.run(tokens, partial(self._run_layers, layers)).values

    def launch_every_size(self, layers: Callable[[], Rows]) -> torch.Tensor:
        """Launch an empty step of each size, for `Gpu.compile`. Returns the hidden states of the smallest."""
        self._copy(np.zeros((1, 2), np.int64))
        for size in reversed(self.graphs.sizes):
            states = self._run_layers(layers, size).values
        return states

    def embed(self, tokens: CudaMatrix, positions: CudaMatrix | None, use_virtual: bool = True) -> Rows:
        return rowwise.embed(self._gpu, self._inputs, self._size, tokens, positions, use_virtual)

    def add_virtual_embeddings(self, x: Rows, part: int) -> None:
        rowwise.add_virtual_embeddings(self._gpu, x, self._inputs, part)

    def linear(self, x: Rows, matrix: CudaMatrix) -> Rows:
        return self._multiply(x, matrix, Epilogue())

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        return rowwise.normalize(self._gpu, x, norm, residual)

    def norm_runs(self, x: Rows, norm: Norm, start: int, runs: int) -> None:
        rowwise.normalize_runs(self._gpu, x, norm, start, runs)

    def linear_activation(self, x: Rows, matrix: CudaMatrix, activation: Activation) -> Rows:
        return self._multiply(x, matrix, Epilogue(activation))

    def linear_add(self, residual: Rows, x: Rows, matrix: CudaMatrix) -> Rows:
        return self._multiply(x, matrix, Epilogue(combine="add"), residual.values)

    def linear_multiply(self, factors: Rows, x: Rows, matrix: CudaMatrix, activation: Activation) -> Rows:
        return self._multiply(x, matrix, Epilogue(activation, "multiply"), factors.values)

    def attend(self, qkv: Rows, layer: int, only_outputs: bool = False) -> Rows:
        attention, cache, group = (
            self._cache.attentions[layer],
            self._cache.by_layer[layer],
            self._cache.group_of(layer),
        )
        rotary, page = attention.rotary, self._cache.pool.shape[1]
        if attention.shape.rotated and rotary not in self._angles:
            self._angles[rotary] = self._rotaries[rotary].of(self._inputs, self._size)
        queries = rotate_and_store(
            self._gpu, qkv, attention, self._angles.get(rotary), self._inputs, group, cache, page
        )
        return Rows(attend(self._gpu, queries, cache, page, attention, self._inputs, group), qkv.used)

    def recur(self, x: Rows, rates: Rows, layer: int) -> Rows:
        return recur(self._gpu, x, rates, self._cache.recurrences[layer], self._cache.states[layer], self._inputs)

    def mix_experts(self, x: Rows, router_input: Rows, experts: Experts, residual: Rows | None) -> Rows:
        gpu, shape = self._gpu, experts.shape
        scores = gpu.empty(len(x.values), shape.count, dtype=torch.float32)
        grouping, weights = routing.route(
            gpu, self._multiply(router_input, experts.router, Epilogue(), scores), experts
        )
        epilogue = Epilogue("clamped_silu", "", *shape.clamp) if shape.clamp else Epilogue(experts.activation)
        # The last of the starts is the number of choices.
        inner = Rows(self._multiply(x, experts.up, epilogue, grouping=grouping).values, grouping.starts[-1:])
        results = self._multiply(inner, experts.down, Epilogue(), grouping=grouping._replace(choices_per_row=1))
        return routing.add_weighted(gpu, results.values, weights, x.used, residual)

    def in_place(self, x: Rows, change: Callable[[Any], None]) -> None:
        self._gpu.call(partial(change, x.values))

    def select_outputs(self, x: Rows) -> Rows:
        return rowwise.select(self._gpu, x, self._inputs["outputs"], self._inputs.count("outputs"))

    def pool(self, x: Rows, modes: tuple[str, ...], wide: bool, skipped: int = 0) -> Rows:
        """One row for each span, as `Pooler.pool` makes it. If `wide`, it is in float32."""
        spans, dtype = min(self._size, self._max_rows), torch.float32 if wide else self._dtype
        return pooling.pool(self._gpu, x, self._inputs, spans, modes, dtype, skipped)

    def outputs(self, states: torch.Tensor, lm_head: Any) -> CudaOutputs:
        logits, vocabulary = partial(self.logits, lm_head=lm_head), lm_head.outputs if lm_head else 0
        return CudaOutputs(self._gpu, states, logits, vocabulary, self.logit_rows, self._inputs.drawn)

    def logits(self, states: torch.Tensor, lm_head: CudaMatrix) -> torch.Tensor:
        """Float32 logits, including the LM head's padding columns."""
        x = Rows(states, self._numbers[len(states) :])
        out = self._gpu.empty(len(states), len(lm_head.weight), dtype=torch.float32)
        return self._multiply(
            x, lm_head, Epilogue("soft_cap", limit=lm_head.cap) if lm_head.cap else Epilogue(), out
        ).values

    def _multiply(
        self, x: Rows, matrix: CudaMatrix, epilogue: Epilogue, out: torch.Tensor | None = None,
        grouping: Grouping | None = None,
    ) -> Rows:  # fmt: skip
        if out is None:
            out = self._gpu.empty(len(grouping.order if grouping else x.values), matrix.outputs, dtype=self._dtype)
        x, row_scales = rowwise.quantize(self._gpu, x) if matrix.format == "fp8" else (x, None)
        self.tuner.launch(Product(x, matrix, out, epilogue, row_scales, grouping))
        return Rows(out, x.used)

    def _run_layers(self, layers: Callable[[], Rows], size: int) -> Rows:
        """Run `layers` with arrays of `size` rows."""
        self._size = size
        try:
            return layers()
        finally:
            self._angles.clear()

    def _copy(self, copies: np.ndarray) -> None:
        copy_pages(self._gpu, self._cache.pool, self._gpu.upload(copies))
