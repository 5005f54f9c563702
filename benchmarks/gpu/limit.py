"""The least time that a workload can take on a GPU. Run as a module, it prints the rates of the one that is here."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.gpu.models import Shape
from benchmarks.gpu.workloads import Workload

# The share of the limit that rowmill aims at.
TARGETS = {
    "0.6b": {"chat": 0.6, "long": 0.6, "fewshot": 0.4, "documents": 0.4, "samples": 0.4},
    "8b": {"chat": 0.7, "long": 0.7, "fewshot": 0.6, "documents": 0.6, "samples": 0.6},
}
_REPEATS = 20


class Rates(NamedTuple):
    device: str
    flops: float
    bytes_per_second: float


H100 = Rates("NVIDIA H100", 798e12, 3.0e12)


def limit_seconds(shape: Shape, workload: Workload, rates: Rates) -> float:
    """The arithmetic, with each prefix counted once, and then decoding's reads of each row's own cache.

    Those reads hide decoding's attention to the same tokens, so its arithmetic is not counted again.
    """
    per_token, per_visible_key = 2 * shape.layer_weights, 4 * shape.layers * shape.heads * shape.head_size
    per_logits = 2 * shape.width * shape.vocabulary

    def prefill(start: int, tokens: int) -> float:
        return tokens * (per_token + per_visible_key * (start + tokens / (1 if shape.is_encoder else 2)))

    flops, tokens_read = sum(prefill(0, len(prefix)) for prefix in {row.prefix for row in workload.rows}), 0.0
    for prefix, ending, new_tokens in workload.rows:
        steps = workload.n * new_tokens
        flops += prefill(len(prefix), len(ending)) + steps * (per_token + per_visible_key * len(prefix) + per_logits)
        tokens_read += steps * (len(ending) + new_tokens / 2)
    return flops / rates.flops + tokens_read * shape.cache_bytes_per_token / rates.bytes_per_second


def weight_seconds(shape: Shape, workload: Workload, rates: Rates) -> float:
    """What reading the weights once for each decoding step takes. A few rows wait for that, and not for arithmetic."""
    return max(workload.lengths) * 2 * (shape.layer_weights + shape.width * shape.vocabulary) / rates.bytes_per_second


def measure_rates() -> Rates:
    """A large product in bfloat16, and a copy whose bytes count both as read and as written."""
    import torch

    on_gpu = torch.cuda.is_available()
    size, device = (8192, "cuda") if on_gpu else (256, "cpu")

    def rate(work: Callable[[], Any], amount: int) -> float:
        for _ in range(2):  # The first round warms up.
            started = time.perf_counter()
            for _ in range(_REPEATS):
                work()
            torch.get_device_module(device).synchronize()
        return _REPEATS * amount / (time.perf_counter() - started)

    matrices = torch.randn(8, size, size, dtype=torch.bfloat16, device=device)
    copy = torch.empty_like(matrices)
    return Rates(
        torch.cuda.get_device_name() if on_gpu else "no GPU",
        rate(lambda: matrices[0] @ matrices[1].T, 2 * size**3),
        rate(lambda: copy.copy_(matrices), 2 * matrices.nbytes),
    )


if __name__ == "__main__":
    print(json.dumps(measure_rates()._asdict()))
