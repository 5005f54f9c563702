"""Quantised checkpoints on a CPU, against what transformers makes of the same files."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from rowmill.schemas import JobError
from tests.support.agreement import TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.marks import slow, slow_except
from tests.support.quantized import block_scaled, by_modelopt, compressed, compressed_to_integers, in_low_bits, in_mxfp4

pytestmark = pytest.mark.usefixtures("in_float32")

ENGINES = [{"batching": "packed"}, {"batching": "left_pad"}, {"backend": "jax"}]


@pytest.mark.parametrize(
    ("family", "block"),
    slow_except(
        [("qwen3", (16, 32)), ("qwen3_moe", (128, 128))],
        [("qwen3", (16, 32)), *((family, (128, 128)) for family in ("qwen3", "qwen3_moe", "qwen3_next"))],
    ),
)
def test_block_scaled_fp8_is_widened(mill, family, block):
    folder = block_scaled(mill.folder / "model", family, block)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(folder, TINY_PROMPTS), 1e-4)


@pytest.mark.parametrize("scheme", [slow("FP8"), "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_are_widened(mill, scheme):
    folder, wide = compressed(mill.folder, scheme)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(wide, TINY_PROMPTS), 1e-4)


def test_mxfp4_experts_are_widened(mill):
    folder, wide = in_mxfp4(mill.folder)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(wide, TINY_PROMPTS), 1e-4)


LOW_BITS = {
    "awq": partial(in_low_bits, method="awq", version="GEMM"),
    "gptq": partial(in_low_bits, method="gptq"),
    "gptq, reordered": partial(in_low_bits, method="gptq", desc_act=True),
    "gptq v2, 8 bits": partial(in_low_bits, method="gptq", bits=8, checkpoint_format="gptq_v2"),
    "compressed": partial(compressed_to_integers, strategy="group", group_size=64),
    "compressed, with zeros": partial(compressed_to_integers, strategy="group", group_size=64, symmetric=False),
    "compressed, 8 bits by row": partial(compressed_to_integers, strategy="channel", num_bits=8),
}


@pytest.mark.parametrize("name", slow_except(["awq", "gptq, reordered", "compressed, with zeros"], LOW_BITS))
def test_low_bit_weights_are_widened(mill, name):
    folder, wide = LOW_BITS[name](mill.folder)
    for batching in ("packed", "left_pad"):
        assert_matches(run_rows(mill, folder, batching=batching), reference(wide, TINY_PROMPTS), 1e-4)
    mill.dtype = None
    for settings in ({}, {"quantize": "int8"}):
        narrow, widened = (mill.run(TINY_PROMPTS, model={"uri": str(uri)} | settings) for uri in (folder, wide))
        assert narrow.result.reproducibility == "row" and narrow["out_token_ids"] == widened["out_token_ids"]


@pytest.mark.parametrize(
    "settings", [{"quant_method": "awq", "version": "gemv"}, {"quant_method": "gptq", "bits": 3}], ids=str
)
def test_other_layouts_of_awq_and_gptq_are_refused_by_name(mill, settings):
    path = shutil.copytree(mill.model, mill.folder / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    with pytest.raises(JobError, match=f"quantised with {settings['quant_method']} to . bits.*Use the model's"):
        run_rows(mill, path.parent)


def test_a_cpu_does_not_quantise_to_fp8(mill):
    with pytest.raises(JobError, match=r"model\.quantize: fp8 needs .* 8\.9 or later"):
        mill.run(["a"], model={"quantize": "fp8"})


@pytest.mark.parametrize("in_config", [slow(True), False])
@pytest.mark.parametrize("hardware", slow_except(ENGINES[:2], ENGINES), ids=str)
def test_modelopts_fp8_gets_its_scales(mill, hardware, in_config):
    folder, wide = by_modelopt(mill.folder, in_config=in_config)
    assert_matches(run_rows(mill, folder, **hardware), reference(wide, TINY_PROMPTS), 1e-4)


def test_another_of_modelopts_formats_is_refused(mill):
    with pytest.raises(JobError, match="NVFP4"):
        run_rows(mill, by_modelopt(mill.folder, "NVFP4")[0])


@pytest.mark.slow
@pytest.mark.parametrize("hardware", slow_except(ENGINES[:1], ENGINES), ids=str)
def test_scales_that_no_file_explains_are_applied_too(mill, hardware):
    folder, wide = by_modelopt(mill.folder, in_config=False)
    (folder / "hf_quant_config.json").unlink()
    assert_matches(run_rows(mill, folder, **hardware), reference(wide, TINY_PROMPTS), 1e-4)


@pytest.mark.parametrize("hardware", ENGINES, ids=str)
def test_a_tensor_that_nothing_reads_is_refused(mill, hardware):
    file = shutil.copytree(mill.model, mill.folder / "model") / "model.safetensors"
    save_file(load_file(file) | {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(48)}, file, {"format": "pt"})
    with pytest.raises(JobError, match=r"no use for .*pre_quant_scale"):
        run_rows(mill, file.parent, **hardware)
