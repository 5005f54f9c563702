"""One attempt of a job with `errors.fallback`: a model's stage over some rows, whose folder is never committed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.graph.model_stage import ModelStage
from rowmill.runner.graph.stage import RunOptions
from rowmill.runner.output.attempts import FIRST, StoredAttempt
from rowmill.runner.output.folder import ATTEMPTS, OutputFolder, part_name
from rowmill.runner.output.footers import finished_parts
from rowmill.runner.output.results import tables_of
from rowmill.runner.plan.planner import PlannedJob
from rowmill.runner.plan.skipping import SkippingBuilder, row_numbers
from rowmill.schemas.errors import RunError
from rowmill.schemas.stored import PartFooter


class AttemptStage(ModelStage):
    """Writes an attempt's parts. `wanted` has, by part, whether each output row is tried; None stands for all rows."""

    def __init__(
        self, planned: PlannedJob, attempts: Sequence[StoredAttempt], number: int, wanted: dict[int, np.ndarray] | None
    ) -> None:
        super().__init__(planned.job)
        self._first, self._own, self._wanted = attempts[0], attempts[number], wanted
        fingerprints = [attempt.plan.fingerprint.id for attempt in attempts]
        self._has_twin = fingerprints.count(planned.plan.fingerprint.id) > 1

    def _kept_parts(self, finished: dict[int, PartFooter], options: RunOptions) -> dict[int, PartFooter]:
        kept = super()._kept_parts(finished, options)
        if self._wanted is None:
            return kept
        kept = {index: kept[index] for index in self._wanted if index in kept}
        fit = self.folder.for_each(self._holds_wanted_rows, list(kept))
        return {index: kept[index] for index, fits in zip(kept, fit, strict=True) if fits}

    def _holds_wanted_rows(self, index: int) -> bool:
        assert self._wanted is not None
        try:
            return np.array_equal(self._own.read(index, whole=False).tried, self._wanted[index])
        except RunError:
            return False

    def assignment(
        self, planned: PlannedJob, execution: ExecutionConfig, footers: dict[str, PartFooter | None],
        options: RunOptions,
    ) -> Assignment:  # fmt: skip
        assignment = super().assignment(planned, execution, footers, options)
        sources = assignment.reuse_sources
        # Attempts that differ only in where they run have equal keys, and one must not take over another's failure.
        if self._has_twin:
            sources = tuple(source for source in sources if _name_of(source.folder) == _name_of(self.folder))
        assignment = replace(assignment, reuse_sources=sources)
        if self._wanted is None:
            return assignment
        finished = finished_parts(planned.plan, footers)
        kept = self._kept_parts(finished, options)
        # The plan's own parts that hold other rows than those that are wanted now.
        outdated = {
            part_name(index): finished[index] for index in sorted((finished.keys() - kept) & self._wanted.keys())
        }
        assignment = replace(assignment, old_parts=assignment.old_parts | outdated)
        samples = np.concatenate(list(self._wanted.values())).reshape(-1, planned.plan.results_per_row)
        numbers, tried = (
            np.concatenate(self.folder.for_each(self._row_numbers, list(self._wanted))),
            samples.any(axis=1),
        )
        return replace(assignment, builder=SkippingBuilder(assignment.builder, numbers[tried], samples[tried]))

    def _row_numbers(self, index: int) -> np.ndarray:
        names, first = [f"{self.job.output.prefix}row", *["chunk_index"] * bool(self.job.input.chunk)], self._first
        positions, *chunks = pa.concat_tables(tables_of(first.folder, first.plan, index, names)).select(names).columns
        return row_numbers(positions, chunks[0].fill_null(0) if chunks else 0)[:: first.plan.results_per_row]


def _name_of(folder: OutputFolder) -> str:
    """The name of an attempt's folder. An ordinary table stands for a first attempt."""
    around, _, name = folder.uri.rpartition("/")
    return name if around.endswith(f"/{ATTEMPTS}") else FIRST
