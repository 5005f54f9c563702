"""Tests the CUDA kernels against the reference kernels, and against themselves in other batches.

Run as a module, it reads a pickled (architecture, dtype, device) from stdin, and prints a `Verdict` as JSON.
"""

import json
import pickle
import sys
import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.kernels.cuda.device import Gpu, Rows, open_device
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.kernels.cuda.linear import TILES, Tile
from rowmill.backends.kernels.cuda.outputs import CudaOutputs
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.protocol import Experts
from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.kernels.reference.sampler import draw_token
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.model.decoders.shapes import Architecture, ExpertShape
from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.torch.cuda import use_every_output
from rowmill.backends.torch.verdicts import Verdict
from rowmill.backends.types.outputs import BIAS, DrawSettings, LogitBias, SamplingBatch
from rowmill.backends.types.requests import GenerateRequest, RequestGroup, Sample, SamplingParams
from rowmill.backends.types.results import Generation, Result
from rowmill.backends.types.sequence import blocks_for
from rowmill.schemas.job import Dtype

_NEW_TOKENS = 3
# On a GPU the rows cross two segments of the softmax, and wrap every ring of buffers.
_PREFIX_TOKENS, _INTERPRETED_PREFIX_TOKENS = 2118, 70
# (max_rows, max_tokens, prefix sharing and graphs). Each runs on another tile of the matrix product.
_BATCHES = ((64, 256, True), (2, 256, False), (3, 50, True), (64, 128, False))
# The kernels may be this many times as far from float32 as the reference kernels are in the same dtype.
_MARGIN, _FLOOR = 3.0, 1e-4
_DRAWS = (
    DrawSettings(repetition_penalty=1.7),
    DrawSettings(1.5, presence_penalty=0.5, frequency_penalty=1.0),
    DrawSettings(2.0, top_k=9, repetition_penalty=0.6),
    DrawSettings(3.0, top_p=0.3, filter_before_temperature=True),
    DrawSettings(2.0, top_k=300, top_p=0.9, min_p=0.2),
)


def self_test(gpu: Gpu, architecture: Architecture, dtype: Dtype) -> Verdict:
    """Run a miniature model with random weights, and return the reproducibility level that the kernels reach."""
    started, weights = time.monotonic(), RandomWeights(architecture, dtype)
    requests = _requests(architecture, _PREFIX_TOKENS if gpu.is_real else _INTERPRETED_PREFIX_TOKENS)
    blocks = 6 * blocks_for(max(len(request.prompt) for request in requests) + _NEW_TOKENS, BLOCK) + 14

    def load(tile: Tile, rows: int, tokens: int, shortcuts: bool) -> tuple[CudaKernels, PackedDecoder, SchedulerConfig]:
        kernels = CudaKernels(gpu, getattr(torch, dtype), rows, tokens, shortcuts, [tile])
        decoder, states = PackedDecoder(weights, kernels), 8 * bool(architecture.state_bytes)
        decoder.reserve(blocks, states)
        return (
            kernels,
            decoder,
            SchedulerConfig(blocks, BLOCK, rows, tokens, prefix_sharing=shortcuts, num_states=states),
        )

    runs = [load(tile, *_BATCHES[index % len(_BATCHES)]) for index, tile in enumerate(TILES)]

    def launch_all() -> None:
        for kernels, decoder, _ in runs:
            use_every_output(kernels, decoder, "generate", kernels.launch_every_size(decoder.layers))

    def generate(_: CudaKernels, decoder: PackedDecoder, scheduler_config: SchedulerConfig) -> dict[str, Result]:
        scheduler = PagedScheduler(decoder.fit(scheduler_config), decoder.reserve)
        processor = GenerationProcessor(None, architecture.vocabulary, frozenset(), fork_at_once=True)
        engine = EngineCore(scheduler, decoder, processor, plan_ahead=True)
        return {
            result.key: result for output in engine.run([RequestGroup(0, [*requests])]) for _, result in output.results
        }

    def verdict() -> Verdict:
        has_experts = any(layer.experts for layer in architecture.layers)
        if problem := _sampler_problem(gpu) or (has_experts and _router_problem(gpu, dtype)):
            return Verdict(None, problem)
        distinct: list[dict[str, Result]] = []
        for run in runs:
            results = generate(*run)
            if results not in distinct:
                if problem := _decoder_problem(weights, dtype, requests, results):
                    return Verdict(None, problem)
                distinct.append(results)
        if len(distinct) == 1:
            return Verdict("row")
        if generate(*runs[0]) == distinct[0]:
            return Verdict("batch", "a row's bits follow its batch")
        return Verdict("none", "the same batch gives other bits each time")

    gpu.compile(launch_all)
    return replace(verdict(), seconds=time.monotonic() - started)


