"""Computes and publishes the parts that a plan still lacks."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain

from loguru import logger

from rowmill.backends.api import Group
from rowmill.runner.executors import Executor
from rowmill.runner.folder import SAVED, SUCCESS, part_name
from rowmill.runner.manifest import check_plan
from rowmill.runner.plan import Preparation
from rowmill.runner.progress import Meter
from rowmill.runner.reuse import ResultIndex
from rowmill.runner.shards import ShardWork, read_shards
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.stored import PartFooter

SAVE_SECONDS = 60.0


class Execution:
    def __init__(
        self, preparation: Preparation, found: dict[str, PartFooter | None], kept: dict[int, PartFooter]
    ) -> None:
        """`found` is all that data/ holds, and `kept` the parts among it that stay as they are."""
        self._preparation, self._kept = preparation, kept
        self._folder, self._plan = preparation.folder, preparation.plan
        saved = {stamp.path: self._folder.footer(stamp.path) for stamp in self._folder.listing(SAVED)}
        staying = set(map(part_name, kept))
        self._reusable = {
            name: footer
            for name, footer in (found | saved).items()
            if footer and footer.fingerprint == self._plan.fingerprint.id and name not in staying
        }
        self._open: dict[int, ShardWork] = {}
        self.rows_computed = 0
        self.meter = Meter(self._plan.rows, sum(footer.rows for footer in kept.values()))

    def run(self, executor: Executor) -> None:
        with closing(ResultIndex(self._folder, self._reusable, self._preparation.task)) as index, closing(self.meter):
            groups = self._groups(index)
            try:
                if first := next(groups, None):
                    self._compute(executor, chain([first], groups))
            except BaseException:
                # Whatever ended the run is the error to report, even if saving fails as well.
                with suppress(RowmillError):
                    self._save()
                raise

    def _compute(self, executor: Executor, groups: Iterator[Group]) -> None:
        logger.info("Loading {}", self._plan.model.weights.uri)
        saved_at = time.monotonic()
        for progress in executor.run(self._preparation.setup.model_files(), self._preparation.route, groups):
            for group in progress.degraded:
                self._open[group].degraded = True
            rows = sum(self._open[group].accept(result) for group, result in progress.results)
            self.meter.report(rows, progress.counters)
            for group in sorted({group for group, _ in progress.results}):
                if self._open[group].done:
                    self._publish(self._open[group])
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()

    def _groups(self, index: ResultIndex) -> Iterator[Group]:
        """The requests of each shard that needs the model. Any other is published on the way."""
        for shard in read_shards(self._preparation):
            if shard.index in self._kept:
                continue
            work = self._open[shard.index] = ShardWork(self._preparation, self._preparation.route, shard, index)
            self.meter.done += work.rows - work.rows_waiting
            if work.done:
                self._publish(work)
            else:
                yield work.group

    def _publish(self, work: ShardWork) -> None:
        name, data = part_name(work.group.id), work.part()
        check_plan(self._folder, self._plan)
        self._folder.remove(SUCCESS)
        if replaced := self._reusable.get(name):
            # Its rows may belong in a later part, and this run may not live to write that one.
            self._folder.write(f"{SAVED}/{replaced.plan_id}-{replaced.index:05d}.parquet", self._folder.read(name))
        self._folder.write(name, data)
        del self._open[work.group.id]
        self.rows_computed += work.rows - work.rows_reused
        check_plan(self._folder, self._plan)

    def _save(self) -> None:
        for work in self._open.values():
            if data := work.unsaved():
                self._folder.write(f"{SAVED}/{uuid.uuid4().hex}.parquet", data)
                work.mark_saved()
