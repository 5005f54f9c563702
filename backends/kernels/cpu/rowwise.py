"""Row-wise kernels: norms, activations and rotary angles."""

import math

import numpy as np
from numba import prange

from rowmill.backends.kernels.cpu.compiling import kernel, parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    address_of,
    exp,
    rotate_vectors,
    scale_vector,
    sum_at,
    sum_squares_at,
)

NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU, SIGMOID, CLAMPED_SILU, SOFT_CAP = range(8)
_TWO, _ONE, _HALF, _ZERO = np.float32(2), np.float32(1), np.float32(0.5), np.float32(0)
_TANH_LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
_TANH_CUBIC = np.float32(2 * math.sqrt(2 / math.pi) * 0.044715)
# Abramowitz and Stegun 7.1.26: erfc(z) = polynomial(1 / (1 + p z)) exp(-z^2), within 1.5e-7.
_ERFC_P = np.float32(0.3275911 / math.sqrt(2))
_ERFC_TERMS = tuple(np.float32(a) for a in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))


@subroutine
def scale_by_rms(row: np.ndarray, weight: np.ndarray, epsilon: float) -> None:
    scale = _ONE / np.sqrt(sum_squares_at(address_of(row), len(row)) / np.float32(len(row)) + np.float32(epsilon))
    for index in range(len(row)):
        row[index] = row[index] * scale * weight[index]


@parallel_kernel
def normalize(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, residual: np.ndarray, scale: float
) -> np.ndarray:
    """LayerNorm of [rows, width], or RMSNorm if `bias` is empty. With a `residual`: (norm + residual) * scale."""
    out = np.empty_like(x)
    for row in prange(len(x)):
        source, target = x[row], out[row]
        mean = sum_at(address_of(source), len(source)) / np.float32(len(source)) if len(bias) else _ZERO
        for index in range(len(source)):
            target[index] = source[index] - mean
        scale_by_rms(target, weight, epsilon)
        for index in range(len(bias)):
            target[index] += bias[index]
        for index in range(residual.shape[1]):
            target[index] = (target[index] + residual[row, index]) * np.float32(scale)
    return out


@parallel_kernel
def normalize_runs(x: np.ndarray, weight: np.ndarray, epsilon: float, start: int, runs: int) -> None:
    for row in prange(len(x)):
        for first in range(start, start + runs * len(weight), len(weight)):
            scale_by_rms(x[row, first : first + len(weight)], weight, epsilon)


@subroutine
def soft_cap(values: np.ndarray, cap: np.float32) -> None:
    """cap * tanh(value / cap), in place."""
    for index in range(len(values)):
        values[index] = cap * (_TWO / (_ONE + exp(-_TWO * values[index] / cap)) - _ONE)


@subroutine
def activate(values: np.ndarray, factors: np.ndarray, kind: int, slope: np.float32, limit: np.float32) -> None:
    """Apply the activation in place, then multiply by `factors`, which is empty unless the layer is gated."""
    if kind == SILU:
        for index in range(len(values)):
            values[index] /= _ONE + exp(-values[index])
    elif kind == GELU_TANH:
        for index in range(len(values)):
            x = values[index]
            values[index] = x / (_ONE + exp(-x * (_TANH_LINEAR + _TANH_CUBIC * x * x)))
    elif kind == GELU:
        a, b, c, d, e = _ERFC_TERMS
        for index in range(len(values)):
            x = values[index]
            t = _ONE / (_ONE + _ERFC_P * abs(x))
            tail = _HALF * t * ((((a * t + b) * t + c) * t + d) * t + e) * exp(-_HALF * x * x)
            values[index] = x * (tail if x < 0 else _ONE - tail)
    elif kind == SIGMOID:
        for index in range(len(values)):
            values[index] = _ONE / (_ONE + exp(-values[index]))
    elif kind == CLAMPED_SILU:
        for index in range(len(values)):
            x, factor = values[index], factors[index]
            x = limit if x > limit else x
            values[index] = x / (_ONE + exp(-slope * x))
            factors[index] = (limit if factor > limit else -limit if factor < -limit else factor) + _ONE
    elif kind == SOFT_CAP:
        soft_cap(values, limit)
    else:
        for index in range(len(values)):
            values[index] = _ZERO if values[index] < 0 else values[index]
    for index in range(len(factors)):
        values[index] *= factors[index]


@subroutine
def rotate(head: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    """Apply RoPE in place: rotate each pair (head[i], head[i + len(cos)]) by its angle."""
    half = len(cos)
    vectorized = half // LANES * LANES
    for start in range(0, vectorized * FLOAT_BYTES, CACHE_LINE):
        low = address_of(head) + start
        rotate_vectors(low, low + half * FLOAT_BYTES, address_of(cos) + start, address_of(sin) + start)
    for index in range(vectorized, half):
        a, b = head[index], head[half + index]
        head[index], head[half + index] = a * cos[index] - b * sin[index], b * cos[index] + a * sin[index]


@subroutine
def copy_padded(target: np.ndarray, source: np.ndarray, factor: np.float32) -> None:
    """Write `source` times `factor` to the start of `target`."""
    vectorized = len(source) // LANES * LANES
    for start in range(0, vectorized * FLOAT_BYTES, CACHE_LINE):
        scale_vector(address_of(target) + start, address_of(source) + start, factor)
    for index in range(vectorized, len(source)):
        target[index] = source[index] * factor


@kernel
def rotary_table(angles: np.ndarray, scale: float) -> np.ndarray:
    """The scaled cosines and sines of `angles`, as [tokens, 2, frequencies]."""
    table = np.empty((len(angles), 2, angles.shape[1]), np.float32)
    for token in range(len(angles)):
        for index in range(angles.shape[1]):
            angle = np.float64(angles[token, index])
            table[token, 0, index] = math.cos(angle) * scale
            table[token, 1, index] = math.sin(angle) * scale
    return table
