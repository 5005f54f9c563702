"""A stage that runs a model over its input."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from loguru import logger

from rowmill.backends.configure import capabilities_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute import executor_of
from rowmill.runner.execute.assignment import Assignment, assign
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.messages import PartPublished
from rowmill.runner.execute.progress import Progress
from rowmill.runner.execute.shard_scheduler import compute_parts
from rowmill.runner.graph.purchase import Purchase
from rowmill.runner.graph.result import RunResult, result_of
from rowmill.runner.graph.stage import RunOptions, Stage, Upstream
from rowmill.runner.metrics import load_graders
from rowmill.runner.notices import log_notices
from rowmill.runner.output.charging import charge_each_reply_once, mischarged_parts
from rowmill.runner.output.fencing import begin
from rowmill.runner.output.folder import SUCCESS, part_name
from rowmill.runner.output.footers import environments_of, finished_parts
from rowmill.runner.output.manifest import commit
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.job_file import job_files
from rowmill.runner.plan.model import resolve_model
from rowmill.runner.plan.planner import PlannedJob, check_replaceable, make_plan, other_settings
from rowmill.runner.tasks.costs import has_costs
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.stored import FileStamp, PartFooter, Plan, RunRecord


class Written(NamedTuple):
    """What a run has done up to its commit."""

    # As it was stored.
    plan: Plan
    run: RunRecord
    # The stamps of the parts that are known to be sound.
    sound: set[FileStamp]
    # The job file and its examples, by name.
    files: dict[str, bytes]
    # Whether any part had to be written.
    is_new: bool


class ModelStage(Stage):
    """Plans a job, has its missing parts computed, and commits the table."""

    # The parts that this stage has computed, by index.
    published: Mapping[int, PartPublished] = {}

    def plan(self, executor: Executor, options: RunOptions, warms_up: bool = False) -> PlannedJob:
        """Plan the job, and write nothing. With `warms_up`, replicas start meanwhile if there may be work."""
        warms_up &= not (self.job.hardware.server and self.job.hardware.server.batch)
        return make_plan(self.job, executor, options, executor.warm_up if warms_up else None)

    def executor(self, options: RunOptions) -> Executor:
        executor = executor_of(self.job, options.warm_pool)
        if options.payer:
            executor.payer = options.payer
        return executor

    def check(self, upstream: Upstream, options: RunOptions) -> tuple[str, pa.Schema | None]:
        load_graders(self.job)
        with closing(self.executor(options)) as executor:
            if not upstream:
                planned = self.plan(executor, options)
                return planned.execution.summary, known_columns(planned)
            schema = self._selected_schema(upstream)
            if (earlier := self.folder.plan()) is None:
                self.folder.check_unplanned()
            binding = bind(self.job, schema or pa.schema([]), has_rows=schema is not None)
            model = resolve_model(binding, executor, earlier, is_dry=options.is_dry)
            if schema is not None and (reason := other_settings(earlier, model)):
                check_replaceable(self.folder, options, reason)
            binding = model.request_builder.binding
            return model.execution.summary, None if schema is None else binding.output_schema

    def is_finished(self, options: RunOptions) -> bool:
        with closing(self.executor(options)) as executor:
            return self.folder.exists(SUCCESS) and is_done(self.plan(executor, options), options)

    def run(self, options: RunOptions) -> RunResult:
        if (shard := options.shard) and not 0 <= shard[0] < shard[1]:
            index, count = shard
            raise JobError(
                f"--shard {index}/{count} is out of range: use 0/{count or 4} to {(count or 4) - 1}/{count or 4}."
            )
        if shard and self.job._reads_clock:
            raise JobError(
                "--shard: each task would read its own ${now}. Pass the time in, as in params.day=2026-01-31."
            )
        with closing(self.executor(options)) as executor:
            planned = self.plan(executor, options, warms_up=True)
            log_notices(planned.plan.notices)
            if planned.manifest and is_done(planned, options):
                self._finish_purchase(planned, executor, options)
                return self._nothing_to_do(planned.plan, planned.manifest)
            return self._complete(planned, executor, options)

    def write_parts(
        self, planned: PlannedJob, executor: Executor, options: RunOptions, share: Collection[int]
    ) -> Written:
        """Begin the plan, and publish the parts of `share` that are missing."""
        folder, plan, binding = self.folder, planned.plan, planned.model.binding
        # Claimed before the parts are looked at, or another run might pay for some in between.
        (purchase := Purchase(planned, executor, options)).claim()
        footers, sound = planned.stored_parts(share)
        kept = self._kept_parts(finished_parts(plan, footers), options)
        wanted = [index for index in share if index not in kept]
        present = {part.plan_id for part in footers.values() if part}
        plan = plan.model_copy(update={"inherited": {name: n for name, n in plan.inherited.items() if name in present}})
        assignment = None
        if wanted:
            rows = (plan.rows_of(index) // plan.results_per_row for index in wanted)
            execution = BatchPolicy(planned.execution).without_idle_replicas(rows)
            if execution.server:
                tasks = min(options.shard[1], plan.parts) if options.shard else 1
                execution = replace(execution, share=tasks * len(execution.devices))
            plan = plan.model_copy(update={"batch_limits": BatchPolicy(execution).frozen_limits})
            if purchase.costs_money:
                plan = plan.model_copy(update={"embedding_width": planned.model.facts.width})
            assignment = self.assignment(planned, execution, footers, options)
            _announce(planned, execution, kept)
        load_graders(planned.job)
        options.before_write(binding.output_schema if binding.has_rows else None)
        files = job_files(binding, plan)
        begin(folder, plan)
        run = self._record()
        if assignment:
            for name, data in files.items():
                folder.write(name, data)
            assignment = purchase.buy_batches(assignment, wanted)
            with executor.paying(purchase.shard):
                run, stamps = self._compute(executor, planned, assignment, wanted)
            sound |= stamps
        return Written(plan, run, sound, files, bool(wanted))

    def _kept_parts(self, finished: dict[int, PartFooter], options: RunOptions) -> dict[int, PartFooter]:
        return {index: part for index, part in finished.items() if not (options.retry_errors and part.retryable)}

    def assignment(
        self, planned: PlannedJob, execution: ExecutionConfig, footers: dict[str, PartFooter | None],
        options: RunOptions,
    ) -> Assignment:  # fmt: skip
        return assign(planned, execution, footers, options.shared_folders(planned.plan.fingerprint.id))

    def _finish_purchase(self, planned: PlannedJob, executor: Executor, options: RunOptions) -> None:
        Purchase(planned, executor, options).finish()

    def _complete(self, planned: PlannedJob, executor: Executor, options: RunOptions) -> RunResult:
        folder, manifest, binding = self.folder, planned.manifest, planned.model.binding
        share = _share(planned, options.shard)
        plan, run, sound, files, is_new = self.write_parts(planned, executor, options, share)
        near_storage = partial(executor.near_storage, folder.is_shared)
        if options.shard and len(parts := finished_parts(plan, near_storage(folder.footers))) < plan.parts:
            if missing := [index for index in share if index not in parts]:
                raise RunError(
                    f"{folder.name}/{part_name(missing[0])} was replaced during the run. Run the command again."
                )
            return result_of(self.job, folder, plan, [parts[index] for index in share], run)
        if has_costs(self.job):
            earlier = options.earlier_replies() if options.earlier_replies else []
            sound |= near_storage(partial(charge_each_reply_once, folder, plan, earlier))
        # The manifest describes the run that computed the table.
        recorded = manifest.run if manifest and manifest.plan_id == plan.id and not is_new else run
        manifest = near_storage(partial(commit, binding.job, folder, plan, recorded, sound, files))
        self._finish_purchase(planned, executor, options)
        return result_of(self.job, folder, plan, manifest, run)

    def _compute(
        self, executor: Executor, planned: PlannedJob, assignment: Assignment, wanted: list[int]
    ) -> tuple[RunRecord, set[FileStamp]]:
        """Publish the `wanted` parts. Returns the run's figures, and the stamps of the parts that it wrote."""
        verb = "Loading" if capabilities_of(self.job).loads_model else "Asking for"
        progress = Progress(sum(map(planned.plan.rows_of, wanted)), f"{verb} {planned.plan.model.weights.uri}")
        with closing(progress), closing(executor):
            workers = compute_parts(executor, planned.input, assignment, wanted, progress)
        planned.input.files.check_unchanged()
        self.published = progress.parts
        run = self._record(
            loading_seconds=(progress.started or self._clock) - self._clock,
            inference_seconds=progress.seconds,
            rows_computed=sum(part.rows_computed for part in progress.parts.values()),
            workers=workers,
            counters=dict(progress.counters),
            timeline=tuple(progress.timeline),
        )
        return run, {part.stamp for part in progress.parts.values() if part.stamp}


