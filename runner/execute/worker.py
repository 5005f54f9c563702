"""The worker, which takes shards from storage to storage. It runs in the parent, or in a process of its own."""

import gc
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import chain, starmap
from typing import TYPE_CHECKING

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.background import BackgroundQueue, prefetch
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.messages import PartPublished, ProgressUpdate, ShardLease
from rowmill.runner.execute.paid_turns import PaidTurns
from rowmill.runner.execute.part_builder import PartBuilder
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.shard_reader import ShardReader
from rowmill.runner.execute.spool import Spool
from rowmill.runner.execute.turns import Compute, with_turns
from rowmill.runner.output.fencing import publish
from rowmill.runner.output.folder import SAVED, part_name
from rowmill.runner.tasks.base import Turns

if TYPE_CHECKING:  # Other jobs need not wait for an HTTP client.
    from rowmill.runner.execute.batches.answers import BatchAnswers

SAVE_SECONDS = 60.0
# For rows that cost money or have side effects, which a kill should not make happen again.
_URGENT_SAVE_SECONDS = 0.1
# Schedulers kill a job some time after SIGTERM; Docker waits ten seconds.
LAST_WRITES_SECONDS = 6.0
_UPDATE_SECONDS = 0.25
_WAITING_UPLOADS = 4


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Rows make many objects and no cycles, and each full collection would walk through all of transformers."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Worker:
    """One thread prepares rows, the caller's feeds the engine, and one writes parts.

    `next_shard(urgent)` gives the next lease. Unless the engine is waiting, a shard may be held back for another
    worker, and None is then not the end. `report` is told of progress and of each published part.
    """

    def __init__(
        self, assignment: Assignment, next_shard: Callable[[bool], ShardLease | None],
        report: Callable[[ProgressUpdate | PartPublished], None],
    ) -> None:  # fmt: skip
        self._assignment, self._next_shard, self._report, self._spool = assignment, next_shard, report, Spool()
        self._task = assignment.builder.binding.task
        self._saves_promptly = self._task.has_side_effects or assignment.is_paid
        self._parts: dict[int, PartBuilder] = {}
        # The pieces that wait for the model, by the id of their groups.
        self._pieces: dict[int, tuple[PartBuilder, Piece]] = {}
        self._update, self._reusable = ProgressUpdate(), 0

    def run(self, compute: Compute) -> None:
        """Publish every leased shard. However this ends, finished rows are saved.

        `compute` gives each key one result, and is not called unless a row needs the model.
        """
        self._uploads = BackgroundQueue(_WAITING_UPLOADS)
        folder = self._assignment.folder
        paid_turns = PaidTurns(folder) if self._assignment.is_paid and self._task.has_turns else None
        wrap = partial(self._replaying, paid_turns) if paid_turns else None
        compute = with_turns(compute, self._task, self._assignment.execution, wrap)
        try:
            with _rare_collections(), closing(self._groups()) as groups:
                if first := next(groups, None):
                    with closing(compute(chain([first], groups))) as outputs:
                        self._collect(outputs)
            self._send_update()
            self._uploads.finish()
        except BaseException:
            self._save()
            if file := paid_turns and paid_turns.take_unsaved():
                self._uploads.submit(partial(folder.write, *file), wait_for_room=False)
            raise
        finally:
            self._uploads.close(LAST_WRITES_SECONDS)

    def _replaying(self, paid_turns: PaidTurns, turns: Turns, group: int) -> Turns:
        # Without tools, equal rows in two parts have one key, and each would be charged for the same stored reply.
        return paid_turns.replaying(turns, None if self._task.has_side_effects else self._pieces[group][0].index)

    def _collect(self, outputs: Iterator[EngineOutput]) -> None:
        saved_at, updated_at = time.monotonic(), 0.0
        for output in outputs:
            self._accept(output)
            self._uploads.check()
            if time.monotonic() - updated_at >= _UPDATE_SECONDS or not self._pieces:
                self._send_update()
                updated_at = time.monotonic()
            is_urgent = self._saves_promptly and self._uploads.is_idle
            if time.monotonic() - saved_at >= (_URGENT_SAVE_SECONDS if is_urgent else SAVE_SECONDS):
                self._save()
                saved_at = time.monotonic()

    def _accept(self, output: EngineOutput) -> None:
        for number in output.degraded:
            self._pieces[number][0].degraded = True
        self._update.computed += sum([self._pieces[number][1].accept(result) for number, result in output.results])
        self._update.counters = self._update.counters or Counter()
        self._update.counters.update(output.counters)
        for number in sorted({number for number, _ in output.results}):
            self._pieces[number][0].note_environment(output.environment)
            self._finish_if_done(number)

    def _groups(self) -> Generator[RequestGroup, None, None]:
        """The requests of each piece that needs the model. Any other piece is finished on the way."""
        with closing(prefetch(self._prepare())) as prepared, self._batch_answers() as answers:
            for number, (part, piece) in enumerate(filter(None, prepared)):
                part.add(piece)
                self._parts[part.index], self._pieces[number] = part, (part, piece)
                self._update.asked += piece.rows_waiting
                self._update.settled += piece.num_rows - piece.rows_waiting
                groups, piece.groups = piece.groups, []
                if answers and groups:
                    results, left = answers.answer([request for group in groups for request in group])
                    self._update.computed += sum(starmap(piece.accept, results))
                    groups = [left] if left else []
                if not groups:
                    self._finish_if_done(number)
                    self._send_update()
                yield from (RequestGroup(number, requests) for requests in groups)

    def _batch_answers(self) -> AbstractContextManager["BatchAnswers | None"]:
        if self._assignment.batches is None:
            return nullcontext()
        from rowmill.runner.execute.batches.answers import BatchAnswers

        return closing(BatchAnswers(self._assignment))

    def _prepare(self) -> Iterator[tuple[PartBuilder, Piece] | None]:
        """The pieces of all shards. This runs one item ahead, so a None makes it wait until the engine wants more."""
        lease = self._next_shard(True)
        reader = ShardReader(self._assignment, set(self._assignment.builder.binding.kept.names))
        self._reusable = reader.reuse.rows
        while lease:
            if lease.again:
                reader.reuse.index.add_saved()
            part = PartBuilder(self._assignment, lease.split.index, self._spool)
            yield from ((part, piece) for piece in reader.pieces(lease.split, part.keep))
            if not (lease := self._next_shard(False)):
                yield None
                lease = self._next_shard(True)

    def _finish_if_done(self, number: int) -> None:
        part, piece = self._pieces[number]
        if not piece.done:
            return
        piece.finish(self._spool)
        del self._pieces[number]
        if part.done:
            del self._parts[part.index]
            self._uploads.submit(partial(self._publish, part))

    def _publish(self, part: PartBuilder) -> None:
        assignment, (footer, data) = self._assignment, part.build()
        with data:
            old = assignment.old_parts.get(part_name(part.index))
            stamp = publish(assignment.folder, assignment.plan, footer, data, old)
        self._report(PartPublished(part.index, part.rows_computed, stamp, part.origins))
        for name in part.saved_files if self._saves_promptly else ():  # A long job would collect millions.
            assignment.folder.remove(name)

    def _send_update(self) -> None:
        update, self._update = self._update, ProgressUpdate()
        update.reusable = self._reusable
        self._report(update)

    def _save(self) -> None:
        for part in self._parts.values():
            if data := part.take_unsaved():
                part.saved_files.append(name := f"{SAVED}/{uuid.uuid4().hex}.parquet")
                self._uploads.submit(partial(self._assignment.folder.write, name, data), wait_for_room=False)
