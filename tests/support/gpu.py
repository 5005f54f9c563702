"""The CUDA engine's tests run in Triton's interpreter, and under `make test-gpu` on a GPU, at larger sizes."""

import os

import pytest
import torch

ON_GPU = bool(os.environ.get("ROWMILL_TEST_GPU"))
# The interpreter is wrong in bfloat16. In float32, which no GPU is asked for, it must give transformers' tokens.
HALF_TYPES = ["bfloat16", "float16"] if ON_GPU else ["float16"]
FINEST = "float16" if ON_GPU else "float32"
# For values of about the size 1.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
needs_fp8 = pytest.mark.skipif(
    ON_GPU and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)


def by_device(interpreted, on_gpu):
    return on_gpu if ON_GPU else interpreted
