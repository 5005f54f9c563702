"""Puts an engine together for one replica."""

from typing import Any

import numba
import numpy as np
import torch

from rowmill.backends.api import Backend, ModelFiles, Route
from rowmill.backends.blocks import BLOCK
from rowmill.backends.cpu.kernels import CpuKernels
from rowmill.backends.decoder import Kernels, PackedDecoder
from rowmill.backends.devices import return_freed_memory
from rowmill.backends.engine import Engine
from rowmill.backends.heads import open_head
from rowmill.backends.padded_scheduler import PaddedScheduler
from rowmill.backends.scheduler import PagedScheduler
from rowmill.backends.sequence import OutOfMemoryError, Scheduler, Sequence, Span, Step, Stepper
from rowmill.backends.support import read_facts
from rowmill.backends.torch.architectures import convert
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.kernels import TorchKernels
from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.torch.segments import SegmentModel, load_network
from rowmill.schemas.errors import JobError

_AUTO_CACHE_TOKENS_PER_ROW = 2048


def open_backend(files: ModelFiles, route: Route, replica: int) -> Backend:
    device, limits = route.devices[replica], route.limits
    torch.set_num_threads(limits.threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    # Two thread pools that take turns on the same cores would spin against each other.
    torch_computes_here = device == "cpu" and route.level != "row"
    numba.set_num_threads(1 if torch_computes_here else min(limits.threads, numba.config.NUMBA_NUM_THREADS))
    facts = read_facts(files)
    stepper: Stepper
    scheduler: Scheduler
    try:
        if route.engine == "packed":
            stepper, scheduler = _packed(load_model(files, route.dtype), route, device)
        else:
            stepper = padded = (
                SegmentModel(load_network(files, facts.config, route.dtype).to(device), route.window)
                if route.window
                else PaddedModel(load_model(files, route.dtype).to(device), facts.rotary_threshold)
            )
            scheduler = PaddedScheduler(limits.max_batch_rows, limits.max_batch_tokens, padded.rules)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise JobError(
            f"The model and its cache do not fit on {device}. Use a smaller model.dtype or hardware.cache_memory."
        ) from None
    return_freed_memory()
    return Engine(scheduler, _MemoryGuard(stepper), open_head(files, facts, route))


def _packed(model: Any, route: Route, device: str) -> tuple[Stepper, Scheduler]:
    kernels: Kernels = CpuKernels() if route.level == "row" else TorchKernels(device)
    weights, limits = convert(model, kernels), route.limits
    block_bytes = 2 * len(weights.layers) * weights.kv_heads * weights.head_size * BLOCK * model.dtype.itemsize
    blocks = limits.cache_bytes // block_bytes
    if route.cache_is_ceiling:
        blocks = min(blocks, limits.max_batch_rows * _AUTO_CACHE_TOKENS_PER_ROW // BLOCK)
    blocks = max(1, blocks)
    decoder = PackedDecoder(weights, kernels)
    # One token allocates the cache and compiles the kernels now, as part of loading.
    decoder.forward(Step([Span(Sequence(0, [0], 1, 1, blocks=[0]), 0, 1, 1)], blocks=blocks))
    mix_groups = route.level == "row"
    return decoder, PagedScheduler(
        blocks, limits.max_batch_rows, limits.max_batch_tokens, route.prefix_sharing, mix_groups, route.window
    )


def _is_out_of_memory(error: BaseException) -> bool:
    # MPS and the CPU allocator raise a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory", "Invalid buffer size")
    )


class _MemoryGuard:
    """Gives every device's way of running out of memory the one name that the engine knows."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def forward(self, step: Step) -> Any:
        try:
            return self._stepper.forward(step)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
        # Raised out here, where the failed step's tensors are no longer held by a traceback.
        raise OutOfMemoryError

    def logits(self, states: Any) -> np.ndarray:
        return self._stepper.logits(states)
