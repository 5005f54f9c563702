"""Running a few rows without writing to the output: single requests, or the first rows of a whole graph."""

from collections.abc import Callable, Mapping
from contextlib import closing

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request, RequestGroup
from rowmill.backends.types.results import Result
from rowmill.runner.execute.base import Executor
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.plan.model import ResolvedModel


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
        with closing(executor):
            for output in executor.run(executor.load(model.sources, execution), iter(groups)):
                results |= {(shard, result.key): result for shard, result in output.results}
                on_output()
    return results
