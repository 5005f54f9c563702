"""Loads a checkpoint's modules by role, one at a time, so that the host never holds a full copy of the model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rowmill.backends.model.decoders import quantized
from rowmill.backends.model.decoders.architectures import decoder_config, read_architecture
from rowmill.backends.model.decoders.quantized import Module, joined, outputs_of, widened
from rowmill.backends.model.decoders.rotary import Rotary, portable_rotary_of, rotary_of
from rowmill.backends.model.decoders.shapes import MLP, OUTER_ROLES, Architecture, AttentionShape
from rowmill.backends.model.decoders.table import TABLE
from rowmill.backends.model.facts import is_slim, load_error
from rowmill.backends.model.gguf_files import LINK, read_gguf
from rowmill.backends.model.lora import Lora, adapter_error
from rowmill.backends.model.low_bit import widened_tensors
from rowmill.backends.model.slim import read_slim
from rowmill.backends.model.tensors import Tensors, read_tensors
from rowmill.backends.model.unused_tensors import check_unused, without_empty_biases
from rowmill.backends.types.weight_format import WeightFormat
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype

_FILES = ("model.safetensors", "model.bin", "pytorch_model.bin")
_HEAD = "lm_head"
_TEXT_MODEL = re.compile(r"^(model\.)*(language_model|text_model)\.(model\.)?|^(?=lm_head\.)")
_PREFIX = re.compile(r"^(transformer|model|gpt_neox)\.")
_SCALE_ENDINGS = ("_scale_inv", "_scale")
# The roles whose tensors' names have no ".weight".
_BARE_ROLES = ("sinks", "decay_scale", "decay_bias", "layer_scale", "router_norm", "expert_scales")
# The roles of which one tensor holds all layers, and the axis along which it does.
_ALL_LAYERS = {"layer_embedding": 1, "layer_projection": 0}
_EXPERT_PARTS = {"experts_in": ("gate_up_proj", "gate_proj", "up_proj"), "experts_out": ("down_proj", "down_proj")}


class Weights(Protocol):
    """A source of a decoder's weights."""

    architecture: Architecture
    dtype: np.dtype

    @property
    def tied_head(self) -> bool:
        """Whether the embedding serves as the head."""

    def module(self, role: str, layer: int | None = None) -> Module:
        """A role's tensors, in the shape that the architecture gives. Call this only once for each role and layer."""

    def rotary(self, shape: AttentionShape) -> Rotary:
        """A layer's rotary embedding. Layers that rotate alike get the same object."""


