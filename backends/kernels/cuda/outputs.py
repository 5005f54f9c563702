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
    ScoredTokens,
    chunks_of,
)

_WARPS = 16


class CudaOutputs:
    """`Outputs` that are sampled and scored on the GPU."""

    def __init__(
        self,
        gpu: Gpu,
        states: torch.Tensor,
        logits: Callable[[torch.Tensor], torch.Tensor],
        vocabulary: int,
        rows_at_once: int,
        drawn: torch.Tensor,
    ) -> None:
        """`logits` maps a slice of `states` to float32 [rows, `vocabulary` or more]. `drawn` feeds the next step."""
        self._gpu, self._states, self._logits = gpu, states, logits
        self._vocabulary, self._rows_at_once, self._drawn = vocabulary, rows_at_once, drawn

    def draw(self, sampling: SamplingBatch) -> Pending[SampledTokens]:
        gpu, count = self._gpu, len(sampling.outputs)
        results, top = gpu.empty(3, count, dtype=torch.int32), gpu.empty(count, sampling.top, 2, dtype=torch.int32)
        logit_bias = sampling.logit_bias or LogitBias.none(count)
        fields = (
            sampling.settings.view(np.int64),
            sampling.outputs[:, None],
            sampling.counters.view(np.int64),
            logit_bias.ranges,
        )
        records, rows = gpu.upload(np.concatenate(fields, axis=1)), gpu.upload(sampling.outputs)
        bias_arrays = self._upload_logit_bias(logit_bias) if sampling.masks.size or sampling.logit_bias else None
        for outputs, entries in chunks_of(sampling.outputs, self._rows_at_once):
            logits = self._logits(self._states[outputs])
            # One output may have thousands of samples, and each takes scratch space.
            for start in range(entries.start, entries.stop, self._rows_at_once):
                part = slice(start, min(start + self._rows_at_once, entries.stop))
                self._choose(logits, outputs.start, sampling[part], records[part], bias_arrays, results[0, part])
                self._score(logits, outputs.start, rows[part], results[:, part], top[part])
            del logits
        downloaded, alternatives = gpu.download(results), self._download_top(top)
        return lambda: SampledTokens(downloaded()[0], downloaded()[1].view(np.float32), alternatives())

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[ScoredTokens]:
        results, rows = self._gpu.empty(3, len(outputs), dtype=torch.int32), self._gpu.upload(outputs)
        best = self._gpu.empty(len(outputs), top, 2, dtype=torch.int32)
        self._gpu.upload(tokens.astype(np.int32), results[0])
        for chunk, part in chunks_of(outputs, self._rows_at_once):
            self._score(self._logits(self._states[chunk]), chunk.start, rows[part], results[:, part], best[part])
        downloaded, alternatives = self._gpu.download(results), self._download_top(best)
        return lambda: ScoredTokens(downloaded()[1].view(np.float32), downloaded()[2] == 1, alternatives())

    def states(self) -> Pending[np.ndarray]:
        downloaded = self._gpu.download(self._states.float())
        return lambda: downloaded().copy()  # Pinned memory is scarce, and a long text's states are kept for many steps.

    def _upload_logit_bias(self, logit_bias: LogitBias) -> list[torch.Tensor]:
        arrays = logit_bias.history, logit_bias.biases["token"], logit_bias.biases["amount"].astype(np.float32)
        # Triton takes no empty tensor.
        return [self._gpu.upload(array if len(array) else np.zeros(1, array.dtype)) for array in arrays]

    def _choose(
        self, logits: torch.Tensor, first: int, sampling: SamplingBatch, records: torch.Tensor,
        bias_arrays: list[torch.Tensor] | None, out: torch.Tensor,
    ) -> None:  # fmt: skip
        """`logits` has a row for each output from `first` on."""
        gpu, count, scores, sizes = self._gpu, len(records), logits, (logits.shape[1], sampling.vocabulary)
        floors, has_top_k = gpu.empty(count, dtype=torch.float32), sampling.setting("top_k").any()
        scratch = gpu.empty(count, sizes[0], dtype=torch.int32) if bias_arrays or has_top_k else None
        if bias_arrays:
            masks = gpu.upload(sampling.masks if sampling.masks.size else np.zeros(1, np.int32))
            scores = gpu.empty(count, sizes[0], dtype=torch.float32)
            arguments = logits, records, masks, *bias_arrays
            self._launch(sampler.adjust, count, *arguments, scratch, scores, first, *sizes, sampling.masks.shape[1])
            first = -1
        if has_top_k:
            self._launch(filters.find_floors, count, scores, records, scratch, floors, first, *sizes)
        self._launch(sampler.choose, count, scores, records, floors, out, self._drawn, first, *sizes)

    def _score(
        self, logits: torch.Tensor, first: int, rows: torch.Tensor, results: torch.Tensor, top: torch.Tensor
    ) -> None:
        """`results` has three rows: the tokens, and room for their log-probabilities and greedy flags."""
        arrays, sizes = (results[0], results[1].view(torch.float32), results[2]), (logits.shape[1], self._vocabulary)
        normalizers = self._gpu.empty(len(rows), 2, dtype=torch.float32)
        self._launch(sampler.score, len(rows), logits, rows, *arrays, normalizers, first, *sizes)
        if count := top.shape[1]:
            rounds = triton.next_power_of_2(max(2, triton.cdiv(self._vocabulary, filters.STEP.value)))
            self._launch(sampler.likeliest, len(rows), logits, rows, normalizers, top, first, *sizes, count, rounds)

    def _download_top(self, top: torch.Tensor) -> Pending[np.ndarray | None]:
        if not top.shape[1]:
            return lambda: None
        downloaded = self._gpu.download(top)
        return lambda: downloaded().view(ALTERNATIVE)[..., 0]

    def _launch(self, kernel: Any, count: int, *arguments: Any) -> None:
        self._gpu.launch(kernel, (count,), *arguments, num_stages=1, **with_all_registers(_WARPS))
