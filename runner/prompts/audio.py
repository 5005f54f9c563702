"""Reads the recordings of rows, under the rules for images."""

from collections.abc import Iterable
from typing import Any

from rowmill.backends.model.audio import MAX_BYTES
from rowmill.runner.background import in_parallel
from rowmill.runner.prompts.images import ImageSource

_THREADS = 16


class AudioSource(ImageSource):
    """Reads the recordings in a column. A URI may point only under the input's location or `task.audio_roots`."""

    medium, max_bytes = "audio", MAX_BYTES

    def sizes(self, shards: Iterable[list[dict[str, Any] | None]]) -> list[int]:
        """For each row, the bytes of the file that would be read for it."""

        def size(row: dict[str, Any] | None) -> int:
            stamp = self._stamp(uris[0]) if row and (uris := self._uris([row])) else None
            return stamp[0] if isinstance(stamp, tuple) and 0 < (stamp[0] or 0) <= self.max_bytes else 0

        return [one for rows in shards for one in in_parallel(size, rows, _THREADS)]
