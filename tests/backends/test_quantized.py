"""Quantised checkpoints on a CPU, against what transformers makes of the same files."""

import json
import shutil

import pytest

from rowmill.schemas import JobError
from tests.support.agreement import TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.quantized import block_scaled, compressed, in_mxfp4


@pytest.mark.parametrize(
    ("family", "block"), [("qwen3", (16, 32)), *((each, (128, 128)) for each in ("qwen3", "qwen3_moe", "qwen3_next"))]
)
def test_block_scaled_fp8_is_widened(mill, family, block):
    folder = block_scaled(mill.folder / "model", family, block)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(folder, TINY_PROMPTS), 1e-4)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_are_widened(mill, scheme):
    folder, wide = compressed(mill.folder, scheme)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(wide, TINY_PROMPTS), 1e-4)


def test_mxfp4_experts_are_widened(mill):
    folder, wide = in_mxfp4(mill.folder)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(wide, TINY_PROMPTS), 1e-4)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_are_refused_by_name(mill, method):
    path = shutil.copytree(mill.model, mill.folder / "model") / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": method, "bits": 4}})
    )
    with pytest.raises(JobError, match=f"quantised with {method.upper()}.*Use the model's FP8"):
        run_rows(mill, path.parent)


def test_a_cpu_does_not_quantise_to_fp8(mill):
    with pytest.raises(JobError, match=r"model\.quantize: fp8 needs .* 8\.9 or later"):
        mill.run(["a"], model={"quantize": "fp8"})
