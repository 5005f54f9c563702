"""Qwen2.5-VL, Qwen3-VL with experts and Qwen3-Next, in the forms in which their configs and tensors are published."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from rowmill.backends.model.decoders.quantized import widened
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import read_facts
from rowmill.backends.types.execution import ModelFiles
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support.agreement import TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.marks import slow_except
from tests.support.quantized import BLOCK_FP8, in_blocks
from tests.support.texts import byte_level_tokenizer
from tests.support.vision_language import ROWS, expected_of, load_whole, saved_model, with_pictures

pytestmark = pytest.mark.usefixtures("in_float32")

_QWEN = {"bos_token_id": 151643, "eos_token_id": 151645, "hidden_act": "silu", "rms_norm_eps": 1e-6}
_QWEN |= {"vocab_size": 151936, "hidden_size": 2048, "attention_dropout": 0.0}
_QWEN2_5_VL = {
    "model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"], "image_token_id": 151655,
    "torch_dtype": "bfloat16",
    "vision_config": {"hidden_size": 1280, "in_chans": 3, "out_hidden_size": 2048, "spatial_patch_size": 14},
}  # fmt: skip
_QWEN2_5_VL_3B = _QWEN | {
    "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 2,
    "max_position_embeddings": 128000, "use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 70,
    "rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "tie_word_embeddings": True,
    "vision_token_id": 151654,
}  # fmt: skip
# As transformers 4.55 saves a fine-tune.
_QWEN2_5_VL_NESTED = _QWEN2_5_VL_3B | {
    "model_type": "qwen2_5_vl_text", "layer_types": ["full_attention"] * 36, "sliding_window": None,
    "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [16, 24, 24]}, "image_token_id": None,
}  # fmt: skip
_SPARSE = _QWEN | {"num_hidden_layers": 48, "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_SPARSE |= {"max_position_embeddings": 262144}
_QWEN3_VL_30B = {
    "model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"], "image_token_id": 151655,
    "tie_word_embeddings": False, "vision_config": {"model_type": "qwen3_vl_moe", "out_hidden_size": 2048},
    "text_config": _SPARSE | {
        "model_type": "qwen3_vl_moe_text", "dtype": "bfloat16", "attention_bias": False, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "rope_theta": 5_000_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
}  # fmt: skip
_QWEN3_NEXT_80B = _SPARSE | {
    "model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], "torch_dtype": "bfloat16",
    "full_attention_interval": 4, "head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 2,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "intermediate_size": 5120, "moe_intermediate_size": 512, "num_experts": 512,
    "num_experts_per_tok": 10, "shared_expert_intermediate_size": 512, "partial_rotary_factor": 0.25,
    "rope_scaling": None, "rope_theta": 10_000_000, "router_aux_loss_coef": 0.001, "output_router_logits": False,
    "tie_word_embeddings": False, "use_sliding_window": False,
}  # fmt: skip
# Each config, and the parameters of its text model and head.
PUBLISHED = {
    "Qwen2.5-VL-3B": (_QWEN2_5_VL | _QWEN2_5_VL_3B, 3_085_938_688),
    "Qwen2.5-VL-3B, saved again": (_QWEN2_5_VL | {"text_config": _QWEN2_5_VL_NESTED}, 3_085_938_688),
    "Qwen3-VL-30B-A3B": (_QWEN3_VL_30B, 30_532_122_624),
    "Qwen3-Next-80B-A3B": (_QWEN3_NEXT_80B, 79_674_391_296),
    "Qwen3-Next-80B-A3B-FP8": (_QWEN3_NEXT_80B | {"quantization_config": BLOCK_FP8}, 79_674_391_296),
}
TWO_IMAGES = ROWS[3:4]


def rewritten(source, folder, tensors=dict, config=dict):
    """A copy of a model, with the functions `tensors` and `config` applied to its tensors and its config."""
    shutil.copytree(source, folder)
    state = tensors(load_file(folder / "model.safetensors"))
    save_file(
        {name: tensor.contiguous() for name, tensor in state.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder


def assert_sees_as(mill, zoo, family, model, expected, batching="packed"):
    run = with_pictures(mill, zoo)(family, TWO_IMAGES, model=model, hardware={"batching": batching})
    assert_matches(run, expected_of(expected, TWO_IMAGES), 1e-4)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_packed_and_counted(mill, capsys, log, name):
    (config, parameters), folder = PUBLISHED[name], mill.folder / "model"
    byte_level_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({}, folder / "model.safetensors")
    assert main(["plan", str(mill.job(["a"], model={"uri": "model"}))]) == 0
    assert "packed engine" in capsys.readouterr().out
    facts = read_facts(ModelFiles(str(folder), None))
    assert facts.parameters == pytest.approx(parameters, rel=1e-4)
    assert "vision_config" not in config or facts.vision.packed


def old_name(name):
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["published", "nested"])
def test_qwen2_5_vl_under_its_old_and_new_names(mill, zoo, form):
    source = saved_model(zoo.root, "qwen2_5_vl")
    state = load_whole(source).state_dict()

    def flat(config):
        text = {key: value for key, value in config.pop("text_config").items() if key != "layer_types"}
        rotary = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
        return text | config | {"rope_theta": rotary["rope_theta"], "rope_scaling": scaling}

    if form == "nested":
        folder = rewritten(source, mill.folder / "qwen", lambda _: state)
    else:
        # The 3B model's head is its embedding.
        state = {old_name(name): tensor for name, tensor in state.items() if name != "lm_head.weight"}
        assert {"model.embed_tokens.weight", "visual.merger.ln_q.weight"} < state.keys()
        folder = rewritten(
            source, mill.folder / "qwen", lambda _: state, lambda config: flat(config) | {"tie_word_embeddings": True}
        )
    assert_sees_as(mill, zoo, "qwen2_5_vl", {"uri": str(folder)}, folder)


def test_an_adapter_with_qwen2_5_vls_old_names(mill, zoo):
    source, file = saved_model(zoo.root, "qwen2_5_vl"), mill.folder / "adapter/adapter_model.safetensors"
    torch.manual_seed(0)
    adapted = get_peft_model(load_whole(source), LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(file.parent)
    save_file({old_name(name): tensor for name, tensor in load_file(file).items()}, file)
    merged = rewritten(source, mill.folder / "qwen", lambda _: adapted.merge_and_unload().state_dict())
    assert_sees_as(mill, zoo, "qwen2_5_vl", {"adapter": "adapter"}, merged)


def transposed_experts(state):
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in state.items()}


# The width is 48, so gate_up_proj is square with 24, and down_proj with 48.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "batching"),
    slow_except([(24, "packed")], [(40, "packed"), (24, "packed"), (48, "packed"), (24, "left_pad")]),
)
def test_qwen3_vls_experts_in_either_orientation(mill, zoo, inner, batching):
    source = saved_model(zoo.root, "qwen3_vl_moe", moe_intermediate_size=inner)
    stored = load_file(source / "model.safetensors")
    assert stored["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 2 * inner, 48)
    for folder in (source, rewritten(source, mill.folder / "model", transposed_experts)):
        assert_sees_as(mill, zoo, "qwen3_vl_moe", {"uri": str(folder)}, source, batching)


def test_experts_that_fit_neither_orientation_are_refused(mill, zoo):
    def narrower(config):
        return config | {"text_config": config["text_config"] | {"moe_intermediate_size": 32}}

    folder = rewritten(saved_model(zoo.root, "qwen3_vl_moe"), mill.folder / "model", transposed_experts, narrower)
    with pytest.raises(JobError, match=r"gate_up_proj has the shape \(6, 48, 80\), and by its config \(6, 64, 48\)"):
        run_rows(mill, folder)


def with_fp8_experts(source, root, block):
    """Qwen3-VL's FP8 form, with scales as [experts, inputs, outputs] too, and the model that it stands for."""
    stored, wide = load_file(source / "model.safetensors"), {}
    for name in [name for name in stored if ".experts." in name]:
        stored[name], stored[f"{name}_scale_inv"], rounded = in_blocks(stored[name].mT, block)
        wide[name] = rounded.mT
    settings = {"quantization_config": BLOCK_FP8 | {"weight_block_size": block}}
    folder = rewritten(source, root / "model", lambda _: stored, lambda config: config | settings)
    return folder, rewritten(source, root / "qwen", lambda state: state | wide)


