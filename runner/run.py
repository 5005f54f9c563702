"""`run_job`: from a job to a complete output folder."""

import os
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from loguru import logger

from rowmill.runner.execution import Execution
from rowmill.runner.executors import EXECUTORS, Executor
from rowmill.runner.folder import DATA, PLAN, SUCCESS
from rowmill.runner.manifest import commit, environments_of, finished_parts
from rowmill.runner.plan import Preparation
from rowmill.schemas import Job, RowmillError, load_job
from rowmill.schemas.job import redact
from rowmill.schemas.stored import Manifest, PartFooter, Plan, RunRecord


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What a run did. Rows are output rows: with `n` samples, `n` for each input row."""

    output: str
    # False if more rows failed than errors.max_fraction allows. Every row is written all the same.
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


def run_job(job: Job | str | os.PathLike[str], *, overwrite: bool = False, retry_errors: bool = False) -> RunResult:
    """Run a job, or the job file at a path, to its end. Work that an earlier run finished is kept.

    `overwrite` allows replacing the results of other settings. `retry_errors` computes again the rows that failed
    for a reason other than their data. Raises `JobError` if the job or its input is wrong, and `RunError` if
    another try may help.
    """
    job = job if isinstance(job, Job) else load_job(job)
    try:
        with closing(EXECUTORS[job.hardware.executor](job.hardware)) as executor:
            manifest, run = _complete(Preparation(job, overwrite), executor, retry_errors)
    except RowmillError as error:
        raise type(error)(redact(job, str(error))) from None
    for code, count in manifest.errors.items():
        logger.warning("{:,} rows failed with {}; the first is row {}: {}", count.rows, code, count.row, count.example)
    return RunResult(
        output=redact(job, job.output.uri),
        ok=manifest.rows_failed / max(1, manifest.rows) <= job.errors.max_fraction,
        rows=manifest.rows,
        rows_computed=run.rows_computed,
        rows_reused=manifest.rows - run.rows_computed,
        rows_failed=manifest.rows_failed,
        errors={code: count.rows for code, count in manifest.errors.items()},
        seconds=run.seconds,
        inference_seconds=run.inference_seconds,
        reproducibility=manifest.reproducibility,
        fingerprint=manifest.fingerprint.id,
        metrics=[metric.model_dump() for metric in manifest.metrics],
        workers=run.workers,
        counters=run.counters,
    )


def _complete(preparation: Preparation, executor: Executor, retry_errors: bool) -> tuple[Manifest, RunRecord]:
    folder, replicas = preparation.folder, preparation.job.hardware.data_parallel
    started, clock = datetime.now(UTC), time.monotonic()
    manifest = folder.manifest()
    if manifest is None:
        executor.warm_up(1 if replicas == "auto" or preparation.job.hardware.backend == "jax" else replicas)
    plan = preparation.plan
    if manifest and manifest.plan_id != plan.id:
        manifest = None
    same_metrics = manifest and manifest.job["metrics"] == plan.job["metrics"]
    if manifest and same_metrics and manifest.parts == folder.listing(DATA) and not retry_errors:
        logger.info("Nothing to do: the output is complete")
        return manifest, RunRecord(started=started, seconds=time.monotonic() - clock)
    found = folder.footers()
    kept = {index: part for index, part in finished_parts(plan, found).items() if not (retry_errors and part.retryable)}
    execution = None
    if len(kept) < plan.parts:
        plan = _announce(preparation, kept)
    folder.remove(SUCCESS)
    folder.write_record(PLAN, plan)
    if len(kept) < plan.parts:
        execution = Execution(preparation, found, kept)
        execution.run(executor)
    run = RunRecord(
        started=started,
        seconds=time.monotonic() - clock,
        inference_seconds=execution.meter.seconds if execution else 0.0,
        rows_computed=execution.rows_computed if execution else 0,
        workers=executor.workers,
        counters=dict(execution.meter.counters) if execution else {},
        timeline=tuple(execution.meter.timeline) if execution else (),
    )
    return commit(preparation.job, folder, plan, manifest.run if manifest and not execution else run), run


def _announce(preparation: Preparation, kept: dict[int, PartFooter]) -> Plan:
    """Make the last checks, say how the job will run, and freeze its batch limits if its level needs that."""
    plan, route, model = preparation.plan, preparation.route, preparation.setup.model
    resumed = f", {len(kept):,} already finished" if kept else ""
    logger.info("{:,} input rows in {:,} parts{}", plan.input_rows, plan.parts, resumed)
    logger.info("{}", route.summary)
    if model and model.prompter.chat and model.prompter.source.key != "messages_column":
        logger.info("Each prompt is a user turn of the model's chat template; prompt.chat=false sends it as it is")
    if route.devices[0] == "cpu" and route.level == "batch" and len(route.devices) > 1:
        logger.info("Threads stay the same for any number of replicas, to keep the bits; hardware.threads sets them")
    for other in environments_of(kept.values()):
        if other != route.environment:
            logger.warning(
                "Earlier parts were computed elsewhere ({}), so their bits may differ from this machine's",
                other.difference_from(route.environment),
            )
    return plan.model_copy(update={"batch_limits": route.limits}) if route.level == "batch" else plan
