"""The packed decoder: one transformer over a flat batch of tokens, written against a small set of kernels."""

from dataclasses import replace
from functools import partial

import numpy as np

from rowmill.backends.engine.blocks import SlidingWindow
from rowmill.backends.engine.layers import DecoderLayer, TensorParallelGroup, WeightLoader
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Kernels, Rows
from rowmill.backends.model.decoders.weights import Weights
from rowmill.backends.types.batch import ForwardBatch, ScheduledBatch, TokenSpan
from rowmill.backends.types.outputs import Outputs
from rowmill.backends.types.sequence import SequenceTable, blocks_for, pages_in_turn


class PackedDecoder:
    """A decoder-only model that runs on any `Kernels`, with the tokens of all sequences packed and no padding."""

    def __init__(
        self, weights: Weights, kernels: Kernels, with_head: bool = True, slides: bool = True, deep_images: int = 0,
        parallel_group: TensorParallelGroup | None = None,
    ) -> None:  # fmt: skip
        """Load `weights` into `kernels`. `with_head` loads the LM head.

        If `slides` is False, sliding-window layers cache all positions. An image token carries an extra embedding for
        each of the first `deep_images` layers, which is added after that layer.
        """
        self.architecture = architecture = weights.architecture
        self._kernels, self._deep_images, loader = kernels, deep_images, WeightLoader(weights, kernels, None)
        tied = with_head and weights.tied_head
        self._embedding = loader.table("embedding", architecture.embedding_scale)
        lm_head = self._embedding if tied else loader.matrix("head") if with_head else None
        self._lm_head = lm_head and replace(lm_head, scale=architecture.logit_scale, cap=architecture.logit_cap)
        self._positions = loader.matrix("positions") if architecture.positions else None
        input_norm = loader.norm("layer_input_norm") if architecture.layer_input else None
        self._layers = [
            DecoderLayer(WeightLoader(weights, kernels, index), index, input_norm, parallel_group)
            for index in range(len(architecture.layers))
        ]
        self._final_norm = loader.norm("final_norm")
        self._layout = CacheLayout.of([layer.mixer for layer in architecture.layers], slides)
        # A token's size in the KV cache while it is inside every sliding window.
        self.token_bytes = self._layout.token_values * weights.dtype.itemsize
        kernels.open_cache(
            [layer.cached for layer in self._layers], self._layout, architecture.width * (1 + deep_images)
        )

    @property
    def has_head(self) -> bool:
        return self._lm_head is not None

    def fit(self, config: SchedulerConfig) -> SchedulerConfig:
        """Add this model's page groups, sliding window and LongRoPE threshold to `config`."""
        layout = self._layout
        sliding = SlidingWindow(layout.window, layout.sliding_groups) if layout.window else None
        return replace(config, page_groups=len(layout.groups), sliding=sliding, long_above=self.architecture.long_above)

    def reserve(self, blocks: int, states: int = 0) -> None:
        self._kernels.reserve(blocks, states)

    def forward(self, batch: ScheduledBatch) -> Outputs:
        return self.run(self.prepare_batch(batch))

    def prepare_batch(self, batch: ScheduledBatch) -> ForwardBatch:
        step, scale = ForwardBatch.of(batch, self._kernels.block_size), self.architecture.given_scale
        return step if scale == 1 else replace(step, embeddings=step.embeddings * np.float32(scale))

    def run(self, step: ForwardBatch) -> Outputs:
        return self.outputs(self._kernels.run(step, self.layers))

    def forward_single(self, tokens: list[int], num_outputs: int) -> Outputs:
        """Run one sequence in one step, without a scheduler. Overwrites the cache."""
        num_blocks = blocks_for(len(tokens), self._kernels.block_size)
        self.reserve(num_blocks, 1)
        sequence, pages = SequenceTable().add(0, tokens, 0, 0), partial(pages_in_turn, len(self._layout.groups))
        sequence.block_table = list(range(num_blocks))
        return self.forward(
            ScheduledBatch.of([TokenSpan(sequence, 0, len(tokens), num_outputs)], pages=pages, state_sources={})
        )

    def outputs(self, states: Rows) -> Outputs:
        return self._kernels.outputs(states, self._lm_head)

    def layers(self) -> Rows:
        """Run all layers on the kernels' current step, and return the final hidden states of its outputs."""
        kernels, all_deep = self._kernels, self._deep_images >= len(self._layers)
        # Only layers with post-norms read this again, and those overwrite nothing.
        x = embedded = kernels.embed(self._embedding, self._positions)
        for index, layer in enumerate(self._layers):
            x = layer(x, embedded, only_outputs=layer is self._layers[-1] and not all_deep)
            if index < self._deep_images:
                kernels.add_virtual_embeddings(x, 1 + index)
        assert self._final_norm is not None
        return kernels.norm(kernels.select_outputs(x) if all_deep else x, self._final_norm)
