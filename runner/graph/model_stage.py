"""From a single job to a complete output folder."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
from loguru import logger

from rowmill.backends.configure import capabilities_of
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute import Executor, executor_of
from rowmill.runner.execute.assignment import assign
from rowmill.runner.execute.execution import execute
from rowmill.runner.execute.groups import fit_replicas
from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.execute.progress import Progress
from rowmill.runner.graph.result import RunResult, result_of
from rowmill.runner.metrics import load_graders
from rowmill.runner.notices import log_notices
from rowmill.runner.output.folder import PLAN, SUCCESS, part_name
from rowmill.runner.output.footers import environments_of, finished_parts
from rowmill.runner.output.manifest import commit, is_settled
from rowmill.runner.plan.job_file import job_files
from rowmill.runner.plan.planner import Preparation
from rowmill.schemas import Job, JobError, RowmillError, RunError
from rowmill.schemas.job import redact
from rowmill.schemas.stored import Manifest, PartFooter, RunRecord


@dataclass(frozen=True)
class RunOptions:
    """How a job is run, beside its own settings."""

    overwrite: bool = False
    retry_errors: bool = False
    shard: tuple[int, int] | None = None
    warm_pool: WarmPool | None = None
    # Called with the output's columns before anything is written, and not at all if there is nothing to do.
    before_work: Callable[[pa.Schema | None], None] = lambda _: None


def run_single(job: Job, options: RunOptions) -> RunResult:
    shard = options.shard
    if shard and not 0 <= shard[0] < shard[1]:
        raise JobError(f"--shard: {shard[0]}/{shard[1]} is no share. They count from 0, as in 0/4 to 3/4.")
    if shard and job._reads_clock:
        raise JobError("--shard: each task would read its own ${now}. Pass the time in, as in params.day=2026-01-31.")
    try:
        with closing(executor_of(job, options.warm_pool)) as executor:
            preparation = Preparation(job, executor, options.overwrite)
            written, run = _complete(preparation, executor, options)
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None
    return result_of(job, preparation.folder, preparation.plan, written, run)


def _complete(
    preparation: Preparation, executor: Executor, options: RunOptions
) -> tuple[Manifest | list[PartFooter], RunRecord]:
    """The manifest, or this task's own parts while others are still missing."""
    folder, earlier, retry_errors, shard = preparation.folder, preparation.earlier, options.retry_errors, options.shard
    started, clock = datetime.now(UTC), time.monotonic()
    manifest = preparation.manifest if preparation.was_complete else None
    if manifest is None:
        executor.warm_up(preparation.rows)
    plan = preparation.plan
    log_notices(plan.notices)
    is_upgrade = earlier and earlier.rules_version < plan.rules_version
    if shard and earlier and not (preparation.has_earlier_rows or manifest or is_upgrade):
        raise JobError(
            f"--shard: {folder.name} has an unfinished plan with other input or settings, which a task never replaces. "
            "Give all tasks the same job and input, or run once without --shard."
        )
    if manifest and manifest.plan_id != plan.id:
        manifest = None
    is_current = earlier and (earlier.rules_version, earlier.notices) == (plan.rules_version, plan.notices)
    if manifest and is_current and not retry_errors and is_settled(preparation.job, folder, manifest, plan.job):
        logger.info("Nothing to do: the output is complete")
        return manifest, RunRecord(started=started, seconds=time.monotonic() - clock)
    share = range(shard[0], plan.parts, shard[1]) if shard else range(plan.parts)
    found, sound = preparation.stored_parts(share)
    kept = {index: part for index, part in finished_parts(plan, found).items() if not (retry_errors and part.retryable)}
    wanted, workers = [index for index in share if index not in kept], 0
    if wanted and preparation.upgrade(found):
        return _complete(preparation, executor, options)
    present = {part.plan_id for part in found.values() if part}
    plan = plan.model_copy(update={"inherited": {name: n for name, n in plan.inherited.items() if name in present}})
    meter = Progress(sum(map(plan.rows_of, wanted)), _loading_line(preparation))
    if wanted:
        execution = fit_replicas(
            preparation.execution, (plan.rows_of(index) // plan.results_per_row for index in wanted)
        )
        plan = plan.model_copy(update={"batch_limits": execution.limits if execution.level == "batch" else None})
        _announce(preparation, execution, kept)
    load_graders(preparation.job)
    options.before_work(preparation.setup.binding.output_schema)
    files = job_files(preparation.setup.binding, plan)
    if wanted or plan != earlier:
        folder.remove(SUCCESS)
        folder.write_record(PLAN, plan)
    if wanted:
        for name, data in files.items():
            folder.write(name, data)
        with closing(meter):
            workers = execute(executor, preparation, assign(preparation, execution, found), wanted, meter)
        executor.close()
        preparation.inputs.check_unchanged()
    run = RunRecord(
        started=started,
        seconds=time.monotonic() - clock,
        loading_seconds=(meter.started or clock) - clock,
        inference_seconds=meter.seconds,
        rows_computed=sum(part.rows_computed for part in meter.parts.values()),
        workers=workers,
        counters=dict(meter.counters),
        timeline=tuple(meter.timeline),
    )
    near_storage = partial(executor.near_storage, folder.is_shared)
    if shard and len(parts := finished_parts(plan, near_storage(folder.footers))) < plan.parts:
        if missing := [index for index in share if index not in parts]:
            raise RunError(f"{folder.name}/{part_name(missing[0])} was replaced during the run. Run the command again.")
        return [parts[index] for index in share], run
    sound |= {part.stamp for part in meter.parts.values() if part.stamp}
    recorded = manifest.run if manifest and not wanted else run
    return near_storage(partial(commit, preparation.setup.binding.job, folder, plan, recorded, sound, files)), run


def _loading_line(preparation: Preparation) -> str:
    verb = "Loading" if capabilities_of(preparation.job).loads_model else "Asking for"
    return f"{verb} {preparation.plan.model.weights.uri}"


def _announce(preparation: Preparation, execution: ExecutionConfig, kept: dict[int, PartFooter]) -> None:
    """Make the last checks, and say how the job will run."""
    plan, model = preparation.plan, preparation.setup.preparer.model
    resumed = f", {len(kept):,} already finished" if kept else ""
    logger.info("{:,} input rows in {:,} parts{}", plan.input_rows, plan.parts, resumed)
    logger.info("{}", execution.summary)
    chats = model and model.own_prompter and model.prompter.chat and model.prompter.source.key != "messages_column"
    if chats and preparation.job.input.format != "openai_batch":
        logger.info("Each prompt is a user turn of the model's chat template; prompt.chat=false sends it as it is")
    if (chat := plan.model.chat) and chat.sampling and preparation.job.sampling.is_left_to_model:
        own = ", ".join(f"{key} {value}" for key, value in chat.sampling.items())
        logger.info("The model thinks, so it samples as it asks to: {}; sampling.temperature=0 is greedy", own)
    if execution.accelerator == "cpu" and execution.level == "batch" and len(execution.devices) > 1:
        logger.info("Threads stay the same for any number of replicas, to keep the bits; hardware.threads sets them")
    for other in environments_of(kept.values()):
        if difference := other.difference_from(execution.environment):
            logger.warning(
                "Earlier parts were computed elsewhere ({}), so their bits may differ from this machine's",
                difference,
            )
