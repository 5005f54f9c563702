"""The worker, which takes shards from storage to storage. It runs in the parent, or in a process of its own."""

import gc
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.background import BackgroundQueue, prefetch
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.messages import PartPublished, ProgressUpdate, ShardLease
from rowmill.runner.execute.part_builder import PartBuilder
from rowmill.runner.execute.pieces import Piece
from rowmill.runner.execute.shard_reader import ShardReader
from rowmill.runner.execute.spool import Spool
from rowmill.runner.output.folder import SAVED, part_name
from rowmill.runner.output.publishing import publish

SAVE_SECONDS = 60.0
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


class RequestQueue(Iterator[RequestGroup]):
    """The groups that replicas take: next turns of rows under way, then new rows.

    Unlike most iterators it may have more after it has ended, since any result can bring a next turn. While
    `expects_more()`, it gives empty groups in place of ending, so that a running replica keeps asking.
    """

    def __init__(self, fresh: Iterator[RequestGroup], expects_more: Callable[[], bool]) -> None:
        self._fresh, self._expects_more = fresh, expects_more
        self.ready: deque[RequestGroup] = deque()

    def __next__(self) -> RequestGroup:
        if group := self.ready.popleft() if self.ready else next(self._fresh, None):
            return group
        if self._expects_more():
            return RequestGroup(-1, [])
        raise StopIteration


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
        self._parts: dict[int, PartBuilder] = {}
        # The pieces that wait for the model, by the id of their groups.
        self._pieces: dict[int, tuple[PartBuilder, Piece]] = {}
        self._update, self._reusable = ProgressUpdate(), 0

    def run(self, compute: Callable[[RequestQueue], Iterator[EngineOutput]]) -> None:
        """Publish every leased shard. However this ends, finished rows are saved.

        `compute` gives each key one result, and is not called unless a row needs the model.
        """
        self._uploads = BackgroundQueue(_WAITING_UPLOADS)
        is_continuous = self._assignment.builder.binding.task.has_turns and self._assignment.execution.level == "row"
        try:
            with _rare_collections(), closing(self._groups()) as fresh:
                queue = RequestQueue(fresh, lambda: is_continuous and bool(self._pieces))
                queue.ready.extend(islice(fresh, 1))
                if queue.ready:
                    self._collect(compute(queue), queue)
            self._send_update()
            self._uploads.finish()
        except BaseException:
            self._save()
            raise
        finally:
            self._uploads.close(LAST_WRITES_SECONDS)

    def _collect(self, outputs: Iterator[EngineOutput], queue: RequestQueue) -> None:
        saved_at, updated_at = time.monotonic(), 0.0
        for output in outputs:
            self._accept(output, queue)
            self._uploads.check()
            if time.monotonic() - updated_at >= _UPDATE_SECONDS or not self._pieces:
                self._send_update()
                updated_at = time.monotonic()
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()

    def _accept(self, output: EngineOutput, queue: RequestQueue) -> None:
        for number in output.degraded:
            self._pieces[number][0].degraded = True
        self._update.computed += sum([self._pieces[number][1].accept(result) for number, result in output.results])
        self._update.counters = self._update.counters or Counter()
        self._update.counters.update(output.counters)
        for number in sorted({number for number, _ in output.results}):
            part, piece = self._pieces[number]
            part.note_environment(output.environment)
            queue.ready += [RequestGroup(number, requests) for requests in piece.take_next_turns()]
            self._finish_if_done(number)

    def _groups(self) -> Generator[RequestGroup, None, None]:
        """The requests of each piece that needs the model. Any other piece is finished on the way."""
        with closing(prefetch(self._prepare())) as prepared:
            for number, (part, piece) in enumerate(filter(None, prepared)):
                part.add(piece)
                self._parts[part.index], self._pieces[number] = part, (part, piece)
                self._update.asked += piece.rows_waiting
                self._update.settled += piece.num_rows - piece.rows_waiting
                groups, piece.groups = piece.groups, []
                if not groups:
                    self._finish_if_done(number)
                    self._send_update()
                yield from (RequestGroup(number, requests) for requests in groups)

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
        self._report(PartPublished(part.index, part.rows_computed, stamp))

    def _send_update(self) -> None:
        update, self._update = self._update, ProgressUpdate()
        update.reusable = self._reusable
        self._report(update)

    def _save(self) -> None:
        for part in self._parts.values():
            if data := part.take_unsaved():
                name = f"{SAVED}/{uuid.uuid4().hex}.parquet"
                self._uploads.submit(partial(self._assignment.folder.write, name, data), wait_for_room=False)
