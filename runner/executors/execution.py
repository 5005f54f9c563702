"""Computes and publishes the parts that a plan still lacks."""

import gc
import time
import uuid
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain

from loguru import logger

from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import Progress
from rowmill.runner.background import Lane, read_ahead
from rowmill.runner.executors import Executor
from rowmill.runner.executors.progress import Meter
from rowmill.runner.output.folder import SAVED
from rowmill.runner.output.publishing import publish
from rowmill.runner.pipeline.reuse import ResultIndex
from rowmill.runner.pipeline.shards import ShardWork, read_shards
from rowmill.runner.planning.plan import Preparation
from rowmill.schemas.stored import PartFooter

SAVE_SECONDS = 60.0
# Schedulers kill a job some time after SIGTERM; Docker waits ten seconds.
_LAST_WRITES_SECONDS = 6.0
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


class Execution:
    def __init__(self, preparation: Preparation, found: dict[str, PartFooter | None], wanted: Collection[int]) -> None:
        """`found` is all that data/ holds, and `wanted` the parts to write."""
        self._preparation, self._found, self._wanted = preparation, found, set(wanted)
        self._folder, self._plan = preparation.folder, preparation.plan
        self._open: dict[int, ShardWork] = {}
        self.rows_computed = 0
        self.meter = Meter(sum(map(self._plan.rows_of, wanted)))

    def run(self, executor: Executor) -> None:
        self._uploads = Lane(_WAITING_UPLOADS)
        try:
            with (
                _rare_collections(),
                closing(ResultIndex(self._preparation, self._found)) as index,
                closing(self.meter),
                closing(self._groups(index)) as groups,
            ):
                if first := next(groups, None):
                    self._compute(executor, chain([first], groups))
            self._uploads.finish()
        except BaseException:
            self._save()
            raise
        finally:
            self._uploads.close(_LAST_WRITES_SECONDS)

    def _compute(self, executor: Executor, groups: Iterator[Group]) -> None:
        logger.info(
            "{} {}", "Asking for" if self._preparation.job.hardware.server else "Loading", self._plan.model.weights.uri
        )
        saved_at = time.monotonic()
        for progress in executor.run(self._preparation.setup.sources, self._preparation.route, groups):
            self._accept(progress)
            self._uploads.check()
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()

    def _accept(self, progress: Progress) -> None:
        for shard in progress.degraded:
            self._open[shard].degraded = True
        rows = sum(self._open[shard].accept(result) for shard, result in progress.results)
        self.meter.report(rows, progress.counters)
        for shard in sorted({shard for shard, _ in progress.results}):
            self._open[shard].note_environment(progress.environment)
            if self._open[shard].done:
                self._publish(self._open[shard])

    def _groups(self, index: ResultIndex) -> Generator[Group, None, None]:
        """The requests of each shard that needs the model. Any other is published on the way."""
        shards = (shard for shard in read_shards(self._preparation) if shard.index in self._wanted)
        with closing(read_ahead(shards)) as ahead:
            for shard in ahead:
                work = self._open[shard.index] = ShardWork(self._preparation, self._preparation.route, shard, index)
                self.meter.done += work.rows - work.rows_waiting
                if work.done:
                    self._publish(work)
                yield from work.groups

    def _publish(self, work: ShardWork) -> None:
        upload = partial(publish, self._folder, self._plan, *work.part(), self._found)
        del self._open[work.index]
        self.rows_computed += work.rows - work.rows_reused
        self._uploads.submit(upload)

    def _save(self) -> None:
        for work in self._open.values():
            if data := work.take_unsaved():
                name = f"{SAVED}/{uuid.uuid4().hex}.parquet"
                self._uploads.submit(partial(self._folder.write, name, data), wait_for_room=False)
