"""Compiles the kernels for a GPU that is not there. Run as a module, with a compute capability, a type and a scope.

The real launching code runs on tensors without memory, so each variant is specialised exactly as on that GPU.
Prints a line of JSON for each. The scope is `one` product, `each` tile and epilogue once, or `every` combination.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rowmill.backends.kernels.cuda.attention import attend
from rowmill.backends.kernels.cuda.device import Interpreter, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.kernels.cuda.linear import TILES
from rowmill.backends.kernels.layout import CacheLayout
from rowmill.backends.kernels.protocol import Attention, Experts, Norm, Recurrence
from rowmill.backends.model.decoders.architectures import ACTIVATIONS
from rowmill.backends.model.decoders.quantized import Module, in_fp8
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import AttentionShape, ExpertShape, RecurrentShape
from rowmill.backends.types.outputs import DrawSettings, SamplingBatch

# Of an A100, an A10, an L4, an H100, a B200 and an RTX 5090.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
WIDTH = 1024
RECURRENT = RecurrentShape(16, 32, 128, 128, 4)


class AbsentGpu(Interpreter):
    def __init__(self, capability):
        super().__init__()
        self.multiprocessors, self.shared_memory = 132, SHARED_MEMORY[capability]
        self.capability, self.has_fp8 = capability, capability >= 89
        self._target, self._seen = GPUTarget("cuda", capability, 32), set()
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **options)
        if compiled.hash not in self._seen:
            self._seen.add(compiled.hash)
            variant = [each for each in arguments if isinstance(each, int | str)]
            print(json.dumps({"kernel": compiled.name, "variant": variant, **resources(compiled)}), flush=True)


def resources(compiled):
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma", compiled.asm["ptx"])))
    return {"registers": registers, "stack": stack, "shared": compiled.metadata.shared, "tensor cores": instructions}


def rows(gpu, width, dtype):
    return Rows(gpu.empty(64, width, dtype=dtype), gpu.empty(1, dtype=torch.int32))


def products(gpu, dtype, every):
    """Every tile with every epilogue, or else each tile and each epilogue at least once."""
    activations = sorted(set(ACTIVATIONS.values()))
    epilogues = [(kind, False) for kind in ("added", "linear", "logits", "multiplied", *activations)]
    epilogues += [(kind, True) for kind in activations]
    for index, (kind, gated) in enumerate(epilogues):
        for tile in TILES if every else [TILES[index % len(TILES)]]:
            kernels, inputs = CudaKernels(gpu, dtype, 64, 64, tiles=[tile]), WIDTH + 16 * (index % 5 == 4)
            bias = np.zeros(WIDTH, np.float32) if index % 3 == 1 else None
            matrix, x = kernels.matrix(np.zeros((WIDTH, inputs), np.float32), bias, gated), rows(gpu, inputs, dtype)
            if kind == "added":
                kernels.linear_add(rows(gpu, WIDTH, dtype), x, matrix)
            elif kind == "multiplied":
                kernels.linear_multiply(rows(gpu, WIDTH, dtype), x, matrix, "sigmoid")
            elif kind == "logits":
                kernels.logits(x.values, matrix)
            else:
                kernels.linear_activation(x, matrix, "" if kind == "linear" else kind)


def one_product(gpu, dtype, every):
    kernels = CudaKernels(gpu, dtype, 64, 64, tiles=TILES[-1:])
    kernels.linear(rows(gpu, WIDTH, dtype), kernels.matrix(np.zeros((WIDTH, WIDTH), np.float32)))


def attention(gpu, dtype, every):
    shapes = [(32, 8, 128), (9, 3, 64), (32, 32, 80), (8, 4, 256), (16, 2, 512), *[(71, 1, 96), (4, 4, 192)] * every]
    for heads, kv_heads, size in shapes:
        # As Gemma 2 has caps, and gpt-oss sinks.
        shape = AttentionShape(heads, kv_heads, size, size, 1.0, cap=50.0 if size == 256 else None)
        layer = Attention(shape, None, sinks=gpu.empty(heads, dtype=torch.float32) if size == 64 else None)
        inputs = StepInputs(gpu, [shape], 1, WIDTH, dtype, 64, 64)
        attend(gpu, rows(gpu, heads * size, dtype).values, gpu.empty(1, 4096, dtype=dtype), 2**20, layer, inputs, 0)


def experts_and_fp8(gpu, dtype, every):
    """Routers like those of Qwen3.5, its shared expert, and gpt-oss."""
    shapes = [ExpertShape(256, 8, 128), ExpertShape(1, 1, 128, "sigmoid"), ExpertShape(32, 4, 192, clamp=(1.7, 7.0))]
    for index, shape in enumerate(shapes * (1 + gpu.has_fp8)):
        kernels, fp8 = CudaKernels(gpu, dtype, 64, 64, tiles=[TILES[index % len(TILES)]]), index >= len(shapes)

        def matrix(*sizes, gated=False, kernels=kernels, fp8=fp8, shape=shape):
            weight, bias = np.zeros(sizes, np.float32), np.zeros(sizes[:-1], np.float32) if shape.clamp else None
            scales = np.ones((*sizes[:-1], 1 if shape.clamp else sizes[-1] // 128), np.float32) if fp8 else None
            return kernels.matrix(in_fp8(Module(weight)).weight if fp8 else weight, bias, gated, scales)

        x, router = rows(gpu, 256, dtype), kernels.matrix(np.zeros((shape.count, 256), np.float32))
        matrices = matrix(shape.count, 2 * shape.width, 256, gated=True), matrix(shape.count, 256, shape.width)
        kernels.mix_experts(x, x, Experts(shape, "silu", router, *matrices, kernels.vector(np.ones(shape.count))), x)
        if fp8:
            kernels.linear_activation(
                rows(gpu, WIDTH, dtype), matrix(8192 if index % 2 else WIDTH, WIDTH, gated=True), "silu"
            )
            kernels.linear_add(x, x, matrix(256, 256))


def quantized(gpu, dtype, every):
    """Each tile in FP8, and in MXFP4 with whole and broken depths."""
    for index, tile in enumerate(TILES if every else TILES[1::2]):
        kernels, inputs = CudaKernels(gpu, dtype, 64, 64, tiles=[tile]), 256 - 32 * (index % 2)
        x, shape = rows(gpu, inputs, dtype), ExpertShape(4, 2, inputs, clamp=(1.7, 7.0))

        def in_mxfp4(outputs, gated=False, kernels=kernels, inputs=inputs):
            pairs, exponents = (np.zeros((4, outputs, inputs // each), np.uint8) for each in (2, 32))
            return kernels.matrix(pairs, np.zeros((4, outputs), np.float32), gated, exponents)

        matrices = kernels.matrix(np.zeros((4, inputs), np.float32)), in_mxfp4(2 * inputs, True), in_mxfp4(inputs)
        kernels.mix_experts(x, x, Experts(shape, "silu", *matrices, kernels.vector(np.ones(4))), x)
        if gpu.has_fp8:
            weight, _, scales = in_fp8(Module(np.ones((WIDTH, WIDTH), np.float32)))
            x = rows(gpu, WIDTH, dtype)
            kernels.linear_add(x, x, kernels.matrix(weight, scales=scales.repeat(8, axis=1)))


def others(gpu, dtype, every):
    """A step of a model like Qwen3.5, and of one with biases, learned positions and a partly rotated head."""
    for biased, width, rotated in [(False, 4096, 128), (True, 576, 32), *[(True, 768, 0)] * every]:
        kernels = CudaKernels(gpu, dtype, 64, 64, graphs=False)
        vector, table = kernels.vector(np.zeros(width, np.float32)), kernels.matrix(np.zeros((9000, width), np.float32))
        rotary, head_norm = Rotary(np.zeros(rotated // 2, np.float32)), None if biased else Norm(vector, None, 1e-6)
        shapes = AttentionShape(32, 8, 128, rotated, 1.0, growth=(0.1, 99) if biased else None), RECURRENT
        cached = Attention(shapes[0], rotary, head_norm), Recurrence(RECURRENT, vector, vector, vector)
        kernels.open_cache(cached, CacheLayout.of(shapes), 2 * width)
        kernels.reserve(1, 1)

        def layers(kernels=kernels, vector=vector, table=table, biased=biased):
            x = kernels.embed(table, table if biased else None)
            x = kernels.norm(x, Norm(vector, vector if biased else None, 1e-6), x if biased else None)
            kernels.add_virtual_embeddings(x, 1)
            kernels.norm_runs(x, Norm(vector[:128], None, 1e-6), 0, 4)
            kernels.attend(rows(gpu, 48 * 128, dtype), 0)
            kernels.recur(rows(gpu, RECURRENT.channels, dtype), rows(gpu, 64, dtype), 1)
            kernels.pool(x, ("max", "weightedmean") if biased else ("mean",), wide=biased)
            return kernels.select_outputs(x)

        outputs = kernels.outputs(kernels.rehearse(64, layers), replace(table, cap=30.0))
    draws = SamplingBatch.of([DrawSettings(1.0, top_k=5)], 9000)
    outputs.draw(replace(draws, masks=np.zeros((1, 282), np.int32), top=20))


if __name__ == "__main__":
    capability, dtype, scope = sys.argv[1:]
    absent = AbsentGpu(int(capability))
    for compile_some in [one_product] if scope == "one" else [products, attention, experts_and_fp8, quantized, others]:
        compile_some(absent, getattr(torch, dtype), scope == "every")
