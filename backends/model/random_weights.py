"""Seeded random weights for any architecture, large enough that a wrong mask or position shows."""

import zlib
from functools import cache

import numpy as np

from rowmill.backends.model.architectures import Architecture
from rowmill.backends.model.rotary import Rotary
from rowmill.backends.model.weights import Module
from rowmill.schemas.job import Dtype


class RandomWeights:
    tied_head = False

    def __init__(self, architecture: Architecture, dtype: Dtype) -> None:
        self.architecture, self._dtype = architecture, np.dtype(dtype)

    def module(self, role: str, layer: int | None = None) -> Module:
        random = np.random.default_rng(zlib.crc32(f"{role}{layer}".encode()))
        shape = self.architecture.shape_of(role, layer)
        weight = random.normal(1, 0.2, shape) if len(shape) == 1 else random.normal(0, 1.5 / shape[1] ** 0.5, shape)
        bias = random.normal(0, 0.2, shape[0]).astype(self._dtype) if role in self.architecture.biases else None
        return Module(weight.astype(self._dtype), bias)

    def rotary(self, rotated: int) -> Rotary:
        return _rotary(rotated)


@cache
def _rotary(rotated: int) -> Rotary:
    return Rotary(np.geomspace(1, 1e-3, rotated // 2, dtype=np.float32), 1.1)
