"""Loads the packed decoder onto a GPU, and divides the GPU's memory between activations and the KV cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from loguru import logger

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.kernels.cuda.device import Gpu, open_device
from rowmill.backends.kernels.cuda.graphs import step_sizes
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.memory import if_it_fits
from rowmill.backends.torch.tensor_parallel import Peers
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import DrawSettings, LogitBias, SamplingBatch
from rowmill.backends.types.sequence import blocks_for

# The fraction of free memory that is left for loaded kernels, CUDA graph records and fragmentation.
_MARGIN = 0.03
# Steps are made smaller rather than leave the cache less than this fraction of free memory.
_MIN_FOR_CACHE = 0.5
# The logits, the adjusted scores and the sampler's scratch space, for each token of the vocabulary.
_SAMPLER_BYTES = 12
_USUAL_ROW_TOKENS = 8192
# The fraction of free memory that is left for a vision tower, whose needs vary with each image.
_FOR_TOWER = 0.1


def open_cuda_decoder(
    load: Callable[[CudaKernels], PackedDecoder],
    execution: ExecutionConfig,
    device: str,
    context: int | None,
    peers: Peers | None,
) -> tuple[PackedDecoder, SchedulerConfig]:
    """Load, compile and warm up the decoder, and size its cache.

    Under tensor parallelism all ranks call this together, and agree on the sizes.
    """
    agree, apart = (peers.least, peers.apart) if peers else (int, nullcontext)
    gpu, limits = open_device(device), execution.limits
    kernels = CudaKernels(
        gpu, getattr(torch, execution.dtype), limits.max_batch_rows, limits.max_batch_tokens, graphs=False
    )
    decoder = load(kernels)
    architecture, sizes = decoder.architecture, (decoder.token_bytes, decoder.architecture.state_bytes)
    row_tokens = execution.window.reach if execution.window else context or _USUAL_ROW_TOKENS
    # The cache's memory is allocated anyway, so every prefix stays until its blocks are needed. Waiting rows that share
    # a prefix start together, and a lone worker can take them early without leaving another idle.
    config = decoder.fit(
        SchedulerConfig.of(execution, BLOCK, sizes[0], blocks_for(row_tokens, BLOCK) * BLOCK, sizes[1])
    )
    config = replace(config, spare_blocks=None, backlog=limits.max_batch_rows if len(execution.devices) == 1 else 0)
    # Size the tables for the longest possible row: growing them later would drop every graph, with no memory left.
    kernels.reserve_tables(blocks_for(row_tokens, BLOCK))
    sizes_cache = execution.level == "row" and bool(limits.cache_is_ceiling)
    kernels.reserve(*((1, min(1, config.num_states)) if sizes_cache else (config.num_blocks, config.num_states)))
    use_outputs = partial(use_every_output, kernels, decoder, execution.task.kind)
    if_it_fits(lambda: gpu.compile(lambda: use_outputs(kernels.launch_every_size(decoder.layers))))
    if execution.level == "row":  # At other levels sizes decide bits, so they must not depend on free memory.
        sampler_bytes = _SAMPLER_BYTES * architecture.vocabulary * decoder.has_head
        free = gpu.free_memory() * (1 - _MARGIN - _FOR_TOWER * execution.images)
        tokens, spare_bytes = _fit_steps(
            gpu, kernels, decoder, config.max_tokens, free, sampler_bytes, sizes_cache, agree, apart
        )
        config = replace(config, max_tokens=tokens)
        if sizes_cache:
            config = config.within(spare_bytes, *sizes)
            config = replace(config, num_blocks=agree(_reserve_up_to(kernels, config.num_blocks, config.num_states)))
    kernels.reserve(config.num_blocks, config.num_states)
    kernels.graphs.enabled = execution.cuda_graphs
    for size in reversed(kernels.graphs.sizes):  # The largest first, so that the graphs share its memory.
        states = kernels.rehearse(size, decoder.layers)
    use_outputs(states)
    logger.debug(
        "The cache holds {:,} tokens, and a step up to {:,}",
        config.num_blocks * BLOCK,
        config.max_tokens,
    )
    return decoder, config


def _fit_steps(
    gpu: Gpu, kernels: CudaKernels, decoder: PackedDecoder, max_tokens: int, free: float, sampler_bytes: int,
    sizes_cache: bool, agree: Callable[[int], int], apart: Callable[[], AbstractContextManager[None]],
) -> tuple[int, int]:  # fmt: skip
    """The largest step that fits, in tokens, and the bytes that it leaves free.

    With `sizes_cache`, the cache is yet to be allocated from those bytes.
    """
    min_spare = agree(int(sizes_cache * _MIN_FOR_CACHE * free))
    for size in reversed(step_sizes(max_tokens)):
        kernels.graphs.sizes, kernels.logit_rows = step_sizes(size), min(kernels.logit_rows, size)
        rehearse = partial(kernels.rehearse, size, decoder.layers)
        with apart():
            # The first run also tunes the matrix products, so the second is measured.
            peak = None if if_it_fits(rehearse) is None else if_it_fits(partial(gpu.peak_memory, rehearse))
        # The graphs keep one step's memory, and each size runs once outside them.
        spare_bytes = agree(-1 if peak is None else int(free - 2 * peak - kernels.logit_rows * sampler_bytes))
        if spare_bytes >= min_spare:
            break
    if size < max_tokens:
        logger.warning("The GPU has little free memory, so a step has at most {} tokens. That changes no result.", size)
    return min(size, max_tokens), spare_bytes


def _reserve_up_to(kernels: CudaKernels, blocks: int, states: int) -> int:
    """Allocate the cache, halving it while it does not fit: another program may have taken memory meanwhile."""

    def reserve() -> int:
        kernels.reserve(blocks, states)
        return blocks

    while blocks > 1 and not if_it_fits(reserve):
        blocks //= 2
        logger.warning("The GPU has less free memory than a moment ago, so the cache is halved")
    return max(1, blocks)


def use_every_output(kernels: CudaKernels, decoder: PackedDecoder, task: str, states: torch.Tensor) -> None:
    """Launch every kernel that the task can need after a step, so that all are compiled before the first row."""
    if not decoder.has_head:
        return
    # Which tile computes the logits follows how many rows there are.
    states, zero = states.new_zeros(kernels.logit_rows, states.shape[1]), np.zeros(1, np.int64)
    for rows in reversed(range(kernels.graphs.sizes[0], kernels.logit_rows + 1, kernels.graphs.sizes[0])):
        decoder.outputs(states).score(zero + rows - 1, zero, top=1)()
    if task == "generate":
        sampling = SamplingBatch.of([DrawSettings(temperature=1, top_k=1)], decoder.architecture.vocabulary)
        decoder.outputs(states).draw(replace(sampling, logit_bias=LogitBias.none(1)))()
