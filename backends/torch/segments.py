"""Loads and runs an x-transformers model that was trained with XL memory."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from rowmill.backends.model.facts import load_error
from rowmill.backends.types.batch import PaddingRules, ScheduledBatch, TokenSpan
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.sequence import Sequence, SequenceTable, Window
from rowmill.schemas.job import Dtype

# One [tokens, width] tensor for each attention layer.
LayerStates = list[torch.Tensor]


def load_network(files: ModelFiles, arguments: dict[str, Any], dtype: Dtype) -> Any:
    from x_transformers import Decoder, TransformerWrapper

    try:
        network = TransformerWrapper(**arguments | {"attn_layers": Decoder(**arguments["attn_layers"])})
        weights = load_file(Path(files.weights) / "model.safetensors")
        # The training wrapper keeps the network under `net`.
        network.load_state_dict({name.removeprefix("net."): tensor for name, tensor in weights.items()})
    except Exception as error:
        raise load_error("its weights", error) from None
    return network.to(getattr(torch, dtype)).eval()


@dataclass(frozen=True)
class _State:
    # The memory that the current segment sees, and the layers' inputs for the segment so far.
    memory: LayerStates
    segment: LayerStates


class SegmentModel:
    """A model runner that computes each segment from its start, as in training.

    Where a trial shows that the logits are the same, a single new token is run alone instead, with the segment's
    earlier states as further memory.
    """

    def __init__(self, network: Any, window: Window) -> None:
        self._network, self._window = network, window
        self._device = next(network.parameters()).device
        network.max_mem_len = window.memory
        self._states: WeakKeyDictionary[Sequence, _State] = WeakKeyDictionary()
        self.rules = PaddingRules(window=window)
        self._incremental = False
        self._incremental = self._probe()

    @torch.inference_mode()
    def forward(self, batch: ScheduledBatch) -> torch.Tensor:
        before = {span.sequence: self._state_before(span) for span in batch.spans}
        single = [span for span in batch.spans if self._runs_alone(span)]
        states = self._run_tokens(single, before) if single else {}

        def memory_length(span: TokenSpan) -> int:
            return len(memory[0]) if (memory := before[span.sequence].memory) else 0

        from_start = sorted((span for span in batch.spans if span.sequence not in states), key=memory_length)
        for _, spans in groupby(from_start, memory_length):
            states |= self._run_segments(list(spans), before)
        return torch.cat(
            [states[span.sequence][len(states[span.sequence]) - span.num_outputs :] for span in batch.spans]
        )

    @torch.inference_mode()
    def logits(self, states: torch.Tensor) -> np.ndarray:
        return self._network.to_logits(states).float().cpu().numpy()

    def _state_before(self, span: TokenSpan) -> _State:
        if span.start == 0:
            return _State([], [])
        return self._states.get(span.sequence) or self._states[span.sequence.parent or span.sequence]

    def _runs_alone(self, span: TokenSpan) -> bool:
        inside = span.start % self._window.segment and span.stop % self._window.segment
        return bool(self._incremental and inside and span.stop - span.start == 1)

    def _call(self, tokens: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, Any]:
        return self._network(
            tokens.to(self._device), return_embeddings=True, return_intermediates=True, return_mems=True, **arguments
        )

    def _run_segments(self, spans: list[TokenSpan], before: dict[Sequence, _State]) -> dict[Sequence, torch.Tensor]:
        """Run spans whose memories have one length. Padding goes on the right, where no token sees it."""
        size = self._window.segment
        rows = [torch.tensor(span.sequence.tokens[span.start // size * size : span.stop]) for span in spans]
        memories = [torch.stack(layer) for layer in zip(*(before[span.sequence].memory for span in spans), strict=True)]
        states, intermediates = self._call(pad_sequence(rows, batch_first=True), mems=memories or None)
        for index, (span, row) in enumerate(zip(spans, rows, strict=True)):
            if len(row) == size:
                state = _State([layer[index] for layer in intermediates.mems] if self._window.memory else [], [])
            else:
                state = _State(
                    before[span.sequence].memory, [layer[index, : len(row)] for layer in intermediates.hiddens]
                )
            self._states[span.sequence] = state
        return {span.sequence: states[index, : len(rows[index])] for index, span in enumerate(spans)}

    def _run_tokens(self, spans: list[TokenSpan], before: dict[Sequence, _State]) -> dict[Sequence, torch.Tensor]:
        """Run one new token of each span. Memories are padded on the left, which keeps every distance."""
        old = [before[span.sequence] for span in spans]
        seen = [list(map(torch.cat, zip(s.memory, s.segment, strict=True))) if s.memory else s.segment for s in old]
        memories = [pad_sequence(list(rows), batch_first=True, padding_side="left") for rows in zip(*seen, strict=True)]
        lengths = torch.tensor([len(layers[0]) for layers in seen], device=self._device)
        mask = torch.arange(memories[0].shape[1], 0, -1, device=self._device) <= lengths[:, None]
        tokens = torch.tensor([[span.sequence.tokens.item(span.start)] for span in spans])
        states, intermediates = self._call(tokens, mems=memories, mem_masks=[mask] * len(memories))
        for index, (span, state) in enumerate(zip(spans, old, strict=True)):
            segment = [
                torch.cat([earlier, new[index]])
                for earlier, new in zip(state.segment, intermediates.hiddens, strict=True)
            ]
            self._states[span.sequence] = _State(state.memory, segment)
        return {span.sequence: states[index] for index, span in enumerate(spans)}

    def _probe(self) -> bool:
        """Whether running a new token alone gives the logits that rerunning its segment does."""
        size = self._window.segment
        if size < 4:
            return False
        tokens = [index * 7 % self._network.num_tokens for index in range(size + 3)]
        logits = []
        for self._incremental in (False, True):
            table = SequenceTable()
            long, short = table.add(0, tokens, 0, 0), table.add(0, tokens[:2], 0, 0)
            self.forward(ScheduledBatch.of([TokenSpan(long, 0, size, 0), TokenSpan(short, 0, 1, 0)]))
            self.forward(ScheduledBatch.of([TokenSpan(long, size, size + 2, 0)]))
            try:
                last = ScheduledBatch.of([TokenSpan(long, size + 2, size + 3, 1), TokenSpan(short, 1, 2, 1)])
                logits.append(self.logits(self.forward(last)))
            except (AssertionError, RuntimeError, TypeError, ValueError):
                return False
        return bool(np.abs(logits[1] - logits[0]).max() <= 1e-4 * logits[0].std())
