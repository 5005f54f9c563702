"""The digests that keys, fingerprints and checksums are made of. Stored folders depend on their exact values."""

import hashlib
import json
from typing import Any

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str, check_circular=False).encode


def digest(*values: Any) -> str:
    """128 bits of SHA-256 over canonical JSON, in hex."""
    return hashlib.sha256(canonical_json(values).encode()).hexdigest()[:32]


def file_digest(data: bytes) -> str:
    """SHA-256 of a text file, which stays the same when a checkout changes the line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
