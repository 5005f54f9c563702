"""What a pipeline and whoever hands out its shards tell each other."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from rowmill.runner.inputs.splits import InputSplit
from rowmill.schemas.stored import FileStamp


@dataclass(frozen=True)
class ShardLease:
    split: InputSplit
    # A worker that was lost has begun it, and may have saved some of its rows.
    again: bool = False


@dataclass
class Tally:
    """Output rows since the last one."""

    # Prepared and left to the model; prepared and in no need of it; finished by it.
    asked: int = 0
    settled: int = 0
    computed: int = 0
    # The engine's counts. None until it has loaded.
    counters: Counter[str] | None = None
    # In all: how many stored rows may yet be reused.
    reusable: int = 0


@dataclass(frozen=True)
class Published:
    index: int
    rows_computed: int
    # None if another run's part was left in its place.
    stamp: FileStamp | None


class Coordinator(Protocol):
    """A pipeline calls each of these from a thread of its own."""

    def next_shard(self, urgent: bool) -> ShardLease | None:
        """Unless the engine is waiting for it, a shard may be held back for another. Then None is not the end."""

    def count(self, tally: Tally) -> None: ...

    def published(self, part: Published) -> None: ...
