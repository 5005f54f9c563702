"""A paged KV cache in torch tensors."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rowmill.backends.kernels.protocol import Attention, cache_pools
from rowmill.backends.types.paging import slots_of
from rowmill.backends.types.sequence import Move


class TorchCache:
    def __init__(
        self,
        layers: Sequence[Attention],
        block_size: int,
        empty: Callable[..., torch.Tensor],
        upload: Callable[[np.ndarray], torch.Tensor],
    ) -> None:
        """`empty` makes a tensor of the sizes that it is given, in the cache's type."""
        self._layers, self._size, self._empty, self._upload = layers, block_size, empty, upload
        self._members = cache_pools(layers)
        self.blocks = 0
        # Each is [its layers, blocks, keys and values, kv_heads, block size, head_size].
        self.pools: list[torch.Tensor] = []
        self.by_layer: dict[int, torch.Tensor] = {}

    def grow(self, blocks: int) -> bool:
        """Whether it had to. If memory runs out, it stays as it was."""
        if blocks <= self.blocks:
            return False
        shapes = self._members.items()
        pools = [self._empty(len(members), blocks, 2, heads, self._size, size) for (heads, size), members in shapes]
        for larger, smaller in zip(pools, self.pools, strict=False):
            larger[:, : self.blocks] = smaller
        self.pools, self.blocks = pools, blocks
        self.by_layer = {
            layer: pool[at]
            for pool, members in zip(pools, self._members.values(), strict=True)
            for at, layer in enumerate(members)
        }
        return True

    def carry(self, move: Move) -> None:
        positions = np.arange(move.length)
        sources = slots_of(move.sources, positions + move.shift * (positions >= move.sinks), self._size)
        targets = slots_of(move.targets, positions, self._size)
        read, write = (self._upload(np.stack(np.divmod(slots, self._size))) for slots in (sources, targets))
        for pool, members in zip(self.pools, self._members.values(), strict=True):
            frequencies = np.stack([self._layers[layer].rotary.frequencies for layer in members])
            angles = (np.float32(-move.shift) * frequencies).astype(np.float64)[:, None]  # [layers, 1, half]
            cos, sin = self._upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32))
            held = pool[:, read[0], :, :, read[1]]  # [positions, layers, keys and values, kv_heads, head_size]
            held[move.sinks :, :, 0] = rotate(held[move.sinks :, :, 0].float(), cos, sin)
            pool[:, write[0], :, :, write[1]] = held


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
