"""The packed decoder: one transformer over a flat batch of tokens, written against a small set of kernels."""

from dataclasses import replace
from functools import partial

import numpy as np

from rowmill.backends.engine.layers import DecoderLayer, Loader, Share
from rowmill.backends.engine.paging import Paging
from rowmill.backends.engine.sliding import Sliding
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Kernels, Rows
from rowmill.backends.model.decoders.weights import Weights
from rowmill.backends.types.batch import ScheduledBatch, TokenSpan
from rowmill.backends.types.outputs import Outputs
from rowmill.backends.types.paging import blocks_for, pages_in_turn
from rowmill.backends.types.sequence import SequenceTable
from rowmill.backends.types.step import ForwardBatch


class PackedDecoder:
    def __init__(
        self, weights: Weights, kernels: Kernels, with_head: bool = True, slides: bool = True, deep_images: int = 0,
        share: Share | None = None,
    ) -> None:  # fmt: skip
        """Unless it `slides`, sliding layers keep all positions, as the others do.

        An image token brings a further embedding for each of the first `deep_images` layers, to add after it.
        """
        self.architecture = architecture = weights.architecture
        self._kernels, self._deep_images, outer = kernels, deep_images, Loader(weights, kernels, None)
        tied = with_head and weights.tied_head
        self._embedding = outer.table("embedding", architecture.embedding_scale)
        head = self._embedding if tied else outer.matrix("head") if with_head else None
        self._head = head and replace(head, scale=architecture.logit_scale, cap=architecture.logit_cap)
        self._positions = outer.matrix("positions") if architecture.positions else None
        input_norm = outer.norm("layer_input_norm") if architecture.layer_input else None
        self._layers = [
            DecoderLayer(Loader(weights, kernels, index), index, input_norm, share)
            for index in range(len(architecture.layers))
        ]
        self._final_norm = outer.norm("final_norm")
        self._layout = CacheLayout.of([layer.mixer for layer in architecture.layers], slides)
        # What a token takes in the cache while it is in every window.
        self.token_bytes = self._layout.token_values * weights.dtype.itemsize
        kernels.open_cache(
            [layer.cached for layer in self._layers], self._layout, architecture.width * (1 + deep_images)
        )

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def fit(self, paging: Paging) -> Paging:
        """With what a scheduler must know of this model."""
        layout = self._layout
        sliding = Sliding(layout.window, layout.sliding_groups) if layout.window else None
        return replace(paging, page_groups=len(layout.groups), sliding=sliding, long_above=self.architecture.long_above)

    def reserve(self, blocks: int, states: int = 0) -> None:
        self._kernels.reserve(blocks, states)

    def forward(self, batch: ScheduledBatch) -> Outputs:
        return self.run(self.step_of(batch))

    def step_of(self, batch: ScheduledBatch) -> ForwardBatch:
        step, scale = ForwardBatch.of(batch, self._kernels.block_size), self.architecture.given_scale
        return step if scale == 1 else replace(step, embeddings=step.embeddings * np.float32(scale))

    def run(self, step: ForwardBatch) -> Outputs:
        return self.outputs(self._kernels.run(step, self.layers))

    def alone(self, tokens: list[int], outputs: int) -> Outputs:
        """One row in one step, without a scheduler. It overwrites the cache."""
        blocks = blocks_for(len(tokens), self._kernels.block_size)
        self.reserve(blocks, 1)
        sequence, pages = SequenceTable().add(0, tokens, 0, 0), partial(pages_in_turn, len(self._layout.groups))
        sequence.blocks = list(range(blocks))
        return self.forward(
            ScheduledBatch.of([TokenSpan(sequence, 0, len(tokens), outputs)], pages=pages, state_sources={})
        )

    def outputs(self, states: Rows) -> Outputs:
        return self._kernels.outputs(states, self._head)

    def layers(self) -> Rows:
        """From the tokens of the kernels' current step to the final states of its outputs."""
        kernels, all_deep = self._kernels, self._deep_images >= len(self._layers)
        # Only layers with post-norms read this again, and those overwrite nothing.
        x = embedded = kernels.embed(self._embedding, self._positions)
        for index, layer in enumerate(self._layers):
            x = layer(x, embedded, only_outputs=layer is self._layers[-1] and not all_deep)
            if index < self._deep_images:
                kernels.add_given(x, 1 + index)
        assert self._final_norm is not None
        return kernels.norm(kernels.select_outputs(x) if all_deep else x, self._final_norm)
