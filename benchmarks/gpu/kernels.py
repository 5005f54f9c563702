"""Each product and attention on its own, against cuBLAS and torch's attention. It fails if a result is wrong."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.gpu.models import SHAPES, Shape
from rowmill.backends.kernels.cuda.attention import attend
from rowmill.backends.kernels.cuda.device import Gpu, Rows, open_device
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.linear import TILES, CudaMatrix, Epilogue, Product
from rowmill.backends.kernels.cuda.rowwise import quantize
from rowmill.backends.kernels.cuda.tiling import BLOCK
from rowmill.backends.kernels.cuda.tuning import Tuner
from rowmill.backends.kernels.protocol import Attention
from rowmill.backends.model.decoders.quantized import FP8_LARGEST
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import AttentionShape
from rowmill.backends.types.batch import ForwardBatch, ScheduledBatch, TokenSpan
from rowmill.backends.types.sequence import SequenceTable, blocks_for

_ROWS, _TINY_ROWS = (64, 256, 512, 1024, 8192), (64,)
# Rows, the keys of each, its tokens in the step, and how many of its keys all rows share.
_STEPS = {
    "prefill 2 x 4,096": (2, 4096, 4096, 0),
    "prefill 28 x 288": (28, 288, 288, 0),
    "decode 1,024 x 500": (1024, 500, 1, 0),
    "decode 256 x 1,000": (256, 1000, 1, 0),
    "decode 1,024 x 2,130, shared": (1024, 2130, 1, 2000),
    "decode 1 x 16,000": (1, 16_000, 1, 0),
    "decode 8 x 16,000": (8, 16_000, 1, 0),
}
_TINY_STEPS = {"prefill": (1, 70, 70, 0), "decode": (2, 140, 1, 64)}
# Timed calls take turns with enough copies of their data that none is in the second cache.
_COLD_BYTES, _MAX_COPIES = 128 << 20, 16
# Of the result's norm.
_TOLERANCES = {"plain": 0.01, "fp8": 0.06}


class Case(NamedTuple):
    title: str
    # A call for each copy of the data. Each returns its result.
    ours: list[Callable[[], torch.Tensor]]
    theirs: list[Callable[[], torch.Tensor]]
    # The first call's result, in float32.
    exact: Callable[[], torch.Tensor]
    flops: float
    bytes: float
    format: str = "plain"


def product_cases(gpu: Gpu, shape: Shape, rows: tuple[int, ...]) -> Iterator[Case]:
    """cuBLAS is given the product alone, without the gate that ours applies."""
    dtype = getattr(torch, shape.dtype)
    formats = ("plain", "fp8") if gpu.capability >= 89 else ("plain",)
    for name, (outputs, inputs) in shape.products.items():
        weights = [
            _random(gpu, dtype, outputs, inputs) * inputs**-0.5 for _ in range(_copies(gpu, 2 * outputs * inputs))
        ]
        for kind in formats:
            matrices, tuner = [_packed(weight, name == "up", kind) for weight in weights], Tuner(gpu, TILES)
            for matrix in matrices:
                tuner.add(matrix)
            for count in rows:
                x, out = _random(gpu, dtype, count, inputs), gpu.empty(count, matrices[0].outputs, dtype=dtype)
                given = Rows(x, gpu.upload(np.array([count], np.int32)))
                given, scales = quantize(gpu, given) if kind == "fp8" else (given, None)
                products = [Product(given, each, out, Epilogue("silu" * each.gated), scales) for each in matrices]
                wide = gpu.empty(count, outputs, dtype=dtype)
                yield Case(
                    f"{name} {outputs} x {inputs}, {count} rows{', FP8' * (kind == 'fp8')}",
                    [partial(_multiplied, tuner, each) for each in products],
                    [partial(torch.mm, x, weight.T, out=wide) for weight in weights],
                    partial(_exact_product, x, weights[0], name == "up"),
                    2 * count * outputs * inputs,
                    matrices[0].weight.nbytes + given.values.nbytes + out.nbytes,
                    kind,
                )


def attention_cases(gpu: Gpu, shape: Shape, steps: dict[str, tuple[int, int, int, int]]) -> Iterator[Case]:
    """torch is given each row's keys in one piece, and reads a shared prefix once for each row."""
    dtype, size = getattr(torch, shape.dtype), shape.head_size
    layer = Attention(AttentionShape(shape.heads, shape.kv_heads, size, 0, size**-0.5), Rotary(np.zeros(0)))
    for title, (rows, keys, tokens, shared) in steps.items():
        common, blocks, table, spans = shared // BLOCK, blocks_for(keys, BLOCK), SequenceTable(), []
        for row in range(rows):
            spans.append(TokenSpan(sequence := table.add(0, [0] * keys, 0, 0), keys - tokens, keys, 1))
            sequence.block_table = [*range(common), *(common + row * (blocks - common) + np.arange(blocks - common))]
        step = ForwardBatch.of(ScheduledBatch.of(spans), BLOCK)
        inputs = StepInputs(gpu, [layer.shape], 1, 1, dtype, rows * tokens, rows)
        inputs.make_room_for_tables(blocks)
        inputs.fill(step)
        pages = int(step.tables.max()) + 1
        own_bytes = (shared + rows * (keys - shared)) * 4 * shape.kv_heads * size
        pools = [_random(gpu, dtype, pages, 2, shape.kv_heads, BLOCK, size) for _ in range(_copies(gpu, own_bytes))]
        queries = _random(gpu, dtype, rows * tokens, shape.heads * size)
        # Each [keys and values, rows, kv_heads, keys, head_size]
        held = [
            pool[gpu.upload(step.tables).long()].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)[..., :keys, :]
            for pool in pools
        ]
        by_head = queries.view(rows, tokens, shape.heads, size).transpose(1, 2)
        yield Case(
            title,
            [partial(attend, gpu, queries, pool, pool[0].numel(), layer, inputs, 0) for pool in pools],
            [partial(_attended, by_head, *each) for each in held],
            partial(_exact_attention, by_head, held[0]),
            4 * rows * shape.heads * size * tokens * (keys - (tokens - 1) / 2),
            own_bytes,
        )