def _requests(architecture: Architecture, prefix_tokens: int) -> list[GenerateRequest]:
    """Four requests. Three share a prefix that ends inside a block, and one of those has two samples."""
    random = np.random.default_rng(0)
    lengths = prefix_tokens, 1, 9, 57, 20
    prefix, *endings = (tuple(random.integers(architecture.vocabulary, size=n).tolist()) for n in lengths)
    prompts = [*(prefix + ending for ending in endings[:-1]), endings[-1]]
    return [
        GenerateRequest(
            prompt, SamplingParams(_NEW_TOKENS), tuple(Sample(f"{row}.{n}", row / 2, n) for n in range(1 + (row == 1)))
        )
        for row, prompt in enumerate(prompts)
    ]


def _decoder_problem(
    weights: RandomWeights, dtype: Dtype, requests: list[GenerateRequest], results: dict[str, Result]
) -> str | None:
    references = [
        PackedDecoder(weights, ReferenceKernels("cpu", getattr(torch, name), 1)) for name in ("float32", dtype)
    ]
    error = reference_error = 0.0
    for request in requests:
        for result in map(results.__getitem__, request.keys):
            if not (isinstance(result, Generation) and result.token_ids):
                return "the decoder's values are not numbers"
            exact, rounded = (
                _logprobs(reference, [*request.prompt, *result.token_ids[:-1]]) for reference in references
            )
            error = max(error, np.abs(exact[range(_NEW_TOKENS), result.token_ids] - result.token_logprobs).max())
            reference_error = max(reference_error, np.abs(exact - rounded).max())
    if error > _MARGIN * reference_error + _FLOOR:
        return (
            f"the decoder's log-probabilities are off by {error:.2g}, and those of plain torch by {reference_error:.2g}"
        )
    return None


def _logprobs(decoder: PackedDecoder, tokens: list[int]) -> np.ndarray:
    """[new tokens, vocabulary]"""
    outputs = decoder.forward_single(tokens, _NEW_TOKENS)
    return torch.from_numpy(outputs.logits(slice(None))).log_softmax(-1).numpy()  # type: ignore[attr-defined]


def _router_problem(gpu: Gpu, dtype: Dtype) -> str | None:
    """Check the choice of experts, on small integers: they give exact scores in any dtype, and many ties."""
    random, shape = np.random.default_rng(0), ExpertShape(10, 3, 16)
    x, router = (random.integers(-1, 2, (rows, 16)).astype(np.float32) for rows in (70, shape.count))
    up, down = (random.normal(0, 0.25, (shape.count, rows, 16)).astype(np.float32) for rows in (32, 16))

    def mixed(kernels: Any, rows: Any) -> Any:
        matrices = kernels.matrix(router), kernels.matrix(up, gated=True), kernels.matrix(down)
        return kernels.mix_experts(rows, rows, Experts(shape, "silu", *matrices, kernels.vector(np.ones(10))), None)

    rows = Rows(gpu.upload(x).to(getattr(torch, dtype)), gpu.upload(np.array([len(x)], np.int32)))
    actual = mixed(CudaKernels(gpu, rows.values.dtype, 1, 1), rows).values.float().cpu()
    expected = mixed(ReferenceKernels("cpu", torch.float32), torch.from_numpy(x))
    return (
        None if torch.allclose(actual, expected, atol=0.03) else "the router chooses other experts than the plain one"
    )


def _sampler_problem(gpu: Gpu) -> str | None:
    random, count, size = np.random.default_rng(0), len(_DRAWS), 5120
    logits = random.normal(0, 2, (count, size)).astype(np.float32)
    histories = np.argsort(logits)[:, -20:].ravel()
    masks = random.integers(2**32, size=(count, size // 32), dtype=np.uint32).view(np.int32)
    biases = np.array(list(zip(histories, random.normal(0, 1, len(histories)), strict=True)), BIAS)
    ranges = np.arange(count)[:, None] * [40, 40, 40, 20, 20] + [0, 9, 40, 0, 20]
    logit_bias = LogitBias(histories.repeat(2), biases, ranges)
    sampling = replace(SamplingBatch.of(_DRAWS, size - 9), masks=masks, logit_bias=logit_bias, top=20)
    outputs = CudaOutputs(gpu, gpu.upload(logits), torch.clone, size, count, gpu.empty(count, dtype=torch.int32))
    tokens, logprobs, top = outputs.draw(sampling)()
    if tokens.tolist() != [draw_token(logits[draw], sampling, draw) for draw in range(count)]:
        return "the sampler draws other tokens than the plain one"
    if top is None or not np.array_equal(top["token"], histories.reshape(count, -1)[:, ::-1]):
        return "the sampler lists other alternatives than the likeliest"
    expected = torch.from_numpy(logits).log_softmax(-1).numpy()[range(count), tokens]
    return None if np.allclose(logprobs, expected, atol=_FLOOR) else "the sampler's log-probabilities are wrong"


def main() -> None:
    architecture, dtype, device = pickle.load(sys.stdin.buffer)
    print(json.dumps(asdict(self_test(open_device(device), architecture, dtype))))


if __name__ == "__main__":
    main()
