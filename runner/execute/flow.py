"""Takes shards from storage to storage. One thread prepares, one writes, and the caller's feeds the engine."""

import gc
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, count

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.background import BackgroundQueue, prefetch
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.events import Coordinator, Published, Tally
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.preparing import Prepared, ShardPreparer
from rowmill.runner.execute.shards import ShardWork
from rowmill.runner.execute.spool import Spool
from rowmill.runner.output.folder import SAVED, part_name
from rowmill.runner.output.publishing import publish

SAVE_SECONDS = 60.0
# Schedulers kill a job some time after SIGTERM; Docker waits ten seconds.
LAST_WRITES_SECONDS = 6.0
_TALLY_SECONDS = 0.25
_WAITING_UPLOADS = 4

# Gives each key one result. Its first report says that the model has loaded.
Compute = Callable[[Iterator[RequestGroup]], Iterator[EngineOutput]]


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Rows make many objects and no cycles, and each full collection would walk through all of transformers."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Pipeline:
    def __init__(self, assignment: Assignment, coordinator: Coordinator) -> None:
        self._assignment, self._coordinator, self._spool = assignment, coordinator, Spool()
        self._shards: dict[int, ShardWork] = {}
        # Those that wait for the model, by the id of their groups.
        self._pieces: dict[int, tuple[ShardWork, Piece]] = {}
        self._tally, self._tallied_at, self._reusable = Tally(), 0.0, 0

    def run(self, compute: Compute) -> None:
        """`compute` is not called unless a row needs the model. However it ends, finished rows are saved."""
        self._uploads = BackgroundQueue(_WAITING_UPLOADS)
        try:
            with _rare_collections(), closing(self._groups()) as groups:
                if first := next(groups, None):
                    groups_from_first, first = chain(iter([first]), groups), None
                    self._follow(compute(groups_from_first))
            self._send_tally()
            self._uploads.finish()
        except BaseException:
            self._save()
            raise
        finally:
            self._uploads.close(LAST_WRITES_SECONDS)

    def _follow(self, reports: Iterator[EngineOutput]) -> None:
        saved_at, self._tallied_at = time.monotonic(), 0.0
        for progress in reports:
            self._accept(progress)
            self._uploads.check()
            if time.monotonic() - self._tallied_at >= _TALLY_SECONDS or not self._pieces:
                self._send_tally()
                self._tallied_at = time.monotonic()
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()

    def _accept(self, progress: EngineOutput) -> None:
        for number in progress.degraded:
            self._pieces[number][0].degraded = True
        self._tally.computed += sum([self._pieces[number][1].accept(result) for number, result in progress.results])
        self._tally.counters = self._tally.counters or Counter()
        self._tally.counters.update(progress.counters)
        for number in sorted({number for number, _ in progress.results}):
            self._pieces[number][0].note_environment(progress.environment)
            self._finish_if_done(number)

    def _groups(self) -> Generator[RequestGroup, None, None]:
        """The requests of each piece that needs the model. Any other is finished on the way."""
        with closing(prefetch(self._prepare())) as ahead:
            for number, (shard, piece, prepared) in zip(count(), filter(None, ahead)):
                shard.add(piece, prepared)
                self._shards[shard.index], self._pieces[number] = shard, (shard, piece)
                self._tally.asked += piece.rows_waiting
                self._tally.settled += piece.rows - piece.rows_waiting
                groups, piece.groups = piece.groups, []
                if not groups:
                    self._finish_if_done(number)
                    self._send_tally()
                yield from (RequestGroup(number, requests) for requests in groups)

    def _prepare(self) -> Iterator[tuple[ShardWork, Piece, Prepared] | None]:
        """It is one item ahead of its reader. So None makes it wait until the engine wants more."""
        assignment, binding = self._assignment, self._assignment.preparer.binding
        grant = self._coordinator.next_shard(urgent=True)
        preparer = ShardPreparer(assignment, set(binding.kept.names))
        self._reusable = preparer.reuse.rows
        while grant:
            if grant.again:
                preparer.reuse.index.add_saved()
            shard = ShardWork(assignment, grant.split.index, self._spool)
            for prepared in preparer.pieces(grant.split, shard.keep):
                yield shard, Piece(prepared, binding.task, assignment.execution), prepared
            if not (grant := self._coordinator.next_shard(urgent=False)):
                yield None
                grant = self._coordinator.next_shard(urgent=True)

    def _finish_if_done(self, number: int) -> None:
        shard, piece = self._pieces[number]
        if not piece.done:
            return
        piece.finish(self._spool)
        del self._pieces[number]
        if shard.done:
            del self._shards[shard.index]
            self._uploads.submit(partial(self._publish, shard))

    def _publish(self, shard: ShardWork) -> None:
        assignment, (footer, data) = self._assignment, shard.part()
        with data:
            old = assignment.old_parts.get(part_name(shard.index))
            stamp = publish(assignment.folder, assignment.plan, footer, data, old)
        self._coordinator.published(Published(shard.index, shard.rows_computed, stamp))

    def _send_tally(self) -> None:
        tally, self._tally = self._tally, Tally()
        tally.reusable = self._reusable
        self._coordinator.count(tally)

    def _save(self) -> None:
        for shard in self._shards.values():
            if data := shard.take_unsaved():
                name = f"{SAVED}/{uuid.uuid4().hex}.parquet"
                self._uploads.submit(partial(self._assignment.folder.write, name, data), wait_for_room=False)