@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_qwen3_vls_fp8_experts_are_widened(mill, zoo, batching):
    folder, wide = with_fp8_experts(saved_model(zoo.root, "qwen3_vl_moe"), mill.folder, (8, 8))
    assert_sees_as(mill, zoo, "qwen3_vl_moe", {"uri": str(folder)}, wide, batching)


def test_qwen3_vls_fp8_experts_stay_in_fp8_for_a_gpu(tmp_path, zoo):
    source = saved_model(zoo.root, "qwen3_vl_moe", hidden_size=256, moe_intermediate_size=256)
    narrow, wide = (
        Checkpoint.open(
            str(folder), AutoConfig.from_pretrained(folder), "float32", None, weights=WeightFormat.STORED_FP8
        )
        for folder in with_fp8_experts(source, tmp_path, (128, 128))
    )
    for role, outputs in (("experts_in", 512), ("experts_out", 256)):
        module = narrow.module(role, 0)
        assert (module.weight.dtype.name, module.scales.shape) == ("float8_e4m3fn", (6, outputs, 2))
        assert (widened(module, narrow.dtype).weight == wide.module(role, 0).weight).all()


def test_qwen3_vls_experts_one_by_one(mill, zoo):
    """llm-compressor stores each expert's tensors separately."""

    def apart(state):
        for name in [name for name in state if ".experts." in name]:
            stem, _, fused = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            for index, expert in enumerate(state.pop(name)):
                pieces = zip(parts, expert.chunk(len(parts)), strict=True)
                state |= {f"{stem}.{index}.{part}.weight": weight.clone() for part, weight in pieces}
        return state

    source = saved_model(zoo.root, "qwen3_vl_moe")
    assert_sees_as(mill, zoo, "qwen3_vl_moe", {"uri": str(rewritten(source, mill.folder / "model", apart))}, source)


def test_qwen3_nexts_layer_for_drafts_is_passed_over(mill, zoo):
    def with_drafts(state):
        assert "model.layers.0.mlp.experts.5.up_proj.weight" in state
        names = [name for name in state if name.startswith(("model.layers.0.", "model.norm."))]
        return state | {name.replace("model.", "mtp."): -state[name] for name in names}

    source = zoo.folder("qwen3_next")
    run = run_rows(mill, rewritten(source, mill.folder / "model", with_drafts), batching="packed")
    assert_matches(run, reference(source, TINY_PROMPTS), 1e-4)
