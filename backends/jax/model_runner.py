"""Runs the JAX decoder's steps on one replica's devices."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rowmill.backends.jax import model
from rowmill.backends.jax.layout import BLOCK, Bucket, buckets, cut, heights
from rowmill.backends.jax.programs import Programs
from rowmill.backends.jax.weights import load_weights
from rowmill.backends.kernels.cpu.outputs import LOGIT_ROWS
from rowmill.backends.kernels.cpu.rowwise import rotary_table
from rowmill.backends.kernels.cpu.simd import round_up
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.types.batch import ForwardBatch, ScheduledBatch
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.sequence import slots_of

_REPLICATED, _SPLIT = PartitionSpec(), PartitionSpec("model")
_NO_WINDOW = 2**30
_SLOTS_PER_MOVE = 16 * BLOCK


class JaxModelRunner:
    """Holds one replica's weights, paged cache and compiled programs."""

    def __init__(self, checkpoint: Checkpoint, mesh: Mesh, execution: ExecutionConfig, counters: Counter[str]) -> None:
        self._architecture, self._mesh, self._limits = checkpoint.architecture, mesh, execution.limits
        # One program serves all layers, so they have one shape.
        shapes = self._architecture.attentions
        self._shape = max(shapes, key=lambda shape: shape.rotated)
        # A layer without rotary positions gets frequencies of zero.
        unturned = Rotary(np.zeros(self._shape.rotated // 2, np.float32))
        self._rotaries = [checkpoint.rotary(shape) if shape.rotated else unturned for shape in shapes]
        self.outside, self.layers = load_weights(checkpoint, mesh)
        self.programs = Programs(mesh, counters)
        self._dtype = self.outside["embedding"]["weight"].dtype
        self._kv_heads = max(1, self._shape.kv_heads // mesh.size)  # on each shard
        self._variants = [
            self._to_devices(
                model.LayerVariant(np.bool_(index == 0), np.float32(shape.scale), np.int32(shape.window or _NO_WINDOW))
            )
            for index, shape in enumerate(shapes)
        ]
        self._move_slots = max(
            _SLOTS_PER_MOVE, execution.window.sinks + execution.window.memory if execution.window else 0
        )
        self.caches: list[model.Cache] = []
        # The number of cache blocks. One more block after them takes the writes of padding.
        self._blocks = 0

    def reserve(self, blocks: int) -> None:
        """Grow the cache to at least `blocks`. Each size compiles new programs, so the cache at least doubles."""
        if blocks > self._blocks:
            self._allocate(max(blocks, 2 * self._blocks))

    def forward(self, batch: ScheduledBatch) -> np.ndarray:
        """Run a step, and return its outputs' final states. They are small, so they wait on the host."""
        step, limits = ForwardBatch.of(batch, BLOCK), self._limits
        try:
            if not self.caches:
                self._allocate(self._blocks)
            self._move(step)
            launched = [(b, self._run(b, step)) for b in buckets(step, limits.max_batch_rows, limits.max_batch_tokens)]
            states = np.empty((len(step.tokens), self._architecture.width), self._dtype)
            for bucket, padded in launched:
                for row, row_states in zip(bucket.rows, np.asarray(padded), strict=False):
                    states[row.start : row.stop] = row_states[row.start - row.stop :]
        except jax.errors.JaxRuntimeError:
            self.caches = []  # The caches were donated to the program that failed.
            raise
        return states[step.outputs]

    def logits(self, states: np.ndarray) -> np.ndarray:
        modules, pieces = {role: self.outside[role] for role in ("final_norm", "head")}, []
        sizes = heights(min(self._limits.max_batch_rows, LOGIT_ROWS), (1, 4))
        for rows, height in cut(len(states), sorted({*sizes, LOGIT_ROWS})):
            padded = np.pad(states[rows], ((0, height - len(states[rows])), (0, 0)))
            head, outputs = partial(model.head, self._architecture), PartitionSpec(None, "model")
            logits = self.programs.call(("head", height), head, outputs, self._to_devices(padded), modules)
            pieces.append(np.asarray(logits)[: len(states[rows]), : self._architecture.vocabulary])
        return np.concatenate(pieces)

    def _to_devices(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self._mesh, _REPLICATED))

    def _allocate(self, blocks: int) -> None:
        def grown(old: jax.Array | None) -> jax.Array:
            larger = jnp.zeros((self._kv_heads, (blocks + 1) * BLOCK, size), self._dtype)
            if old is not None:
                larger = jax.lax.dynamic_update_slice(larger, old.reshape(self._kv_heads, -1, size), (0, 0, 0))
            return larger.reshape(-1, size)

        size, key = self._shape.head_size, ("allocate", self._blocks if self.caches else 0, blocks)
        olds: list[Any] = self.caches or [(None, None)] * len(self.layers)
        larger = [tuple(self.programs.call(key, grown, _SPLIT, array) for array in old) for old in olds]
        self.caches, self._blocks = jax.block_until_ready(larger), blocks

    def _move(self, step: ForwardBatch) -> None:
        """Apply the step's moves and copies in the cache.

        An entry is [3, slots]: sources, targets and rotary shifts.
        """
        entries = []
        for move in step.moves[0]:
            positions = np.arange(move.length)
            shifts = move.shift * (positions >= move.sinks)
            sources = slots_of(move.sources, positions + shifts, BLOCK)
            entries.append(np.stack([sources, slots_of(move.targets, positions, BLOCK), shifts]))
        copies = np.pad(step.copies, ((0, 0), (0, 1)))
        copied = (copies.T[:, :, None] * BLOCK + np.arange(BLOCK) * [[[1]], [[1]], [[0]]]).reshape(3, -1)
        entries += [copied[:, run] for run, _ in cut(copied.shape[1], [self._move_slots // BLOCK * BLOCK])]
        for entry in entries:
            padded = np.tile([[self._blocks * BLOCK]] * 2 + [[0]], self._move_slots)
            padded[:, : entry.shape[1]] = entry
            arguments = {
                rotary: self._to_devices(
                    (*padded[:2].astype(np.int32), rotary_table(rotary.angles_back(padded[2]), 1.0))
                )
                for rotary in set(self._rotaries)
            }
            for index, cache in enumerate(self.caches):
                function = partial(model.move, self._kv_heads)
                self.caches[index] = self.programs.call(
                    ("move", self._blocks), function, _SPLIT, cache, *arguments[self._rotaries[index]], donate=1
                )

    def _run(self, bucket: Bucket, step: ForwardBatch) -> jax.Array:
        shape = (bucket.height, bucket.columns)
        input_embeddings, by_rotary = self._inputs(bucket, step)
        x = self._to_devices(input_embeddings)
        batches = {rotary: self._to_devices(batch) for rotary, batch in by_rotary.items()}
        inputs = {role: module for role, module in self.outside.items() if role in ("embedding", "positions")}
        key, function = ("layer", *shape, self._blocks), partial(model.layer, self._architecture)
        for index, modules in enumerate(self.layers):
            arguments = self.caches[index], x, inputs, modules, self._variants[index], batches[self._rotaries[index]]
            self.caches[index], x = self.programs.call(key, function, (_SPLIT, _REPLICATED), *arguments, donate=1)
        return x

    def _inputs(self, bucket: Bucket, step: ForwardBatch) -> tuple[np.ndarray, dict[Rotary, model.ModelInputs]]:
        # The index of the step's token in each cell. -1 is padding.
        index = np.full((bucket.height, bucket.columns), -1)
        tables = np.full((bucket.height, round_up(self._blocks, model.BLOCKS_PER_PASS)), self._blocks, np.int32)
        for row_index, row in enumerate(bucket.rows):
            index[row_index, row.start - row.stop :] = np.arange(row.start, row.stop)
            held = step.positions[row.stop - 1] // BLOCK + 1
            tables[row_index, :held] = step.tables[step.spans[row.start], :held]
        tokens, positions, slots = (
            np.where(index < 0, padding, values[index]).astype(np.int32)
            for values, padding in ((step.tokens, 0), (step.positions, -1), (step.slots[0], self._blocks * BLOCK))
        )
        input_embeddings = np.zeros((*index.shape, self._architecture.width), self._dtype)
        if (virtual := np.isin(index, step.virtual)).any():
            embeddings = step.embeddings[np.searchsorted(step.virtual, index[virtual])]
            input_embeddings[virtual], tokens[virtual] = embeddings * self._architecture.given_scale, -1
        query_scales = step.query_scales(*self._shape.growth or (0.0, 2**30))[index]

        def inputs_with(rotary: Rotary) -> model.ModelInputs:
            table = rotary_table(rotary.angles(step.coordinates[index.ravel()]), rotary.scale)
            return model.ModelInputs(
                tokens, positions, slots, table.reshape(*index.shape, *table.shape[1:]), query_scales, tables
            )

        return input_embeddings, {rotary: inputs_with(rotary) for rotary in set(self._rotaries)}
