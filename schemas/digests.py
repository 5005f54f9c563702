"""The digests that keys, fingerprints and checksums are made of. Stored folders depend on each one."""

import hashlib
import json
from array import array
from functools import cache
from typing import Any

import numpy as np

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str, check_circular=False).encode
# Such a token and its comma are spelt in eight bytes.
_SPELT_BITS = 20


def digest(*values: Any) -> str:
    """128 bits of SHA-256 over canonical JSON, in hex."""
    return hashlib.sha256(canonical_json(values).encode()).hexdigest()[:32]


def tokens_digest(fingerprint: str, tokens: "array[int]", settings: dict[str, Any]) -> str:
    """`digest(fingerprint, list(tokens), settings)`, the key of most rows, in a tenth of the time."""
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


def file_digest(data: bytes) -> str:
    """The same after a checkout has changed the line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