def report(gpu: Gpu, case: Case) -> bool:
    """Prints a line, and returns whether the result is right."""
    exact = case.exact()
    error = float((case.ours[0]().float()[: len(exact)] - exact).norm() / exact.norm())
    case.theirs[0]()
    ours, theirs = (_seconds(gpu, calls) for calls in (case.ours, case.theirs))
    is_right = error < _TOLERANCES[case.format]
    print(
        f"{case.title:<38}{ours * 1e6:9.1f} us {case.flops / ours / 1e12:5.0f} TFLOP/s "
        f"{case.bytes / ours / 1e12:5.2f} TB/s  torch {theirs * 1e6:9.1f} us {theirs / ours:5.2f}x  "
        f"error {error:.1e}{'' if is_right else '  WRONG'}",
        flush=True,
    )
    return is_right


def _seconds(gpu: Gpu, calls: list[Callable[[], Any]]) -> float:
    if gpu.is_real:
        return gpu.seconds(calls * max(1, 4 // len(calls)))
    started = perf_counter()
    calls[0]()
    return perf_counter() - started


def _random(gpu: Gpu, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=gpu.place)


def _copies(gpu: Gpu, size: int) -> int:
    return min(_MAX_COPIES, -(-_COLD_BYTES // size)) if gpu.is_real else 1


def _packed(weight: torch.Tensor, gated: bool, kind: str) -> CudaMatrix:
    if kind == "plain":
        return CudaMatrix.pack(weight, None, gated, None)
    scales = weight.float().abs().amax(1, keepdim=True) / FP8_LARGEST
    return CudaMatrix.pack((weight / scales).to(torch.float8_e4m3fn), None, gated, scales)


def _multiplied(tuner: Tuner, product: Product) -> torch.Tensor:
    tuner.launch(product)
    return product.out


def _exact_product(x: torch.Tensor, weight: torch.Tensor, gated: bool) -> torch.Tensor:
    product = x[:1024].float() @ weight.float().T
    return F.silu(product.chunk(2, 1)[0]) * product.chunk(2, 1)[1] if gated else product


def _attended(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=queries.shape[2] > 1, enable_gqa=True)


def _exact_attention(queries: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    """Of the first few rows."""
    return _attended(queries[:4].float(), *held[:, :4].float()).transpose(1, 2).flatten(2).flatten(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=["0.6b", "8b", "tiny"], default=["0.6b", "8b"])
    gpu, all_right = open_device("cuda:0"), True
    for size in parser.parse_args().sizes:
        rows, steps = (_TINY_ROWS, _TINY_STEPS) if size == "tiny" else (_ROWS, _STEPS)

        def cases(shape: Shape = SHAPES[size], rows: Any = rows, steps: Any = steps) -> Iterator[Case]:
            yield from product_cases(gpu, shape, rows)
            yield from attention_cases(gpu, shape, steps)

        print(f"The shapes of {size}", flush=True)
        gpu.compile(lambda: [case.ours[0]() is None for case in cases()])
        all_right &= all([report(gpu, case) for case in cases()])  # noqa: C419
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    main()
