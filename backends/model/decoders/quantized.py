"""Quantised weights: what a config says of them, and FP8 and MXFP4 to and from wider types."""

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
# The roles whose products may be in FP8. Tables, routers and rates are small or sensitive, and stay wide.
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
        """Of the matrix that the weight stands for."""
        return (*self.weight.shape[:-1], self.weight.shape[-1] * (1 + self.is_mxfp4))


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    # Why the table's loader cannot read it.
    unsupported_reason: str | None = None
    # Whether it was made for products in FP8, and not only to save room.
    fp8_products: bool = False
    # The (outputs, inputs) that share a scale, where the scales' own shape does not tell.
    block: tuple[int, int] | None = None
    # Of weights that are widened as their file is read: "gguf", or one of `low_bit`.
    layout: str | None = None


def read_quantization(config: Any) -> Quantization:
    found = (getattr(each, "quantization_config", None) for each in (config, getattr(config, "text_config", None)))
    if not (settings := next(filter(None, found), None)):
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
    """Older ModelOpt checkpoints say that they are quantised only in a file of their own."""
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
    kinds = {f"{each.get('type')}{each.get('num_bits')}" for each in weights}
    blocks = {_pair(each.get("block_structure")) for each in weights} - {None}
    formats = {group.get("format") or settings.get("format") for group in groups}
    is_packed = formats == {"pack-quantized"} and kinds <= {"int4", "int8"}
    others = {
        f"{', '.join(sorted(kinds))} weights": kinds != {"float8"} and not is_packed,
        "quantised inputs": is_packed and any(group.get("input_activations") for group in groups),
        "zero points or reordered inputs": not is_packed
        and any(not each.get("symmetric", True) or each.get("actorder") for each in weights),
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
    """From FP8 values and their stored scales. With blocks that the kernels do not take, it is widened to float32."""
    scales = _powers_of_two(scales) if scales.dtype == np.uint8 else scales.astype(np.float32)
    scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    sizes, counts = weight.shape[-2:], scales.shape[-2:]
    if not (block and all(-(-size // own) == count for size, own, count in zip(sizes, block, counts, strict=True))):
        if any(size % count for size, count in zip(sizes, counts, strict=True)):
            raise ValueError(f"scales of the shape {scales.shape} do not fit weights of the shape {weight.shape}")
        block = sizes[0] // counts[0], sizes[1] // counts[1]
    scales = scales.repeat(block[0], axis=-2)[..., : sizes[0], :]
    module = Module(weight, None, np.broadcast_to(scales, (*weight.shape[:-1], counts[1])).copy())
    return module if counts[1] == 1 or block[1] == FP8_DEPTH else widened(module, np.dtype(np.float32), block[1])


def _powers_of_two(exponents: np.ndarray) -> np.ndarray:
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def widened(module: Module, dtype: np.dtype, depth: int = FP8_DEPTH) -> Module:
    weight, bias, scales = module
    if scales is None:
        return Module(weight.astype(dtype, copy=False), bias)
    if module.is_mxfp4:
        return Module(_from_mxfp4(weight, scales, dtype), bias)
    values = to_numpy(to_torch(np.ascontiguousarray(weight)).float())
    values *= scales if scales.shape[-1] == 1 else scales.repeat(depth, axis=-1)[..., : weight.shape[-1]]
    return Module(values.astype(dtype, copy=False), bias)


def in_fp8(module: Module) -> Module:
    """With a scale for each output. One core would take minutes over a large model, so a GPU does it, if any."""
    import torch

    values = to_torch(np.ascontiguousarray(module.weight)).to("cuda" if torch.cuda.is_available() else "cpu").float()
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_LARGEST
    return Module(to_numpy((values / scales).to(torch.float8_e4m3fn).cpu()), module.bias, to_numpy(scales.cpu()))


def _from_mxfp4(pairs: np.ndarray, exponents: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An expert at a time, since float32 takes eight times the room."""
    weight = np.empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), dtype)
    for own, packed, powers in zip(weight, pairs, exponents, strict=True):
        values = _FP4_PAIRS.take(packed, axis=0).reshape(*powers.shape, MXFP4_GROUP)
        own[:] = (values * _powers_of_two(powers)[..., None]).reshape(own.shape)
    return weight


def joined(modules: Sequence[Module], dtype: np.dtype, stacked: bool = False) -> Module:
    """Their outputs one after another, or if `stacked` along a new first axis. Unless all are in FP8 alike, none is."""
    if len({None if each.scales is None else each.scales.shape[-1] for each in modules}) > 1:
        modules = [widened(each, dtype) for each in modules]
    if len(modules) == 1 and not stacked:
        return modules[0]
    join: Any = np.stack if stacked else np.concatenate
    weight, bias, scales = (None if parts[0] is None else join(parts) for parts in zip(*modules, strict=True))
    return Module(np.asarray(weight), bias, scales)


def outputs_of(module: Module, index: Any, axis: int = 0) -> Module:
    """Some of its outputs, which lie along `axis`."""
    where = (*[slice(None)] * axis, index)
    bias, scales = (None if each is None else each[where] for each in module[1:])
    return Module(module.weight[where], bias, scales)
