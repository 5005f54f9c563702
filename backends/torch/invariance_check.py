"""Checks that the loaded model's bits do not depend on the batch, before a CUDA job's first row.

The self-test's miniature is too small for some GPU faults, and compiles other binaries than the job's. So one long row
is computed alone, and again among hundreds of short ones with common prefixes, and the bits are compared.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from loguru import logger

from rowmill.backends.devices import interprets_cuda
from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.output_processors.embedding import EmbeddingProcessor
from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.torch.verdicts import Verdict, remember
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.requests import (
    EncodeRequest,
    GenerateRequest,
    Request,
    RequestGroup,
    Sample,
    SamplingParams,
)
from rowmill.schemas.errors import RunError

_NEW_TOKENS = 4
# How many of the short rows are computed alone too.
_COMPARED = 3


class _Sizes(NamedTuple):
    long_tokens: int
    short_rows: int
    # What the short rows have in common with the long one.
    prefix_tokens: int


def _sizes_for(execution: ExecutionConfig) -> _Sizes | None:
    """The sizes of the check, or None to skip it. Triton's interpreter is slow, so it checks little, and on request."""
    if execution.kernels != "cuda" or execution.level != "row":
        return None
    if not interprets_cuda():
        return _Sizes(4000, 600, 1100)
    return _Sizes(140, 5, 70) if os.environ.get("ROWMILL_CHECK_INTERPRETED") else None


def check_decoder(
    model_runner: Any,
    scheduler_config: SchedulerConfig,
    execution: ExecutionConfig,
    vocabulary: int,
    context: int | None,
) -> None:
    """Raise RunError if a packed decoder's bits depend on the batch. Its cache is overwritten."""
    if not (sizes := _sizes_for(execution)):
        return
    max_tokens = (
        min(context or np.inf, (scheduler_config.num_blocks - 2) * scheduler_config.block_size // 2) - _NEW_TOKENS
    )
    prompts = _prompts(sizes, int(min(sizes.long_tokens, max(2, max_tokens))), vocabulary)
    embeds = execution.task.kind == "embed"
    # With a small batch limit, a few full steps show as much as all the rows, and take less time.
    prompts = prompts[: 4 * scheduler_config.max_rows + _COMPARED]

    def request(key: int, stored: Any = ()) -> Request:
        if embeds:
            return EncodeRequest(str(key), prompts[key])
        return GenerateRequest(
            prompts[key], SamplingParams(_NEW_TOKENS), (Sample(str(key), 1.0, key, stored, replay=True),)
        )

    def run(requests: list[Request]) -> dict[str, Any]:
        processor = (
            EmbeddingProcessor(np.ravel, last_only=True)
            if embeds
            else GenerationProcessor(None, vocabulary, frozenset())
        )
        scheduler = PagedScheduler(replace(scheduler_config, speculation=None), model_runner.reserve)
        outputs = EngineCore(scheduler, model_runner, processor, execution.plans_ahead).run([RequestGroup(0, requests)])
        return {result.key: result for output in outputs for _, result in output.results}

    alone = {str(key): run([request(key)])[str(key)] for key in range(1 + _COMPARED)}
    # Alone, the long row was decoded token by token. Here all of its positions are sampled in one pass.
    together = run([request(0, getattr(alone["0"], "token_ids", ())), *map(request, range(1, len(prompts)))])
    # A row whose values overflow has failed in both.
    _require(all(together[key] == result for key, result in alone.items()), execution, prompts)


def check_encoder(
    encode: Callable[[list[EncodeRequest]], Pending[list[np.ndarray]]], execution: ExecutionConfig,
    vocabulary: int, context: int,
) -> None:  # fmt: skip
    """Like `check_decoder`, with as many short rows as one step takes."""
    if not (sizes := _sizes_for(execution)):
        return
    limits, length = execution.limits, min(sizes.long_tokens, context or sizes.long_tokens)
    prompts = _prompts(sizes._replace(prefix_tokens=0), length, vocabulary)[: limits.max_batch_rows]
    fitting = np.searchsorted(np.cumsum(list(map(len, prompts))), max(limits.max_batch_tokens, length), "right")
    requests = [EncodeRequest("", prompt, masks=(0,)) for prompt in prompts[:fitting]]
    together = encode(requests[::-1])()[::-1]
    alone = (encode([request])()[0] for request in requests[: 1 + _COMPARED])
    _require(
        all(np.array_equal(*pair, equal_nan=True) for pair in zip(alone, together, strict=False)),
        execution,
        prompts[:fitting],
    )


def _prompts(sizes: _Sizes, length: int, vocabulary: int) -> list[tuple[int, ...]]:
    """The long prompt, and then the short ones."""
    random = np.random.default_rng(0)
    long = random.integers(vocabulary, size=length).tolist()
    endings = (random.integers(vocabulary, size=1 + row % 23).tolist() for row in range(sizes.short_rows))
    return [tuple(long), *(tuple(long[: min(sizes.prefix_tokens, length // 2)] + end)[:length] for end in endings)]


def _require(same_bits: bool, execution: ExecutionConfig, prompts: list[tuple[int, ...]]) -> None:
    if not same_bits:
        problem = "at the model's real size, a row's bits follow its batch"
        remember(execution.self_test_key, Verdict(None, problem))
        raise RunError(
            f"The CUDA kernels are faulty on this GPU: {problem}. No row was computed with them. "
            "Run the same command again, and it goes on without them; or set hardware.batching: left_pad."
        )
    logger.debug(
        "A row of {:,} tokens has the same bits alone and among {:,} others", len(prompts[0]), len(prompts) - 1
    )
