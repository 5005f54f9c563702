"""Products in int16 and int8 on their own, against NumPy's in float64."""

import numba
import numpy as np
import pytest

from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.linear import linear
from rowmill.backends.kernels.cpu.quantizing import SIGNS
from rowmill.backends.model.tensors import bfloat16
from rowmill.backends.types.weight_format import WeightFormat

# The root mean square of the errors, against that of the results.
ERRORS = {WeightFormat.INT16: 2e-4, WeightFormat.INT8: 1.5e-2}
each_format = pytest.mark.parametrize("weights", ERRORS)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@each_format
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 6), (7, 64, 128), (33, 777, 70), (200, 1601, 1260)])
def test_products_are_near_the_exact_ones_and_keep_their_bits(weights, rows, inputs, outputs):
    kernels, x, bias = CpuKernels(weights), normal(0, rows, inputs), normal(1, outputs)
    weight = normal(2, outputs, inputs) / np.float32(inputs**0.5)
    plain, gated = kernels.matrix(weight, bias), kernels.matrix(weight, bias, gated=True)
    assert relative_error(plain.rows(np.arange(outputs)), weight) < ERRORS[weights]
    found = kernels.linear(x, plain)
    assert relative_error(found - bias, x.astype(float) @ weight.T) < ERRORS[weights]
    gate, up = np.split(found, 2, axis=1)
    assert np.array_equal(kernels.linear_activation(x, gated, "relu"), gate.clip(0) * up)
    assert kernels.linear(x[-1:], plain).tobytes() == found[-1:].tobytes()
    experts, starts = (
        kernels.matrix(np.stack([-weight, weight]), np.stack([bias, bias])),
        np.array([0, rows // 2, rows]),
    )
    for threads in range(1, 8):
        numba.set_num_threads(threads)
        assert linear(x, experts, threads, starts=starts)[rows // 2 :].tobytes() == found[rows // 2 :].tobytes()


@each_format
@pytest.mark.parametrize("size", [1e-20, 1e-3, 1.0, 1e3, 1e6, 1e25])
def test_no_size_of_inputs_overflows(weights, size):
    """Each row against itself gives the largest sums: for constant ones, single spikes, and int8's own signs."""
    rows = np.concatenate([np.ones((1, 1024)), np.eye(1024)[[0, 300]], np.tile(SIGNS, 16)[None], normal(0, 4, 1024)])
    rows, kernels = np.concatenate([rows, -rows]).astype(np.float32), CpuKernels(weights)
    found = kernels.linear(rows * np.float32(size), kernels.matrix(rows)).astype(float) / size
    np.testing.assert_allclose(found.diagonal(), (rows**2).sum(axis=1), rtol=ERRORS[weights])


@each_format
def test_a_few_inputs_a_thousand_times_the_rest_leave_the_result_right(weights):
    kernels, x, weight = CpuKernels(weights), normal(0, 8, 1024), normal(1, 64, 1024)
    x[:, [3, 700]] *= 1000
    assert relative_error(kernels.linear(x, kernels.matrix(weight)), x.astype(float) @ weight.T) < ERRORS[weights]


@each_format
def test_zeros_stay_zeros_and_no_nan_is_hidden(weights):
    kernels, weight = CpuKernels(weights), np.array([[1] * 128, [0] * 128, [1] * 127 + [np.nan]], np.float32)
    x = np.array([[0] * 128, [1e-40] * 128, [1] * 127 + [np.nan], [np.inf] * 128], np.float32)
    found = kernels.linear(x, kernels.matrix(weight))
    assert not found[:2, :2].any() and not np.isfinite(found[2:]).any() and np.isnan(found[:, 2]).all()


@pytest.mark.parametrize(("weights", "size"), [(WeightFormat.INT16, 2), (WeightFormat.INT8, 1)])
def test_weights_take_their_bytes_and_bfloat16_ones_need_no_widening(weights, size):
    narrow = normal(0, 960, 576).astype(bfloat16())
    matrix, widened = (CpuKernels(weights).matrix(each) for each in (narrow, narrow.astype(np.float32)))
    assert matrix.panels.nbytes + matrix.scales.nbytes < 1.01 * size * narrow.size
    assert np.array_equal(matrix.panels, widened.panels) and np.array_equal(matrix.scales, widened.scales)
