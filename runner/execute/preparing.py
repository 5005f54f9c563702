"""Reads and prepares shards, in pieces whose size is bounded in bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rowmill.backends.types.requests import Bundle, EncodeRequest, GenerateRequest, Request, ScoreRequest
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.drafts import RowName, StoredDrafts
from rowmill.runner.execute.reuse import Reuse, Reused
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Batch
from rowmill.runner.inputs.selection import positions_of
from rowmill.runner.inputs.splits import InputSplit, SplitReader
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.digests import digest

PIECE_BYTES = 128 << 20
# What a row will take is known only once it has been prepared, so a few go first.
_FIRST_STEP_ROWS, _STEP_BYTES = 16, 16 << 20
# As Python objects. A new token has an id and a log-probability.
_SLOT_BYTES, _NUMBER_BYTES = 1000, 36
# An automatic limit is about so many times a usual reply.
_AUTO_LIMIT_SLACK = 16


@dataclass
class Prepared:
    """Consecutive rows of one shard."""

    positions: list[int] = field(default_factory=list)
    rows: list[RowWork] = field(default_factory=list)
    reused: Reused | None = None
    # On the last piece of a shard: a digest of the keys of all its rows.
    input_digest: str = ""


class ShardPreparer:
    def __init__(self, assignment: Assignment, columns: set[str]) -> None:
        """`columns` are read beside those that decide the results."""
        self._preparer, binding = assignment.preparer, assignment.preparer.binding
        self._columns = binding.columns
        self._reader = SplitReader(assignment.reader, binding.columns | columns, assignment.selection)
        # The groups of level `batch` are cut from a whole shard.
        self._cuts = assignment.execution.level != "batch"
        width = sum(getattr(each.type, "list_size", 0) for each in binding.task.fields)
        self._slot_bytes, self._step_rows = _SLOT_BYTES + _NUMBER_BYTES * width, _FIRST_STEP_ROWS
        self.reuse, self._drafts = Reuse(assignment), StoredDrafts(assignment)

    def pieces(self, split: InputSplit, on_batch: Callable[[Batch], None] = lambda _: None) -> Iterator[Prepared]:
        """At least one. `on_batch` sees each row before the piece that holds it is given."""
        fingerprints = self.reuse.other_fingerprints
        piece, size, first = Prepared(), 0, split.first_row
        keys: list[str] = []
        other_keys: dict[str, list[str]] = {}
        names: list[RowName] = []
        for batch in self._steps(split):
            if self._cuts and size >= PIECE_BYTES:
                yield self._with_stored(piece, other_keys, names, split)
                piece, size, other_keys, names = Prepared(), 0, {}, []
            on_batch(batch)
            values, positions = batch.values(self._columns), positions_of(batch, first)
            rows = self._preparer.prepare(values, positions)
            for fingerprint in fingerprints:
                other_keys.setdefault(fingerprint, []).extend(self._preparer.keys_under(fingerprint, values, positions))
            own = [slot.key for row in rows for slot in row.slots]
            added = self._slot_bytes * len(own) + sum([_bytes_of(row.request) for row in rows if row.request])
            self._step_rows = max(1, min(BATCH_ROWS, 4 * self._step_rows, _STEP_BYTES * len(rows) // added))
            piece.rows += rows
            piece.positions += positions
            keys += own
            names += self._drafts.names_of(values, positions)
            size, first = size + added, first + len(rows)
        piece.input_digest = digest(keys)
        yield self._with_stored(piece, other_keys, names, split)

    def _with_stored(
        self, piece: Prepared, other_keys: dict[str, list[str]], names: list[RowName], split: InputSplit
    ) -> Prepared:
        """With the results that it can reuse, and drafts for the others."""
        piece.reused = self.reuse.find(piece.rows, other_keys, split.index, piece.input_digest)
        self._drafts.attach(piece.rows, names, piece.reused.table if piece.reused else None)
        return piece

    def _steps(self, split: InputSplit) -> Iterator[Batch]:
        for batch in self._reader.batches(split):
            start = 0
            while start < len(batch):
                step = batch.slice(start, start + self._step_rows)
                start += len(step)
                yield step


def _bytes_of(request: Request) -> int:
    """Roughly, with its results."""
    if isinstance(request, Bundle):
        return sum(map(_bytes_of, request.requests))
    if isinstance(request, ScoreRequest):
        return _NUMBER_BYTES * sum(len(passage.tokens) + passage.scored for passage in request.passages)
    other = len(str(request.content)) + (len(request.image) if isinstance(request, EncodeRequest) else 0)
    new_tokens = request.max_generated_tokens
    if isinstance(request, GenerateRequest) and request.params.has_auto_limit:
        new_tokens = max(new_tokens // _AUTO_LIMIT_SLACK, request.params.planned_tokens * len(request.samples))
    return _NUMBER_BYTES * (len(request.prompt) + 2 * new_tokens) + other
