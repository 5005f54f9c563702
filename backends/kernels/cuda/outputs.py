"""A step's outputs on the GPU. Logits never leave it: only ids and log-probabilities do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.cuda import filters, sampler
from rowmill.backends.kernels.cuda.device import Gpu
from rowmill.backends.types.outputs import Drawn, Draws, Pending, Scored, chunks_of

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
        for rows, entries in chunks_of(draws.outputs, self._rows_at_once):
            logits = self._logits(self._states[rows])
            # One output may have thousands of samples, and each takes scratch space.
            for start in range(entries.start, entries.stop, self._rows_at_once):
                some = slice(start, min(start + self._rows_at_once, entries.stop))
                own_rows = self._gpu.upload(draws.outputs[some] - rows.start)
                self._choose(logits, own_rows, rows.start, draws[some], results[0, some])
                self._score(logits, own_rows, results[:, some])
            del logits
        found = self._gpu.download(results)
        return lambda: Drawn(found()[0], found()[1].view(np.float32))

    def score(self, outputs: np.ndarray, tokens: np.ndarray) -> Pending[Scored]:
        results = self._gpu.empty(3, len(outputs), dtype=torch.int32)
        self._gpu.upload(tokens.astype(np.int32), results[0])
        for rows, some in chunks_of(outputs, self._rows_at_once):
            self._score(
                self._logits(self._states[rows]), self._gpu.upload(outputs[some] - rows.start), results[:, some]
            )
        found = self._gpu.download(results)
        return lambda: Scored(found()[1].view(np.float32), found()[2] == 1)

    def states(self) -> Pending[np.ndarray]:
        found = self._gpu.download(self._states.float())
        return lambda: found().copy()  # Pinned memory is scarce, and a long text's states are kept for many steps.

    def _choose(self, logits: torch.Tensor, outputs: torch.Tensor, first: int, draws: Draws, out: torch.Tensor) -> None:
        gpu, count, sizes = self._gpu, len(outputs), (logits.shape[1], draws.vocabulary)
        settings, scores, rows = gpu.upload(draws.settings), logits, outputs
        if draws.masks.size or draws.histories.size:
            # Triton takes no empty tensor.
            masks = gpu.upload(draws.masks if draws.masks.size else np.zeros(1, np.int32))
            histories = gpu.upload(np.append(draws.histories, 0)), gpu.upload(draws.history_offsets)
            scores, rows = gpu.empty(count, sizes[0], dtype=torch.float32), gpu.upload(np.arange(count))
            words = draws.masks.shape[1]
            self._launch(sampler.adjust, count, logits, outputs, settings, masks, *histories, scores, *sizes, words)
        cuts = gpu.empty(count, dtype=torch.int64).zero_()
        if ((draws.setting("top_k") > 0) | (draws.setting("top_p") < 1)).any():
            candidates = gpu.empty(count, sizes[0], dtype=torch.int32)
            self._launch(filters.find_cuts, count, scores, rows, settings, candidates, cuts, *sizes)
        counters = gpu.upload(draws.counters.view(np.int64))
        self._launch(
            sampler.choose, count, scores, rows, outputs, settings, counters, cuts, out, self._drawn, *sizes, first
        )

    def _score(self, logits: torch.Tensor, rows: torch.Tensor, results: torch.Tensor) -> None:
        """`results` is tokens, then room for their log-probabilities and for whether each is the greedy one."""
        arrays = results[0], results[1].view(torch.float32), results[2]
        self._launch(sampler.score, len(rows), logits, rows, *arrays, logits.shape[1], self._vocabulary)

    def _launch(self, kernel: Any, count: int, *arguments: Any) -> None:
        self._gpu.launch(kernel, (count,), *arguments, num_warps=_WARPS, num_stages=1)
