"""Has the parts that a plan still lacks computed and published: by workers, or else in this process."""

from collections.abc import Iterator, Sequence

from loguru import logger

from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import Progress
from rowmill.runner.executors.base import Executor
from rowmill.runner.executors.dispatcher import Dispatcher, UnreachableError
from rowmill.runner.executors.progress import Meter
from rowmill.runner.inputs.places import Place
from rowmill.runner.pipeline.assignment import Assignment
from rowmill.runner.pipeline.events import Grant
from rowmill.runner.pipeline.flow import Pipeline
from rowmill.runner.planning.plan import Preparation


class _OwnCoordinator:
    def __init__(self, places: Iterator[Place], meter: Meter) -> None:
        self._places, self.count, self.published = places, meter.count, meter.published

    def next_shard(self, urgent: bool) -> Grant | None:
        return next(map(Grant, self._places), None)


def execute(
    executor: Executor, preparation: Preparation, assignment: Assignment, wanted: Sequence[int], meter: Meter
) -> int:
    """Returns how many replicas were given work."""
    plan, route, inputs, used = assignment.plan, assignment.route, preparation.inputs, 0

    def places() -> Iterator[Place]:
        return inputs.places(preparation.survey, plan.rows_per_part, [i for i in wanted if i not in meter.parts])

    def compute(groups: Iterator[Group]) -> Iterator[Progress]:
        meter.announce_loading()
        return executor.run(assignment.preparer.sources, route, groups)

    rows, replicas = sum(map(plan.rows_of, wanted)) // plan.results_per_row, len(route.devices)
    # At level `batch` several replicas can share a shard, if it is prepared in one place.
    divides = len(wanted) >= replicas and preparation.survey.page_bytes <= executor.most_page_bytes
    if executor.role_for(rows, replicas) == "worker" and divides and not inputs.is_downloaded:
        dispatcher = Dispatcher(executor, assignment, meter)
        try:
            dispatcher.run(places(), len(wanted), inputs.first_file)
            return len(dispatcher.busy)
        except UnreachableError as error:
            logger.warning("This process reads and writes all rows, since the workers cannot: {}", error)
            meter.take_back(meter.done - sum(map(plan.rows_of, meter.parts)))
            used = len(dispatcher.busy)
    Pipeline(assignment, _OwnCoordinator(places(), meter)).run(compute)
    return max(used, executor.replicas_used)
