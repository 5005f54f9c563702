"""What an outermost output folder stores of its batches, in `_rowmill/batches`.

    open/LABEL.json               a batch that may be with the provider
    FINGERPRINT/LABEL.keys        while it is open: its requests' keys, in order
    FINGERPRINT/LABEL.replies     Parquet: the reply to each request, or why the provider refused it
    FINGERPRINT/LABEL.failures    Parquet: the requests that may be sent again, and why
    FINGERPRINT/STAGE.awaited     the open batches that hold all of a stage's missing rows, which spares a poll its pass
    FINGERPRINT/queue.limit       the bytes that the provider's queue is thought to take

Keys hold for any step or combination with the same fingerprint, so they all share these files.
"""

import posixpath
import tempfile
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.key_index import key_hashes
from rowmill.schemas.errors import JobError
from rowmill.schemas.spending import OpenBatch

BATCHES = "_rowmill/batches"
# As long as the providers keep them. Within that time, an edit that is undone buys nothing again.
KEPT_SECONDS = 30 * 24 * 3600
_SCHEMA = pa.schema([("key", pa.string()), ("is_reply", pa.bool_()), ("text", pa.large_string())])
_GROUP_BYTES, _OPEN_FILES, _KEY_BYTES = 4 << 20, 4, 16


class StoredOutcome(NamedTuple):
    key: str
    is_reply: bool
    # The reply as JSON, or else the provider's reason.
    text: str


def new_label() -> str:
    return f"{int(time.time()):08x}{uuid.uuid4().hex[:16]}"


class BatchStore:
    """The batches of all steps, combinations and shards in an outermost folder."""

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder

    def open_batches(self) -> list[OpenBatch]:
        labels = [_label_of(stamp.path) for stamp in self.folder.listing(f"{BATCHES}/open")]
        return list(filter(None, self.folder.for_each(self.get, labels)))

    def has_any(self, fingerprint: str) -> bool:
        """Whether any batch is open, or replies are stored for this fingerprint."""
        return bool(self.folder.listing(f"{BATCHES}/open") or self.folder.listing(f"{BATCHES}/{fingerprint}"))

    def get(self, label: str) -> OpenBatch | None:
        if (data := self.folder.read(name := self.record_name(label))) is None:
            return None
        with _damage(self.folder, name):
            return OpenBatch.parse(data, f"{self.folder.name}/{name}")

    def put(self, batch: OpenBatch, **changes: object) -> OpenBatch:
        batch = batch.model_copy(update=changes)
        self.folder.write_record(self.record_name(batch.label), batch)
        return batch

    def close(self, batch: OpenBatch) -> None:
        self.folder.remove(self.record_name(batch.label))
        self.folder.remove(_name(batch, "keys"))

    def put_keys(self, batch: OpenBatch, keys: Iterable[str]) -> None:
        self.folder.write(_name(batch, "keys"), bytes.fromhex("".join(keys)))

    def keys(self, batch: OpenBatch) -> list[str]:
        """Empty if another run has closed the batch, or its own was killed before it stored them."""
        data = self.folder.read(name := _name(batch, "keys")) or b""
        with _damage(self.folder, name):
            if len(data) not in (0, _KEY_BYTES * batch.requests):
                raise ValueError
        return [data[at : at + _KEY_BYTES].hex() for at in range(0, len(data), _KEY_BYTES)]

    def key_hashes(self, batches: Iterable[OpenBatch], fingerprint: str) -> dict[str, np.ndarray]:
        """By label: the sorted hashes of the keys of each of these batches that has the fingerprint."""
        return {one.label: np.sort(key_hashes(self.keys(one))) for one in batches if one.fingerprint == fingerprint}

    def put_outcomes(self, batch: OpenBatch, kind: str, outcomes: Iterable[StoredOutcome]) -> None:
        """Store a batch's `replies` or `failures`, unless there are none."""
        with tempfile.TemporaryFile() as file:
            with pq.ParquetWriter(file, _SCHEMA, compression="zstd", write_page_checksum=True) as writer:
                written = 0
                for group in _groups(outcomes):
                    writer.write_table(pa.table(list(zip(*group, strict=True)), schema=_SCHEMA))
                    written += 1
            if written:
                self.folder.write(_name(batch, kind), file)

    def tidy(self, fingerprint: str) -> None:
        """Call it when a table is complete: failed requests get new tries, and old replies go."""
        stamps = self.folder.listing(f"{BATCHES}/{fingerprint}")
        still_open = {batch.label for batch in self.open_batches()} if stamps else ()
        for name in (stamp.path for stamp in stamps if _label_of(stamp.path) not in still_open):
            if not name.endswith(".replies") or time.time() - int(_label_of(name)[:8], 16) > KEPT_SECONDS:
                self.folder.remove(name)

    def awaited(self, fingerprint: str, stage: str, work: str) -> set[str]:
        """The labels that `set_awaited` has stored for this very `work`, if all those batches are still open."""
        stored, *labels = (self.folder.read(f"{BATCHES}/{fingerprint}/{stage}.awaited") or b"-").split(b" ")
        wanted = {label.decode(errors="replace") for label in labels} if stored == work.encode() else set()
        return wanted if wanted <= {batch.label for batch in self.open_batches()} else set()

    def set_awaited(self, fingerprint: str, stage: str, work: str, labels: Iterable[str]) -> None:
        self.folder.write(f"{BATCHES}/{fingerprint}/{stage}.awaited", " ".join([work, *labels]).encode())

    def queue_limit(self, fingerprint: str) -> float:
        """The bytes that the provider's queue is thought to take, since it was last found full."""
        with suppress(ValueError):
            return float(self.folder.read(f"{BATCHES}/{fingerprint}/queue.limit") or "inf")
        return float("inf")

    def set_queue_limit(self, fingerprint: str, size: float) -> None:
        self.folder.write(f"{BATCHES}/{fingerprint}/queue.limit", str(size).encode())

    @staticmethod
    def record_name(label: str) -> str:
        return f"{BATCHES}/open/{label}.json"


