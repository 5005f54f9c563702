"""Running a few rows without writing to the output: single requests, or the first rows of a whole graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.types.results import Result
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.spool import scratch_folder
from rowmill.runner.execute.turns import with_turns
from rowmill.runner.graph.graph import JobGraph, folder_of
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import redacted
from rowmill.runner.output.accounts import Payer
from rowmill.runner.output.folder import PLAN
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.plan.model import ResolvedModel
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.steps import Step, TableJob, is_sql, nearest_of


def run_requests(
    executor: Executor, model: ResolvedModel, execution: ExecutionConfig, shards: Mapping[int, list[Request]],
    on_output: Callable[[], None] = lambda: None,
) -> dict[tuple[int, str], Result]:  # fmt: skip
    """The results of some shards' requests, by shard and key. They are batched as in a run."""
    results: dict[tuple[int, str], Result] = {}
    policy = BatchPolicy(execution)
    groups = [RequestGroup(shard, group) for shard, requests in shards.items() for group in policy.groups(requests)]
    if groups:
        logger.info("Computing {:,} requests: {}", sum(map(len, shards.values())), execution.summary)
        compute = with_turns(partial(executor.run, executor.load(model.sources, execution)), model.task, execution)
        with executor.paying(), closing(executor), closing(compute(iter(groups))) as outputs:
            for output in outputs:
                results |= {(shard, result.key): result for shard, result in output.results}
                on_output()
    return results


class SampledStep(NamedTuple):
    """A step as it ran in a sample."""

    # With the temporary folder as its output, and with the limit on its input.
    step: Step
    result: RunResult
    # How many times as many rows the step would get in a full run, roughly.
    scale: float


def run_sample(graph: JobGraph, rows: int, last: Step | None = None) -> Iterator[SampledStep]:
    """Run the first `rows` rows through the steps that a run would change, in a temporary folder.

    With `last`, only that step and those that lead to it count, and it runs even if it is finished. If nothing
    would change, the last step runs. Finished steps are read where they are, and stored rows are reused. The folder is
    removed when the iterator ends.
    """
    needed = graph.lineage(last) if last else list(graph.steps.values())
    changing = {step.name for step in graph.outdated(needed)}
    if last or not changing:
        changing.add(needed[-1].name)
    with scratch_folder() as scratch, closing(Payer.of(needed[-1].job, is_sample=True)) as payer:
        steps = [_moved(step, changing, scratch) for step in graph.steps.values()]
        sample = JobGraph(steps, replace(graph.options, overwrite=True, payer=payer))
        sample.shared_folders = lambda step, fingerprint: [
            folder_of(real := graph.steps[step.name]),
            *graph.shared_folders(real, fingerprint),
        ]
        scales: dict[str, float] = {}
        for step in (step for step in steps if step.name in changing):
            real = graph.steps[step.name]
            scale = max((scales.get(name, 0.0) for name in graph.reads(real)), default=0.0)
            with redacted(real.job, step.name):
                # The first model or function on each path takes the sample. A query reads its tables whole.
                if nearest := nearest_of(step.job):
                    # The queries are sampled. The corpus is searched whole, unless an earlier step has sampled it.
                    if not (scale := scales.get(nearest.queries, 0.0)):
                        queries = sample.steps.get(nearest.queries)
                        total = folder_of(queries).require_plan().rows if queries else _input_rows(real, real)
                        scale, step = max(1.0, total / rows), _with_sampled_queries(step, rows)
                elif not (scale or is_sql(step.job)):
                    scale = max(1.0, _input_rows(step, real) / rows)
                    step = sample.steps[step.name] = _limited(step, rows)
                # With the real folder's plan, the model keeps its pinned files and its dtype.
                if plan := folder_of(real).plan():
                    folder_of(step).write_record(PLAN, plan)
                result = sample.run_step(step)
            scales[step.name] = scale
            yield SampledStep(step, result, max(1.0, scale))


def _moved(step: Step, changing: set[str], scratch: Path) -> Step:
    """The step, writing under `scratch` if it is among the `changing` ones, and reading from there if its source is."""
    job = step.job
    if step.name in changing:
        output = job.output.model_copy(update={"uri": f"{scratch}/step-{step.name}", "storage_options": {}})
        job = job.model_copy(update={"output": output})
    if step.source in changing:
        source = job.input.model_copy(update={"uri": (f"{scratch}/step-{step.source}",), "storage_options": {}})
        job = job.model_copy(update={"input": source})
    return replace(step, job=job)


def _input_rows(step: Step, real: Step) -> int:
    return open_inputs(step.job, real.job.output.uri).scan().rows


def _with_sampled_queries(step: Step, rows: int) -> Step:
    job = step.job.model_copy()
    assert isinstance(job, TableJob)
    job._sampled_queries = rows
    return replace(step, job=job)


def _limited(step: Step, rows: int) -> Step:
    settings = step.job.input
    limited = settings.model_copy(update={"limit": rows if settings.limit is None else min(rows, settings.limit)})
    return replace(step, job=step.job.model_copy(update={"input": limited}))
