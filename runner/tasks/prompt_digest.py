"""The digest of a prompt's token ids, of which a generated row's key is made. Stored folders depend on it."""

import hashlib
from array import array
from functools import cache
from typing import Any

import numpy as np

from rowmill.schemas.digests import canonical_json, digest

# Such a token and its comma are spelt in eight bytes.
_SPELT_BITS = 20


def tokens_digest(fingerprint: str, tokens: "array[int]", settings: dict[str, Any]) -> str:
    """`digest(fingerprint, list(tokens), settings)`, without a string for each token."""
    ids = np.frombuffer(tokens, np.int64)
    if (bits := int(ids.max()).bit_length()) > _SPELT_BITS:
        return digest(fingerprint, tokens.tolist(), settings)
    spelt = _numerals(bits).take(ids).tobytes().translate(None, b"\0")[1:]
    text = b'["%b",[%b],%b]' % (fingerprint.encode(), spelt, canonical_json(settings).encode() if settings else b"{}")
    return hashlib.sha256(text).hexdigest()[:32]


@cache
def _numerals(bits: int) -> np.ndarray:
    """Each number of so many bits in decimal, after a comma and filled up with zero bytes."""
    return np.array([b",%d" % number for number in range(1 << bits)], "S8").view(np.int64)
