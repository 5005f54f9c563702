"""Runs a job as a graph of stages, with a model or without. One stage is the simplest graph; a matrix is several."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.graph.graph import JobGraph
from rowmill.runner.graph.matrix import run_matrix
from rowmill.runner.graph.publication import run_and_publish
from rowmill.runner.graph.purchase import may_pay, note_spending
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions, redacted
from rowmill.runner.output.accounts import Payer
from rowmill.runner.plan.pins import pinned_inputs
from rowmill.schemas.errors import JobError, suggest
from rowmill.schemas.job import Job
from rowmill.schemas.loader import Work, jobs_of
from rowmill.schemas.matrix import Matrix
from rowmill.schemas.steps import Steps

__all__ = ["RunOptions", "check_step_names", "prepared", "run_work"]


def run_work(work: Work, options: RunOptions) -> RunResult:
    """Run whatever a job file stands for."""
    with prepared(work, options) as options:
        result = run_matrix(work, options) if isinstance(work, Matrix) else run_and_publish(JobGraph.of(work, options))
        if options.payer and any(map(may_pay, jobs_of(work))):
            note_spending(result, options.payer)
        return result


@contextmanager
def prepared(work: Work, options: RunOptions) -> Iterator[RunOptions]:
    """Check the options against the work, give several jobs one warm pool, and keep secrets out of errors."""
    check_step_names(work, options.overwrite_only, "--overwrite-only")
    if options.shard and not isinstance(work, Job):
        raise JobError(
            "--shard: it divides one job, and this file has steps or a matrix. Run it without, on Ray if need be."
        )
    whole = work if isinstance(work, Job) else work.whole
    pins = pinned_inputs(jobs_of(work), joins=bool(options.shard))
    with closing(WarmPool()) as warm_pool, redacted(whole), pins, closing(Payer.of(whole)) as payer:
        options = replace(options, payer=payer)
        yield options if options.warm_pool or isinstance(work, Job) else replace(options, warm_pool=warm_pool)


def check_step_names(work: Work, names: Iterable[str], flag: str) -> None:
    """Refuse a `flag` that names a step which the job does not have."""
    works = [combination.work for combination in work.combinations] if isinstance(work, Matrix) else [work]
    known = list(dict.fromkeys(step.name for one in works if isinstance(one, Steps) for step in one.steps))
    for name in (name for name in names if name not in known):
        fix = suggest(name, known) if known else "It has no steps at all, so leave the flag out."
        raise JobError(f"{flag}: the job has no step {name!r}. {fix}")
