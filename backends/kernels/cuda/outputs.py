"""A step's outputs on the GPU. Logits never leave it: only ids and log-probabilities do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

from rowmill.backends.kernels.cuda import filters, sampler
from rowmill.backends.kernels.cuda.device import Gpu, with_all_registers
from rowmill.backends.types.outputs import (
    ALTERNATIVE,
    LogitBias,
    Pending,
    SampledTokens,
    SamplingBatch,
    Scored,
    chunks_of,
)

_WARPS = 16


class CudaOutputs:
    def __init__(
        self,
        gpu: Gpu,
        states: torch.Tensor,
        logits: Callable[[torch.Tensor], torch.Tensor],
        vocabulary: int,
        rows_at_once: int,
        drawn: torch.Tensor,
    ) -> None:
        """`logits` turns some of `states` into float32 [rows, `vocabulary` or more]. `drawn` feeds the next step."""
        self._gpu, self._states, self._logits = gpu, states, logits
        self._vocabulary, self._rows_at_once, self._drawn = vocabulary, rows_at_once, drawn

    def draw(self, draws: SamplingBatch) -> Pending[SampledTokens]:
        gpu, count = self._gpu, len(draws.outputs)
        results, top = gpu.empty(3, count, dtype=torch.int32), gpu.empty(count, draws.top, 2, dtype=torch.int32)
        adjustments = draws.adjustments or LogitBias.none(count)
        fields = (
            draws.settings.view(np.int64),
            draws.outputs[:, None],
            draws.counters.view(np.int64),
            adjustments.ranges,
        )
        records, rows = gpu.upload(np.concatenate(fields, axis=1)), gpu.upload(draws.outputs)
        adjusting = self._upload_adjustments(adjustments) if draws.masks.size or draws.adjustments else None
        for outputs, entries in chunks_of(draws.outputs, self._rows_at_once):
            logits = self._logits(self._states[outputs])
            # One output may have thousands of samples, and each takes scratch space.
            for start in range(entries.start, entries.stop, self._rows_at_once):
                some = slice(start, min(start + self._rows_at_once, entries.stop))
                self._choose(logits, outputs.start, draws[some], records[some], adjusting, results[0, some])
                self._score(logits, outputs.start, rows[some], results[:, some], top[some])
            del logits
        found, alternatives = gpu.download(results), self._download_top(top)
        return lambda: SampledTokens(found()[0], found()[1].view(np.float32), alternatives())

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[Scored]:
        results, rows = self._gpu.empty(3, len(outputs), dtype=torch.int32), self._gpu.upload(outputs)
        best = self._gpu.empty(len(outputs), top, 2, dtype=torch.int32)
        self._gpu.upload(tokens.astype(np.int32), results[0])
        for own, some in chunks_of(outputs, self._rows_at_once):
            self._score(self._logits(self._states[own]), own.start, rows[some], results[:, some], best[some])
        found, alternatives = self._gpu.download(results), self._download_top(best)
        return lambda: Scored(found()[1].view(np.float32), found()[2] == 1, alternatives())

    def states(self) -> Pending[np.ndarray]:
        found = self._gpu.download(self._states.float())
        return lambda: found().copy()  # Pinned memory is scarce, and a long text's states are kept for many steps.

    def _upload_adjustments(self, adjustments: LogitBias) -> list[torch.Tensor]:
        arrays = adjustments.history, adjustments.biases["token"], adjustments.biases["amount"].astype(np.float32)
        # Triton takes no empty tensor.
        return [self._gpu.upload(each if len(each) else np.zeros(1, each.dtype)) for each in arrays]

    def _choose(
        self, logits: torch.Tensor, first: int, draws: SamplingBatch, records: torch.Tensor,
        adjusting: list[torch.Tensor] | None, out: torch.Tensor,
    ) -> None:  # fmt: skip
        """`logits` has a row for each output from `first` on."""
        gpu, count, scores, sizes = self._gpu, len(records), logits, (logits.shape[1], draws.vocabulary)
        floors, has_top_k = gpu.empty(count, dtype=torch.float32), draws.setting("top_k").any()
        scratch = gpu.empty(count, sizes[0], dtype=torch.int32) if adjusting or has_top_k else None
        if adjusting:
            masks = gpu.upload(draws.masks if draws.masks.size else np.zeros(1, np.int32))
            scores = gpu.empty(count, sizes[0], dtype=torch.float32)
            given = logits, records, masks, *adjusting
            self._launch(sampler.adjust, count, *given, scratch, scores, first, *sizes, draws.masks.shape[1])
            first = -1
        if has_top_k:
            self._launch(filters.find_floors, count, scores, records, scratch, floors, first, *sizes)
        self._launch(sampler.choose, count, scores, records, floors, out, self._drawn, first, *sizes)

    def _score(
        self, logits: torch.Tensor, first: int, rows: torch.Tensor, results: torch.Tensor, top: torch.Tensor
    ) -> None:
        """`results` is tokens, then room for their log-probabilities and for whether each is the greedy one."""
        arrays, sizes = (results[0], results[1].view(torch.float32), results[2]), (logits.shape[1], self._vocabulary)
        normalizers = self._gpu.empty(len(rows), 2, dtype=torch.float32)
        self._launch(sampler.score, len(rows), logits, rows, *arrays, normalizers, first, *sizes)
        if count := top.shape[1]:
            rounds = triton.next_power_of_2(max(2, triton.cdiv(self._vocabulary, filters.STEP.value)))
            self._launch(sampler.likeliest, len(rows), logits, rows, normalizers, top, first, *sizes, count, rounds)

    def _download_top(self, top: torch.Tensor) -> Pending[np.ndarray | None]:
        if not top.shape[1]:
            return lambda: None
        found = self._gpu.download(top)
        return lambda: found().view(ALTERNATIVE)[..., 0]

    def _launch(self, kernel: Any, count: int, *arguments: Any) -> None:
        self._gpu.launch(kernel, (count,), *arguments, num_stages=1, **with_all_registers(_WARPS))
