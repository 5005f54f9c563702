"""Loads each tensor from its file onto its shards' devices."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES
from rowmill.backends.kernels.cpu.simd import aligned_zeros, round_up
from rowmill.backends.model.decoders.shapes import OUTER_ROLES
from rowmill.backends.model.decoders.weights import Checkpoint

# {"weight": [outputs, inputs], "bias": [outputs]}; a module may have no bias.
Module = dict[str, jax.Array]
Modules = dict[str, Module]

_VOCABULARY_MULTIPLE = 16
# The axis of a role's weight that is split over a replica's devices. Other roles are replicated.
_SPLIT_AXES = {"embedding": 0, "head": 0, "query": 0, "key": 0, "value": 0, "gate": 0, "up": 0, "out": 1, "down": 1}
# A norm that spans all heads is split like the heads.
_SPLIT_LIKE = {"query_norm": "query", "key_norm": "key"}


def load_weights(checkpoint: Checkpoint, mesh: Mesh) -> tuple[Modules, list[Modules]]:
    """The modules outside the layers, and those of each layer."""
    architecture, tied = checkpoint.architecture, checkpoint.tied_head

    def load(role: str, layer: int | None = None) -> Module:
        module = checkpoint.module(role, layer)._asdict()
        tensors = {kind: array for kind, array in module.items() if array is not None}
        role = _SPLIT_LIKE.get(role, role) if architecture.attentions[0].wide_norms else role
        if role in ("key", "value") and (kv_heads := architecture.attentions[0].kv_heads) < mesh.size:
            tensors = {kind: _repeat_heads(array, kv_heads, mesh.size // kv_heads) for kind, array in tensors.items()}
        return {kind: _to_devices(role, array, mesh) for kind, array in tensors.items()}

    # The largest tensors go first, while there is the most room for a passing copy.
    outside = {role: load(role) for role in OUTER_ROLES if role in architecture.roles}
    outside["head"] = outside["embedding"] if tied else load("head")
    layers = [
        {role: load(role, index) for role in architecture.roles_in(index)} for index in range(len(architecture.layers))
    ]
    checkpoint.finish()
    return outside, layers


def _repeat_heads(tensor: np.ndarray, heads: int, times: int) -> np.ndarray:
    return tensor.reshape(heads, -1, *tensor.shape[1:]).repeat(times, axis=0).reshape(-1, *tensor.shape[1:])


def _to_devices(role: str, tensor: np.ndarray, mesh: Mesh) -> jax.Array:
    """Shard a tensor over the mesh. A split axis is padded with zeros until the shards divide it."""
    axis, shape, spec = _SPLIT_AXES.get(role), list(tensor.shape), [None] * tensor.ndim
    if axis is not None and axis < tensor.ndim:
        multiple = _VOCABULARY_MULTIPLE if role in ("embedding", "head") else 1
        shape[axis] = round_up(-(-shape[axis] // mesh.size), multiple) * mesh.size
        spec[axis] = "model"  # type: ignore[call-overload]
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    shards = []
    for device, index in sharding.devices_indices_map(tuple(shape)).items():
        # A CPU device takes over an aligned buffer without copying it.
        shard_shape = sharding.shard_shape(tuple(shape))
        floats = -(-math.prod(shard_shape) * tensor.dtype.itemsize // FLOAT_BYTES)
        buffer = aligned_zeros(floats).view(tensor.dtype)[: math.prod(shard_shape)].reshape(shard_shape)
        buffer[tuple(map(slice, tensor[index].shape))] = tensor[index]
        shards.append(jax.device_put(buffer, device).block_until_ready())
    return jax.make_array_from_single_device_arrays(tuple(shape), sharding, shards)
