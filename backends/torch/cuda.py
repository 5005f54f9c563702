"""Loads the packed decoder onto a GPU, and shares its memory out between the steps and the cache."""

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
from rowmill.backends.torch.peers import Peers
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import DrawSettings, LogitBias, SamplingBatch
from rowmill.backends.types.sequence import blocks_for

# The share of the free memory that is left for loaded kernels, the graphs' own records and fragments.
_MARGIN = 0.03
# Smaller steps are better than a cache that has less than this share.
_MIN_FOR_CACHE = 0.5
# The logits, the adjusted scores and the sampler's scratch space, for each token of the vocabulary.
_SAMPLER_BYTES = 12
_USUAL_ROW_TOKENS = 8192
# The share of the free memory that is left for a vision tower's steps, whose size follows each image.
_FOR_TOWER = 0.1


def open_cuda_decoder(
    load: Callable[[CudaKernels], PackedDecoder],
    execution: ExecutionConfig,
    device: str,
    context: int | None,
    peers: Peers | None,
) -> tuple[PackedDecoder, SchedulerConfig]:
    """The shares of a split model call this together, and come to the same sizes."""
    agree, apart = (peers.least, peers.apart) if peers else (int, nullcontext)
    gpu, limits = open_device(device), execution.limits
    kernels = CudaKernels(
        gpu, getattr(torch, execution.dtype), limits.max_batch_rows, limits.max_batch_tokens, graphs=False
    )
    decoder = load(kernels)
    architecture, sizes = decoder.architecture, (decoder.token_bytes, decoder.architecture.state_bytes)
    row_tokens = execution.window.reach if execution.window else context or _USUAL_ROW_TOKENS
    # The cache has its memory anyway, so every prefix stays until its room is needed. Waiting rows that share one
    # start together, and a lone worker can take them early without leaving another idle.
    scheduler_config = decoder.fit(
        SchedulerConfig.of(execution, BLOCK, sizes[0], blocks_for(row_tokens, BLOCK) * BLOCK, sizes[1])
    )
    scheduler_config = replace(
        scheduler_config, spare_blocks=None, backlog=limits.max_batch_rows if len(execution.devices) == 1 else 0
    )
    # For the longest row that there can be: growing later would drop every graph, when the cache has all the memory.
    kernels.reserve_tables(blocks_for(row_tokens, BLOCK))
    shared = execution.level == "row" and bool(limits.cache_is_ceiling)
    kernels.reserve(
        *(
            (1, min(1, scheduler_config.num_states))
            if shared
            else (scheduler_config.num_blocks, scheduler_config.num_states)
        )
    )
    use_outputs = partial(use_every_output, kernels, decoder, execution.task.kind)
    if_it_fits(lambda: gpu.compile(lambda: use_outputs(kernels.launch_every_size(decoder.layers))))
    if execution.level == "row":  # At any other, sizes decide bits and must not follow what happens to be free.
        sampler_bytes = _SAMPLER_BYTES * architecture.vocabulary * decoder.has_head
        free = gpu.free_memory() * (1 - _MARGIN - _FOR_TOWER * execution.images)
        tokens, left = _fit_steps(
            gpu, kernels, decoder, scheduler_config.max_tokens, free, sampler_bytes, shared, agree, apart
        )
        scheduler_config = replace(scheduler_config, max_tokens=tokens)
        if shared:
            scheduler_config = scheduler_config.within(left, *sizes)
            scheduler_config = replace(
                scheduler_config,
                num_blocks=agree(_reserve_up_to(kernels, scheduler_config.num_blocks, scheduler_config.num_states)),
            )
    kernels.reserve(scheduler_config.num_blocks, scheduler_config.num_states)
    kernels.graphs.enabled = execution.cuda_graphs
    for size in reversed(kernels.graphs.sizes):  # The largest first, so that the graphs share its memory.
        states = kernels.rehearse(size, decoder.layers)
    use_outputs(states)
    logger.debug(
        "The cache holds {:,} tokens, and a step up to {:,}",
        scheduler_config.num_blocks * BLOCK,
        scheduler_config.max_tokens,
    )
    return decoder, scheduler_config


def _fit_steps(
    gpu: Gpu, kernels: CudaKernels, decoder: PackedDecoder, most: int, free: float, sampler_bytes: int, shared: bool,
    agree: Callable[[int], int], apart: Callable[[], AbstractContextManager[None]],
) -> tuple[int, int]:  # fmt: skip
    """The most tokens that a step can have, and the memory that this leaves. `shared`: the cache needs its part."""
    least = agree(int(shared * _MIN_FOR_CACHE * free))
    for size in reversed(step_sizes(most)):
        kernels.graphs.sizes, kernels.logit_rows = step_sizes(size), min(kernels.logit_rows, size)
        rehearse = partial(kernels.rehearse, size, decoder.layers)
        with apart():
            # The first time, it also tunes its products.
            peak = None if if_it_fits(rehearse) is None else if_it_fits(partial(gpu.peak_memory, rehearse))
        # The graphs keep one step's memory, and each size runs once outside them.
        left = agree(-1 if peak is None else int(free - 2 * peak - kernels.logit_rows * sampler_bytes))
        if left >= least:
            break
    if size < most:
        logger.warning("The GPU has little free memory, so a step has at most {} tokens. That changes no result.", size)
    return min(size, most), left


def _reserve_up_to(kernels: CudaKernels, blocks: int, states: int) -> int:
    """Another program may have taken memory since it was measured."""

    def reserve() -> int:
        kernels.reserve(blocks, states)
        return blocks

    while blocks > 1 and not if_it_fits(reserve):
        blocks //= 2
        logger.warning("The GPU has less free memory than a moment ago, so the cache is halved")
    return max(1, blocks)


def use_every_output(kernels: CudaKernels, decoder: PackedDecoder, task: str, states: torch.Tensor) -> None:
    """Launch each kernel that the task can need after a step, on states as wide as these."""
    if not decoder.has_head:
        return
    # Which tile computes the logits follows how many rows there are.
    states, zero = states.new_zeros(kernels.logit_rows, states.shape[1]), np.zeros(1, np.int64)
    for rows in reversed(range(kernels.graphs.sizes[0], kernels.logit_rows + 1, kernels.graphs.sizes[0])):
        decoder.outputs(states).score(zero + rows - 1, zero, top=1)()
    if task == "generate":
        draws = SamplingBatch.of([DrawSettings(temperature=1, top_k=1)], decoder.architecture.vocabulary)
        decoder.outputs(states).draw(replace(draws, logit_bias=LogitBias.none(1)))()