def is_done(planned: PlannedJob, options: RunOptions) -> bool:
    """Whether a run would find nothing to do."""
    if (options.retry_errors and planned.has_failures) or not planned.is_finished:
        return False
    earlier = options.earlier_replies
    return not (earlier and has_costs(planned.job) and mischarged_parts(planned.folder, planned.plan, earlier()))


def known_columns(planned: PlannedJob) -> pa.Schema | None:
    """The output's columns. None without input rows, which may have shown more."""
    return planned.output_schema if planned.model.request_builder.binding.has_rows else None


def _share(planned: PlannedJob, shard: tuple[int, int] | None) -> range:
    """The parts that this task is responsible for."""
    plan, earlier = planned.plan, planned.earlier
    if shard is None:
        return range(plan.parts)
    if earlier and earlier.id != plan.id and earlier.rules_version == plan.rules_version and not planned.was_complete:
        raise JobError(
            f"--shard: {planned.folder.name} has an unfinished plan with other input or settings, which a task never "
            "replaces. Give all tasks the same job and input, or run once without --shard."
        )
    return range(shard[0], plan.parts, shard[1])


def _announce(planned: PlannedJob, execution: ExecutionConfig, kept: dict[int, PartFooter]) -> None:
    """Say how the job will run."""
    plan, model = planned.plan, planned.model.request_builder.model
    resumed = f", {len(kept):,} already finished" if kept else ""
    logger.info("{:,} input rows in {:,} parts{}", plan.input_rows, plan.parts, resumed)
    logger.info("{}", execution.summary)
    chats = model and model.own_prompter and model.prompter.chat and model.prompter.source.key != "messages_column"
    if chats and planned.job.input.format != "openai_batch":
        logger.info("Each prompt is a user turn of the model's chat template; prompt.chat=false sends it as it is")
    if (chat := plan.model.chat) and chat.sampling and planned.job.sampling.is_left_to_model:
        settings = ", ".join(f"{key} {value}" for key, value in chat.sampling.items())
        logger.info("The model thinks, so it samples as it asks to: {}; sampling.temperature=0 is greedy", settings)
    if execution.accelerator == "cpu" and BatchPolicy(execution).is_fixed and len(execution.devices) > 1:
        logger.info("Threads stay the same for any number of replicas, to keep the bits; hardware.threads sets them")
    for other in environments_of(kept.values()):
        if difference := other.difference_from(execution.environment):
            logger.warning(
                "Earlier parts were computed elsewhere ({}), so their bits may differ from this machine's",
                difference,
            )
