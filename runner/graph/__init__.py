"""Runs a job as a graph of stages: model, SQL and Python. One stage is the simplest graph, and a matrix is several."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.graph.graph import JobGraph
from rowmill.runner.graph.matrix import run_matrix
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions, redacted
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.job import Job
from rowmill.schemas.loader import Work
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Steps

__all__ = ["RunOptions", "prepared", "run_work"]


def run_work(work: Work, options: RunOptions) -> RunResult:
    """Run whatever a job file stands for."""
    with prepared(work, options) as options:
        return run_matrix(work, options) if isinstance(work, Matrix) else JobGraph.of(work, options).run()


@contextmanager
def prepared(work: Work, options: RunOptions) -> Iterator[RunOptions]:
    """Check the options against the work, give several jobs one warm pool, and keep secrets out of errors."""
    works = [combination.work for combination in work.combinations] if isinstance(work, Matrix) else [work]
    names = [step.name for one in works if isinstance(one, Steps) for step in one.steps]
    for name in set(options.overwrite_only).difference(names):
        fix = suggest(name, names) if names else "Use --overwrite for a job without steps."
        raise JobError(f"--overwrite-only: the job has no step {name!r}. {fix}")
    if options.shard and not isinstance(work, Job):
        raise JobError(
            "--shard: it divides one job, and this file has steps or a matrix. Run it without, on Ray if need be."
        )
    with closing(WarmPool()) as warm_pool, redacted(work if isinstance(work, Job) else work.whole):
        yield options if options.warm_pool or isinstance(work, Job) else replace(options, warm_pool=warm_pool)
