"""Reads a config's quantisation settings, and converts weights between FP8 or MXFP4 and wider types."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rowmill.backends.model.tensors import to_numpy, to_torch

# The inputs that share a scale, where a row of weights has more than one.
FP8_DEPTH = 128
FP8_LARGEST = 448.0
# The inputs that share an exponent in MXFP4.
MXFP4_GROUP = 32
MXFP4_ROLES = ("experts_in", "experts_out")
# The roles whose products may be in FP8. Embeddings, routers and rates are small or sensitive, and stay unquantised.
FP8_ROLES = (
    "query", "key", "value", "out", "attention_gate", "gate", "up", "down", "experts_in", "experts_out", "shared_gate",
    "shared_up", "shared_down", "recurrent_in", "recurrent_gate", "recurrent_out",
)  # fmt: skip
# NVIDIA's ModelOpt: with a scale for each tensor, or for each row.
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_FP4 = np.array([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
# By byte: its low half's value, then its high half's.
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), _FP4.repeat(16)], axis=1)


class Module(NamedTuple):
    """The tensors of one module, such as a linear layer or a norm."""

    weight: np.ndarray
    bias: np.ndarray | None = None
    # If the weight is in FP8: [..., outputs, 1 or one for each FP8_DEPTH inputs] in float32.
    # In MXFP4, a byte of the weight holds two inputs, and a byte of this the exponent of MXFP4_GROUP inputs.
    scales: np.ndarray | None = None

    @property
    def is_mxfp4(self) -> bool:
        return self.weight.dtype == np.uint8 and self.scales is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape once it is unpacked."""
        return (*self.weight.shape[:-1], self.weight.shape[-1] * (1 + self.is_mxfp4))


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's weights are quantised. `method` is None if they are not."""

    method: str | None = None
    # Why rowmill's own loader cannot read the checkpoint.
    unsupported_reason: str | None = None
    # Whether the checkpoint was made for matrix products in FP8, and not only to save space.
    fp8_products: bool = False
    # The (outputs, inputs) that share a scale, where the scales' own shape does not tell.
    block: tuple[int, int] | None = None
    # Set where weights are dequantised as they are read: "gguf", or a layout of `low_bit`.
    layout: str | None = None


def read_quantization(config: Any) -> Quantization:
    candidates = (getattr(part, "quantization_config", None) for part in (config, getattr(config, "text_config", None)))
    if not (settings := next(filter(None, candidates), None)):
        return Quantization()
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    unnamed = (
        "modelopt" if "quant_algo" in settings else "bitsandbytes" if "load_in_8bit" in settings else "another tool"
    )
    method = str(getattr(name := settings.get("quant_method", unnamed), "value", name))
    if method == "modelopt" and (kind := settings.get("quant_algo")) not in _MODELOPT_FP8:
        return Quantization(f"{method} {kind}", f"its weights are quantised with {kind}")
    if method == "modelopt":
        return Quantization(method, fp8_products=True)
    if method == "mxfp4" and config.model_type == "gpt_oss":
        return Quantization(method)
    if method == "fp8" and settings.get("expert_dtype", "fp8") == "fp8":
        return Quantization(method, fp8_products=True, block=_pair(settings.get("weight_block_size")))
    if method == "compressed-tensors":
        return _compressed(settings)
    if method == "gguf":
        return Quantization(method, layout=method)
    if method in ("awq", "gptq"):
        return _low_bit(method, settings)
    return Quantization(method, f"its weights are quantised with {method}")


def adopt_quantization_file(config: Any, folder: Path) -> None:
    """Copy hf_quant_config.json into `config`. Older ModelOpt checkpoints declare their quantisation only there."""
    path = folder / "hf_quant_config.json"
    if path.exists() and not getattr(config, "quantization_config", None):
        settings = json.loads(path.read_bytes())["quantization"]
        if settings.get("quant_algo"):
            config.quantization_config = {"quant_method": "modelopt", "quant_algo": settings["quant_algo"]}


def _pair(sizes: Any) -> tuple[int, int] | None:
    return (sizes[0], sizes[1]) if sizes else None


def _low_bit(method: str, settings: dict[str, Any]) -> Quantization:
    named = (settings.get(key) for key in ("checkpoint_format", "format", "version"))
    kind, bits = next(filter(None, named), "gemm" if method == "awq" else "gptq"), settings.get("bits", 4)
    layout = {("awq", "gemm"): "awq", ("gptq", "gptq"): "gptq", ("gptq", "gptq_v2"): "gptq_v2"}.get(
        (method, str(getattr(kind, "value", kind)).lower())
    )
    if layout and bits in ((4,) if method == "awq" else (2, 4, 8)) and settings.get("pack_dtype", "int32") == "int32":
        return Quantization(method, layout=layout)
    return Quantization(method, f"its weights are quantised with {method} to {bits} bits, in the format {kind}")


