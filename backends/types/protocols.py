"""The replaceable parts that an engine's loop is made of."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.outputs import Outputs, Pending
from rowmill.backends.types.results import Result
from rowmill.backends.types.sequence import Sequence, SequenceTable
from rowmill.backends.types.window import Window


class SequenceUpdate(NamedTuple):
    """What a sequence's outputs led to. It goes on as itself, as its branches, or not at all."""

    sequence: Sequence
    results: list[Result]
    successors: list[Sequence]


class Collected(NamedTuple):
    # A sequence that simply goes on needs none.
    outcomes: list[SequenceUpdate]
    tokens_generated: int = 0
    drafts_accepted: int = 0
    # The slots of sequences that go on after a drafted token was not the one drawn.
    rejected: np.ndarray | None = None


class Scheduler(Protocol):
    """Decides which tokens each step computes."""

    counters: Counter[str]
    sequences: SequenceTable

    @property
    def wants_more(self) -> bool:
        """Whether to take another group now."""

    @property
    def idle(self) -> bool: ...

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences of one group."""

    def schedule(self) -> ScheduledBatch:
        """It leaves out blocked sequences, and so may be empty."""

    def advance(self, batch: ScheduledBatch) -> None:
        """The device has taken the batch."""

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """End `parent`, and go on with sequences that extend it."""

    def release(self, sequence: Sequence) -> None: ...

    def reject(self, slots: np.ndarray) -> None:
        """Take back the drafts that this scheduler gave those sequences, from the first wrong token on."""

    def shrink(self, batch: ScheduledBatch) -> bool:
        """The batch did not fit in memory. Requeue it in smaller pieces; False if it cannot get smaller."""


class ModelRunner(Protocol):
    """Runs the model."""

    def forward(self, batch: ScheduledBatch) -> Outputs: ...


class OutputProcessor(Protocol):
    """Turns requests into sequences, and their outputs into results."""

    def start(self, table: SequenceTable, group: int, request: Any) -> list[Sequence]: ...

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[Collected]:
        """Ask the device for what the batch's spans need, and leave each sequence ready for its next step, or blocked.

        A span's sequence may have ended, or lost its draft, since it was scheduled. If the device runs out of memory
        here, nothing has changed.
        """

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]: ...


@dataclass(frozen=True)
class PaddingRules:
    """What a left-padded model can put in one batch."""

    # False: padding would change its results, so a batch takes prompts of one length.
    pads: bool = True
    # Rows that may grow past this length run alone, because the longest row decides the rotary frequencies.
    alone_above: int | None = None
    # The stepper keeps the memory itself, and takes a segment at a time.
    window: Window | None = None
