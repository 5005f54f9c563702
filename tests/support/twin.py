"""Runs the plain torch reference kernels where a job would run the CPU kernels."""

import torch

from rowmill.backends.kernels.reference.kernels import ReferenceKernels
from rowmill.backends.torch import packed


class _Twin(ReferenceKernels):
    def __init__(self, weights):
        assert not weights.is_integer
        super().__init__("cpu", torch.float32)

    def compile_products(self):
        """The reference kernels need no compiling."""


def use_torch_twin(monkeypatch):
    monkeypatch.setattr(packed, "CpuKernels", _Twin)
