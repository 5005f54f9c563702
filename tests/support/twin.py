"""The kernels' twin in plain torch, run where a job would run the CPU's own."""

import torch

from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.torch import packed


class _Twin(ReferenceKernels):
    def __init__(self, weights):
        assert not weights.is_integer
        super().__init__("cpu", torch.float32)

    def compile_products(self):
        """It has none to compile."""


def use_torch_twin(monkeypatch):
    monkeypatch.setattr(packed, "CpuKernels", _Twin)
