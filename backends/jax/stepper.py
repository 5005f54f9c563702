"""Steps the JAX decoder on one replica's devices."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rowmill.backends.jax import model
from rowmill.backends.jax.layout import Bucket, buckets, cut, heights
from rowmill.backends.jax.programs import Programs
from rowmill.backends.jax.traits import Traits
from rowmill.backends.jax.weights import Modules
from rowmill.backends.kernels.cpu.rowwise import rotary_table
from rowmill.backends.kernels.cpu.simd import round_up
from rowmill.backends.types.conditions import FIRST_STAND_IN
from rowmill.backends.types.paging import BLOCK, slots_of
from rowmill.backends.types.route import Route
from rowmill.backends.types.sequence import LOGIT_ROWS, OutOfMemoryError, Span, Step

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("model")
_NO_WINDOW = 2**30
_SLOTS_PER_MOVE = 16 * BLOCK


class JaxStepper:
    def __init__(
        self, traits: Traits, weights: tuple[Modules, list[Modules]], mesh: Mesh, route: Route, counters: Counter[str]
    ) -> None:
        self._traits, self._mesh, self._limits = traits, mesh, route.limits
        self.outside, self.layers = weights
        self.programs = Programs(mesh, counters)
        self._dtype = self.outside["embedding"]["weight"].dtype
        self._kv_heads = max(1, traits.kv_heads // mesh.size)  # on each shard
        self._places = [
            self._to_devices(model.Place(np.bool_(index == 0), np.float32(scale), np.int32(window or _NO_WINDOW)))
            for index, (scale, window) in enumerate(zip(traits.scales, traits.windows, strict=True))
        ]
        self._move_slots = max(_SLOTS_PER_MOVE, route.window.sinks + route.window.memory if route.window else 0)
        self.caches: list[model.Cache] = []
        # The block after these takes the writes of padding.
        self._blocks = 0

    def forward(self, step: Step) -> np.ndarray:
        """The states are a few numbers for each token, so they wait on the host."""
        try:
            if step.blocks > self._blocks:
                self._allocate(max(step.blocks, 2 * self._blocks))
            self._move(step)
            limits = self._limits
            found = [
                (b, self._run(b, step.spans))
                for b in buckets(step.spans, limits.max_batch_rows, limits.max_batch_tokens)
            ]
            outputs: list[list[np.ndarray]] = [[] for _ in step.spans]
            for bucket, states in found:
                for row, own in zip(bucket.rows, np.asarray(states), strict=False):
                    span = step.spans[row.span]
                    outputs[row.span].append(
                        own[max(0, bucket.columns - row.stop + max(row.start, span.stop - span.outputs)) :]
                    )
            return np.concatenate([piece for pieces in outputs for piece in pieces])
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        self.caches, self._blocks = [], 0  # They were given to the program that failed.
        raise OutOfMemoryError

    def logits(self, states: np.ndarray) -> np.ndarray:
        modules, pieces = {role: self.outside[role] for role in ("final_norm", "head")}, []
        sizes = heights(min(self._limits.max_batch_rows, LOGIT_ROWS), (1, 4))
        for rows, height in cut(len(states), sorted({*sizes, LOGIT_ROWS})):
            padded = np.pad(states[rows], ((0, height - len(states[rows])), (0, 0)))
            head, outputs = partial(model.head, self._traits), PartitionSpec(None, "model")
            logits = self.programs.call(("head", height), head, outputs, self._to_devices(padded), modules)
            pieces.append(np.asarray(logits)[: len(states[rows]), : self._traits.vocabulary])
        return np.concatenate(pieces)

    def _to_devices(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self._mesh, _WHOLE))

    def _allocate(self, blocks: int) -> None:
        def grown(old: jax.Array | None) -> jax.Array:
            larger = jnp.zeros((self._kv_heads, (blocks + 1) * BLOCK, size), self._dtype)
            if old is not None:
                larger = jax.lax.dynamic_update_slice(larger, old.reshape(self._kv_heads, -1, size), (0, 0, 0))
            return larger.reshape(-1, size)

        size, key = self._traits.head_size, ("allocate", self._blocks, blocks)
        olds: list[Any] = self.caches or [(None, None)] * len(self.layers)
        self.caches = olds
        for index, old in enumerate(olds):
            self.caches[index] = tuple(self.programs.call(key, grown, _SPLIT, each) for each in old)
        self._blocks = blocks

    def _move(self, step: Step) -> None:
        """Each entry is [3, slots]: sources, targets, and how far the keys turn."""
        entries = []
        for move in step.moves:
            positions = np.arange(move.length)
            shifts = move.shift * (positions >= move.sinks)
            entries.append(
                np.stack([slots_of(move.sources, positions + shifts), slots_of(move.targets, positions), -shifts])
            )
        copies = np.array([(*pair, 0) for pair in step.copies], int).reshape(-1, 3)
        copied = (copies.T[:, :, None] * BLOCK + np.arange(BLOCK) * [[[1]], [[1]], [[0]]]).reshape(3, -1)
        entries += [copied[:, run] for run, _ in cut(copied.shape[1], [self._move_slots // BLOCK * BLOCK])]
        for entry in entries:
            padded = np.tile([[self._blocks * BLOCK]] * 2 + [[0]], self._move_slots)
            padded[:, : entry.shape[1]] = entry
            rotary = rotary_table(padded[2], self._traits.frequencies, 1.0)
            arguments = self._to_devices((*padded[:2].astype(np.int32), rotary))
            for index, cache in enumerate(self.caches):
                function = partial(model.move, self._kv_heads)
                self.caches[index] = self.programs.call(
                    ("move", self._blocks), function, _SPLIT, cache, *arguments, donate=1
                )

    def _run(self, bucket: Bucket, spans: list[Span]) -> jax.Array:
        shape = (bucket.height, bucket.columns)
        x, batch = self._to_devices(self._batch(bucket, spans))
        inputs = {role: module for role, module in self.outside.items() if role in ("embedding", "positions")}
        key, function = ("layer", *shape, self._blocks), partial(model.layer, self._traits)
        for index, (own, place) in enumerate(zip(self.layers, self._places, strict=True)):
            self.caches[index], x = self.programs.call(
                key, function, (_SPLIT, _WHOLE), self.caches[index], x, inputs, own, place, batch, donate=1
            )
        return x

    def _batch(self, bucket: Bucket, spans: list[Span]) -> tuple[np.ndarray, model.Batch]:
        shape = (bucket.height, bucket.columns)
        tokens, positions = np.zeros(shape, np.int64), np.full(shape, -1, np.int32)
        given = np.zeros((*shape, self._traits.width), self._dtype)
        slots = np.full(shape, self._blocks * BLOCK, np.int32)
        tables = np.full((bucket.height, round_up(self._blocks, model.BLOCKS_PER_PASS)), self._blocks, np.int32)
        for index, row in enumerate(bucket.rows):
            sequence, own = spans[row.span].sequence, np.arange(row.start, row.stop)
            tokens[index, -len(own) :], positions[index, -len(own) :] = sequence.view[row.start : row.stop], own
            for column in np.flatnonzero(tokens[index] >= FIRST_STAND_IN):
                given[index, column], tokens[index, column] = sequence.embeddings[tokens[index, column]], -1
            slots[index, -len(own) :] = slots_of(sequence.blocks, own)
            tables[index, : len(sequence.blocks)] = sequence.blocks
        rotary = rotary_table(positions.ravel().astype(int), self._traits.frequencies, self._traits.rotary_scale)
        return given, model.Batch(
            tokens.astype(np.int32), positions, slots, rotary.reshape(*shape, *rotary.shape[1:]), tables
        )
