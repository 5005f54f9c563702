"""The least time that a workload can take: that of its arithmetic or of its memory traffic, whichever is longer."""

import json
import time
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import MODEL, Workload

_SECONDS_EACH = 0.5


def least_seconds(workload: Workload, outputs: list[list[int]], rates: dict[str, float]) -> float:
    """`rates` are what this module prints."""
    libraries = ["int8"] if workload.quantize else ["rowmill", "torch", "numpy"]
    arithmetic = needed_flops(workload, outputs) / max(rates[name] for name in libraries)
    return max(arithmetic, needed_bytes(workload, outputs) / rates["memory"])


def needed_bytes(workload: Workload, outputs: list[list[int]]) -> float:
    """Each decoding step reads the weights, and each distinct position that a row still attends to, once."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    width, keys = config.hidden_size, config.num_key_value_heads * config.hidden_size // config.num_attention_heads
    layer = 2 * width * (width + keys) + 3 * width * config.intermediate_size
    weights = (config.num_hidden_layers * layer + width * config.vocab_size) * (1 if workload.quantize else 2)
    tree: dict[tuple[int, int], int] = {}
    reads: dict[int, int] = {}
    for index, output in enumerate(outputs):
        prompt, node = workload.tokens[index // workload.n], -1
        for position, token in enumerate(prompt + output[:-1]):
            node = tree.setdefault((node, token), len(tree))
            reads[node] = max(reads.get(node, 0), len(output) - 1 - max(0, position - len(prompt)))
    return max(map(len, outputs)) * weights + sum(reads.values()) * config.num_hidden_layers * 2 * keys * 4


def needed_flops(workload: Workload, outputs: list[list[int]]) -> float:
    """Each distinct prefix counts once, and the last layer only where its logits are used."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    width, head_size = config.hidden_size, config.hidden_size // config.num_attention_heads
    keys_and_values = 2 * width * config.num_key_value_heads * head_size
    rest_of_layer = 2 * width * width + 3 * width * config.intermediate_size
    tree: dict[tuple[int, int], int] = {}
    positions, sampled_at = {}, set()
    for index, output in enumerate(outputs):
        prompt, node = workload.tokens[index // workload.n], -1
        for position, token in enumerate(prompt + output[:-1], 1):
            node = tree.setdefault((node, token), len(tree))
            positions[node] = position
            if position >= len(prompt):
                sampled_at.add(node)
    products = len(sampled_at) * width * config.vocab_size
    for node, position in positions.items():
        whole_layers = config.num_hidden_layers - (node not in sampled_at)
        products += config.num_hidden_layers * keys_and_values + whole_layers * (rest_of_layer + 2 * width * position)
    return 2.0 * products


def _rate(multiply: Callable[[], Any], flops: int) -> float:
    multiply()
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS_EACH:
        multiply()
        count += 1
    return count * flops / seconds


def main() -> None:
    """Prints the FLOP/s of three libraries and of int8 on matrices that stay in the cache, and memory's bytes/s."""
    import numpy as np
    import torch

    from rowmill.backends.kernels.cpu.int8 import Int8Matrix
    from rowmill.backends.kernels.cpu.linear import PackedMatrix, linear

    generator = np.random.default_rng(0)
    x, weight = generator.random((768, 768), np.float32), generator.random((3072, 768), np.float32)
    packed, tensors = PackedMatrix.pack(weight, None), (torch.from_numpy(x), torch.from_numpy(weight).T)
    quantized, large = Int8Matrix.pack(weight, None), torch.ones(1 << 27)
    ways = {
        "rowmill": lambda: linear(x, packed),
        "int8": lambda: linear(x, quantized),
        "torch": lambda: torch.mm(*tensors),
        "numpy": lambda: x @ weight.T,
    }
    rates = {name: _rate(way, 2 * len(x) * weight.size) for name, way in ways.items()}
    print(json.dumps(rates | {"memory": _rate(large.sum, large.nbytes)}))


if __name__ == "__main__":
    main()
