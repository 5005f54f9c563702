"""The messages between the parent, workers and replicas, beside request groups and their results."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from rowmill.backends.model.sources import ModelSources
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.stored import FileStamp

if TYPE_CHECKING:  # A replica reads no input, and need not wait for Arrow.
    from rowmill.runner.inputs.splits import InputSplit

# From any process.


class Started:
    """The process has a place to run."""


class Log(NamedTuple):
    level: str
    text: str


class Refusal(NamedTuple):
    """An error that no other process would avoid."""

    error: RowmillError


class Died(NamedTuple):
    """The process is lost. `how` completes the sentence "The worker ...", and `code` is the error of its rows."""

    how: str
    code: str = "worker_crashed"


# Between a replica and the worker that feeds it.


@dataclass(frozen=True)
class Load:
    """Tells a replica which model to load, and how to run it."""

    # Sources, for a replica on another machine, which fetches its own copy.
    model: ModelFiles | ModelSources
    execution: ExecutionConfig
    replica: int = 0
    # Given where the replica's machine may differ from the one that `execution` was chosen for.
    hardware: Hardware | None = None
    # A replica can switch to any other Load of the same key, which it gets in answer to Idle.
    key: str | None = None


class Idle:
    """The replica has no work, and waits for a RequestGroup."""


class Pull:
    """The replica has room for another RequestGroup. After the answer None, it finishes its work and becomes idle."""


# Between a worker and the parent. None of these holds a row.


class Assign(NamedTuple):
    replica: int
    # The Assignment and one input file, pickled, so that a worker which cannot open them can say so.
    payload: bytes


class Unreachable(NamedTuple):
    """The worker does not see the files that the parent sees."""

    why: str


class WantShard(NamedTuple):
    """Answered by a ShardLease, or by None."""

    urgent: bool


class ShardLease(NamedTuple):
    split: "InputSplit"
    # A worker that was lost has begun this shard, and may have saved some of its rows.
    again: bool = False


class WantModel:
    """Answered by a Load."""


@dataclass
class ProgressUpdate:
    """Counts of output rows since the last update."""

    # Prepared and left to the model; prepared and in no need of it; finished by it.
    asked: int = 0
    settled: int = 0
    computed: int = 0
    # The engine's counts. None until it has loaded.
    counters: Counter[str] | None = None
    # In all: how many stored rows may yet be reused.
    reusable: int = 0


class ResultOrigin(IntEnum):
    """Where a run has got an output row's result."""

    STORED = 0
    # The row failed before it reached the model.
    PREPARED = 1
    MODEL = 2


class PartPublished(NamedTuple):
    part: int
    rows_computed: int
    # None if another run's part was left in its place.
    stamp: FileStamp | None
    # A `ResultOrigin` for each of its rows, in a byte.
    origins: bytes = b""


class Heartbeat:
    """The worker is alive."""


class Stop:
    """Tells a worker to save its finished rows and end."""


class Finished:
    """All of the worker's shards are published."""
