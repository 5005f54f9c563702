"""Splits a decoder for tensor parallelism: each device gets some heads, and some of each MLP's inner width."""

from dataclasses import replace

import numpy as np

from rowmill.backends.model.decoders.quantized import FP8_DEPTH, MXFP4_GROUP, Module, outputs_of, widened
from rowmill.backends.model.decoders.rotary import Rotary
from rowmill.backends.model.decoders.shapes import Architecture, AttentionShape, LayerShape, RecurrentShape
from rowmill.backends.model.decoders.weights import Weights

# The row-parallel roles: their inputs are split, and their products are summed over the devices.
_SUMMED = ("out", "recurrent_out", "down", "experts_out", "shared_down")


def splits_into(shape: AttentionShape | RecurrentShape, count: int) -> bool:
    """Whether the heads divide among `count` devices. With fewer KV heads than devices, each is copied to several."""
    if isinstance(shape, RecurrentShape):
        return shape.key_heads % count == 0
    return shape.heads % count == 0 and (shape.kv_heads % count == 0 or count % shape.kv_heads == 0)


def can_split(architecture: Architecture, count: int) -> bool:
    widths = (layer.mlp_width for layer in architecture.layers)
    inner = (experts.width for layer in architecture.layers for experts in (layer.experts, layer.shared) if experts)
    mixers = (layer.mixer for layer in architecture.layers if is_split(layer.mixer))
    return all(splits_into(mixer, count) for mixer in mixers) and not any(size % count for size in (*widths, *inner))


def is_split(mixer: AttentionShape | RecurrentShape) -> bool:
    """Whether a mixer is split. Attention whose norms span all heads is replicated on every device."""
    return not (isinstance(mixer, AttentionShape) and mixer.wide_norms)


def share_of(architecture: Architecture, count: int) -> Architecture:
    """The architecture of one of `count` shards."""
    return replace(architecture, layers=tuple(_layer_share(layer, count) for layer in architecture.layers))


def _layer_share(layer: LayerShape, count: int) -> LayerShape:
    if isinstance(mixer := layer.mixer, RecurrentShape):
        mixer = replace(mixer, key_heads=mixer.key_heads // count, value_heads=mixer.value_heads // count)
    elif is_split(mixer):
        mixer = replace(mixer, heads=mixer.heads // count, kv_heads=max(1, mixer.kv_heads // count))
    experts, shared = (shape and replace(shape, width=shape.width // count) for shape in (layer.experts, layer.shared))
    return LayerShape(mixer, layer.mlp_width // count, experts, shared)


class ShardedWeights:
    """Implements `Weights` for the shard `rank` of `count`."""

    def __init__(self, weights: Weights, rank: int, count: int) -> None:
        self._unsharded, self._rank, self._count = weights, rank, count
        self.architecture, self.dtype = share_of(weights.architecture, count), weights.dtype

    @property
    def tied_head(self) -> bool:
        return self._unsharded.tied_head

    def rotary(self, shape: AttentionShape) -> Rotary:
        return self._unsharded.rotary(shape)

    def module(self, role: str, layer: int | None = None) -> Module:
        module, shape = self._unsharded.module(role, layer), self.architecture.shape_of(role, layer)
        if module.shape == shape:
            return module
        if role in _SUMMED:
            return self._input_shard(module, shape[-1])
        axis, sections = int(role == "experts_in"), self._unsharded.architecture.sections_of(role, layer or 0)
        # Fewer than the devices, where KV heads are copied.
        pieces = module.weight.shape[axis] // shape[axis]
        outputs = np.split(np.arange(sum(sections)), np.cumsum(sections[:-1], dtype=int))
        selected = [section.reshape(pieces, -1)[self._rank * pieces // self._count] for section in outputs]
        return outputs_of(module, np.concatenate(selected), axis)

    def _input_shard(self, module: Module, size: int) -> Module:
        """This shard's `size` inputs of a row-parallel module. Only rank 0 keeps the bias, so that it is added once."""
        start, scales, group = self._rank * size, module.scales, MXFP4_GROUP if module.is_mxfp4 else FP8_DEPTH
        if scales is not None and (module.is_mxfp4 or scales.shape[-1] > 1):
            if size % group:
                module, scales = widened(module, self.dtype), None
            else:
                scales = scales[..., start // group : (start + size) // group]
        columns = slice(*(bound // (1 + module.is_mxfp4) for bound in (start, start + size)))
        return Module(module.weight[..., columns], None if self._rank else module.bias, scales)
