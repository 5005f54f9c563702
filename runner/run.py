"""`run_job`: from a job to a complete output folder."""

import os
import time
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from loguru import logger

from rowmill.backends.route import capabilities_of
from rowmill.backends.types.route import Route
from rowmill.runner.commit.job_file import job_files
from rowmill.runner.commit.manifest import commit
from rowmill.runner.executors import Executor, executor_of
from rowmill.runner.executors.execution import execute
from rowmill.runner.executors.progress import Meter
from rowmill.runner.notices import as_data, log_notices
from rowmill.runner.output.folder import DATA, PLAN, SUCCESS, part_name
from rowmill.runner.output.footers import environments_of, finished_parts, level_of, notices_of
from rowmill.runner.output.parts import merge_errors
from rowmill.runner.pipeline.assignment import assign
from rowmill.runner.pipeline.groups import fit_replicas
from rowmill.runner.planning.plan import Preparation
from rowmill.schemas import Job, JobError, RowmillError, RunError, load_job
from rowmill.schemas.job import redact
from rowmill.schemas.stored import Manifest, PartFooter, RunRecord


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What a run did. Rows are output rows: with `n` samples, `n` for each input row."""

    output: str
    # False for a shard that is done while others are not. Its counts are then those of its own share.
    complete: bool
    # False if more rows failed than errors.max_fraction allows, or a metric could grade none. Every row is written.
    ok: bool
    rows: int
    rows_computed: int
    rows_reused: int
    rows_failed: int
    # Failed rows by error code.
    errors: dict[str, int]
    seconds: float
    # Model loading is left out.
    inference_seconds: float
    reproducibility: str
    fingerprint: str
    # As in the manifest: name, value, standard_error, rows, rows_failed, rows_left_out, groups.
    metrics: list[dict[str, Any]]
    workers: int
    # The engine's own counts, for tuning. Their names may change.
    counters: dict[str, int]
    # What was cut, skipped, replaced or left out: a count and a message, by code.
    notices: dict[str, dict[str, Any]] = field(default_factory=dict)
    # In the whole table, with sampling.reasoning.
    reasoning_tokens: int = 0


def run_job(
    job: Job | str | os.PathLike[str],
    *,
    overwrite: bool = False,
    retry_errors: bool = False,
    shard: tuple[int, int] | None = None,
) -> RunResult:
    """Run a job, or the job file at a path, to its end. Work that an earlier run finished is kept.

    `overwrite` allows replacing the results of other settings. `retry_errors` computes again the rows that failed
    for a reason other than their data. `shard=(i, n)` does only the i-th of n shares, from 0. Raises `JobError` if
    the job or its input is wrong, and `RunError` if another try may help.
    """
    job = job if isinstance(job, Job) else load_job(job)
    if shard and not 0 <= shard[0] < shard[1]:
        raise JobError(f"--shard: {shard[0]}/{shard[1]} is no share. They count from 0, as in 0/4 to 3/4.")
    if shard and job._reads_clock:
        raise JobError("--shard: each task would read its own ${now}. Pass the time in, as in params.day=2026-01-31.")
    try:
        with closing(executor_of(job)) as executor:
            preparation = Preparation(job, executor, overwrite)
            written, run = _complete(preparation, executor, retry_errors, shard)
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None
    if isinstance(written, Manifest):
        rows, errors, level, metrics = written.rows, written.errors, written.reproducibility, written.metrics
    else:
        rows, level, metrics = sum(part.rows for part in written), level_of(written), ()
        errors = merge_errors(part.errors for part in written)
    for code, count in errors.items():
        logger.warning("{:,} rows failed with {}; the first is row {}: {}", count.rows, code, count.row, count.example)
    failed = sum(count.rows for count in errors.values())
    notices = written.notices if isinstance(written, Manifest) else notices_of(preparation.plan, written)
    log_notices({code: found for code, found in notices.items() if code not in preparation.plan.notices})
    problems = [
        f"{metric.name} has no value: every row was left out of it. The warnings above say why."
        for metric in metrics
        if metric.rows_left_out == metric.rows > metric.rows_failed
    ]
    if isinstance(written, Manifest) and failed / max(1, rows) > (allowed := job.errors.max_fraction):
        problems.append(f"More rows failed than errors.max_fraction ({allowed}) allows. Mend them, or raise it.")
    for problem in problems:
        logger.error("{}", problem)
    return RunResult(
        output=redact(job, job.output.uri),
        complete=isinstance(written, Manifest),
        ok=not problems,
        rows=rows,
        rows_computed=run.rows_computed,
        rows_reused=rows - run.rows_computed,
        rows_failed=failed,
        errors={code: count.rows for code, count in errors.items()},
        seconds=run.seconds,
        inference_seconds=run.inference_seconds,
        reproducibility=level,
        fingerprint=preparation.plan.fingerprint.id,
        metrics=[metric.model_dump() for metric in metrics],
        workers=run.workers,
        counters=run.counters,
        notices=as_data(notices),
        reasoning_tokens=sum(
            each.reasoning_tokens for each in ([written] if isinstance(written, Manifest) else written)
        ),
    )


def _complete(
    preparation: Preparation, executor: Executor, retry_errors: bool, shard: tuple[int, int] | None
) -> tuple[Manifest | list[PartFooter], RunRecord]:
    """The manifest, or this task's own parts while others are still missing."""
    folder, earlier = preparation.folder, preparation.earlier
    started, clock = datetime.now(UTC), time.monotonic()
    manifest = preparation.manifest if preparation.was_complete else None
    if manifest is None:
        executor.warm_up(preparation.rows)
    plan = preparation.plan
    log_notices(plan.notices)
    if shard and earlier and not preparation.has_earlier_rows and not manifest:
        raise JobError(
            f"--shard: {folder.name} has an unfinished plan with other input or settings, which a task never replaces. "
            "Give all tasks the same job and input, or run once without --shard."
        )
    if manifest and manifest.plan_id != plan.id:
        manifest = None
    same_metrics = manifest and manifest.job["metrics"] == plan.job["metrics"]
    is_intact = manifest and manifest.parts == folder.listing(DATA) and not folder.altered(manifest.files)
    is_current = earlier and (earlier.rules_version, earlier.notices) == (plan.rules_version, plan.notices)
    if manifest and same_metrics and is_current and is_intact and not retry_errors:
        logger.info("Nothing to do: the output is complete")
        return manifest, RunRecord(started=started, seconds=time.monotonic() - clock)
    share = range(shard[0], plan.parts, shard[1]) if shard else range(plan.parts)
    found, sound = preparation.stored_parts(share)
    kept = {index: part for index, part in finished_parts(plan, found).items() if not (retry_errors and part.retryable)}
    wanted, workers = [index for index in share if index not in kept], 0
    if wanted and preparation.gain_columns():
        return _complete(preparation, executor, retry_errors, shard)
    present = {part.plan_id for part in found.values() if part}
    plan = plan.model_copy(update={"inherited": {name: n for name, n in plan.inherited.items() if name in present}})
    meter = Meter(sum(map(plan.rows_of, wanted)), _loading_line(preparation))
    if wanted:
        route = fit_replicas(preparation.route, (plan.rows_of(index) // plan.results_per_row for index in wanted))
        plan = plan.model_copy(update={"batch_limits": route.limits if route.level == "batch" else None})
        _announce(preparation, route, kept)
    files = job_files(preparation.setup.binding, plan)
    if wanted or plan != earlier:
        folder.remove(SUCCESS)
        folder.write_record(PLAN, plan)
    if wanted:
        for name, data in files.items():
            folder.write(name, data)
        with closing(meter):
            workers = execute(executor, preparation, assign(preparation, route, found), wanted, meter)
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
    return near_storage(partial(commit, preparation.job, folder, plan, recorded, sound, files)), run


def _loading_line(preparation: Preparation) -> str:
    verb = "Loading" if capabilities_of(preparation.job).loads_model else "Asking for"
    return f"{verb} {preparation.plan.model.weights.uri}"


def _announce(preparation: Preparation, route: Route, kept: dict[int, PartFooter]) -> None:
    """Make the last checks, and say how the job will run."""
    plan, model = preparation.plan, preparation.setup.preparer.model
    resumed = f", {len(kept):,} already finished" if kept else ""
    logger.info("{:,} input rows in {:,} parts{}", plan.input_rows, plan.parts, resumed)
    logger.info("{}", route.summary)
    chats = model and model.own_prompter and model.prompter.chat and model.prompter.source.key != "messages_column"
    if chats and preparation.job.input.format != "openai_batch":
        logger.info("Each prompt is a user turn of the model's chat template; prompt.chat=false sends it as it is")
    if route.accelerator == "cpu" and route.level == "batch" and len(route.devices) > 1:
        logger.info("Threads stay the same for any number of replicas, to keep the bits; hardware.threads sets them")
    for other in environments_of(kept.values()):
        if other != route.environment:
            logger.warning(
                "Earlier parts were computed elsewhere ({}), so their bits may differ from this machine's",
                other.difference_from(route.environment),
            )
