"""Dequantises the integer weights of AWQ, GPTQ and compressed-tensors checkpoints to float32, one tensor at a time.

These formats pack several weights into an int32, lowest bits first. A weight is (stored value - zero) * scale, with a
zero and a scale for each output and group of inputs.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from rowmill.backends.model.tensors import Tensors

# Where AWQ keeps each of eight neighbouring outputs within their word.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """[rows, words] -> [rows, values]"""
    values = np.ascontiguousarray(words).view(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (values & (2**bits - 1)).reshape(len(words), -1)


def _bits(words: int, values: int) -> int:
    """The bits of one weight, from a tensor's shape, since layers may differ in it."""
    if not (fitting := [bits for bits in (2, 4, 8) if -(-values * bits // 32) == words]):
        raise ValueError(f"it packs {values} weights into {words} words, and rowmill reads 2, 4 or 8 bits for each")
    return fitting[0]


def _scaled(values: np.ndarray, zeros: np.ndarray, scales: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The weights, from `values` [outputs, inputs] and `zeros` and `scales` [outputs, groups].

    `groups` gives each input's group, or is None where the groups lie in order.
    """
    if groups is None:
        if values.shape[1] % scales.shape[1]:
            raise ValueError(f"{values.shape[1]} inputs do not make {scales.shape[1]} equal groups")
        groups = np.arange(values.shape[1]) // (values.shape[1] // scales.shape[1])
    weight = values.astype(np.float32, order="C")
    weight -= np.broadcast_to(zeros, scales.shape).take(groups, axis=1)
    weight *= scales.astype(np.float32).take(groups, axis=1)
    return weight


def _from_awq(qweight: np.ndarray, qzeros: np.ndarray, scales: np.ndarray) -> np.ndarray:
    values, zeros = (
        _unpacked(words, 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER].reshape(len(words), -1)
        for words in (qweight, qzeros)
    )
    return _scaled(values.T, zeros.T, scales.T, None)


def _from_gptq(
    zero_offset: int, qweight: np.ndarray, qzeros: np.ndarray, scales: np.ndarray, g_idx: np.ndarray | None = None
) -> np.ndarray:
    bits = _bits(qzeros.shape[1], scales.shape[1])
    zeros = (_unpacked(qzeros, bits)[:, : scales.shape[1]] + np.uint8(zero_offset)) & (2**bits - 1)
    return _scaled(_unpacked(qweight.T, bits), zeros.T, scales.T, g_idx)


def _from_compressed(
    weight_packed: np.ndarray, weight_scale: np.ndarray, weight_shape: np.ndarray,
    weight_zero_point: np.ndarray | None = None, weight_g_idx: np.ndarray | None = None,
) -> np.ndarray:  # fmt: skip
    outputs, inputs = weight_shape.tolist()
    bits = _bits(weight_packed.shape[1], inputs)
    # Values and packed zeros alike are stored with half their range added.
    zeros = np.array(2 ** (bits - 1))
    if weight_zero_point is not None:
        is_packed = weight_zero_point.dtype == np.int32
        zeros = _unpacked(weight_zero_point.T, bits).T[:outputs] if is_packed else weight_zero_point + zeros
    scales = np.broadcast_to(weight_scale, (outputs, weight_scale.shape[-1]))
    return _scaled(_unpacked(weight_packed, bits)[:, :inputs], zeros, scales, weight_g_idx)


_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
# By layout: the function that dequantises a module, and the tensors that it takes. The first is always present.
_LAYOUTS: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "awq": (_from_awq, ("qweight", "qzeros", "scales")),
    # The first version stores each zero less one.
    "gptq": (partial(_from_gptq, 1), _GPTQ_PARTS),
    "gptq_v2": (partial(_from_gptq, 0), _GPTQ_PARTS),
    "pack-quantized": (
        _from_compressed,
        ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    ),
}


def widened_tensors(tensors: Tensors, layout: str) -> Tensors:
    """The tensors, with one `weight` in place of the parts of each quantised module."""
    (widen, parts), widened = _LAYOUTS[layout], dict(tensors)
    for module in [name.removesuffix(parts[0]) for name in tensors if name.endswith(f".{parts[0]}")]:
        readers = {part: widened.pop(module + part) for part in parts if module + part in widened}
        widened[f"{module}weight"] = partial(_read_module, widen, readers)
    return widened


def _read_module(widen: Callable[..., np.ndarray], parts: Tensors) -> np.ndarray:
    return widen(**{name: read() for name, read in parts.items()})
