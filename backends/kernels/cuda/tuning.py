"""Chooses how each product is computed, by timing it at its real size on this GPU.

Timing decides no bit. Each candidate must first give exactly the result of one fixed tile on random inputs, and one
that does not is never used.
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

# So many of the tiles that `Product.ranked` puts first are timed.
_CANDIDATES = 3
# A smaller matrix takes no time in any tile, and is not worth compiling others for.
_MIN_WEIGHTS = 1 << 18
# Timed launches take turns with the layers' matrices, so that none is in the second cache, as in a real step.
_TIMED_BYTES, _MAX_LAUNCHES = 128 << 20, 16


class Tuner:
    def __init__(self, gpu: Gpu, tiles: Sequence[Tile]) -> None:
        self._gpu, self._tiles = gpu, tiles
        self._matrices: dict[Hashable, list[CudaMatrix]] = defaultdict(list)
        # By `_kind_of` a product, and by that without its rows: the chosen tile, and the one that decides the bits.
        self.choices: dict[Hashable, Tile] = {}
        self._standards: dict[Hashable, Tile] = {}

    def add(self, matrix: CudaMatrix) -> None:
        self._matrices[_layout_of(matrix)].append(matrix)

    def launch(self, product: Product) -> None:
        """The first product of a kind is tuned, which waits for the GPU and so must not be within a graph."""
        gpu, kind = self._gpu, _kind_of(product)
        if tile := self.choices.get(kind):
            return product.launch(gpu, tile)
        ranked = product.ranked(gpu, self._tiles)
        # An expert's rows follow the router, so timing would not tell.
        if len(ranked) == 1 or product.grouping or product.matrix.weight.numel() < _MIN_WEIGHTS or not gpu.is_real:
            return product.launch(gpu, self.choices.setdefault(kind, ranked[0]))
        standard = self._standards.setdefault(
            kind[1:], min(ranked, key=lambda tile: abs(tile.rows * tile.columns - 8192))
        )
        if gpu.only_compiles:
            for tile in [standard, *ranked[:_CANDIDATES]]:
                product.launch(gpu, tile)
            return None
        self.choices[kind] = if_it_fits(partial(self._fastest, product, standard, ranked[:_CANDIDATES])) or standard
        return product.launch(gpu, self.choices[kind])

    def _fastest(self, product: Product, standard: Tile, candidates: list[Tile]) -> Tile:
        gpu, x, matrix = self._gpu, product.x.values, product.matrix
        random = partial(torch.randn, device=gpu.place, generator=torch.Generator(gpu.place).manual_seed(0))
        rows = Rows(random(x.shape).to(x.dtype), gpu.upload(np.array([len(x)], np.int32)))
        before = random(product.out.shape, dtype=product.out.dtype)
        scales = None if product.row_scales is None else torch.ones_like(product.row_scales)
        trial, expected = replace(product, x=rows, out=before.clone(), row_scales=scales), before.clone()
        replace(trial, out=expected).launch(gpu, standard)
        launches = min(_MAX_LAUNCHES, -(-_TIMED_BYTES // (matrix.weight.nbytes + x.nbytes + before.nbytes)))
        turns = [replace(trial, matrix=each) for each in islice(cycle(self._matrices[_layout_of(matrix)]), launches)]
        seconds = {}
        for tile in candidates:
            trial.out.copy_(before)
            trial.launch(gpu, tile)
            if torch.equal(trial.out.view(torch.uint8), expected.view(torch.uint8)):
                seconds[tile] = gpu.seconds([partial(each.launch, gpu, tile) for each in turns])
            else:
                logger.debug("{} gives other bits than {} on this GPU, and is not used", tile, standard)
        return min(seconds, key=seconds.__getitem__, default=standard)


def _layout_of(matrix: CudaMatrix) -> Hashable:
    """Matrices that agree in this take the same compiled kernel."""
    scales = None if matrix.scales is None else matrix.scales.shape
    return matrix.weight.shape, matrix.weight.dtype, matrix.gated, matrix.bias is None, scales


def _kind_of(product: Product) -> tuple[Hashable, ...]:
    out = product.out
    return -(-len(out) // 64), out.shape[1], out.dtype, _layout_of(product.matrix), product.epilogue
