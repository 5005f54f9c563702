"""The messages between the parent and a worker, beside a pipeline's own. None of them holds a row."""

from dataclasses import dataclass

# How often a worker says that it is alive.
HEARTBEAT_SECONDS = 5.0


@dataclass(frozen=True)
class Assign:
    replica: int
    # The Assignment and one input file, pickled, so that a worker which cannot open them can say so.
    payload: bytes


@dataclass(frozen=True)
class Stop:
    """The worker saves its finished rows, and ends."""


@dataclass(frozen=True)
class WantShard:
    """Answered by a Grant, or by None."""

    urgent: bool


@dataclass(frozen=True)
class WantModel:
    """Answered by a Load."""


@dataclass(frozen=True)
class Alive:
    pass


@dataclass(frozen=True)
class Finished:
    """All of its shards are published."""


@dataclass(frozen=True)
class Unreachable:
    """The worker does not see the files that the parent sees."""

    why: str
