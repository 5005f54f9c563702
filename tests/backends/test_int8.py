"""Products in int8, against NumPy's integers, and whole jobs with them."""

import numpy as np
import pytest

from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.linear import linear
from rowmill.runner import verify_output
from rowmill.runner.audit.crosscheck import crosscheck, describe_crosscheck
from rowmill.schemas import JobError, load_job
from tests.support.encoders import saved
from tests.support.texts import prompts

INT8 = {"quantize": "int8"}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


def rounded(values, group):
    """To 129 levels for each group of a row, in float64."""
    groups = np.pad(values, [(0, 0), (0, -values.shape[1] % group)]).reshape(len(values), -1, group)
    largest = np.abs(groups).max(axis=2, keepdims=True)
    whole = np.rint(groups.astype(float) * (np.float32(64) / largest))
    return (whole * largest / 64).reshape(len(values), -1)[:, : values.shape[1]]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 6), (7, 64, 128), (33, 777, 70), (200, 1601, 1260)])
def test_products_equal_those_of_the_rounded_factors(rows, inputs, outputs):
    kernels, x, bias = CpuKernels(int8=True), normal(0, rows, inputs), normal(1, outputs)
    weight = normal(2, outputs, inputs) / np.float32(inputs**0.5)
    plain, gated = kernels.matrix(weight, bias), kernels.matrix(weight, bias, gated=True)
    stored = plain.rows(np.arange(outputs))
    assert (np.abs(stored - weight) <= np.abs(weight).max(axis=1, keepdims=True) / 253.9).all()
    expected = rounded(x, 64) @ stored.T + bias
    gate, up = np.split(expected, 2, axis=1)
    np.testing.assert_allclose(found := kernels.linear(x, plain), expected, atol=2e-5)
    np.testing.assert_allclose(kernels.activated(x, gated, "relu"), gate.clip(0) * up, atol=1e-4)
    assert kernels.linear(x[-1:], plain).tobytes() == found[-1:].tobytes()
    experts = kernels.matrix(np.stack([-weight, weight]), np.stack([bias, bias]))
    assert (
        linear(x, experts, starts=np.array([0, rows // 2, rows]))[rows // 2 :].tobytes() == found[rows // 2 :].tobytes()
    )


def test_extremes_neither_saturate_nor_hide():
    kernels = CpuKernels(int8=True)
    x = np.array([[1] * 128, [-1] * 128, [0] * 128, [1e-40] * 128, [1] * 127 + [np.nan], [np.inf] * 128], np.float32)
    found = kernels.linear(x, kernels.matrix(np.array([[1] * 128, [-1] * 128, [0] * 128], np.float32)))
    np.testing.assert_allclose(found[:4], [[128, -128, 0], [-128, 128, 0], [0] * 3, [0] * 3], rtol=1e-6, atol=1e-30)
    assert not np.isfinite(found[4:]).any()


def test_weights_take_little_over_half_of_bfloat16s_memory():
    matrix = CpuKernels(int8=True).matrix(weight := normal(0, 960, 576))
    assert matrix.panels.nbytes + matrix.scales.nbytes < 0.51 * 2 * weight.size


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text"])
def test_a_decoder_has_the_same_bits_in_any_batch(mill, zoo, name):
    model, sampling = {"uri": str(zoo.folder(name))}, {"temperature": 1, "n": 2, "logprobs": True}
    together = mill.run(prompts(9), model=model | INT8, sampling=sampling, hardware={"threads": 3})
    alone = mill.run(model=model | INT8, sampling=sampling, hardware={"max_batch_rows": 1, "max_batch_tokens": 7})
    assert together.table == alone.table and together.result.reproducibility == "row"
    assert verify_output(together.folder)["comparison"] == "bit for bit"
    assert together["out_logprob"] != mill.run(model=model, sampling=sampling)["out_logprob"]
    found = crosscheck(load_job(mill.job(model=model | INT8, task={"kind": "score"})), 8)
    assert found["ok"] and 0 < found["mean_difference"] < 0.05 * found["mean_size"]
    assert "perplexity" in describe_crosscheck(found)


def test_an_encoder_stays_close_and_keeps_its_bits(mill):
    saved(mill.folder / "model", "DistilBertForMaskedLM")
    settings = {"model": {"uri": "./model"} | INT8, "task": {"kind": "embed", "normalize": True}}
    found = mill.run(prompts(9, longest=5), **settings)["out_embedding"]
    assert found == mill.run(**settings, hardware={"max_batch_rows": 1})["out_embedding"]
    wide = mill.run(**settings | {"model": {"uri": "./model"}})["out_embedding"]
    assert found != wide and (np.multiply(found, wide).sum(axis=1) > 0.995).all()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": INT8 | {"dtype": "bfloat16"}}, "Remove model.dtype"),
        ({"model": INT8, "hardware": {"batching": "left_pad"}}, "needs the packed engine"),
        ({"model": INT8, "hardware": {"backend": "jax"}}, "needs hardware.backend: torch"),
    ],
)
def test_refusals(mill, sections, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], **sections)