class OutcomeIndex:
    """A fingerprint's stored `replies` or `failures` by key, in 16 bytes of memory for each."""

    def __init__(self, folder: OutputFolder, fingerprint: str, kind: str) -> None:
        self._folder, self._files = folder, OrderedDict[int, pq.ParquetFile]()
        stamps = folder.listing(f"{BATCHES}/{fingerprint}")
        self._names = [stamp.path for stamp in stamps if stamp.path.endswith(f".{kind}")]
        hashes, places = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for number, name in enumerate(self._names):
            with _damage(folder, name):
                file = self._file(number)
                for group in range(file.num_row_groups if file else 0):
                    assert file is not None
                    hashes.append(key_hashes(file.read_row_group(group, ["key"], use_threads=False)["key"].to_pylist()))
                    places.append(np.full(len(hashes[-1]), number << 32 | group))
        order = np.argsort(joined := np.concatenate(hashes), kind="stable")
        self._hashes, self._places = joined[order], np.concatenate(places)[order]

    def __len__(self) -> int:
        return len(self._hashes)

    def counts(self, keys: Sequence[str]) -> np.ndarray:
        """How many outcomes each key has."""
        hashes = key_hashes(keys)
        return np.searchsorted(self._hashes, hashes, "right") - np.searchsorted(self._hashes, hashes)

    def find(self, keys: Sequence[str]) -> Iterator[StoredOutcome]:
        """One outcome for each of the keys that has any, in any order."""
        first = np.searchsorted(self._hashes, key_hashes(keys))[self.counts(keys) > 0]
        wanted = set(keys)
        for place in np.unique(self._places[first]).tolist():
            number, group = divmod(place, 1 << 32)
            with _damage(self._folder, self._names[number]):
                rows = file.read_row_group(group, use_threads=False).to_pydict() if (file := self._file(number)) else {}
            for outcome in map(StoredOutcome, *rows.values()) if rows else ():
                if outcome.key in wanted:
                    wanted.remove(outcome.key)
                    yield outcome

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close(force=True)

    def _file(self, number: int) -> pq.ParquetFile | None:
        """None if a commit has removed it since it was listed."""
        if number not in self._files:
            try:
                stream: IO[bytes] = self._folder.open_whole(self._names[number])
            except ValueError:
                return None
            self._files[number] = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
            if len(self._files) > _OPEN_FILES:
                self._files.popitem(last=False)[1].close(force=True)
        return self._files[number]


@contextmanager
def _damage(folder: OutputFolder, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError):
        raise JobError(
            f"{folder.name}/{name} is damaged. Restore that file, or delete it to buy its batch's rows again."
        ) from None


def _groups(outcomes: Iterable[StoredOutcome]) -> Iterator[list[StoredOutcome]]:
    group: list[StoredOutcome] = []
    size = 0
    for outcome in outcomes:
        group.append(outcome)
        if (size := size + len(outcome.text)) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _name(batch: OpenBatch, kind: str) -> str:
    return f"{BATCHES}/{batch.fingerprint}/{batch.label}.{kind}"


def _label_of(name: str) -> str:
    return posixpath.basename(name).partition(".")[0]
