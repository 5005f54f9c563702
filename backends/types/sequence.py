"""The state of one sequence in an engine, and the parts that an engine's loop is made of."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from rowmill.backends.types.results import Result
from rowmill.backends.types.window import Window

# Logits are as wide as the vocabulary, so only this many rows of them exist at a time.
LOGIT_ROWS = 128


@dataclass(eq=False)
class Sequence:
    """The engine appends to `tokens`; the scheduler owns the fields from `computed` on."""

    group: int
    tokens: list[int]
    prompt_length: int
    # The most positions that it can ever occupy in a cache.
    max_length: int
    # What the engine does with its logits. Schedulers and steppers never look inside.
    work: Any = None
    # Sequences share cached tokens only with others of the same scope.
    scope: object = None
    # The most sequences that it can become, and the one that it came from.
    branches: int = 1
    parent: "Sequence | None" = None
    # What an encoder-decoder model's encoder reads.
    source: tuple[int, ...] = ()
    # The embedding of each stand-in id among its tokens.
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    # When scoring: how many positions' logits are used up, or not needed. Otherwise only the last are wanted.
    scored: int | None = None
    # Positions count within `view`, which leaves out `dropped` tokens.
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    window: Window | None = None
    dropped: int = 0
    # Stands for keys and values that were carried over a segment border: the view's tokens no longer decide them.
    carried: object = None

    @property
    def view(self) -> list[int]:
        return self.window.view(self.tokens, self.dropped) if self.window else self.tokens

    @property
    def first_output(self) -> int:
        """The first index of `tokens` whose logits are still wanted."""
        return len(self.tokens) - 1 if self.scored is None else self.scored

    def span(self, stop: int) -> "Span":
        return Span(self, self.computed, stop, max(0, stop - max(self.computed, self.first_output - self.dropped)))

    def branch(self, tokens: list[int], work: Any, branches: int = 1) -> "Sequence":
        tokens = self.tokens + tokens
        return replace(self, tokens=tokens, work=work, branches=branches, parent=None, computed=0, blocks=[])


@dataclass(frozen=True)
class Outcome:
    """What a sequence's logits led to. It goes on as itself, as its branches, or not at all."""

    sequence: Sequence
    results: list[Result]
    successors: list[Sequence]
    generated: int = 0


@dataclass(frozen=True)
class Span:
    """Positions `start` to `stop` of a sequence, to compute in this step. The last `outputs` need hidden states."""

    sequence: Sequence
    start: int
    stop: int
    outputs: int


@dataclass(frozen=True)
class Move:
    """Carries a memory over a segment border. `sources` and `targets` are block tables, and may overlap.

    The targets get `length` positions: the first `sinks` as they are, the others from `shift` further on, with
    their keys turned back by as much.
    """

    sources: list[int]
    targets: list[int]
    sinks: int
    shift: int
    length: int


@dataclass(frozen=True)
class Step:
    spans: list[Span]
    # (source, target) cache blocks, to copy before anything is computed.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # How many blocks the cache must hold.
    blocks: int = 0
    # Made in order, before the copies.
    moves: list[Move] = field(default_factory=list)

    def embeddings(self, stand_ins: Iterable[int]) -> np.ndarray:
        known = {token: vector for span in self.spans for token, vector in span.sequence.embeddings.items()}
        return np.stack([known[token] for token in stand_ins])


class OutOfMemoryError(Exception):
    """The device cannot hold this step. A smaller one may fit."""


class Scheduler(Protocol):
    """Decides which tokens each step computes."""

    counters: Counter[str]

    @property
    def wants_more(self) -> bool:
        """Whether to take another group now."""

    @property
    def idle(self) -> bool: ...

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences of one group."""

    def schedule(self) -> Step: ...

    def advance(self, step: Step) -> None:
        """The step has been computed."""

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """End `parent`, and go on with sequences that extend it."""

    def release(self, sequence: Sequence) -> None: ...

    def shrink(self, step: Step) -> bool:
        """The step did not fit in memory. Requeue it in smaller pieces; False if it cannot get smaller."""


class Stepper(Protocol):
    """Runs the model."""

    def forward(self, step: Step) -> Any:
        """One state for each output of each span, in order, left on the device."""

    def logits(self, states: Any) -> np.ndarray:
        """A slice of those states as float32 [rows, vocabulary] on the host."""


class Head(Protocol):
    """Turns requests into sequences, and their logits into results."""

    def start(self, group: int, request: Any) -> list[Sequence]: ...

    def consume(self, spans: list[Span], logits: Callable[[slice], np.ndarray]) -> list[Outcome]:
        """One outcome for each span. `logits` gives rows of the spans' outputs, laid end to end."""

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]: ...


@dataclass(frozen=True)
class Rules:
    """What a left-padded model can put in one batch."""

    # False: padding would change its results, so a batch takes prompts of one length.
    pads: bool = True
    # Rows that may grow past this length run alone, because the longest row decides the rotary frequencies.
    alone_above: int | None = None
    # The stepper keeps the memory itself, and takes a segment at a time.
    window: Window | None = None
