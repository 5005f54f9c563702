"""The state of one sequence in an engine, and the batch of spans that a scheduler makes of several."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from rowmill.backends.types.images import PlacedImages
from rowmill.backends.types.paging import Integers, one_page_each
from rowmill.backends.types.window import Window


def no_blocks() -> "array[int]":
    """Arrays, since every step joins those of all rows."""
    return array("i")


def pending_token(output: Integers) -> Integers:
    """Holds the place of the token that is being drawn from that output of the last step."""
    return -1 - output


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """The head owns the fields up to `blocked`, and the scheduler those after it."""

    group: int
    # The last may be a `pending_token`.
    tokens: list[int]
    prompt_length: int
    # The most positions that it can ever occupy in a cache.
    max_length: int
    # What the head does with its outputs. Schedulers and steppers never look inside.
    work: Any = None
    # The most sequences that it can become.
    branches: int = 1
    # What an encoder-decoder model's encoder reads.
    source: tuple[int, ...] = ()
    # The embedding of each virtual token among its tokens.
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    images: PlacedImages | None = None
    # How many positions' outputs are used up, or not needed. None: only the last is wanted.
    consumed: int | None = None
    # It cannot go on until the results of its last step are back.
    blocked: bool = False
    ended: bool = False
    # Sequences share cached tokens only with others of the same scope.
    scope: object = None
    parent: "Sequence | None" = None
    # Positions count within `view`, which leaves out `dropped` tokens.
    computed: int = 0
    blocks: "array[int]" = field(default_factory=no_blocks)
    # How many of its positions other sequences can find in the block table.
    indexed: int = 0
    window: Window | None = None
    dropped: int = 0
    # Stands for keys and values that were carried into a new segment: the view's tokens no longer decide them.
    carried: object = None
    # How many of its first blocks have left its sliding layers' window.
    passed: int = 0
    # The slot of its recurrent state.
    state: int = -1
    # Whether it takes LongRoPE's frequencies for long rows.
    long: bool = False

    @property
    def cache_scope(self) -> object:
        return self.carried or ((self.scope, "long") if self.long else self.scope)

    @property
    def view(self) -> list[int]:
        return self.window.view(self.tokens, self.dropped) if self.window else self.tokens

    @property
    def first_output(self) -> int:
        """The first index of `tokens` whose output is still wanted."""
        return len(self.tokens) - 1 if self.consumed is None else self.consumed

    def span(self, stop: int) -> "Span":
        return Span(self, self.computed, stop, max(0, stop - max(self.computed, self.first_output - self.dropped)))

    def branch(self, tokens: list[int], work: Any, branches: int = 1) -> "Sequence":
        return Sequence(
            self.group, self.tokens + tokens, self.prompt_length, self.max_length, work, branches, self.source,
            self.embeddings, self.images, self.consumed, scope=self.scope, window=self.window,
            dropped=self.dropped, carried=self.carried,
        )  # fmt: skip


class Span(NamedTuple):
    """Positions `start` to `stop` of a sequence, to compute in this step. The last `outputs` need hidden states."""

    sequence: Sequence
    start: int
    stop: int
    outputs: int


class Columns(NamedTuple):
    """The fields of a batch's spans. A GPU's step has a thousand, and each loop over them in Python counts."""

    sequences: tuple[Sequence, ...] = ()
    starts: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class Move:
    """Carries a memory into a new segment. `sources` and `targets` are block tables, and may overlap.

    The targets get `length` positions: the first `sinks` as they are, the others from `shift` further on, with
    their keys rotated back by as much.
    """

    sources: list[int]
    targets: list[int]
    sinks: int
    shift: int
    length: int


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    # (source, target) pages of the cache, to copy in order before anything is computed.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # Made in order, before the copies.
    moves: list[Move] = field(default_factory=list)
    # Sequences that no cache on this device can hold.
    too_large: list[Sequence] = field(default_factory=list)
    # From blocks to their pages, with the group of layers as a new first axis.
    pages: Callable[[np.ndarray], np.ndarray] = one_page_each
    # For a recurrent model: the sequences that start from the state in another slot than their own.
    state_sources: dict[Sequence, int] | None = None

    @cached_property
    def columns(self) -> Columns:
        return Columns(*zip(*self.spans, strict=True))

    @property
    def tokens(self) -> int:
        return sum(self.columns.stops) - sum(self.columns.starts)

    @property
    def with_outputs(self) -> list[Span]:
        return list(compress(self.spans, self.columns.outputs))

    def embeddings(self, virtual_tokens: list[int]) -> np.ndarray:
        """`virtual_tokens` are all of those in the spans, in order."""
        if placed := [(span, span.sequence.images) for span in self.spans if span.sequence.images]:
            return np.concatenate([own for span, images in placed for own in images.embeddings(span.start, span.stop)])
        known = {token: vector for span in self.spans for token, vector in span.sequence.embeddings.items()}
        return np.stack([known[token] for token in virtual_tokens])
