"""Conditioning travels as virtual tokens: ids made from its content, so caches and keys tell such rows apart."""

import hashlib

import numpy as np

from rowmill.backends.types.images import FIRST_VIRTUAL_TOKEN, PromptImage

# By virtual token: a float32 vector, one frame's code for each codebook, or the image whose first token it is.
Conditions = dict[int, np.ndarray | PromptImage]


def virtual_token(values: np.ndarray) -> int:
    content = hashlib.sha256(values.dtype.str.encode() + values.tobytes()).digest()
    return FIRST_VIRTUAL_TOKEN | int.from_bytes(content[:8]) >> 2


def embeddings_of(conditions: Conditions | None, codebooks: np.ndarray | None) -> dict[int, np.ndarray]:
    """`codebooks` is [codebooks, codes, width]."""
    return {
        token: values
        if codebooks is None or values.dtype == np.float32
        else codebooks[range(len(values)), values].sum(0)
        for token, values in (conditions or {}).items()
        if isinstance(values, np.ndarray)
    }
