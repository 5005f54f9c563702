"""Runs any causal transformers model step by step, over a left-padded batch."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rowmill.backends.model.processor import Processor
from rowmill.backends.types.batch import PaddingRules, ScheduledBatch, TokenSpan
from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN
from rowmill.backends.types.sequence import Sequence, SequenceTable

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class PaddedModel:
    """A model runner around transformers' code. Masks and positions come from the rows' lengths, never a pad id."""

    _first_side = "left"

    def __init__(self, model: Any, rotary_threshold: int | None) -> None:
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._parameters), None)
        self._rotary_threshold = rotary_threshold
        self._cache: Any = None
        self._mask = torch.zeros(0, 0)  # [rows, columns so far]
        self._rows: dict[Sequence, int] = {}
        self._states_are_logits = True
        self.rules = self._probe()

    @torch.inference_mode()
    def forward(self, batch: ScheduledBatch) -> torch.Tensor:
        # Should this step fail, the old cache must not keep the memory that a smaller batch needs.
        cache, self._cache = self._cache, None
        if batch.spans[0].start == 0 or cache is None:
            cache = None
            rows = [span.sequence.tokens[: span.stop] for span in batch.spans]
            tokens, self._mask = self._pad(rows, self._first_side)
            ends = [tokens.shape[1] if self._first_side == "left" else len(row) for row in rows]
            if self._rotary_threshold is not None:
                # Dynamic rotary embeddings keep the frequencies of the last long row until they see a short one.
                self._model(input_ids=tokens[:1, -1:] * 0, use_cache=False)
        else:
            self._select_rows(cache, [span.sequence for span in batch.spans])
            # Only the choices after a context differ in length here, and nothing follows them.
            tokens, mask = self._pad([span.sequence.tokens[span.start : span.stop] for span in batch.spans], "right")
            ends = [span.stop - span.start for span in batch.spans]
            self._mask = torch.cat([self._mask, mask], dim=1)
        self._rows = {span.sequence: row for row, span in enumerate(batch.spans)}
        arguments = self._inputs(batch, tokens)
        self._states_are_logits = all(span.num_outputs == 1 for span in batch.spans) and len(set(ends)) == 1
        if self._states_are_logits and "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = 1
        if self._cache_argument:
            arguments[self._cache_argument] = cache
        states: list[torch.Tensor] = []

        def intercept(hidden: torch.Tensor) -> torch.Tensor:
            states.extend(
                row[end - span.num_outputs : end] for row, end, span in zip(hidden, ends, batch.spans, strict=True)
            )
            return hidden[:, -1:]

        arguments["use_cache"] = self._cache_argument is not None
        output = self._model(**arguments) if self._states_are_logits else self._with_head_input(intercept, arguments)
        if self._cache_argument:
            self._cache = getattr(output, self._cache_argument, None)
        return output.logits[:, -1] if self._states_are_logits else torch.cat(states)

    @torch.inference_mode()
    def logits(self, states: torch.Tensor) -> np.ndarray:
        if not self._states_are_logits:
            states = (
                self._model.get_output_embeddings()(states) if self._head_is_plain else self._head_through_model(states)
            )
        return states.float().contiguous().cpu().numpy()

    def _inputs(self, batch: ScheduledBatch, tokens: torch.Tensor) -> dict[str, Any]:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"attention_mask": self._mask, "position_ids": positions}
        inputs = {name: value for name, value in optional.items() if name in self._parameters}
        conditioned = any(span.sequence.embeddings for span in batch.spans)
        if not (conditioned and (virtual := tokens >= FIRST_VIRTUAL_TOKEN).any()):
            return inputs | {"input_ids": tokens}
        embedded = self._model.get_input_embeddings()(tokens.masked_fill(virtual, 0))
        embedded[virtual] = torch.from_numpy(batch.embeddings(tokens[virtual].tolist())).to(embedded)
        return inputs | {"inputs_embeds": embedded}

    def _any_input(self, token: torch.Tensor) -> dict[str, Any]:
        return {"input_ids": token}

    def _with_head_input(self, change: Callable[[torch.Tensor], torch.Tensor], arguments: dict[str, Any]) -> Any:
        """Call the model, changing the states that reach its output layer."""
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),)):
            return self._model(**arguments)

    def _head_through_model(self, states: torch.Tensor) -> torch.Tensor:
        """Logits by way of a one-token forward pass, so that a model which scales or caps its logits does so."""
        token = torch.zeros(1, 1, dtype=torch.long, device=self._model.device)
        return self._with_head_input(lambda _: states[None], self._any_input(token) | {"use_cache": False}).logits[0]

    @cached_property
    def _head_is_plain(self) -> bool:
        head = self._model.get_output_embeddings()
        if not isinstance(head, torch.nn.Linear):
            return False
        states = torch.linspace(-3, 3, head.in_features).to(head.weight)[None]
        return torch.equal(head(states).float(), self._head_through_model(states).float())

    def _pad(self, rows: list[Any], side: str) -> tuple[torch.Tensor, torch.Tensor]:
        def padded(values: list[Any]) -> torch.Tensor:
            return pad_sequence([*map(torch.tensor, values)], batch_first=True, padding_side=side).to(
                self._model.device
            )

        return padded(rows), padded([[1] * len(row) for row in rows])

    def _select_rows(self, cache: Any, sequences: list[Sequence]) -> None:
        """Drop the rows that have finished, and repeat those that have branched."""
        rows = [
            self._rows[sequence if sequence in self._rows else sequence.parent or sequence] for sequence in sequences
        ]
        if rows != list(range(len(self._rows))):
            selection = torch.tensor(rows, device=self._model.device)
            cache.reorder_cache(selection)
            self._mask = self._mask[selection]

    def _probe(self) -> PaddingRules:
        """Find out by trial whether the model's cache and padding work as this class uses them.

        Some architectures count positions from the first column, or carry padding into a recurrent state.
        """
        row, longer = [5, 9, 7], [8, 6, 9, 5, 7, 6, 8, 9, 6, 5, 8]
        cache_argument, self._cache_argument = self._cache_argument, None
        expected = self._try([row], cached=False)
        spread = 1e-3 if self._model.dtype == torch.float32 else 1e-1

        def agrees(rows: list[list[int]]) -> bool:
            try:
                logits = self._try(rows, cached=self._cache_argument is not None)
            except (AttributeError, IndexError, NotImplementedError, RuntimeError, TypeError, ValueError):
                return False
            difference = logits - expected
            return bool(np.abs(difference - difference.mean()).max() <= spread * 4 * expected.std())

        self._cache_argument = cache_argument
        if not agrees([longer[: len(row)], row]):
            self._cache_argument = None
        return PaddingRules(pads=agrees([longer, row]), alone_above=self._rotary_threshold)

    def _try(self, rows: list[list[int]], cached: bool) -> np.ndarray:
        """The logits after the last row; if `cached`, with its last token in a step of its own."""
        table = SequenceTable()
        sequences = [table.add(0, row, len(row), len(row)) for row in rows]
        states = self.forward(
            ScheduledBatch.of([TokenSpan(sequence, 0, sequence.length - cached, 1) for sequence in sequences])
        )
        if cached:
            states = self.forward(ScheduledBatch.of([TokenSpan(sequences[-1], len(rows[-1]) - 1, len(rows[-1]), 1)]))
        return self.logits(states)[-1]


class PaddedImageModel(PaddedModel):
    """Runs a vision-language model one row at a time, since every such model has its own rules for padding."""

    def __init__(self, model: Any, rotary_threshold: int | None, processor: Processor) -> None:
        self._processor = processor
        super().__init__(model, rotary_threshold)

    def _probe(self) -> PaddingRules:
        return PaddingRules(alone_above=0)

    def _inputs(self, batch: ScheduledBatch, tokens: torch.Tensor) -> dict[str, Any]:
        (span,) = batch.spans
        if span.start == 0 and hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = None  # Forget how the previous row's images shifted positions.
        if not (span.sequence.images and (tokens >= FIRST_VIRTUAL_TOKEN).any()):
            return {"input_ids": tokens}
        return self._processor.model_inputs(tokens, span.sequence.images.images, self._model.dtype)
