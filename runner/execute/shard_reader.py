"""Reads and prepares shards, in pieces whose size is bounded in bytes."""

from collections.abc import Callable, Iterator

from rowmill.backends.types.requests import (
    Bundle,
    EncodeRequest,
    GenerateRequest,
    Request,
    ScoreRequest,
    TranscribeRequest,
)
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.drafts import RowName, StoredDrafts
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.reuse import Reuse
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Batch
from rowmill.runner.inputs.selection import positions_of
from rowmill.runner.inputs.splits import InputSplit, SplitReader
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.digests import digest

PIECE_BYTES = 128 << 20
# What a row will take is known only once it has been prepared, so a few go first.
_FIRST_STEP_ROWS, _STEP_BYTES = 16, 16 << 20
# As Python objects. A new token has an id and a log-probability.
_SLOT_BYTES, _NUMBER_BYTES = 1000, 36
# An automatic limit is about so many times a usual reply.
_AUTO_LIMIT_SLACK = 16


class ShardReader:
    """Turns a shard's input rows into pieces, with the stored results and drafts that they can use."""

    def __init__(self, assignment: Assignment, kept_columns: set[str]) -> None:
        """`kept_columns` are read beside the columns that decide the results."""
        self._builder, binding = assignment.builder, assignment.builder.binding
        self._columns, self._policy = binding.columns, BatchPolicy(assignment.execution)
        self._reader = SplitReader(assignment.reader, binding.columns | kept_columns, assignment.selection)
        width = sum(getattr(field.type, "list_size", 0) for field in binding.task.fields)
        self._slot_bytes, self._step_rows = _SLOT_BYTES + _NUMBER_BYTES * width, _FIRST_STEP_ROWS
        self.reuse, self._drafts = Reuse(assignment), StoredDrafts(assignment)

    def pieces(self, split: InputSplit, on_batch: Callable[[Batch], None] = lambda _: None) -> Iterator[Piece]:
        """The shard's pieces, at least one. `on_batch` sees each row before the piece that holds it is given."""
        fingerprints, first_row, size = self.reuse.other_fingerprints, split.first_row, 0
        keys: list[str] = []
        # These four are of the piece under way.
        positions: list[int] = []
        rows: list[RowWork] = []
        names: list[RowName] = []
        other_keys: dict[str, list[str]] = {}

        def piece(input_digest: str = "") -> Piece:
            reused = self.reuse.find(rows, other_keys, split.index, input_digest)
            self._drafts.attach(rows, names, reused.table if reused else None)
            return Piece(positions, rows, reused, self._builder.binding.task, self._policy, input_digest)

        for batch in self._steps(split):
            # Fixed groups are cut from a whole shard.
            if size >= PIECE_BYTES and not self._policy.is_fixed:
                yield piece()
                positions, rows, names, other_keys, size = [], [], [], {}, 0
            on_batch(batch)
            values, new_positions = batch.values(self._columns), positions_of(batch, first_row)
            new_rows = self._builder.prepare(values, new_positions)
            for fingerprint in fingerprints:
                other_keys.setdefault(fingerprint, []).extend(
                    self._builder.keys_under(fingerprint, values, new_positions)
                )
            new_keys = [slot.key for row in new_rows for slot in row.slots]
            added = self._slot_bytes * len(new_keys) + sum([_bytes_of(row.request) for row in new_rows if row.request])
            self._step_rows = max(1, min(BATCH_ROWS, 4 * self._step_rows, _STEP_BYTES * len(new_rows) // added))
            rows += new_rows
            positions += new_positions
            keys += new_keys
            names += self._drafts.names_of(values, new_positions)
            size, first_row = size + added, first_row + len(new_rows)
        yield piece(digest(keys))

    def _steps(self, split: InputSplit) -> Iterator[Batch]:
        for batch in self._reader.batches(split):
            start = 0
            while start < len(batch):
                step = batch.slice(start, start + self._step_rows)
                start += len(step)
                yield step


def _bytes_of(request: Request) -> int:
    """The rough size in memory of a request with its results."""
    if isinstance(request, Bundle):
        return sum(map(_bytes_of, request.requests))
    if isinstance(request, ScoreRequest):
        return _NUMBER_BYTES * sum(len(passage.tokens) + passage.scored for passage in request.passages)
    if isinstance(request, TranscribeRequest):
        return len(request.audio)
    other = len(str(request.content)) + (len(request.image) if isinstance(request, EncodeRequest) else 0)
    new_tokens = request.max_generated_tokens
    if isinstance(request, GenerateRequest) and request.params.has_auto_limit:
        new_tokens = max(new_tokens // _AUTO_LIMIT_SLACK, request.params.planned_tokens * len(request.samples))
    return _NUMBER_BYTES * (len(request.prompt) + 2 * new_tokens) + other
