"""A model's stage with `errors.fallback`: its attempts in order, and then the table that they make together."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa
from loguru import logger

from rowmill.runner.execute import Executor
from rowmill.runner.execute.messages import ResultOrigin
from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.graph.attempt_stage import AttemptStage
from rowmill.runner.graph.merging import merge_parts
from rowmill.runner.graph.model_stage import ModelStage, Written
from rowmill.runner.graph.purchase import Purchase
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions, Upstream
from rowmill.runner.metrics import load_graders
from rowmill.runner.output.attempts import PartHistory, StoredAttempt
from rowmill.runner.output.fencing import begin
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.plan.attempts import PlannedTable, checked_schema, named_entry, placed_jobs, plan_attempts
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.job_file import job_files
from rowmill.runner.plan.model import resolve_model
from rowmill.runner.plan.planner import PlannedJob
from rowmill.schemas.stored import RunRecord


class FallbackStage(ModelStage):
    """Has each attempt written to a hidden folder, and merges their parts. The commit is that of any model's stage."""

    def plan(self, executor: Executor, options: RunOptions, warms_up: bool = False) -> PlannedTable:
        table = super().plan(executor, options, warms_up)
        shared = options.shared_folders(table.plan.fingerprint.id)
        return plan_attempts(table, lambda job: ModelStage(job).executor(options), shared)

    def check(self, upstream: Upstream, options: RunOptions) -> tuple[str, pa.Schema | None]:
        runs_on, columns = super().check(upstream, options)
        if not upstream:
            return runs_on, columns
        schema, models = self._selected_schema(upstream), []
        bound = partial(bind, schema=schema or pa.schema([]), has_rows=schema is not None)
        for number, job in enumerate(placed_jobs(self.job).values()):
            with named_entry(number):
                earlier = (OutputFolder(job.output.uri, job.output.storage_options) if number else self.folder).plan()
                site = ModelStage(job).executor(options)
                models.append(resolve_model(bound(job), site, earlier, is_dry=options.is_dry))
        merged = checked_schema(bound(self.job), models)
        return runs_on, None if columns is None else merged

    def run(self, options: RunOptions) -> RunResult:
        # The pool keeps a model for an attempt that has the same, and ends it first where another needs its memory.
        with closing(WarmPool()) as warm_pool:
            return super().run(replace(options, warm_pool=options.warm_pool or warm_pool))

    def write_parts(
        self, planned: PlannedJob, executor: Executor, options: RunOptions, share: Collection[int]
    ) -> Written:
        assert isinstance(planned, PlannedTable)
        schema, binding, plan = planned.output_schema, planned.model.binding, planned.plan
        options = replace(options, table_plan_id=plan.id)
        for attempt in planned.attempts:
            Purchase(attempt, executor, options).claim()
        footers, sound = planned.stored_parts(share)
        present = {part.plan_id for part in footers.values() if part}
        plan = plan.model_copy(update={"inherited": {name: n for name, n in plan.inherited.items() if name in present}})
        load_graders(planned.job)
        options.before_write(schema if binding.has_rows else None)
        files = job_files(binding, plan, [attempt.job for attempt in planned.attempts])
        begin(self.folder, plan)
        for name, data in files.items() if len(finished_parts(plan, footers)) < plan.parts else ():
            self.folder.write(name, data)
        # All at once, so that each model stays pinned however long the attempts before it take.
        for attempt in planned.attempts:
            begin(attempt.folder, attempt.plan)
        attempts = planned.stored_attempts
        run = self._run_attempts(planned, attempts, options, share)
        stamps = list(merge_parts(planned, attempts, share, footers))
        run = run.model_copy(update={"seconds": self._record().seconds})
        return Written(plan, run, sound | set(filter(None, stamps)), files, bool(stamps))

    def _finish_purchase(self, planned: PlannedJob, executor: Executor, options: RunOptions) -> None:
        assert isinstance(planned, PlannedTable)
        for attempt in planned.attempts:
            super()._finish_purchase(attempt, executor, replace(options, table_plan_id=planned.plan.id))

    def _run_attempts(
        self, table: PlannedTable, attempts: list[StoredAttempt], options: RunOptions, share: Collection[int]
    ) -> RunRecord:
        runs = []
        # By part: the highest `ResultOrigin` of each output row in any attempt of this run.
        origins: dict[int, np.ndarray] = {}
        for number, planned in enumerate(table.attempts):
            wanted = _failed_rows(attempts[:number], attempts[number].when, share) if number else None
            if wanted == {}:
                continue
            if wanted:
                rows, model = sum(map(np.count_nonzero, wanted.values())), planned.plan.model.weights.uri
                logger.info("Attempt {}, with {}, is for {:,} rows that have failed", number, model, rows)
            inner = attempt_options(table, number, options)
            stage = AttemptStage(planned, attempts, number, wanted)
            with closing(cast(Executor, planned.model.site)) as executor:
                runs.append(stage.write_parts(planned, executor, inner, wanted or share).run)
            # Failing again before the model is no work, if this attempt has the row's result.
            for index, is_wanted in (wanted or {}).items():
                if index in origins:
                    origins[index][is_wanted & (origins[index] == ResultOrigin.PREPARED)] = ResultOrigin.STORED
            for index, part in stage.published.items():
                new = np.frombuffer(part.origins, np.uint8)
                origins[index] = np.maximum(origins.get(index, 0), new * wanted[index] if wanted else new)
        return self._record(rows_computed=int(sum(map(np.count_nonzero, origins.values()))), **_summed(runs))


def attempt_options(table: PlannedTable, number: int, options: RunOptions) -> RunOptions:
    """The table's `options` for one of its attempts, with all the folders whose rows that may reuse."""
    output = table.job.output
    folders = [table.folder, *options.shared_folders(table.plan.fingerprint.id)]
    # The first attempt has the job's own `reuse_from`.
    for uri in output.reuse_from if number else ():
        folders.append(OutputFolder(uri, output.storage_options, key="output.reuse_from"))
    return replace(options, before_write=lambda _: None, shared_folders=lambda _: folders)


def _failed_rows(attempts: list[StoredAttempt], codes: Sequence[str], share: Collection[int]) -> dict[int, np.ndarray]:
    """For each part of `share` that has any: whether each row's latest error, after these attempts, has such a code."""
    first, named = attempts[0], {*codes, *(code for attempt in attempts for code in attempt.when)}
    finished = finished_parts(first.plan, first.folder.footers())
    failing = [index for index in share if index not in finished or named & finished[index].errors.keys()]
    masks = first.folder.for_each(lambda index: PartHistory(attempts, index).failed_with(codes), failing)
    return {index: mask for index, mask in zip(failing, masks, strict=True) if mask.any()}


def _summed(runs: list[RunRecord]) -> dict[str, object]:
    """The figures of runs that followed one another."""
    timeline: list[tuple[float, int]] = []
    for run in runs:
        seconds, tokens = timeline[-1] if timeline else (0.0, 0)
        timeline += [(round(seconds + later, 3), tokens + more) for later, more in run.timeline]
    return {
        "loading_seconds": sum(run.loading_seconds for run in runs),
        "inference_seconds": sum(run.inference_seconds for run in runs),
        "workers": max(run.workers for run in runs),
        "counters": dict(sum((Counter(run.counters) for run in runs), Counter())),
        "timeline": tuple(timeline),
    }
