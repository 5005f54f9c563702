"""Computes the frequencies of rotary position embeddings, with the same bits as transformers' models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_DEFAULT_BASE = 10_000.0
# How many frequencies follow an image's time, height and width, where the config does not say.
_SECTIONS = {
    "qwen2_5_vl_text": (16, 24, 24),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], (24, 20, 20)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], (11, 11, 10)),
}
# In these models one section follows another. In the others, the frequencies take the three axes in turn.
_CONSECUTIVE_SECTIONS = ("qwen2_5_vl_text",)


@dataclass(frozen=True, eq=False)
class Rotary:
    """The rotary embedding of one type of layer."""

    frequencies: np.ndarray  # [rotated size / 2] in float32; empty without rotary positions
    # Multiplies the cosines and sines.
    scale: float = 1.0
    # LongRoPE's frequencies for long rows.
    long_frequencies: np.ndarray | None = None
    # Which of a token's three coordinates each frequency follows. None: the first.
    axes: np.ndarray | None = None

    @property
    def both_frequencies(self) -> np.ndarray:
        """[2, rotated size / 2]: those of short rows, and those of long ones."""
        return np.stack(
            [self.frequencies, self.frequencies if self.long_frequencies is None else self.long_frequencies]
        )

    def angles(self, coordinates: np.ndarray) -> np.ndarray:
        """[tokens, rotated size / 2] from `ForwardBatch.coordinates`, rounded to float32 as they were in training."""
        positions = coordinates[:, :1] if self.axes is None else coordinates[:, self.axes]
        return np.ascontiguousarray(positions.astype(np.float32) * self.both_frequencies[coordinates[:, 3]])

    def angles_back(self, shifts: np.ndarray) -> np.ndarray:
        """The angles that move cached keys `shifts` positions towards the start."""
        return -shifts[:, None].astype(np.float32) * self.frequencies


def mrope_sections(config: Any) -> Sequence[int]:
    return config.rope_parameters.get("mrope_section", _SECTIONS[config.model_type])


def _axes(config: Any, frequencies: int) -> np.ndarray | None:
    if config.model_type not in _SECTIONS:
        return None
    sections, index = mrope_sections(config), np.arange(frequencies)
    if config.model_type in _CONSECUTIVE_SECTIONS:
        return np.repeat(np.arange(len(sections)) % 3, sections)
    return np.where(index // 3 < np.take(sections, index % 3), index % 3, 0)


def portable_rotary_of(config: Any, rotated: int, layer_type: str | None) -> Rotary:
    """Like `rotary_of`, with the same bits on every processor.

    torch's float32 power may differ in its last bit with the width of the vectors, so powers are taken in float64 here.
    """
    import torch

    class WidePowers(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.__name__ not in ("pow", "__pow__", "__rpow__"):
                return function(*args, **kwargs or {})
            return function(*(torch.as_tensor(operand).float().double() for operand in args)).float()

    with WidePowers():
        return rotary_of(config, rotated, layer_type)


def rotary_of(config: Any, rotated: int, layer_type: str | None) -> Rotary:
    """The rotary embedding of a layer type, whose heads have `rotated` rotated values."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if not rotated:
        return Rotary(np.zeros(0, np.float32))
    settings = config.rope_parameters if hasattr(type(config), "rope_parameters") else {}
    settings, axes = settings[layer_type] if layer_type else settings, _axes(config, rotated // 2)
    if (kind := settings.get("rope_type", "default")) == "default":
        # transformers has no shared function for this type. NumPy's power would differ in a last bit.
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        return Rotary((1.0 / settings.get("rope_theta", _DEFAULT_BASE) ** exponents).numpy(), axes=axes)
    (frequencies, scale), long = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type), None
    if kind == "longrope":
        long = ROPE_INIT_FUNCTIONS[kind](config, seq_len=settings["original_max_position_embeddings"] + 1)[0].numpy()
    return Rotary(frequencies.float().numpy(), float(scale), long, axes)
