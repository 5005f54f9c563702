"""Opens the packed engine, on the set of kernels that the route names."""

from array import array

import numpy as np
import torch

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.engine.loop import Engine
from rowmill.backends.engine.scheduler import PagedScheduler, Paging
from rowmill.backends.heads.embedding import EmbeddingHead
from rowmill.backends.heads.opening import open_head
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.outputs import compile_sampler
from rowmill.backends.kernels.protocol import Kernels
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.model.facts import ModelFacts, sentence_settings
from rowmill.backends.model.lora import Lora
from rowmill.backends.model.tensors import tensors_of
from rowmill.backends.model.weights import Checkpoint
from rowmill.backends.torch.checkpoint import load_model, refuse_slim
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.types.route import ModelFiles, Route
from rowmill.backends.types.sequence import Batch, Sequence, Span
from rowmill.schemas.job import DTYPE_BYTES

_AUTO_CACHE_TOKENS_PER_ROW = 2048


def open_model(files: ModelFiles, facts: ModelFacts, route: Route, device: str) -> Engine:
    checkpoint = _open_checkpoint(files, facts, route)
    if route.kernels == "cuda":
        from rowmill.backends.torch.cuda import open_cuda_decoder  # Triton comes only with torch's CUDA builds.

        decoder, paging = open_cuda_decoder(checkpoint, route, device, facts.context)
    else:
        decoder, paging = _open_decoder(checkpoint, route, device)
    checkpoint.finish()
    head = _embedding_head(facts, route) if route.task.kind == "embed" else open_head(files, facts, route)
    return Engine(PagedScheduler(paging, decoder.reserve), decoder, head, route.plans_ahead)


def _open_checkpoint(files: ModelFiles, facts: ModelFacts, route: Route) -> Checkpoint:
    refuse_slim(files)
    lora = Lora(files.adapter) if files.adapter else None
    if lora and lora.other_feature:
        # PEFT merges it, and needs the whole model in host memory for that.
        model = load_model(files, route.dtype, route.task.kind, facts.family)
        return Checkpoint(model.config, tensors_of(model.state_dict()), route.dtype)
    return Checkpoint.open(files.weights, facts.config, route.dtype, lora)


def _open_decoder(checkpoint: Checkpoint, route: Route, device: str) -> tuple[PackedDecoder, Paging]:
    kernels: Kernels = CpuKernels() if route.kernels == "cpu" else ReferenceKernels(device, getattr(torch, route.dtype))
    decoder = PackedDecoder(checkpoint, kernels, with_head=route.task.kind != "embed")
    token_bytes = checkpoint.architecture.cached_values * DTYPE_BYTES[route.dtype]
    paging = Paging.of(route, kernels.block_size, token_bytes, _AUTO_CACHE_TOKENS_PER_ROW)
    decoder.reserve(paging.blocks)
    # One token compiles the kernels now, as part of loading.
    decoder.forward(Batch([Span(Sequence(0, [0], 1, 1, blocks=array("i", [0])), 0, 1, 1)]))
    compile_sampler(route.task.kind)
    return decoder, paging


def _embedding_head(facts: ModelFacts, route: Route) -> EmbeddingHead:
    settings = sentence_settings(facts, route.task)
    pooler = Pooler(settings)

    @torch.inference_mode()
    def pool(states: np.ndarray) -> np.ndarray:
        # A copy of its own: torch's sums can follow an address's alignment.
        return pooler(torch.tensor(states)).numpy()

    return EmbeddingHead(pool, last_only=set(settings.poolings) == {"last"})
