"""Steps any causal transformers model over a left-padded batch."""

import inspect
from typing import Any

import numpy as np
import torch

from rowmill.backends.sequence import Rules, Sequence, Span, Step

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class PaddedModel:
    """Masks and positions come from the rows' lengths, never from a pad id."""

    def __init__(self, model: Any, rotary_threshold: int | None) -> None:
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._parameters), None)
        self._rotary_threshold = rotary_threshold
        self._cache: Any = None
        self._mask = torch.zeros(0, 0)  # [rows, columns so far]
        self._rows: dict[Sequence, int] = {}
        self.rules = self._probe()

    @torch.inference_mode()
    def forward(self, step: Step) -> torch.Tensor:
        # Should this step fail, the old cache must not keep the memory that a smaller batch needs.
        cache, self._cache = self._cache, None
        if step.spans[0].start == 0 or cache is None:
            cache = None
            rows = [span.sequence.tokens[: span.stop] for span in step.spans]
            tokens, self._mask = self._pad(rows)
            if self._rotary_threshold is not None:
                # Dynamic rotary embeddings keep the frequencies of the last long row until they see a short one.
                self._model(input_ids=tokens[:1, -1:], use_cache=False)
        else:
            self._select_rows(cache, [span.sequence for span in step.spans])
            tokens, mask = self._pad([span.sequence.tokens[span.start : span.stop] for span in step.spans])
            self._mask = torch.cat([self._mask, mask], dim=1)
        self._rows = {span.sequence: row for row, span in enumerate(step.spans)}
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"attention_mask": self._mask, "position_ids": positions, "logits_to_keep": 1}
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        if self._cache_argument:
            arguments[self._cache_argument] = cache
        output = self._model(input_ids=tokens, use_cache=self._cache_argument is not None, **arguments)
        if self._cache_argument:
            self._cache = getattr(output, self._cache_argument, None)
        return output.logits[:, -1]

    def logits(self, states: torch.Tensor) -> np.ndarray:
        return states.float().contiguous().cpu().numpy()

    def _pad(self, rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        return tokens.to(self._model.device), mask.to(self._model.device)

    def _select_rows(self, cache: Any, sequences: list[Sequence]) -> None:
        """Drop the rows that have finished, and repeat those that have branched."""
        rows = [
            self._rows[sequence if sequence in self._rows else sequence.parent or sequence] for sequence in sequences
        ]
        if rows != list(range(len(self._rows))):
            selection = torch.tensor(rows, device=self._model.device)
            cache.reorder_cache(selection)
            self._mask = self._mask[selection]

    def _probe(self) -> Rules:
        """Find out by trial whether this model's cache and padding work as we use them.

        Some architectures count positions from the first column, or carry padding into a recurrent state.
        """
        row, longer = [5, 9, 7], [8, 6, 9, 5, 7, 6, 8, 9, 6, 5, 8]
        cache_argument, self._cache_argument = self._cache_argument, None
        expected = self._try([row], cached=False)
        spread = 1e-3 if self._model.dtype == torch.float32 else 1e-1

        def agrees(rows: list[list[int]]) -> bool:
            try:
                found = self._try(rows, cached=self._cache_argument is not None)
            except (AttributeError, IndexError, NotImplementedError, RuntimeError, TypeError, ValueError):
                return False
            difference = found - expected
            return bool(np.abs(difference - difference.mean()).max() <= spread * 4 * expected.std())

        self._cache_argument = cache_argument
        if not agrees([longer[: len(row)], row]):
            self._cache_argument = None
        return Rules(pads=agrees([longer, row]), alone_above=self._rotary_threshold)

    def _try(self, rows: list[list[int]], cached: bool) -> np.ndarray:
        """The logits after the last row; if `cached`, with its last token in a step of its own."""
        sequences = [Sequence(0, row, len(row), len(row)) for row in rows]
        states = self.forward(Step([Span(each, 0, len(each.tokens) - cached, 1) for each in sequences]))
        if cached:
            states = self.forward(Step([Span(sequences[-1], len(rows[-1]) - 1, len(rows[-1]), 1)]))
        return self.logits(states)[-1]