class Checkpoint:
    """Implements `Weights` from stored tensors, merging a LoRA adapter and converting types as each is read."""

    def __init__(
        self, config: Any, tensors: Tensors, dtype: Dtype, lora: Lora | None = None,
        weights: WeightFormat = WeightFormat.FLOAT, mxfp4: bool = False,
    ) -> None:  # fmt: skip
        """With `mxfp4`, experts that are stored in MXFP4 are not dequantised."""
        text, fp8 = decoder_config(config), weights.is_fp8
        self.architecture, self.dtype = replace(read_architecture(config), fp8=fp8, mxfp4=mxfp4), np.dtype(dtype)
        self._config = config
        self._layout, self._is_wrapped = TABLE[text.model_type].layout, text is not config
        self._lora, self._weights, self._block = lora, weights, quantized.read_quantization(config).block
        self._tensors, self._updates = self._renamed(tensors), self._renamed(lora.updates() if lora else {})
        # Modules that were read as part of a fused tensor, and have not been asked for yet.
        self._held: dict[tuple[str, int | None], Module] = {}
        self._rotary = cache(partial(portable_rotary_of if weights.is_integer else rotary_of, text))
        self._may_tie = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
        if self._may_tie:
            # Either name may hold the one tensor.
            pair = [f"{self._name(role, None)}.weight" for role in ("embedding", "head")]
            if present := [self._tensors[name] for name in pair if name in self._tensors]:
                self._tensors = dict.fromkeys(pair, present[0]) | self._tensors

    @classmethod
    def open(cls, folder: str, config: Any, dtype: Dtype, lora: Lora | None, **options: Any) -> "Checkpoint":
        return cls(config, stored_tensors(folder, config), dtype, lora, **options)

    @cached_property
    def tied_head(self) -> bool:
        """Whether the embedding serves as the head. Read this before the embedding.

        As in transformers, two stored tensors that differ stay apart even if the config ties them.
        """
        embedding, head = (self._tensors.get(f"{self._name(role, None)}.weight") for role in ("embedding", "head"))
        head_differs = "head" in self.architecture.biases or f"{_HEAD}.weight" in self._updates
        if head_differs or not (self._may_tie and embedding and head):
            return False
        with _readable():
            tied = embedding is head or np.array_equal(embedding(), head())
        if tied:
            del self._tensors[f"{_HEAD}.weight"]
        return tied

    def rotary(self, shape: AttentionShape) -> Rotary:
        return self._rotary(shape.rotated, shape.rotary_kind)

    def module(self, role: str, layer: int | None = None) -> Module:
        with _readable():
            if role in _EXPERT_PARTS:
                module = self._experts(role, layer)
            else:
                if (role, layer) not in self._held:
                    self._held |= self._read_fused(role, layer)
                module = self._held.pop((role, layer))
        if role in _BARE_ROLES:
            weight = module.weight.astype(np.float32)
            return Module(weight * np.float32(self.architecture.width**-0.5) if role == "router_norm" else weight)
        if role in ("query", "key") and self._layout.interleaved_rotary:
            module = _rotating_halves(module, self.architecture.attentions[layer or 0])
        if module.is_mxfp4:
            return module if self.architecture.mxfp4 else widened(module, self.dtype)
        if self._weights.is_fp8 and role in quantized.FP8_ROLES and module.scales is not None:
            return module
        if self._weights == WeightFormat.FP8 and role in quantized.FP8_ROLES:
            return quantized.in_fp8(module)
        if self._weights.is_integer and module.weight.ndim > 1 and module.weight.dtype.name == "bfloat16":
            return module  # Packing widens it a row at a time, which spares a copy of twice the size.
        module = widened(module, self.dtype)
        if self._layout.offset_norms and role.endswith("_norm") and role != "recurrent_norm":
            return Module(module.weight.astype(np.float32) + 1)
        return module

    def finish(self) -> None:
        """Raise JobError if a tensor of the adapter or the checkpoint has not been used."""
        if unused := self._updates.keys() - {f"{_HEAD}.weight"}:
            raise adapter_error(f"the model has no {min(unused)}")
        check_unused(without_empty_biases(self._tensors), self._config)

    def _renamed(self, tensors: Tensors) -> Tensors:
        """The text model's tensors, under the names that the layout uses."""
        layout, renamed = self._layout, {}
        # Old multimodal checkpoints store the text model's modules beside the tower, with no prefix of their own.
        text_prefixes = tuple(f"{name}." for name in (layout.layers, *filter(None, map(layout.names.get, OUTER_ROLES))))
        for stored, read in tensors.items():
            name, in_text_model = _TEXT_MODEL.subn("", stored)
            if not in_text_model:
                name = _PREFIX.sub("", stored)
                if self._is_wrapped and not name.startswith(text_prefixes):
                    continue
            for theirs, ours in layout.spellings.items():
                name = name.replace(theirs, ours)
            renamed[name] = read
        return renamed

    def _name(self, role: str, layer: int | None) -> str:
        name = _HEAD if role == "head" else self._layout.names[role]
        return name if layer is None or role in _ALL_LAYERS else f"{self._layout.layers}.{layer}.{name}"

    def _read_fused(self, role: str, layer: int | None) -> dict[tuple[str, int | None], Module]:
        """The module of this role, and any others that are stored in the same tensor."""
        architecture, name = self.architecture, self._name(role, layer)
        shape, count = architecture.shape_of(role, layer), len(architecture.layers)
        if role in _BARE_ROLES:
            return {(role, layer): self._take(name, shape)}
        if (axis := _ALL_LAYERS.get(role)) is not None:
            stacked = self._read(
                name, tuple(size * (count if dimension == axis else 1) for dimension, size in enumerate(shape))
            )
            weight = stacked.weight if stacked.scales is None else widened(stacked, self.dtype).weight
            return {(role, index): Module(part) for index, part in enumerate(np.split(weight, count, axis))}
        if layer is None:
            return {(role, layer): self._read(name, shape, role in architecture.biases)}
        mixer, roles = architecture.layers[layer].mixer, architecture.roles_in(layer)
        fused_roles = [fused_role for fused_role in roles if self._name(fused_role, layer) == name]
        sections = [
            (fused_role, size) for fused_role in fused_roles for size in architecture.sections_of(fused_role, layer)
        ]
        outputs = sum(size for _, size in sections)
        module = self._read(name, (outputs, *shape[1:]), role in architecture.biases, self._layout.transposed)
        if len(fused_roles) == 1:
            also = ["value"] if role == "key" and getattr(mixer, "value_is_key", False) else []
            return {(fused_role, layer): module for fused_role in (role, *also)}
        heads = mixer.heads if isinstance(mixer, AttentionShape) else mixer.key_heads
        indices = _output_indices(sections, heads if self._layout.by_head and role not in MLP else 1)
        return {(fused_role, layer): outputs_of(module, index_of_role) for fused_role, index_of_role in indices.items()}

    def _experts(self, role: str, layer: int | None) -> Module:
        """A layer's experts as one module, whether they are stored one by one or in one tensor."""
        stem, shape = self._name(role, layer), self.architecture.shape_of(role, layer)
        together, *parts = _EXPERT_PARTS[role]
        if f"{stem}.0.{parts[0]}.weight" in self._tensors:
            part_shape = shape[1] // len(parts), shape[2]
            experts = (
                [self._read(f"{stem}.{index}.{part}", part_shape) for part in parts] for index in range(shape[0])
            )
            return joined([joined(expert, self.dtype) for expert in experts], self.dtype, stacked=True)
        name, interleaved = f"{stem}.{together}", self._layout.interleaved_experts
        if f"{name}_blocks" in self._tensors:
            groups = (*shape[:2], shape[2] // quantized.MXFP4_GROUP)
            pairs = self._take(f"{name}_blocks", (*groups, quantized.MXFP4_GROUP // 2)).weight.reshape(*shape[:2], -1)
            module = Module(pairs, None, self._take(f"{name}_scales", groups).weight)
        elif interleaved:
            module = Module(widened(self._take(name, (shape[0], shape[2], shape[1])), self.dtype).weight.swapaxes(1, 2))
        else:
            module = self._take(name, shape, transposed=self._has_transposed_experts)
        if role in self.architecture.biases:
            module = module._replace(bias=self._take(f"{name}_bias", shape[:2]).weight.astype(self.dtype))
        return outputs_of(module, np.r_[0 : shape[1] : 2, 1 : shape[1] : 2], 1) if interleaved and parts[1:] else module

    @cached_property
    def _has_transposed_experts(self) -> bool:
        """Whether the fused experts' tensors are [experts, inputs, outputs].

        Read this before taking the first of them.
        """
        if not self._layout.experts_either_way:
            return False
        layer = next(index for index, shape in enumerate(self.architecture.layers) if shape.experts)
        # [2 * inner, width] and [width, inner] are never both square, so one of them tells for the other too.
        shapes = {role: self.architecture.shape_of(role, layer) for role in _EXPERT_PARTS}
        role = "experts_in" if shapes["experts_out"][1] == shapes["experts_out"][2] else "experts_out"
        read = self._tensors.get(f"{self._name(role, layer)}.{_EXPERT_PARTS[role][0]}")
        return read is not None and read().shape == _swapped(shapes[role])

    def _read(self, name: str, shape: tuple[int, ...], biased: bool = False, transposed: bool = False) -> Module:
        module = self._take(f"{name}.weight", shape[::-1] if transposed else shape)
        module = Module(widened(module, self.dtype).weight.T) if transposed else module
        if read_update := self._updates.pop(f"{name}.weight", None):
            if (update := read_update()).shape != shape:
                raise adapter_error(f"its {name} has the shape {update.shape}, and the model's {shape}")
            merged = Module((widened(module, self.dtype).weight.astype(np.float32) + update).astype(self.dtype))
            module = quantized.in_fp8(merged) if self.architecture.fp8 and module.scales is not None else merged
        elif self._lora and self._lora.targets(name):
            raise adapter_error(f"it lacks the weights for {name}")
        if not biased:
            return module
        return module._replace(bias=self._take(f"{name}.bias", shape[:1]).weight.astype(self.dtype, copy=False))

    def _take(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Module:
        """Remove a tensor and return it in its stored type, with its scales if it is in FP8.

        `transposed` says that it is stored with its last two axes swapped, as are its scales.
        """
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor, shape = self._tensors.pop(name)(), _swapped(shape) if transposed else shape
        if tensor.shape != shape:
            raise ValueError(f"its {name} has the shape {tensor.shape}, and by its config {shape}")
        tensor = tensor.swapaxes(-2, -1) if transposed else tensor
        if not tensor.dtype.name.startswith("float8"):
            return Module(tensor)
        if not (scale_names := [name + ending for ending in _SCALE_ENDINGS if name + ending in self._tensors]):
            raise ValueError(f"its {name} is in FP8, and has no scales")
        scales = self._tensors.pop(scale_names[0])()
        scales = scales.swapaxes(-2, -1) if transposed and scales.ndim == tensor.ndim else scales
        return quantized.scaled(tensor, scales, self._block)


def stored_tensors(folder: str, config: Any) -> Tensors:
    """Readers for all tensors of a model's folder, in any supported format."""
    path, file_name = Path(folder), getattr(config, "transformers_weights", None)
    with _readable():
        if is_slim(path):
            return read_slim(path, config.num_hidden_layers)
        if (layout := quantized.read_quantization(config).layout) == "gguf":
            return read_gguf(path / LINK, config)
        tensors = read_tensors(path, *([Path(file_name).name] if file_name else _FILES))
        return widened_tensors(tensors, layout) if layout else tensors


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _output_indices(sections: list[tuple[str, int]], runs: int) -> dict[str, np.ndarray]:
    """The outputs of each role in a fused matrix.

    The matrix has `runs` equal runs, and each run has its share of every (role, size) of `sections` in turn.
    """
    ends, pieces = np.cumsum([size for _, size in sections]), defaultdict(list)
    parts = np.split(np.arange(ends[-1]).reshape(runs, -1), ends[:-1] // runs, axis=1)
    for (role, _), part in zip(sections, parts, strict=True):
        pieces[role].append(part.ravel())
    return {role: np.concatenate(role_pieces) for role, role_pieces in pieces.items()}


def _rotating_halves(module: Module, shape: AttentionShape) -> Module:
    """Reorder interleaved rotary pairs into halves, as the kernels expect. Attention scores do not change."""
    size, rotated = shape.head_size, shape.rotated
    within = np.r_[0:rotated:2, 1:rotated:2, rotated:size]
    return outputs_of(module, (np.arange(0, len(module.weight), size)[:, None] + within).ravel())


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:
        raise load_error("its weights", error) from None
