"""Runs the steps of a job, in order."""

from dataclasses import replace
from functools import partial

import pyarrow as pa
from loguru import logger

from rowmill.runner.graph.checks import Chain, errors_of
from rowmill.runner.graph.model_stage import RunOptions, run_single
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.whole import Whole
from rowmill.runner.output.head import first_rows
from rowmill.schemas.steps import Steps, TableJob
from rowmill.schemas.stored import Member

_SAMPLE_ROWS = 10


def run_steps(steps: Steps, options: RunOptions) -> RunResult:
    """The first step that has work waits until all later ones are checked. So a finished job opens no model."""
    chain = Chain(steps, options)
    whole = Whole(steps.whole, "steps", [Member(name=step.name) for step in chain.steps])

    def before_work(index: int, schema: pa.Schema | None) -> None:
        name = chain.steps[index].name
        # After a Python step, the later ones are checked again, with the columns that it turned out to give.
        if name not in chain.schemas or any(known is None for known in chain.schemas.values()):
            chain.schemas = {name: schema}
            for later in chain.steps[index + 1 :]:
                chain.check(later)
        options.before_work(None)
        whole.begin()

    results: dict[str, RunResult] = {}
    for index, planned in enumerate(chain.steps):
        logger.info("Step {} of {}: {}", index + 1, len(chain.steps), planned.name)
        own = replace(options, before_work=partial(before_work, index))
        with errors_of(planned):
            step = chain.after_its_source(planned)
            table_step = chain.table_step(step)
            results[step.name] = table_step.run(own) if table_step else run_single(step.job, own)

    def report() -> dict[str, bytes]:
        options.before_work(None)
        rows = first_rows(last := whole.folder.final(), last.require_plan(), _SAMPLE_ROWS)
        return whole.report([step.job for step in chain.steps], "Steps: " + ", ".join(results), rows=rows)

    whole.finish({}, report)
    of_python = [step.name for step in chain.steps if isinstance(step.job, TableJob) and step.job.python]
    return whole.result(results, of_python, steps=results, rows=results[chain.steps[-1].name].rows)
