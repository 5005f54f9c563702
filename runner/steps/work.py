"""Runs whatever a job file stands for."""

from contextlib import closing
from dataclasses import replace

from rowmill.runner.executors.keeper import Keeper
from rowmill.runner.result import RunResult
from rowmill.runner.run import Options, run_single
from rowmill.runner.steps.chain import run_steps
from rowmill.runner.steps.matrix import run_matrix
from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import Work
from rowmill.schemas.steps import Steps


def run_work(work: Work, options: Options) -> RunResult:
    if isinstance(work, Job):
        return run_single(work, options)
    if options.shard:
        raise JobError(
            "--shard: it divides one job, and this file has steps or a matrix. Run it without, on Ray if need be."
        )
    if options.keeper is None:
        with closing(Keeper()) as keeper:
            return run_work(work, replace(options, keeper=keeper))
    try:
        return run_steps(work, options) if isinstance(work, Steps) else run_matrix(work, options)
    except RowmillError as error:
        raise type(error)(redact(work.whole, str(error))) from None
