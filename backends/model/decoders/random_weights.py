"""Seeded random weights for any architecture, large enough that a wrong mask or position shows."""

import zlib
from functools import cache

import numpy as np

from rowmill.backends.model.decoders.quantized import FP8_DEPTH, FP8_ROLES, MXFP4_GROUP, MXFP4_ROLES, Module, in_fp8
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import Architecture, AttentionShape
from rowmill.schemas.job import Dtype


class RandomWeights:
    """Implements `Weights` with random numbers that depend only on the role and the layer."""

    tied_head = False

    def __init__(self, architecture: Architecture, dtype: Dtype) -> None:
        self.architecture, self.dtype = architecture, np.dtype(dtype)

    def module(self, role: str, layer: int | None = None) -> Module:
        random = np.random.default_rng(zlib.crc32(f"{role}{layer}".encode()))
        shape = self.architecture.shape_of(role, layer)
        weight = random.normal(1, 0.2, shape) if len(shape) == 1 else random.normal(0, 1.5 / shape[-1] ** 0.5, shape)
        has_bias = role in self.architecture.biases
        bias = random.normal(0, 0.2, shape[:-1] or shape).astype(self.dtype) if has_bias else None
        module = Module(weight.astype(self.dtype), bias)
        if self.architecture.mxfp4 and role in MXFP4_ROLES and not shape[-1] % MXFP4_GROUP:
            pairs = random.integers(256, size=(*shape[:-1], shape[-1] // 2), dtype=np.uint8)
            exponents = random.integers(121, 124, (*shape[:-1], shape[-1] // MXFP4_GROUP), dtype=np.uint8)
            return Module(pairs, bias, exponents)
        if not (self.architecture.fp8 and role in FP8_ROLES):
            return module
        # Every other layer has a scale for each block of inputs.
        values, _, scales = in_fp8(module)
        factors = random.uniform(0.5, 1.5, -(-shape[-1] // FP8_DEPTH) if (layer or 0) % 2 else 1).astype(np.float32)
        return Module(values, bias, np.asarray(scales) * factors)

    def rotary(self, shape: AttentionShape) -> Rotary:
        return _rotary(shape.rotated)


@cache
def _rotary(rotated: int) -> Rotary:
    return Rotary(np.geomspace(1, 1e-3, rotated // 2, dtype=np.float32), 1.1)
