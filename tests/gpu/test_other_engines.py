"""The engines that use none of our CUDA kernels, on a real GPU, against the same jobs on the CPU."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.support.encoders import picture, saved
from tests.support.gpu import ON_GPU
from tests.support.mill import read_output
from tests.support.texts import prompts
from tests.support.vision_language import ROWS, with_pictures

pytestmark = [
    pytest.mark.skipif(not ON_GPU, reason="the interpreter would run them on the CPU"),
    pytest.mark.usefixtures("in_float32"),
]

CUDA = {"accelerator": "cuda", "data_parallel": 1}
SAMPLING = {"max_new_tokens": 12, "temperature": 1, "n": 2, "logprobs": True, "ignore_eos": True}
# Convolutions may use TF32, which has 10 bits.
TOLERANCE, IMAGE_TOLERANCE = 1e-3, 2e-2


def assert_close(found, expected, column, tolerance=TOLERANCE):
    assert found.manifest["environments"][0]["processor"] == torch.cuda.get_device_name()
    assert not any(found["out_error"])
    np.testing.assert_allclose(np.hstack(found[column]), np.hstack(expected[column]), atol=tolerance)


@pytest.mark.parametrize(("family", "batching"), [("llama", "auto"), ("opt", "auto"), ("qwen3", "packed")])
def test_decoders_in_float32(mill, zoo, family, batching):
    job = {"model": {"uri": str(zoo.folder(family))}, "sampling": SAMPLING}
    found, expected = (mill.run(prompts(12), hardware=each, **job) for each in (CUDA | {"batching": batching}, {}))
    assert found["out_token_ids"] == expected["out_token_ids"]
    assert_close(found, expected, "out_token_logprobs")


@pytest.mark.parametrize(
    ("name", "job", "column"),
    [
        ("BertModel", {"task": {"kind": "embed", "pooling": "mean"}}, "out_embedding"),
        ("ModernBertForSequenceClassification", {"task": {"kind": "classify"}}, "out_logits"),
        ("T5ForConditionalGeneration", {"sampling": SAMPLING}, "out_token_logprobs"),
    ],
    ids=["embed", "classify", "seq2seq"],
)
def test_encoders_in_float32(mill, name, job, column):
    saved(mill.folder / "model", name)
    rows = ["the mill", "a slow river by the old stone", "wheel"]
    assert_close(*(mill.run(rows, model={"uri": "model"}, hardware=each, **job) for each in (CUDA, {})), column)


def test_an_image_encoder(mill):
    saved(mill.folder / "model", "ViTForImageClassification")
    (mill.folder / "pictures").mkdir()
    for seed in range(3):
        picture(seed).save(mill.folder / f"pictures/{seed}.png")
    job = {"input": {"uri": "pictures"}, "model": {"uri": "model"}, "task": {"kind": "embed"}}
    assert_close(*(mill.run(hardware=each, **job) for each in (CUDA, {})), "out_embedding", IMAGE_TOLERANCE)


def test_a_vision_language_model_in_float32(mill, zoo):
    run, task = with_pictures(mill, zoo), {"kind": "choose", "choices": ["mill", "the old wheel"]}
    runs = (run("qwen3_vl", ROWS, hardware=each, task=task) for each in (CUDA, {}))
    assert_close(*runs, "out_choice_logprobs", IMAGE_TOLERANCE)


@pytest.mark.skipif(not find_spec("jax_plugins"), reason="JAX has no plugin for CUDA here")
def test_jax(mill):
    """By the command, since JAX in this process has chosen the CPU."""
    environment = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    job = mill.job(prompts(12), "jax", hardware=CUDA | {"backend": "jax"}, sampling=SAMPLING)
    done = mill.command("run", job, env=environment)
    assert done.returncode == 0 and "on cuda" in done.stderr, done.stderr
    found, expected = read_output(mill.folder / "jax"), mill.run(prompts(12), sampling=SAMPLING)
    assert found["out_token_ids"].to_pylist() == expected["out_token_ids"]
    np.testing.assert_allclose(found["out_token_logprobs"].to_pylist(), expected["out_token_logprobs"], atol=TOLERANCE)
