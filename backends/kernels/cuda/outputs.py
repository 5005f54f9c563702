"""A step's outputs on the GPU. Logits never leave it: only ids and log-probabilities do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton

from rowmill.backends.kernels.cuda import filters, sampler
from rowmill.backends.kernels.cuda.device import Gpu
from rowmill.backends.types.outputs import ALTERNATIVE, Drawn, Draws, Pending, Scored, Shifts, chunks_of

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

    def draw(self, draws: Draws) -> Pending[Drawn]:
        results = self._gpu.empty(3, len(draws.outputs), dtype=torch.int32)
        top = self._gpu.empty(len(draws.outputs), draws.top, 2, dtype=torch.int32)
        for rows, entries in chunks_of(draws.outputs, self._rows_at_once):
            logits = self._logits(self._states[rows])
            # One output may have thousands of samples, and each takes scratch space.
            for start in range(entries.start, entries.stop, self._rows_at_once):
                some = slice(start, min(start + self._rows_at_once, entries.stop))
                own_rows = self._gpu.upload(draws.outputs[some] - rows.start)
                self._choose(logits, own_rows, rows.start, draws[some], results[0, some])
                self._score(logits, own_rows, results[:, some], top[some])
            del logits
        found, alternatives = self._gpu.download(results), self._download_top(top)
        return lambda: Drawn(found()[0], found()[1].view(np.float32), alternatives())

    def score(self, outputs: np.ndarray, tokens: np.ndarray, top: int = 0) -> Pending[Scored]:
        results = self._gpu.empty(3, len(outputs), dtype=torch.int32)
        best = self._gpu.empty(len(outputs), top, 2, dtype=torch.int32)
        self._gpu.upload(tokens.astype(np.int32), results[0])
        for rows, some in chunks_of(outputs, self._rows_at_once):
            own_rows = self._gpu.upload(outputs[some] - rows.start)
            self._score(self._logits(self._states[rows]), own_rows, results[:, some], best[some])
        found, alternatives = self._gpu.download(results), self._download_top(best)
        return lambda: Scored(found()[1].view(np.float32), found()[2] == 1, alternatives())

    def states(self) -> Pending[np.ndarray]:
        found = self._gpu.download(self._states.float())
        return lambda: found().copy()  # Pinned memory is scarce, and a long text's states are kept for many steps.

    def _choose(self, logits: torch.Tensor, outputs: torch.Tensor, first: int, draws: Draws, out: torch.Tensor) -> None:
        gpu, count, sizes = self._gpu, len(outputs), (logits.shape[1], draws.vocabulary)
        settings, scores, rows = gpu.upload(draws.settings), logits, outputs
        if draws.masks.size or draws.histories.size or draws.shifts:
            # Triton takes no empty tensor.
            masks = gpu.upload(draws.masks if draws.masks.size else np.zeros(1, np.int32))
            histories = gpu.upload(np.append(draws.histories, 0)), gpu.upload(draws.history_offsets)
            scores, rows = gpu.empty(count, sizes[0], dtype=torch.float32), gpu.upload(np.arange(count))
            tokens, amounts, offsets = draws.shifts or Shifts.none(count)
            shifts = (gpu.upload(each) for each in (np.pad(tokens, (0, 1)), np.pad(amounts, (0, 1)), offsets))
            given = logits, outputs, settings, masks, *histories, *shifts
            self._launch(sampler.adjust, count, *given, scores, *sizes, draws.masks.shape[1])
        cuts = gpu.empty(count, dtype=torch.int64).zero_()
        if ((draws.setting("top_k") > 0) | (draws.setting("top_p") < 1)).any():
            candidates = gpu.empty(count, sizes[0], dtype=torch.int32)
            self._launch(filters.find_cuts, count, scores, rows, settings, candidates, cuts, *sizes)
        counters = gpu.upload(draws.counters.view(np.int64))
        self._launch(
            sampler.choose, count, scores, rows, outputs, settings, counters, cuts, out, self._drawn, *sizes, first
        )

    def _score(self, logits: torch.Tensor, rows: torch.Tensor, results: torch.Tensor, top: torch.Tensor) -> None:
        """`results` is tokens, then room for their log-probabilities and for whether each is the greedy one."""
        arrays = results[0], results[1].view(torch.float32), results[2]
        normalizers, sizes = self._gpu.empty(len(rows), 2, dtype=torch.float32), (logits.shape[1], self._vocabulary)
        self._launch(sampler.score, len(rows), logits, rows, *arrays, normalizers, *sizes)
        if count := top.shape[1]:
            rounds = triton.next_power_of_2(max(2, triton.cdiv(self._vocabulary, filters.STEP.value)))
            self._launch(sampler.likeliest, len(rows), logits, rows, normalizers, top, *sizes, count, rounds)

    def _download_top(self, top: torch.Tensor) -> Pending[np.ndarray | None]:
        if not top.shape[1]:
            return lambda: None
        found = self._gpu.download(top)
        return lambda: found().view(ALTERNATIVE)[..., 0]

    def _launch(self, kernel: Any, count: int, *arguments: Any) -> None:
        self._gpu.launch(kernel, (count,), *arguments, num_warps=_WARPS, num_stages=1)
