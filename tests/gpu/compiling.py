"""Compiles the kernels for a GPU that is not there. Run as a module, with a compute capability and a type.

The real launching code runs on tensors without memory, so each variant is specialised exactly as on that GPU.
Prints a line of JSON for each.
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
from rowmill.backends.kernels.protocol import Attention, Norm
from rowmill.backends.model.architectures import ACTIVATIONS, AttentionShape
from rowmill.backends.model.rotary import Rotary
from rowmill.backends.types.outputs import Draws, DrawSettings

# Of an A100, an L4 and an H100.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
WIDTH = 1024


class AbsentGpu(Interpreter):
    def __init__(self, capability):
        super().__init__()
        self.multiprocessors, self.shared_memory = 132, SHARED_MEMORY[capability]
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
    instructions = sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync", compiled.asm["ptx"])))
    return {"registers": registers, "stack": stack, "shared": compiled.metadata.shared, "tensor cores": instructions}


def rows(gpu, width, dtype):
    return Rows(gpu.empty(64, width, dtype=dtype), gpu.empty(1, dtype=torch.int32))


def products(gpu, dtype, every):
    """Every tile with every epilogue, or else each tile and each epilogue at least once."""
    activations = sorted(set(ACTIVATIONS.values()))
    epilogues = [(kind, False) for kind in ("added", "linear", "logits", *activations)]
    epilogues += [(kind, True) for kind in activations]
    for index, (kind, gated) in enumerate(epilogues):
        for tile in TILES if every else [TILES[index % len(TILES)]]:
            kernels, inputs = CudaKernels(gpu, dtype, 64, 64, tiles=[tile]), WIDTH + 16 * (index % 5 == 4)
            bias = np.zeros(WIDTH, np.float32) if index % 3 == 1 else None
            matrix, x = kernels.matrix(np.zeros((WIDTH, inputs), np.float32), bias, gated), rows(gpu, inputs, dtype)
            if kind == "added":
                kernels.added(rows(gpu, WIDTH, dtype), x, matrix)
            elif kind == "logits":
                kernels.logits(x.values, matrix)
            else:
                kernels.activated(x, matrix, None if kind == "linear" else kind)


def attention(gpu, dtype, every):
    shapes = [(32, 8, 128), (9, 3, 64), (32, 32, 80), (8, 4, 256), (16, 2, 512), *[(71, 1, 96), (4, 4, 192)] * every]
    for heads, kv_heads, size in shapes:
        shape = AttentionShape(heads, kv_heads, size, size, 1.0)
        inputs = StepInputs(gpu, [shape], WIDTH, dtype, 64, 64)
        attend(gpu, rows(gpu, heads * size, dtype).values, gpu.empty(1, dtype=dtype), shape, inputs)


def others(gpu, dtype, every):
    """A step of a model like Qwen3, and of one with biases, learned positions and a partly rotated head."""
    for biased, width, rotated in [(False, 4096, 128), (True, 576, 32), *[(True, 768, 0)] * every]:
        kernels = CudaKernels(gpu, dtype, 64, 64, graphs=False)
        vector, table = kernels.vector(np.zeros(width, np.float32)), kernels.matrix(np.zeros((9000, width), np.float32))
        rotary, head_norm = Rotary(np.zeros(rotated // 2, np.float32)), None if biased else Norm(vector, None, 1e-6)
        kernels.open_cache([Attention(AttentionShape(32, 8, 128, rotated, 1.0), rotary, head_norm)], width)
        kernels.reserve(1)

        def layers(kernels=kernels, vector=vector, table=table, biased=biased):
            x = kernels.norm(
                kernels.embed(table, table if biased else None), Norm(vector, vector if biased else None, 1e-6)
            )
            kernels.attend(rows(gpu, 48 * 128, dtype), 0)
            return kernels.select_outputs(x)

        outputs = kernels.outputs(kernels.rehearse(64, layers), table)
    draws = Draws.of([DrawSettings(1.0, top_k=5)], 9000)
    outputs.draw(replace(draws, masks=np.zeros((1, 282), np.int32)))


if __name__ == "__main__":
    capability, dtype, *every = sys.argv[1:]
    absent = AbsentGpu(int(capability))
    for compile_some in (products, attention, others):
        compile_some(absent, getattr(torch, dtype), bool(every))
