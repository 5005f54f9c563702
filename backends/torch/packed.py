"""Opens the packed engine for a decoder, on the kernels that the execution config names."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.engine.layers import TensorParallelGroup
from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.outputs import compile_sampler
from rowmill.backends.kernels.cpu.precompile import precompiling
from rowmill.backends.kernels.protocol import Kernels
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.model.decoders.sharding import ShardedWeights
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import ModelFacts, sentence_settings
from rowmill.backends.model.lora import Lora
from rowmill.backends.model.tensors import tensors_of
from rowmill.backends.output_processors.embedding import EmbeddingProcessor
from rowmill.backends.output_processors.factory import open_processor
from rowmill.backends.output_processors.images import ImageOutputProcessor
from rowmill.backends.torch.checkpoint import load_model, refuse_slim
from rowmill.backends.torch.invariance_check import check_decoder
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.torch.tensor_parallel import Leader, Peers, SplitDecoder
from rowmill.backends.torch.vision_tower import VisionTower
from rowmill.backends.types.batch import OutputProcessor
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles

_AUTO_CACHE_TOKENS_PER_ROW = 2048


def open_model(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> EngineCore:
    leader = Leader(files, execution, device) if execution.mesh[1] > 1 else None
    checkpoint, merged = open_checkpoint(files, facts, execution)
    # Before the cache takes the memory that is left.
    tower = VisionTower(files, facts, execution, device, merged) if execution.images and facts.vision else None
    del merged

    def processor_for(execution: ExecutionConfig) -> OutputProcessor:
        processor = (_embedding_processor if execution.task.kind == "embed" else open_processor)(
            files, facts, execution
        )
        if tower is None or facts.vision is None:
            return processor
        return ImageOutputProcessor(processor, bool(facts.vision.two_way_tokens), tower.features, tower.expect)

    processor = processor_for(execution)
    decoder, scheduler_config = open_decoder(checkpoint, facts, execution, device, leader)
    checkpoint.finish()
    model_runner = SplitDecoder(decoder, leader) if leader else decoder
    check_decoder(model_runner, scheduler_config, execution, decoder.architecture.vocabulary, facts.context)
    return EngineCore(
        PagedScheduler(scheduler_config, model_runner.reserve),
        model_runner,
        processor,
        execution.plans_ahead,
        processor_for,
    )


def open_checkpoint(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> tuple[Checkpoint, Any]:
    """The model's weights, and the transformers model if PEFT had to load it to merge an adapter."""
    refuse_slim(files)
    lora = Lora(files.adapter) if files.adapter else None
    options: dict[str, Any] = {"weights": execution.weights, "mxfp4": execution.mxfp4}
    if lora and (lora.other_feature or execution.images):
        # PEFT merges it, and needs the whole model in host memory for that.
        model = load_model(files, execution.dtype, execution.task.kind, facts.family, execution.images)
        return Checkpoint(model.config, tensors_of(model.state_dict()), execution.dtype, None, **options), model
    return Checkpoint.open(files.weights, facts.config, execution.dtype, lora, **options), None


def open_decoder(
    checkpoint: Checkpoint, facts: ModelFacts, execution: ExecutionConfig, device: str, peers: Peers | None
) -> tuple[PackedDecoder, SchedulerConfig]:
    """The decoder, loaded and compiled, and the sizes of its cache. Every tensor-parallel rank calls this."""
    vision, is_first = facts.vision if execution.images else None, not (peers and peers.rank)
    if vision:
        max_tokens = max(execution.limits.max_batch_tokens, vision.two_way_tokens)
        execution = replace(execution, limits=execution.limits.model_copy(update={"max_batch_tokens": max_tokens}))
    windows = [shape.window or 0 for shape in checkpoint.architecture.attentions]
    build = partial(
        PackedDecoder,
        ShardedWeights(checkpoint, peers.rank, peers.count) if peers else checkpoint,
        with_head=execution.task.kind != "embed" and is_first,
        # XL memory moves whole blocks, and bounds them itself.
        slides=not execution.window and max(windows) < (facts.context or np.inf),
        deep_images=vision.deep_layers if vision else 0,
        parallel_group=TensorParallelGroup(peers.rank, peers.sum) if peers else None,
    )

    def load(kernels: Kernels) -> PackedDecoder:
        decoder = build(kernels)
        if peers:
            peers.connect()
        return decoder

    if execution.kernels == "cuda":
        from rowmill.backends.torch.cuda import open_cuda_decoder  # Triton comes only with torch's CUDA builds.

        return open_cuda_decoder(load, execution, device, facts.context, peers)
    if execution.kernels == "cpu":
        with precompiling(execution.task.kind, execution.samples, execution.weights, execution.limits.threads):
            decoder = load(cpu_kernels := CpuKernels(execution.weights))
            cpu_kernels.compile_products()
        kernels: Kernels = cpu_kernels
        token_bytes = cpu_kernels.token_bytes if execution.weights.is_integer else decoder.token_bytes
    else:
        decoder = load(kernels := ReferenceKernels(device, getattr(torch, execution.dtype)))
        token_bytes = decoder.token_bytes
    sizes = kernels.block_size, token_bytes, _AUTO_CACHE_TOKENS_PER_ROW, decoder.architecture.state_bytes
    scheduler_config = decoder.fit(SchedulerConfig.of(execution, *sizes))
    decoder.reserve(scheduler_config.num_blocks, scheduler_config.num_states)
    decoder.forward_single([0], 1)  # Compiles the kernels now, as part of loading.
    if is_first:
        compile_sampler(execution.task.kind, execution.samples)
    return decoder, scheduler_config


def _embedding_processor(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig) -> EmbeddingProcessor:
    settings = sentence_settings(facts, execution.task)
    pooler = Pooler(settings, files)

    @torch.inference_mode()
    def pool(states: np.ndarray) -> np.ndarray:
        # Copy the states: torch's sums can depend on an address's alignment.
        return pooler(torch.tensor(states)).numpy()

    return EmbeddingProcessor(pool, last_only=set(settings.poolings) == {"last"})
