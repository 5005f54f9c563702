"""The one loader: a checkpoint's modules by role, one at a time, so that no device needs a full copy on the host."""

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
# Their names have no ".weight".
_BARE_ROLES = ("sinks", "decay_scale", "decay_bias", "layer_scale", "router_norm", "expert_scales")
# One tensor holds those of all layers, along this axis.
_ALL_LAYERS = {"layer_embedding": 1, "layer_projection": 0}
_EXPERT_PARTS = {"experts_in": ("gate_up_proj", "gate_proj", "up_proj"), "experts_out": ("down_proj", "down_proj")}


class Weights(Protocol):
    """Where a decoder's numbers come from."""

    architecture: Architecture
    dtype: np.dtype

    @property
    def tied_head(self) -> bool:
        """Whether the embedding serves as the head."""

    def module(self, role: str, layer: int | None = None) -> Module:
        """In the shape that the architecture gives for it. Each is asked for once."""

    def rotary(self, shape: AttentionShape) -> Rotary:
        """Layers that rotate alike get the same object."""


class Checkpoint:
    def __init__(
        self, config: Any, tensors: Tensors, dtype: Dtype, lora: Lora | None = None,
        weights: WeightFormat = WeightFormat.FLOAT, mxfp4: bool = False,
    ) -> None:  # fmt: skip
        """With `mxfp4`, experts that are stored so stay so."""
        text, fp8 = decoder_config(config), weights.is_fp8
        self.architecture, self.dtype = replace(read_architecture(config), fp8=fp8, mxfp4=mxfp4), np.dtype(dtype)
        self._config = config
        self._layout, self._is_wrapped = TABLE[text.model_type].layout, text is not config
        self._lora, self._weights, self._block = lora, weights, quantized.read_quantization(config).block
        self._tensors, self._updates = self._renamed(tensors), self._renamed(lora.updates() if lora else {})
        # What has been read with another module, and not yet been asked for.
        self._held: dict[tuple[str, int | None], Module] = {}
        self._rotary = cache(partial(portable_rotary_of if weights.is_integer else rotary_of, text))
        self._may_tie = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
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
        """Ask before reading the embedding. Like transformers, it keeps apart two tensors that differ."""
        embedding, head = (self._tensors.get(f"{self._name(role, None)}.weight") for role in ("embedding", "head"))
        own_parts = "head" in self.architecture.biases or f"{_HEAD}.weight" in self._updates
        if own_parts or not (self._may_tie and embedding and head):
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
                    self._held |= self._read_with_its_kin(role, layer)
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
        """Checks that all of the adapter and of the checkpoint has been used."""
        if unused := self._updates.keys() - {f"{_HEAD}.weight"}:
            raise adapter_error(f"the model has no {min(unused)}")
        check_unused(without_empty_biases(self._tensors), self._config)

    def _renamed(self, tensors: Tensors) -> Tensors:
        """Those of the text model alone."""
        layout, found = self._layout, {}
        # Old checkpoints of a multimodal model have these beside the tower, under no name of the text model's own.
        own = tuple(f"{name}." for name in (layout.layers, *filter(None, map(layout.names.get, OUTER_ROLES))))
        for stored, read in tensors.items():
            name, in_text_model = _TEXT_MODEL.subn("", stored)
            if not in_text_model:
                name = _PREFIX.sub("", stored)
                if self._is_wrapped and not name.startswith(own):
                    continue
            for theirs, ours in layout.spellings.items():
                name = name.replace(theirs, ours)
            found[name] = read
        return found

    def _name(self, role: str, layer: int | None) -> str:
        name = _HEAD if role == "head" else self._layout.names[role]
        return name if layer is None or role in _ALL_LAYERS else f"{self._layout.layers}.{layer}.{name}"

    def _read_with_its_kin(self, role: str, layer: int | None) -> dict[tuple[str, int | None], Module]:
        """The modules that one tensor holds."""
        architecture, name = self.architecture, self._name(role, layer)
        shape, count = architecture.shape_of(role, layer), len(architecture.layers)
        if role in _BARE_ROLES:
            return {(role, layer): self._take(name, shape)}
        if (axis := _ALL_LAYERS.get(role)) is not None:
            whole = self._read(name, tuple(size * (count if at == axis else 1) for at, size in enumerate(shape)))
            weight = whole.weight if whole.scales is None else widened(whole, self.dtype).weight
            return {(role, index): Module(part) for index, part in enumerate(np.split(weight, count, axis))}
        if layer is None:
            return {(role, layer): self._read(name, shape, role in architecture.biases)}
        mixer, roles = architecture.layers[layer].mixer, architecture.roles_in(layer)
        kin = [each for each in roles if self._name(each, layer) == name]
        sections = [(each, size) for each in kin for size in architecture.sections_of(each, layer)]
        outputs = sum(size for _, size in sections)
        module = self._read(name, (outputs, *shape[1:]), role in architecture.biases, self._layout.transposed)
        if len(kin) == 1:
            also = ["value"] if role == "key" and getattr(mixer, "value_is_key", False) else []
            return {(each, layer): module for each in (role, *also)}
        heads = mixer.heads if isinstance(mixer, AttentionShape) else mixer.key_heads
        places = _places(sections, heads if self._layout.by_head and role not in MLP else 1)
        return {(each, layer): outputs_of(module, own) for each, own in places.items()}

    def _experts(self, role: str, layer: int | None) -> Module:
        """Stored one by one, or all in one tensor."""
        stem, shape, (together, *parts) = (
            self._name(role, layer),
            self.architecture.shape_of(role, layer),
            _EXPERT_PARTS[role],
        )
        if f"{stem}.0.{parts[0]}.weight" in self._tensors:
            own = shape[1] // len(parts), shape[2]
            experts = ([self._read(f"{stem}.{at}.{part}", own) for part in parts] for at in range(shape[0]))
            return joined([joined(each, self.dtype) for each in experts], self.dtype, stacked=True)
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
        """Whether the tensors that hold all experts are [experts, inputs, outputs]. Ask before taking the first."""
        if not self._layout.experts_either_way:
            return False
        layer = next(index for index, each in enumerate(self.architecture.layers) if each.experts)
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
        """In the type in which it is stored. If `transposed`, its last two axes are swapped there, as its scales'."""
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor, shape = self._tensors.pop(name)(), _swapped(shape) if transposed else shape
        if tensor.shape != shape:
            raise ValueError(f"its {name} has the shape {tensor.shape}, and by its config {shape}")
        tensor = tensor.swapaxes(-2, -1) if transposed else tensor
        if not tensor.dtype.name.startswith("float8"):
            return Module(tensor)
        if not (found := [name + ending for ending in _SCALE_ENDINGS if name + ending in self._tensors]):
            raise ValueError(f"its {name} is in FP8, and has no scales")
        scales = self._tensors.pop(found[0])()
        scales = scales.swapaxes(-2, -1) if transposed and scales.ndim == tensor.ndim else scales
        return quantized.scaled(tensor, scales, self._block)


def stored_tensors(folder: str, config: Any) -> Tensors:
    path, own = Path(folder), getattr(config, "transformers_weights", None)
    with _readable():
        if is_slim(path):
            return read_slim(path, config.num_hidden_layers)
        if (layout := quantized.read_quantization(config).layout) == "gguf":
            return read_gguf(path / LINK, config)
        tensors = read_tensors(path, *([Path(own).name] if own else _FILES))
        return widened_tensors(tensors, layout) if layout else tensors


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _places(sections: list[tuple[str, int]], runs: int) -> dict[str, np.ndarray]:
    """Each role's outputs in a matrix of equal runs, each of which has its share of every (role, size) in turn."""
    ends, found = np.cumsum([size for _, size in sections]), defaultdict(list)
    parts = np.split(np.arange(ends[-1]).reshape(runs, -1), ends[:-1] // runs, axis=1)
    for (role, _), part in zip(sections, parts, strict=True):
        found[role].append(part.ravel())
    return {role: np.concatenate(own) for role, own in found.items()}


def _rotating_halves(module: Module, shape: AttentionShape) -> Module:
    """The kernels rotate halves. Scores do not depend on the order of a head's values."""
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
