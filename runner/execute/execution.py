"""Has the parts that a plan still lacks computed and published: by workers, or else in this process."""

from collections.abc import Iterator, Sequence

from loguru import logger

from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import EngineOutput
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.execute.dispatcher import Dispatcher, UnreachableError
from rowmill.runner.execute.events import ShardLease
from rowmill.runner.execute.flow import Pipeline
from rowmill.runner.execute.progress import Progress
from rowmill.runner.inputs.splits import InputSplit
from rowmill.runner.plan.planner import Preparation


class _OwnCoordinator:
    def __init__(self, splits: Iterator[InputSplit], meter: Progress) -> None:
        self._places, self.count, self.published = splits, meter.count, meter.published

    def next_shard(self, urgent: bool) -> ShardLease | None:
        return next(map(ShardLease, self._places), None)


def execute(
    executor: Executor, preparation: Preparation, assignment: Assignment, wanted: Sequence[int], meter: Progress
) -> int:
    """Returns how many replicas were given work."""
    plan, execution, inputs, used = assignment.plan, assignment.execution, preparation.inputs, 0

    def splits() -> Iterator[InputSplit]:
        return inputs.splits(preparation.scan, plan.rows_per_part, [i for i in wanted if i not in meter.parts])

    def compute(groups: Iterator[RequestGroup]) -> Iterator[EngineOutput]:
        meter.announce_loading()
        return executor.run(assignment.preparer.sources, execution, groups)

    rows, replicas = sum(map(plan.rows_of, wanted)) // plan.results_per_row, len(execution.devices)
    # At level `batch` several replicas can share a shard, if it is prepared in one place.
    divides = len(wanted) >= replicas and preparation.scan.page_bytes <= executor.max_page_bytes
    if executor.role_for(rows, replicas) == "worker" and divides and not inputs.is_downloaded:
        dispatcher = Dispatcher(executor, assignment, meter)
        try:
            dispatcher.run(splits(), len(wanted), inputs.first_file)
            return len(dispatcher.busy)
        except UnreachableError as error:
            logger.warning("This process reads and writes all rows, since the workers cannot: {}", error)
            meter.take_back(meter.done - sum(map(plan.rows_of, meter.parts)))
            used = len(dispatcher.busy)
    Pipeline(assignment, _OwnCoordinator(splits(), meter)).run(compute)
    return max(used, executor.replicas_used)
