"""Runs whatever a job file stands for."""

from contextlib import closing
from dataclasses import replace

from rowmill.runner.execute.keeper import WarmPool
from rowmill.runner.graph.chain import run_steps
from rowmill.runner.graph.matrix import run_matrix
from rowmill.runner.graph.model_stage import RunOptions, run_single
from rowmill.runner.graph.result import RunResult
from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.loader import Work
from rowmill.schemas.steps import Steps


def run_work(work: Work, options: RunOptions) -> RunResult:
    if isinstance(work, Job):
        return run_single(work, options)
    if options.shard:
        raise JobError(
            "--shard: it divides one job, and this file has steps or a matrix. Run it without, on Ray if need be."
        )
    if options.warm_pool is None:
        with closing(WarmPool()) as warm_pool:
            return run_work(work, replace(options, warm_pool=warm_pool))
    try:
        return run_steps(work, options) if isinstance(work, Steps) else run_matrix(work, options)
    except RowmillError as error:
        raise type(error)(redact(work.whole, str(error))) from None
