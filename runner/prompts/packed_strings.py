"""Vectors and code prompts as text, in ChatTTS's format: raw LZMA2, then Base16384."""

import lzma
from typing import Any

import numpy as np

_FIRST, _TAIL, _BITS = 0x4E00, 0x3D00, 14
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME}]
_MAX_BYTES = 1 << 22
# A decoder's dictionary need be no larger than what it may produce.
_DECOMPRESSION = [{"id": lzma.FILTER_LZMA2, "dict_size": 2 * _MAX_BYTES}]


def encode_vector(vector: Any) -> str:
    """Pack a sequence of numbers into a string, rounded to float16."""
    values = np.asarray(vector, np.float64)
    if values.ndim != 1 or not (np.abs(values) <= np.finfo(np.float16).max).all():
        raise ValueError("a vector is one row of numbers that float16 can hold")
    return to_base16384(lzma.compress(values.astype("<f2").tobytes(), lzma.FORMAT_RAW, filters=_COMPRESSION))


def decode_vector(text: str) -> np.ndarray:
    """The float32 values of a packed string. Raises ValueError for any other text."""
    return np.frombuffer(_expand(from_base16384(text)), "<f2").astype(np.float32)


def encode_codes(codes: Any) -> str:
    """Pack a [codebooks, frames] matrix of codes from 0 to 65,535 into a string."""
    matrix = np.asarray(codes)
    if matrix.ndim != 2 or max(matrix.shape) > 0xFFFF or not np.array_equal(matrix, matrix.astype("<u2")):
        raise ValueError("codes are a [codebooks, frames] matrix of whole numbers from 0 to 65,535")
    body = lzma.compress(matrix.astype("<u2").tobytes(), lzma.FORMAT_RAW, filters=_COMPRESSION)
    return to_base16384(np.array(matrix.shape, "<u2").tobytes() + body)


def decode_codes(text: str) -> np.ndarray:
    """The [codebooks, frames] matrix of a packed string. Raises ValueError for any other text."""
    data = from_base16384(text)
    return np.frombuffer(_expand(data[4:]), "<u2").reshape(np.frombuffer(data[:4], "<u2").tolist()).astype(np.int64)


def to_base16384(data: bytes) -> str:
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    groups = np.pad(bits, (0, -len(bits) % _BITS)).reshape(-1, _BITS) @ (1 << np.arange(_BITS)[::-1])
    return "".join(map(chr, groups + _FIRST)) + (chr(_TAIL + len(data) % 7) if len(data) % 7 else "")


def from_base16384(text: str) -> bytes:
    if len(text := text.strip()) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES:,} characters")
    rest = ord(text[-1]) - _TAIL if text and _TAIL < ord(text[-1]) < _TAIL + 7 else 0
    groups = np.array([ord(character) - _FIRST for character in text[: -1 if rest else None]], np.int32)
    blocks, odd = divmod(len(groups) - -(-8 * rest // _BITS), 4)
    if odd or blocks < 0 or ((groups < 0) | (groups >= 1 << _BITS)).any():
        raise ValueError("it is not Base16384")
    bits = np.unpackbits(groups.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 16 - _BITS :]
    return np.packbits(bits).tobytes()[: 7 * blocks + rest]


def _expand(data: bytes) -> bytes:
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_DECOMPRESSION)
    try:
        expanded = decompressor.decompress(data, _MAX_BYTES + 1)
    except lzma.LZMAError:
        raise ValueError("it is not LZMA2 data") from None
    if len(expanded) > _MAX_BYTES:
        raise ValueError(f"it expands to more than {_MAX_BYTES:,} bytes")
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("it is cut short, or has more after its end")
    return expanded
