"""A paged KV cache and recurrent states, in torch tensors."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Recurrence, by_kind
from rowmill.backends.types.batch import CacheMove
from rowmill.backends.types.sequence import slots_of


class TorchCache:
    """The cache of the reference and CUDA kernels."""

    def __init__(
        self,
        layers: Sequence[Attention | Recurrence],
        layout: CacheLayout,
        block_size: int,
        dtype: torch.dtype,
        empty: Callable[..., torch.Tensor],
        upload: Callable[[np.ndarray], torch.Tensor],
    ) -> None:
        """`empty(*sizes, dtype=...)` allocates a tensor, and `upload` copies an array to the device."""
        self.attentions, self.recurrences = by_kind(layers)
        self._layout, self._size, self._empty, self._upload = layout, block_size, empty, upload
        # [pages, values]
        self.pool = empty(0, layout.token_values // len(layout.groups) * block_size, dtype=dtype)
        # Each layer's view of the pool: [pages, keys and values, kv_heads, block size, head_size].
        self.by_layer: dict[int, torch.Tensor] = {}
        # By layer: [slots, taps - 1, channels] and [slots, value_heads, key_size, value_size], in float32.
        self.states: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._slots = 0

    def group_of(self, layer: int) -> int:
        return self._layout.locations[layer][0]

    def grow(self, blocks: int, states: int) -> bool:
        """Grow the cache if needed, and return whether it grew. If memory runs out, nothing changes."""
        pages, pool = blocks * len(self._layout.groups), self.pool
        has_room = pages <= len(pool) and states <= self._slots
        if pages > len(pool):
            pool = self._empty(pages, pool.shape[1], dtype=pool.dtype)
            pool[: len(self.pool)] = self.pool
        if states > self._slots:
            self.states = {index: self._new_states(states, layer) for index, layer in self.recurrences.items()}
            self._slots = states
        self.pool = pool
        for index, layer in self.attentions.items():
            shape = 2, layer.shape.kv_heads, self._size, layer.shape.head_size
            start = self._layout.locations[index][1] * math.prod(shape)
            self.by_layer[index] = pool[:, start : start + math.prod(shape)].unflatten(1, shape)
        return not has_room

    def carry(self, moves: list[list[CacheMove]]) -> None:
        for members, group_moves in zip(self._layout.groups, moves, strict=True):
            for move in group_moves:
                self._carry(members, move)

    def _carry(self, members: tuple[int, ...], move: CacheMove) -> None:
        positions = np.arange(move.length)
        sources = slots_of(move.sources, positions + move.shift * (positions >= move.sinks), self._size)
        targets = slots_of(move.targets, positions, self._size)
        read, write = (self._upload(np.stack(np.divmod(slots, self._size))) for slots in (sources, targets))
        shape = self.by_layer[members[0]].shape[1:]
        pool = self.pool[:, : len(members) * math.prod(shape)].unflatten(1, (len(members), *shape))
        entries = pool[read[0], :, :, :, read[1]]  # [positions, layers, keys and values, kv_heads, head_size]
        for rotary in {self.attentions[layer].rotary for layer in members}:
            layers = [at for at, layer in enumerate(members) if self.attentions[layer].rotary is rotary]
            angles = rotary.angles_back(np.array([move.shift]))[0].astype(np.float64)
            cos, sin = self._upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32))
            entries[move.sinks :, layers, 0] = rotate(entries[move.sinks :, layers, 0].float(), cos, sin).to(
                entries.dtype
            )
        pool[write[0], :, :, :, write[1]] = entries

    def _new_states(self, slots: int, layer: Recurrence) -> tuple[torch.Tensor, torch.Tensor]:
        shape = layer.shape
        histories = self._empty(slots, shape.taps - 1, shape.channels, dtype=torch.float32)
        return histories, self._empty(slots, shape.value_heads, shape.key_size, shape.value_size, dtype=torch.float32)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
