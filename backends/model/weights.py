"""The one loader: a checkpoint's modules by role, one at a time, so that no device needs a full copy on the host."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowmill.backends.model.architectures import QKV, Architecture, read_architecture
from rowmill.backends.model.facts import is_slim, load_error
from rowmill.backends.model.lora import Lora, adapter_error
from rowmill.backends.model.rotary import Rotary, rotary_of
from rowmill.backends.model.slim import read_slim
from rowmill.backends.model.tensors import Tensors, read_tensors
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype

_FILES = ("model.safetensors", "model.bin", "pytorch_model.bin")
_HEAD = "lm_head"
_PREFIX = re.compile(r"^(transformer|model|gpt_neox)\.")
# Old checkpoints also store masks and frequencies.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions$")


class Module(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None = None


class Weights(Protocol):
    """Where a decoder's numbers come from."""

    architecture: Architecture

    @property
    def tied_head(self) -> bool:
        """Whether the embedding serves as the head."""

    def module(self, role: str, layer: int | None = None) -> Module:
        """In the shape that the architecture gives for it. Each is asked for once."""

    def rotary(self, rotated: int) -> Rotary: ...


class Checkpoint:
    def __init__(self, config: Any, tensors: Tensors, dtype: Dtype, lora: Lora | None = None) -> None:
        self.architecture = read_architecture(config)
        self._config, self._dtype, self._lora = config, np.dtype(dtype), lora
        self._tensors, self._updates = _renamed(tensors), _renamed(lora.updates() if lora else {})
        self._fused: dict[tuple[str, int | None], Module] = {}
        self._rotary = cache(partial(rotary_of, config))
        if config.tie_word_embeddings:
            # Either name may hold the one tensor.
            pair = [f"{self._name(role, None)}.weight" for role in ("embedding", "head")]
            if present := [self._tensors[name] for name in pair if name in self._tensors]:
                self._tensors = dict.fromkeys(pair, present[0]) | self._tensors

    @classmethod
    def open(cls, folder: str, config: Any, dtype: Dtype, lora: Lora | None) -> "Checkpoint":
        path, own = Path(folder), getattr(config, "transformers_weights", None)
        with _readable():
            if is_slim(path):
                return cls(config, read_slim(path, config.num_hidden_layers), dtype, lora)
            return cls(config, read_tensors(path, *([Path(own).name] if own else _FILES)), dtype, lora)

    @cached_property
    def tied_head(self) -> bool:
        """Ask before reading the embedding. Like transformers, it keeps apart two tensors that differ."""
        embedding, head = (self._tensors.get(f"{self._name(role, None)}.weight") for role in ("embedding", "head"))
        own_parts = "head" in self.architecture.biases or f"{_HEAD}.weight" in self._updates
        if own_parts or not (self._config.tie_word_embeddings and embedding and head):
            return False
        with _readable():
            tied = embedding is head or np.array_equal(embedding(), head())
        if tied:
            del self._tensors[f"{_HEAD}.weight"]
        return tied

    def rotary(self, rotated: int) -> Rotary:
        return self._rotary(rotated)

    def module(self, role: str, layer: int | None = None) -> Module:
        layout, shape = self.architecture.layout, self.architecture.shape_of(role, layer)
        with _readable():
            if role not in QKV or not layout.fused_qkv:
                module = self._read(role, layer, shape)
            else:
                if (role, layer) not in self._fused:
                    self._fused = self._split(self._read(role, layer, (3 * shape[0], shape[1])), layer or 0)
                module = self._fused.pop((role, layer))
        if role in ("query", "key") and layout.interleaved_rotary:
            return self._rotating_halves(module, layer or 0)
        return module

    def finish(self) -> list[str]:
        """Checks that all of the adapter has been used. Returns the names of the tensors that have not."""
        if unused := self._updates.keys() - {f"{_HEAD}.weight"}:
            raise adapter_error(f"the model has no {min(unused)}")
        return [name for name in self._tensors if not _BUFFER.search(name)]

    def _name(self, role: str, layer: int | None) -> str:
        names = self.architecture.layout.names
        if layer is None:
            return _HEAD if role == "head" else names[role]
        return f"{names['layers']}.{layer}.{names[role]}"

    def _read(self, role: str, layer: int | None, shape: tuple[int, ...]) -> Module:
        name = self._name(role, layer)
        if self.architecture.layout.transposed and layer is not None:
            weight = self._take(f"{name}.weight", shape[::-1]).T
        else:
            weight = self._take(f"{name}.weight", shape)
        if read_update := self._updates.pop(f"{name}.weight", None):
            if (update := read_update()).shape != shape:
                raise adapter_error(f"its {name} has the shape {update.shape}, and the model's {shape}")
            weight = (weight.astype(np.float32) + update).astype(self._dtype)
        elif self._lora and self._lora.targets(name):
            raise adapter_error(f"it lacks the weights for {name}")
        return Module(weight, self._take(f"{name}.bias", shape[:1]) if role in self.architecture.biases else None)

    def _take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks {name}")
        if (tensor := self._tensors.pop(name)()).shape != shape:
            raise ValueError(f"its {name} has the shape {tensor.shape}, and by its config {shape}")
        return tensor.astype(self._dtype, copy=False)

    def _split(self, fused: Module, layer: int) -> dict[tuple[str, int | None], Module]:
        runs = self.architecture.layers[layer].heads if self.architecture.layout.fused_qkv == "by_head" else 1

        def part(tensor: Any, index: int) -> Any:
            rest = None if tensor is None else tensor.shape[1:]
            return None if rest is None else tensor.reshape(runs, 3, -1, *rest)[:, index].reshape(-1, *rest)

        return {(role, layer): Module(*(part(each, index) for each in fused)) for index, role in enumerate(QKV)}

    def _rotating_halves(self, module: Module, layer: int) -> Module:
        """The kernels rotate halves. Scores do not depend on the order of a head's values."""
        size, rotated = self.architecture.layers[layer].head_size, self.architecture.layers[layer].rotated
        within = np.r_[0:rotated:2, 1:rotated:2, rotated:size]
        order = (np.arange(0, len(module.weight), size)[:, None] + within).ravel()
        return Module(module.weight[order], None if module.bias is None else module.bias[order])


def _renamed(tensors: Tensors) -> Tensors:
    return {_PREFIX.sub("", name).replace("embed_out.", f"{_HEAD}."): read for name, read in tensors.items()}


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:
        raise load_error("its weights", error) from None
