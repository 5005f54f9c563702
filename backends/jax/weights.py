"""Takes each tensor from its file to its shards."""

import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rowmill.backends.jax.slim import read_slim
from rowmill.backends.jax.tensors import Tensors, lora_updates, read_tensors
from rowmill.backends.jax.traits import MODULE_NAMES, Traits
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.simd import aligned_zeros, round_up
from rowmill.backends.model.facts import is_slim, load_error
from rowmill.backends.types.route import ModelFiles
from rowmill.schemas.errors import JobError

# {"weight": [outputs, inputs], "bias": [outputs]}; a module may have no bias.
Module = dict[str, jax.Array]
Modules = dict[str, Module]

# The axis of each module's weight that is split over the mesh's model axis. Other modules are whole on every device.
_SPLIT_AXES = {"embedding": 0, "head": 0, "query": 0, "key": 0, "value": 0, "gate": 0, "up": 0, "out": 1, "down": 1}
_VOCABULARY_MULTIPLE = 16
_OUTSIDE_LAYERS = ("embedding", "positions", "final_norm")
_PREFIX = re.compile(r"^(transformer|model|gpt_neox)\.")
# Old checkpoints also store masks and frequencies.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions$")


def load_weights(files: ModelFiles, traits: Traits, mesh: Mesh, dtype: Any) -> tuple[Modules, list[Modules]]:
    """The modules outside the layers, and those of each layer."""
    folder = Path(files.weights)
    try:
        tensors = read_slim(folder, len(traits.scales)) if is_slim(folder) else read_tensors(folder)
        updates = lora_updates(Path(files.adapter)) if files.adapter else {}
        return _Loader(_renamed(tensors), _renamed(updates), traits, mesh, dtype).load()
    except (JobError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise load_error("its weights", error) from None


def _renamed(tensors: Tensors) -> Tensors:
    return {_PREFIX.sub("", name).replace("embed_out.", "lm_head."): read for name, read in tensors.items()}


class _Loader:
    def __init__(self, tensors: Tensors, updates: Tensors, traits: Traits, mesh: Mesh, dtype: Any) -> None:
        self._tensors, self._updates, self._traits, self._mesh, self._dtype = tensors, updates, traits, mesh, dtype

    def load(self) -> tuple[Modules, list[Modules]]:
        names = dict(MODULE_NAMES[self._traits.family])
        # The largest tensors go first, while there is the most room for a passing copy.
        outside = {role: self._module(role, names.pop(role)) for role in _OUTSIDE_LAYERS if role in names}
        if self._traits.tied_head and "lm_head.weight" not in self._updates:
            self._tensors.pop("lm_head.weight", None)
            outside["head"] = outside["embedding"] | self._placed("head", self._read("lm_head", ("bias",)))
        else:
            outside["head"] = self._module("head", "lm_head")
        stack = names.pop("layers")
        layers = [self._layer(f"{stack}.{index}", names) for index in range(len(self._traits.scales))]
        if self._updates:
            raise JobError(f"model.adapter: the model has no {min(self._updates)}. Give an adapter trained on it.")
        if unused := [name for name in self._tensors if not _BUFFER.search(name)]:
            raise JobError(f"hardware.backend: the JAX decoder has no use for the tensor {unused[0]}. Use torch.")
        return outside, layers

    def _layer(self, prefix: str, names: dict[str, str]) -> Modules:
        layer = {role: self._module(role, f"{prefix}.{name}") for role, name in names.items() if role != "qkv"}
        if "qkv" in names:
            # GPT-NeoX has q, k, v of the first head, then of the second; GPT-2 has all queries first.
            runs = self._traits.heads if self._traits.family == "gpt_neox" else 1
            fused = self._read(f"{prefix}.{names['qkv']}")
            for index, role in enumerate(("query", "key", "value")):
                own = {
                    k: t.reshape(runs, 3, -1, *t.shape[1:])[:, index].reshape(-1, *t.shape[1:])
                    for k, t in fused.items()
                }
                layer[role] = self._placed(role, own)
        return layer

    def _module(self, role: str, name: str) -> Module:
        if f"{name}.weight" not in self._tensors:
            raise ValueError(f"the checkpoint lacks {name}.weight")
        return self._placed(role, self._read(name))

    def _read(self, name: str, kinds: tuple[str, ...] = ("weight", "bias")) -> dict[str, np.ndarray]:
        module = {kind: self._tensors.pop(f"{name}.{kind}")() for kind in kinds if f"{name}.{kind}" in self._tensors}
        if self._traits.family == "gpt2" and ".c_" in name:
            module["weight"] = module["weight"].T
        if update := self._updates.pop(f"{name}.weight", None):
            module["weight"] = module["weight"] + update()
        return module

    def _placed(self, role: str, module: dict[str, np.ndarray]) -> Module:
        return {kind: self._place(role, self._arranged(role, tensor)) for kind, tensor in module.items()}

    def _arranged(self, role: str, tensor: np.ndarray) -> np.ndarray:
        traits = self._traits
        rows = {"embedding": traits.vocabulary, "head": traits.vocabulary, "query": traits.heads * traits.head_size}
        if len(tensor) != rows.get(role, len(tensor)):
            raise ValueError(f"its {role} has {len(tensor)} rows, and by its config {rows[role]}")
        if role not in ("query", "key", "value"):
            return tensor
        heads = tensor.reshape(-1, traits.head_size, *tensor.shape[1:])
        if traits.family == "gptj" and role != "value":
            # GPT-J rotates neighbours, the others rotate halves. Scores do not depend on the order.
            rotated = 2 * len(traits.frequencies)
            heads = heads[:, np.r_[0:rotated:2, 1:rotated:2, rotated : traits.head_size]]
        if len(heads) < self._mesh.size:
            heads = heads.repeat(self._mesh.size // len(heads), axis=0)
        return heads.reshape(-1, *tensor.shape[1:])

    def _place(self, role: str, tensor: np.ndarray) -> jax.Array:
        """A split axis is filled up with zeros until the shards divide it."""
        axis, shape, spec = _SPLIT_AXES.get(role), list(tensor.shape), [None] * tensor.ndim
        if axis is not None and axis < tensor.ndim:
            multiple = _VOCABULARY_MULTIPLE if role in ("embedding", "head") else 1
            shape[axis] = round_up(-(-shape[axis] // self._mesh.size), multiple) * self._mesh.size
            spec[axis] = "model"  # type: ignore[call-overload]
        sharding = NamedSharding(self._mesh, PartitionSpec(*spec))
        shards = []
        for device, index in sharding.devices_indices_map(tuple(shape)).items():
            # A CPU device takes over an aligned buffer without copying it.
            own = sharding.shard_shape(tuple(shape))
            floats = -(-math.prod(own) * np.dtype(self._dtype).itemsize // FLOAT_BYTES)
            buffer = aligned_zeros(floats).view(self._dtype)[: math.prod(own)].reshape(own)
            buffer[tuple(map(slice, tensor[index].shape))] = tensor[index]
            shards.append(jax.device_put(buffer, device).block_until_ready())
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, shards)
