"""An in-memory index of the rows in stored files. Reuse, drafts and Python steps all look rows up in one."""

from collections.abc import Sequence

import numpy as np

# Equal rows may lie in every file of a table, and a few of them are enough.
_MAX_CANDIDATES = 4
_POSITION_BITS = 32


def key_hashes(keys: Sequence[str]) -> np.ndarray:
    """The leading 64 bits of each key, which is a digest of 128 bits in hexadecimal."""
    return np.frombuffer(bytes.fromhex("".join(keys)), np.int64)[::2]


def is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each of the `hashes`, whether it is in `known`, which is sorted."""
    return np.searchsorted(known, hashes, "right") > np.searchsorted(known, hashes)


class KeyIndex:
    """Maps 64-bit hashes to rows of numbered files, in 16 bytes a row. Callers confirm a match by the full key."""

    def __init__(self) -> None:
        # Sorted by hash. A location is the file's number above the row's position in that file.
        self._hashes, self._locations = np.empty(0, np.int64), np.empty(0, np.int64)
        self._unsorted: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, file: int, hashes: np.ndarray, skipped: Sequence[int] = ()) -> None:
        """Index a file's rows, but for the positions in `skipped`. Of equal rows in one file, the first is kept."""
        positions = np.setdiff1d(np.arange(len(hashes)), np.array(skipped, np.int64))
        distinct, first = np.unique(hashes[positions], return_index=True)
        self._unsorted.append((distinct, positions[first] + (file << _POSITION_BITS)))

    def find(self, hashes: np.ndarray) -> dict[int, np.ndarray]:
        """The sorted positions of the rows that have one of these hashes, by file. Files added first come first."""
        if self._unsorted:
            columns = zip((self._hashes, self._locations), *self._unsorted, strict=True)
            all_hashes, locations = map(np.concatenate, columns)
            order = np.argsort(all_hashes, kind="stable")
            self._hashes, self._locations, self._unsorted = all_hashes[order], locations[order], []
        first, stop = (np.searchsorted(self._hashes, hashes, side) for side in ("left", "right"))
        candidates = first[:, None] + np.arange(_MAX_CANDIDATES)  # [hashes, candidates]
        locations = np.unique(self._locations[candidates[candidates < stop[:, None]]])
        files, starts = np.unique(locations >> _POSITION_BITS, return_index=True)
        return dict(zip(files.tolist(), np.split(locations % 2**_POSITION_BITS, starts[1:]), strict=False))
