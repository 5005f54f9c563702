"""Reads the recordings of rows, under the rules for images."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from rowmill.backends.model.audio import MAX_BYTES
from rowmill.runner.background import in_parallel
from rowmill.runner.prompts.images import ImageSource, is_inline
from rowmill.schemas.errors import RowError
from rowmill.schemas.secrets import hide_uri_secrets

_THREADS = 16
_MAX_RATE, _MAX_NAME_LENGTH = 1_000_000, 300
# Decoded samples may overshoot 1 a little. Far larger ones are integers of an unknown scale.
_MAX_LEVEL = 8


class AudioSource(ImageSource):
    """Reads the recordings in a column. A URI may point only under the input's location or `task.audio_roots`."""

    medium, max_bytes = "audio", MAX_BYTES

    def cells(self, values: dict[str, Any]) -> list[Any]:
        return [cell for cell in super().cells(values) if not _is_decoded(cell)]

    def read(self, cell: Any, name: str) -> bytes:
        if _is_decoded(cell):
            return _as_wav(cell["array"], cell.get("sampling_rate"), name)
        if isinstance(cell, dict) and cell.keys().isdisjoint(("bytes", "path", "array")):
            raise RowError("bad_value", f"{name} is no URI, bytes, {{bytes, path}} or {{array, sampling_rate}}.")
        return super().read(cell, name)

    def sizes(self, shards: Iterable[list[dict[str, Any] | None]]) -> list[int]:
        """For each row, the bytes of the file that would be read for it."""

        def size(row: dict[str, Any] | None) -> int:
            stamp = self._stamp(uris[0]) if row and (uris := self._uris([row])) else None
            return stamp[0] if isinstance(stamp, tuple) and 0 < (stamp[0] or 0) <= self.max_bytes else 0

        return [one for rows in shards for one in in_parallel(size, rows, _THREADS)]


def file_named(cell: Any) -> str:
    """The file that a cell names, as an error may show it. Empty if there is none."""
    path = cell.get("path") if isinstance(cell, dict) else cell
    return hide_uri_secrets(path)[-_MAX_NAME_LENGTH:] if isinstance(path, str) and not is_inline(path) else ""


def _is_decoded(cell: Any) -> bool:
    """Whether the cell holds samples, as `datasets` decodes them. Its `path` then often names no file."""
    return isinstance(cell, dict) and cell.get("array") is not None and not cell.get("bytes")


def _as_wav(array: Any, rate: Any, name: str) -> bytes:
    """Mono samples as a WAV file of 32-bit floats."""
    if not (isinstance(rate, int | float) and 0 < rate <= _MAX_RATE):
        raise RowError("bad_value", f"{name} has no usable sampling_rate. Give it in Hz.")
    samples = np.zeros(())
    with suppress(ValueError):  # Lists of unequal lengths.
        samples = np.asarray(array)
    if samples.ndim != 1 or samples.dtype.kind not in "fi" or (np.abs(samples) > _MAX_LEVEL).any():
        raise RowError("bad_value", f"the array of {name} is no list of samples from -1 to 1. Give one such channel.")
    if 4 * len(samples) > MAX_BYTES:
        raise RowError("audio_too_large", f"it has more than {MAX_BYTES >> 20} MiB.")
    data, rate = samples.astype("<f4").tobytes(), round(rate)
    # The format is 3, for floats, with one channel.
    fields = (b"RIFF", 36 + len(data), b"WAVEfmt ", 16, 3, 1, rate, 4 * rate, 4, 32, b"data", len(data))
    return struct.pack("<4sI8sIHHIIHH4sI", *fields) + data