def _compressed(settings: dict[str, Any]) -> Quantization:
    method, groups = "compressed-tensors", list((settings.get("config_groups") or {}).values())
    weights = [group.get("weights") or {} for group in groups]
    kinds = {f"{scheme.get('type')}{scheme.get('num_bits')}" for scheme in weights}
    blocks = {_pair(scheme.get("block_structure")) for scheme in weights} - {None}
    formats = {group.get("format") or settings.get("format") for group in groups}
    is_packed = formats == {"pack-quantized"} and kinds <= {"int4", "int8"}
    others = {
        f"{', '.join(sorted(kinds))} weights": kinds != {"float8"} and not is_packed,
        "quantised inputs": is_packed and any(group.get("input_activations") for group in groups),
        "zero points or reordered inputs": not is_packed
        and any(not scheme.get("symmetric", True) or scheme.get("actorder") for scheme in weights),
        "blocks of several sizes": len(blocks) > 1,
        "a quantised cache": settings.get("kv_cache_scheme"),
        "transforms": settings.get("transform_config"),
        "sparse storage": (settings.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "quantised outputs": any(group.get("output_activations") for group in groups),
    }
    if other := next((name for name, present in others.items() if present), None):
        return Quantization(method, f"its {method} checkpoint has {other}")
    if is_packed:
        return Quantization(method, layout="pack-quantized")
    products = all(group.get("input_activations") for group in groups)
    return Quantization(method, fp8_products=products, block=next(iter(blocks), None))


def scaled(weight: np.ndarray, scales: np.ndarray, block: tuple[int, int] | None) -> Module:
    """A module from FP8 values and their stored scales. It is widened to float32 if the kernels lack its block size."""
    scales = _powers_of_two(scales) if scales.dtype == np.uint8 else scales.astype(np.float32)
    scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    sizes, counts = weight.shape[-2:], scales.shape[-2:]
    if not (block and all(-(-size // side) == count for size, side, count in zip(sizes, block, counts, strict=True))):
        if any(size % count for size, count in zip(sizes, counts, strict=True)):
            raise ValueError(f"scales of the shape {scales.shape} do not fit weights of the shape {weight.shape}")
        block = sizes[0] // counts[0], sizes[1] // counts[1]
    scales = scales.repeat(block[0], axis=-2)[..., : sizes[0], :]
    module = Module(weight, None, np.broadcast_to(scales, (*weight.shape[:-1], counts[1])).copy())
    return module if counts[1] == 1 or block[1] == FP8_DEPTH else widened(module, np.dtype(np.float32), block[1])


def _powers_of_two(exponents: np.ndarray) -> np.ndarray:
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def widened(module: Module, dtype: np.dtype, depth: int = FP8_DEPTH) -> Module:
    """The module dequantised, in `dtype`. `depth` inputs share a scale, where a row has several."""
    weight, bias, scales = module
    if scales is None:
        return Module(weight.astype(dtype, copy=False), bias)
    if module.is_mxfp4:
        return Module(_from_mxfp4(weight, scales, dtype), bias)
    values = to_numpy(to_torch(np.ascontiguousarray(weight)).float())
    values *= scales if scales.shape[-1] == 1 else scales.repeat(depth, axis=-1)[..., : weight.shape[-1]]
    return Module(values.astype(dtype, copy=False), bias)


def in_fp8(module: Module) -> Module:
    """The module quantised to FP8, with a scale for each output.

    A GPU does it if there is one: a core takes minutes.
    """
    import torch

    values = to_torch(np.ascontiguousarray(module.weight)).to("cuda" if torch.cuda.is_available() else "cpu").float()
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_LARGEST
    return Module(to_numpy((values / scales).to(torch.float8_e4m3fn).cpu()), module.bias, to_numpy(scales.cpu()))


def _from_mxfp4(pairs: np.ndarray, exponents: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Dequantise one expert at a time, since float32 takes eight times the memory."""
    weight = np.empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), dtype)
    for expert, packed, powers in zip(weight, pairs, exponents, strict=True):
        values = _FP4_PAIRS.take(packed, axis=0).reshape(*powers.shape, MXFP4_GROUP)
        expert[:] = (values * _powers_of_two(powers)[..., None]).reshape(expert.shape)
    return weight


def joined(modules: Sequence[Module], dtype: np.dtype, stacked: bool = False) -> Module:
    """Concatenate modules along their outputs, or if `stacked` along a new first axis.

    They are dequantised to `dtype` unless all have scales of the same layout.
    """
    if len({None if module.scales is None else module.scales.shape[-1] for module in modules}) > 1:
        modules = [widened(module, dtype) for module in modules]
    if len(modules) == 1 and not stacked:
        return modules[0]
    join: Any = np.stack if stacked else np.concatenate
    weight, bias, scales = (None if parts[0] is None else join(parts) for parts in zip(*modules, strict=True))
    return Module(np.asarray(weight), bias, scales)


def outputs_of(module: Module, index: Any, axis: int = 0) -> Module:
    """The module with only the outputs at `index`, which lie along `axis`."""
    where = (*[slice(None)] * axis, index)
    bias, scales = (None if tensor is None else tensor[where] for tensor in module[1:])
    return Module(module.weight[where], bias, scales)
