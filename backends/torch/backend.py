"""Puts an engine together for one replica."""

from typing import Any

import numba
import numpy as np
import torch

from rowmill.backends.devices import is_out_of_memory, return_freed_memory
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.engine.loop import Engine
from rowmill.backends.engine.padded_scheduler import PaddedScheduler
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.heads.opening import open_head
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.protocol import Kernels
from rowmill.backends.kernels.reference.kernels import TorchKernels
from rowmill.backends.model.facts import ModelFacts, read_facts
from rowmill.backends.model.families import DECODING
from rowmill.backends.torch.architectures import convert
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.torch.segments import SegmentModel, load_network
from rowmill.backends.torch.seq2seq import Seq2SeqModel, SourceHead
from rowmill.backends.torch.text_encoder import open_text_encoder
from rowmill.backends.torch.vision import open_image_encoder
from rowmill.backends.types.route import Backend, ModelFiles, Route
from rowmill.backends.types.sequence import OutOfMemoryError, Scheduler, Sequence, Span, Step, Stepper
from rowmill.schemas.errors import JobError

_AUTO_CACHE_TOKENS_PER_ROW = 2048


def open_backend(files: ModelFiles, route: Route, replica: int) -> Backend:
    device, limits = route.devices[replica], route.limits
    torch.set_num_threads(limits.threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    facts = read_facts(files)
    try:
        backend = _open(files, facts, route, device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            f"The model and its cache do not fit on {device}. Use a smaller model.dtype or hardware.cache_memory."
        ) from None
    if route.level == "row":
        torch.set_num_threads(1)  # It runs only an encoder's heads, where its thread count would decide bits.
    # Two thread pools that take turns on the same cores would spin against each other.
    torch_computes_here = device == "cpu" and route.level != "row"
    numba.set_num_threads(1 if torch_computes_here else min(limits.threads, numba.config.NUMBA_NUM_THREADS))
    return_freed_memory()
    return backend


def _open(files: ModelFiles, facts: ModelFacts, route: Route, device: str) -> Backend:
    if route.task.kind not in DECODING:
        return (open_image_encoder if facts.reads_images else open_text_encoder)(files, facts, route, device)
    head = open_head(files, facts, route)
    padded: PaddedModel | SegmentModel
    if facts.own_window and route.window:
        padded = SegmentModel(load_network(files, facts.config, route.dtype).to(device), route.window)
    else:
        model = load_model(files, route.dtype, route.task.kind, facts.family)
        if route.engine == "packed":
            stepper, scheduler = _packed(model, route, device)
            return Engine(scheduler, _MemoryGuard(stepper), head)
        padded = (Seq2SeqModel if facts.family == "seq2seq" else PaddedModel)(model.to(device), facts.rotary_threshold)
        head = SourceHead(head, model) if facts.family == "seq2seq" else head
    scheduler = PaddedScheduler(route.limits.max_batch_rows, route.limits.max_batch_tokens, padded.rules)
    return Engine(scheduler, _MemoryGuard(padded), head)


def _packed(model: Any, route: Route, device: str) -> tuple[Stepper, Scheduler]:
    kernels: Kernels = CpuKernels() if route.level == "row" else TorchKernels(device)
    weights = convert(model, kernels)
    token_bytes = 2 * len(weights.layers) * weights.kv_heads * weights.head_size * model.dtype.itemsize
    scheduler = PagedScheduler.for_route(route, token_bytes, _AUTO_CACHE_TOKENS_PER_ROW)
    decoder = PackedDecoder(weights, kernels)
    # One token allocates the cache and compiles the kernels now, as part of loading.
    decoder.forward(Step([Span(Sequence(0, [0], 1, 1, blocks=[0]), 0, 1, 1)], blocks=scheduler.table.capacity))
    return decoder, scheduler


class _MemoryGuard:
    """Gives every device's way of running out of memory the one name that the engine knows."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def forward(self, step: Step) -> Any:
        try:
            return self._stepper.forward(step)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        # Raised out here, where the failed step's tensors are no longer held by a traceback.
        raise OutOfMemoryError

    def logits(self, states: Any) -> np.ndarray:
        return self._stepper.logits(states)
