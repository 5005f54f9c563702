"""The frequencies of rotary positions, with the very bits that transformers' models have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rowmill.backends.model.architectures import rotary_type

_DEFAULT_BASE = 10_000.0


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # [rotated size / 2] in float32; empty without rotary positions
    # Multiplies the cosines and sines.
    scale: float = 1.0


def rotary_of(config: Any, rotated: int) -> Rotary:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := rotary_type(config)) != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
        return Rotary(frequencies.float().numpy(), float(scale))
    # transformers has no shared function for this type. NumPy's power would differ in a last bit.
    base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", _DEFAULT_BASE)
    return Rotary((1.0 / base ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)).numpy())
