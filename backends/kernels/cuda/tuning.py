"""Chooses each product's tile, by timing it at its real size on this GPU.

Timing affects no result. A candidate must first match one fixed tile exactly on random inputs, or it is never used.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from loguru import logger

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.linear import CudaMatrix, Product, Tile
from rowmill.backends.memory import if_it_fits

# How many of the best tiles from `Product.ranked` are timed.
_CANDIDATES = 3
# A smaller matrix takes no time in any tile, and is not worth compiling others for.
_MIN_WEIGHTS = 1 << 18
# Timed launches cycle through the layers' matrices, so that none is in L2, as in a real step.
_TIMED_BYTES, _MAX_LAUNCHES = 128 << 20, 16


class Tuner:
    """Launches products, and tunes each kind on first use."""

    def __init__(self, gpu: Gpu, tiles: Sequence[Tile]) -> None:
        self._gpu, self._tiles = gpu, tiles
        self._matrices: dict[Hashable, list[CudaMatrix]] = defaultdict(list)
        # The chosen tile by `_kind_of`, and the reference tile by that kind without its row count.
        self.choices: dict[Hashable, Tile] = {}
        self._references: dict[Hashable, Tile] = {}

    def add(self, matrix: CudaMatrix) -> None:
        self._matrices[_layout_of(matrix)].append(matrix)

    def launch(self, product: Product) -> None:
        """Launch a product. Tuning the first of a kind waits for the GPU, so that must not happen within a graph."""
        gpu, kind = self._gpu, _kind_of(product)
        if tile := self.choices.get(kind):
            return product.launch(gpu, tile)
        ranked = product.ranked(gpu, self._tiles)
        # An expert's row count depends on the router, so timing it would say nothing.
        if len(ranked) == 1 or product.grouping or product.matrix.weight.numel() < _MIN_WEIGHTS or not gpu.is_real:
            return product.launch(gpu, self.choices.setdefault(kind, ranked[0]))
        reference = self._references.setdefault(
            kind[1:], min(ranked, key=lambda tile: abs(tile.rows * tile.columns - 8192))
        )
        if gpu.only_compiles:
            for tile in [reference, *ranked[:_CANDIDATES]]:
                product.launch(gpu, tile)
            return None
        self.choices[kind] = if_it_fits(partial(self._fastest, product, reference, ranked[:_CANDIDATES])) or reference
        return product.launch(gpu, self.choices[kind])

    def _fastest(self, product: Product, reference: Tile, candidates: list[Tile]) -> Tile:
        gpu, x, matrix = self._gpu, product.x.values, product.matrix
        random = partial(torch.randn, device=gpu.place, generator=torch.Generator(gpu.place).manual_seed(0))
        rows = Rows(random(x.shape).to(x.dtype), gpu.upload(np.array([len(x)], np.int32)))
        before = random(product.out.shape, dtype=product.out.dtype)
        scales = None if product.row_scales is None else torch.ones_like(product.row_scales)
        trial, expected = replace(product, x=rows, out=before.clone(), row_scales=scales), before.clone()
        replace(trial, out=expected).launch(gpu, reference)
        launches = min(_MAX_LAUNCHES, -(-_TIMED_BYTES // (matrix.weight.nbytes + x.nbytes + before.nbytes)))
        turns = [replace(trial, matrix=turn) for turn in islice(cycle(self._matrices[_layout_of(matrix)]), launches)]
        seconds = {}
        for tile in candidates:
            trial.out.copy_(before)
            trial.launch(gpu, tile)
            if torch.equal(trial.out.view(torch.uint8), expected.view(torch.uint8)):
                seconds[tile] = gpu.seconds([partial(turn.launch, gpu, tile) for turn in turns])
            else:
                logger.debug("{} gives other bits than {} on this GPU, and is not used", tile, reference)
        return min(seconds, key=seconds.__getitem__, default=reference)


def _layout_of(matrix: CudaMatrix) -> Hashable:
    """Matrices that agree in this take the same compiled kernel."""
    scales = None if matrix.scales is None else matrix.scales.shape
    return matrix.weight.shape, matrix.weight.dtype, matrix.gated, matrix.bias is None, scales


def _kind_of(product: Product) -> tuple[Hashable, ...]:
    out = product.out
    return -(-len(out) // 64), out.shape[1], out.dtype, _layout_of(product.matrix), product.epilogue
