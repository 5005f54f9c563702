"""The digests that keys, fingerprints and checksums are made of. Stored folders depend on each one."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str, check_circular=False).encode


class _Numerals(dict[int, str]):
    def __missing__(self, token: int) -> str:
        return self.setdefault(token, str(token)) if len(self) < 1 << 18 else str(token)


_spell = _Numerals().__getitem__


def digest(*values: Any) -> str:
    """128 bits of SHA-256 over canonical JSON, in hex."""
    return hashlib.sha256(canonical_json(values).encode()).hexdigest()[:32]


def tokens_digest(fingerprint: str, tokens: Sequence[int]) -> str:
    """`digest(fingerprint, tokens, {})`, the key of most rows, in a third of the time."""
    text = f'["{fingerprint}",[{",".join(map(_spell, tokens))}],{{}}]'
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_digest(data: bytes) -> str:
    """The same after a checkout has changed the line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
