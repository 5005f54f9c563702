"""Traces a column of vectors back to the `embed` steps that may have made it, whose models must be the same."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from rowmill.runner.graph.sql_columns import Lineage
from rowmill.runner.inputs.sql import parse_query
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.steps import INPUT, Step, TableJob


class _Place(IntEnum):
    """Where in a later table an `embed` step's vectors may lie."""

    OWN_COLUMN = 0
    RENAMED = 1
    # After a union, also in the column that has the name of another step's.
    UNITED = 2


class Embedders:
    """The `embed` steps whose vectors each table may hold, going by the job's settings alone."""

    def __init__(self, steps: Sequence[Step] = (), reads: Callable[[Step], list[str]] = lambda _: []) -> None:
        """`steps` are in order, and `reads` gives the names of the steps that one of them reads."""
        self._jobs = {step.name: step.job for step in steps}
        # By table, and then by `embed` step.
        self._places: dict[str, dict[str, _Place]] = {}
        for step in steps:
            places: dict[str, _Place] = {}
            for table in reads(step):
                for name, place in self._places[table].items():
                    places[name] = max(place, places.get(name, place))
            if isinstance(step.job, TableJob):
                places = self._passed_on(step.job, places) if places else {}
            elif step.job.task.kind == "embed":
                places[step.name] = _Place.OWN_COLUMN
            self._places[step.name] = places

    def check_same_model(self, key: str, *columns: tuple[str, str]) -> None:
        """Raises JobError if two models may have made these (table, column). `key` is the section that compares."""
        names = [name for table, column in columns for name in self._makers_of(table, column)]
        for name in names[1:]:
            first, other = _space_of(self._jobs[names[0]]), _space_of(self._jobs[name])
            if differing := [setting for setting in first if first[setting] != other[setting]]:
                raise JobError(
                    f"{key}: the vectors descend from the steps {names[0]} and {name}, which differ in {differing[0]}, "
                    f"so their cosines mean nothing. Make it equal, or set {key}.mixed_models: true if the vectors "
                    "share a space."
                )

    def _makers_of(self, table: str, column: str) -> list[str]:
        places = self._places.get(table, {})
        owners = [name for name in places if self._column_of(name) == column.casefold()]
        least = _Place.UNITED if owners else _Place.RENAMED
        return [name for name, place in places.items() if name in owners or place >= least]

    def _passed_on(self, job: TableJob, places: dict[str, _Place]) -> dict[str, _Place]:
        if job.dedupe:
            return places
        if not job.sql:
            return {name: max(place, _Place.RENAMED) for name, place in places.items()}
        lineage, passed = Lineage(parse_query("sql", job.sql, [*self._jobs, INPUT])), {}
        for name, place in places.items():
            if place > _Place.OWN_COLUMN or lineage.may_read(self._column_of(name)):
                moved = _Place.RENAMED if lineage.is_used(self._column_of(name)) else _Place.OWN_COLUMN
                passed[name] = _Place.UNITED if lineage.unites else max(place, moved)
        return passed

    def _column_of(self, name: str) -> str:
        return f"{self._jobs[name].output.prefix}embedding".casefold()


def _space_of(job: Job) -> dict[str, object]:
    """The settings of an `embed` step that decide what its vectors' directions mean."""
    model = {f"model.{key}": getattr(job.model, key) for key in ("uri", "revision", "subfolder", "adapter")}
    served = job.hardware.server and job.hardware.server.model
    return model | {"hardware.server.model": served, "task.pooling": job.task.pooling}
