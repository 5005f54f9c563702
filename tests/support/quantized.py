"""Tiny random models, saved as quantised ones are published."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import random_model
from tests.support.texts import byte_level_tokenizer

# A row of weights has several blocks.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_OWN_SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 128},
    # A block of outputs spans a key head's queries, its keys and some of its values.
    "qwen3_next": {
        "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "linear_key_head_dim": 32,
        "linear_value_head_dim": 64,
    },
}  # fmt: skip
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _save(model, folder, edit=None, quantization=None):
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    if edit:
        state, config = load_file(folder / "model.safetensors"), folder / "config.json"
        edit(state)
        save_file(state, folder / "model.safetensors", {"format": "pt"})
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    return folder


def in_blocks(weight, block=(128, 128)):
    """The FP8 values, a scale for each block of the last two axes, and the weight that those stand for."""
    tiles = weight.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    scales = tiles.abs().amax((-3, -1), keepdim=True) / 448
    scales *= 1 + torch.rand_like(scales)
    values = (tiles / scales).to(torch.float8_e4m3fn)
    rounded = (values.float() * scales).reshape(weight.shape)
    return values.reshape(weight.shape).contiguous(), scales[..., 0, :, 0].contiguous(), rounded


def block_scaled(folder, family, block=(128, 128)):
    """Save a model in FP8 with a scale for each block, as Qwen and DeepSeek publish theirs."""

    def edit(state):
        for name in [name for name in state if name.endswith(("_proj.weight", "_proj_qkvz.weight"))]:
            state[name], state[f"{name}_scale_inv"], _ = in_blocks(state[name], block)

    model = random_model(family, **_SIZES | _OWN_SIZES.get(family, {}))
    return _save(model, folder, edit, BLOCK_FP8 | {"weight_block_size": block})


def compressed(root, scheme):
    """The folders of a model that compressed-tensors wrote in FP8, and of the same model dequantised."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize

    model, wide = (random_model("llama", **_SIZES).requires_grad_(False) for _ in range(2))
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            scales = module.weight_scale.uniform_(1, 2).mul_(module.weight.abs().max() / 448)
            getattr(module, "input_scale", torch.ones(1)).fill_(0.1)
            rounded = fake_quantize(module.weight, scales, torch.zeros_like(scales), module.quantization_scheme.weights)
            wide.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(_save(model, root / "model"))
    return root / "model", _save(wide, root / "wide")


def compressed_to_integers(root, **weights):
    """The folders of a model that compressed-tensors wrote in integers, and of the same model dequantised."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize

    model, wide = (random_model("llama", **_SIZES).requires_grad_(False) for _ in range(2))
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            scheme = module.quantization_scheme.weights
            scales = module.weight_scale.uniform_(1, 2).mul_(module.weight.abs().max() / 2**scheme.num_bits)
            zeros = torch.zeros_like(scales) if scheme.symmetric else module.weight_zero_point.random_(-3, 4)
            wide.get_submodule(name).weight.copy_(fake_quantize(module.weight, scales, zeros, scheme))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(_save(model, root / "model"))
    return root / "model", _save(wide, root / "wide")


def in_low_bits(root, method, bits=4, **settings):
    """The folders of a model as AWQ's or GPTQ's tools save it, and of the same model dequantised."""
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    def packed(values):
        """Along the last axis, lowest bits first."""
        return (values.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)

    model, stored = random_model("llama", **_SIZES).requires_grad_(False), {}
    for name, weight in ((name, tensor) for name, tensor in model.named_parameters() if name.endswith("_proj.weight")):
        (outputs, inputs), groups = weight.shape, torch.arange(weight.shape[1]) // 64
        groups = groups[torch.randperm(inputs)] if settings.get("desc_act") else groups
        values, zeros = (
            torch.randint(2**bits, (inputs, outputs)),
            torch.randint(2, (inputs // 64, outputs)) + 2 ** (bits - 1) - 1,
        )
        scales = ((1 + torch.rand(zeros.shape)) * 0.2 / 2**bits).half()
        if method == "awq":
            parts = {"qweight": packed(values), "qzeros": packed(zeros)}
            unpacked = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(*parts.values(), bits), bits)
            values, zeros = (tensor & 15 for tensor in unpacked)
        else:
            less = settings.get("checkpoint_format") != "gptq_v2"
            parts = {
                "qweight": packed(values.T).T.contiguous(),
                "qzeros": packed(zeros - int(less)),
                "g_idx": groups.int(),
            }
            parts["bias"] = torch.zeros(outputs).half()
        weight.copy_(((values - zeros[groups]) * scales[groups].float()).T)
        stored[name] = {name.replace("weight", part): tensor for part, tensor in (parts | {"scales": scales}).items()}

    def edit(state):
        for name, parts in stored.items():
            del state[name]
            state.update(parts)

    quantization = {"quant_method": method, "bits": bits, "group_size": 64} | settings
    return _save(model, root / "model", edit, quantization), _save(model, root / "wide")


def in_mxfp4(root):
    """The folders of gpt-oss in MXFP4, as it is published, and of the same model as transformers dequantises it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, packed = random_model("gpt_oss", hidden_size=64, intermediate_size=96).requires_grad_(False), {}
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            groups = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = (
                torch.randint(256, (*groups, 16), dtype=torch.uint8),
                torch.randint(121, 124, groups, dtype=torch.uint8),
            )
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def edit(state):
        for name, tensor in packed.items():
            state.pop(name.rpartition("_")[0], None)
            state[name] = tensor

    return _save(model, root / "model", edit, {"quant_method": "mxfp4"}), _save(model, root / "wide")


def by_modelopt(root, algorithm="FP8", in_config=True):
    """The folders of a model in FP8 as NVIDIA publishes it, and of the same model dequantised."""
    model, stored = random_model("llama", **_SIZES).requires_grad_(False), {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            values, scale, rounded = in_blocks(weight, weight.shape)
            stored |= {
                name: values,
                f"{name}_scale": scale.squeeze(),
                name.replace("weight", "input_scale"): torch.ones(()),
            }
            weight.copy_(rounded)
    settings = {"quant_algo": algorithm}
    named = settings | {"quant_method": "modelopt"} if in_config else None
    folder = _save(model, root / "model", lambda state: state.update(stored), named)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder, _save(model, root / "wide")
