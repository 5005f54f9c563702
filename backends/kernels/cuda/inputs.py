"""A step's inputs on the device: one integer buffer with fixed offsets, filled by one copy and read by any graph."""

from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np
import torch

from rowmill.backends.kernels.cuda.device import Gpu
from rowmill.backends.kernels.cuda.tiling import TILE_FIELDS, Tiling, plan_tiles, shared_keys
from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.types.batch import ForwardBatch

# Triton compiles another variant for unaligned pointers.
_ALIGNMENT = 16


class StepInputs:
    """The arrays of a step, by name. Each has a count, of tokens or tiles, that kernels read on the device."""

    def __init__(
        self, gpu: Gpu, layers: Sequence[AttentionShape], groups: int, width: int, dtype: torch.dtype, tokens: int,
        spans: int,
    ) -> None:  # fmt: skip
        self._gpu, self.groups, self._spans = gpu, groups, spans
        self.tiling_of = cache(lambda shape: Tiling.of(shape, gpu.capability, gpu.multiprocessors))
        self._tilings = list(dict.fromkeys(map(self.tiling_of, layers)))
        sizes: dict[Hashable, int] = dict.fromkeys(["tokens", "virtual", "positions", "spans", "outputs"], tokens)
        sizes |= {(end, tiling.reach): tokens for end in ("first", "last") for tiling in self._tilings}
        sizes |= {("slots", group): tokens for group in range(groups)}
        sizes |= {"coordinates": 4 * tokens, "offsets": spans + 1, "states": 2 * spans}
        for tiling in self._tilings:
            tall, short = tiling.max_tiles(tokens, spans)
            sizes |= {("tall", tiling): TILE_FIELDS * tall, ("short", tiling): TILE_FIELDS * short}
        # The counts come first and the block tables last, so that only the used part of the tables is copied.
        self._numbers = {name: number for number, name in enumerate([*sizes, "tables"])}
        starts = np.cumsum([-(-size // _ALIGNMENT) * _ALIGNMENT for size in (len(self._numbers), *sizes.values())])
        self._starts: dict[Hashable, int] = dict(zip(self._numbers, starts.tolist(), strict=True))
        self._host = np.zeros(0, np.int32)
        self.make_room_for_tables(1)
        # The embeddings of the step's virtual tokens.
        self.embeddings = gpu.empty(tokens, width, dtype=dtype)
        # By output, the token that was last drawn from it.
        self.drawn = gpu.upload(np.zeros(tokens, np.int32))

    def __getitem__(self, name: Hashable) -> torch.Tensor:
        """The buffer from the start of that array on."""
        return self._buffer[self._starts[name] :]

    def count(self, name: Hashable) -> torch.Tensor:
        return self._buffer[self._numbers[name] :]

    def make_room_for_tables(self, blocks: int) -> bool:
        """Make room for block tables of `blocks` entries. True if the buffer moved, which invalidates all graphs."""
        capacity = (len(self._host) - self._starts["tables"]) // (self._spans * self.groups)
        if blocks <= capacity:
            return False
        size = self._starts["tables"] + self._spans * self.groups * max(blocks, 2 * capacity)
        self._buffer, self._host = self._gpu.empty(size, dtype=torch.int32), np.zeros(size, np.int32)
        return True

    def clear(self) -> None:
        """Make the step empty, so that running it compiles every kernel and computes nothing."""
        self._buffer[: len(self._numbers)] = 0

    def fill(self, step: ForwardBatch) -> None:
        virtual = np.full(len(step.tokens), -1)
        virtual[step.virtual] = np.arange(len(step.virtual))
        arrays: dict[Hashable, np.ndarray] = {
            "tokens": step.tokens, "virtual": virtual, "positions": step.positions, "spans": step.spans,
            "outputs": step.outputs, "coordinates": step.coordinates, "offsets": step.offsets, "states": step.states,
            "tables": step.pages.transpose(1, 2, 0),
            **{("slots", group): slots for group, slots in enumerate(step.slots)},
        }  # fmt: skip
        shared = shared_keys(step)
        for tiling in self._tilings:
            first, stop = step.visible(*tiling.reach).T
            arrays["first", tiling.reach], arrays["last", tiling.reach] = first, (last := stop - 1)
            arrays["tall", tiling], arrays["short", tiling] = plan_tiles(step, shared, first, last, tiling)
        self._host[: len(self._numbers)] = [len(arrays[name]) for name in self._numbers]
        for name, array in arrays.items():
            self._host[self._starts[name] : self._starts[name] + array.size] = array.ravel()
        end = self._starts["tables"] + step.pages.size
        self._gpu.upload(self._host[:end], self._buffer[:end])
        if len(step.virtual):
            self.embeddings[: len(step.virtual)] = self._gpu.upload(step.embeddings)
