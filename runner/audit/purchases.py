"""For `rowmill plan`: the requests that a run has yet to buy, beyond those of batches and of a fallback's attempts."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rowmill.backends.types.requests import Request
from rowmill.runner.audit.cost import CostRange
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.shard_reader import ShardReader
from rowmill.runner.graph.attempt_stage import AttemptStage
from rowmill.runner.graph.fallback_stage import attempt_options
from rowmill.runner.graph.stage import RunOptions
from rowmill.runner.output.accounts import Payer
from rowmill.runner.output.attempts import AttemptProgress
from rowmill.runner.output.batch_store import BatchStore
from rowmill.runner.output.key_index import is_among, key_hashes
from rowmill.runner.plan.attempts import PlannedTable
from rowmill.runner.plan.planner import PlannedJob
from rowmill.runner.tasks.costs import price_of

if TYPE_CHECKING:  # Other jobs need not wait for an HTTP client.
    from rowmill.runner.execute.batches.answers import BatchAnswers


@dataclass
class WorkLeft:
    """Adds up the requests that have no result, apart from those that a batch has or has answered."""

    assignment: Assignment
    costs: CostRange | None
    answers: "BatchAnswers | None" = None
    # For each open batch: the sorted hashes of its keys.
    out: list[np.ndarray] = field(default_factory=list)
    new_tokens: int = 0
    requests_in_batches: int = 0

    def add(self, requests: list[Request]) -> None:
        if self.answers:
            from rowmill.runner.execute.batches.answers import single_requests

            singles = dict(single for request in requests for single in single_requests(request))
            unanswered = self.answers.unsettled(singles)
            hashes, is_out = key_hashes(list(unanswered)), np.zeros(len(unanswered), bool)
            for held in self.out:
                is_out |= is_among(hashes, held)
            requests = [request for request, skip in zip(unanswered.values(), is_out, strict=True) if not skip]
            self.requests_in_batches += len(singles) - len(requests)
        self.new_tokens += sum(request.max_generated_tokens for request in requests)
        if self.costs:
            self.costs.add_requests(requests, self.assignment.execution)

    def as_data(self) -> dict[str, Any]:
        return (
            {"most_new_tokens_left": self.new_tokens}
            | ({"requests_in_batches": self.requests_in_batches} if self.requests_in_batches else {})
            | ({"cost": self.costs.as_data()} if self.costs else {})
        )


@contextmanager
def work_left(planned: PlannedJob, assignment: Assignment) -> Iterator[WorkLeft]:
    job, fingerprint = planned.model.binding.job, planned.plan.fingerprint.id
    left = WorkLeft(assignment, CostRange(job) if price_of(job) else None)
    with ExitStack() as stack:
        if job.hardware.server and (store := BatchStore(Payer.of(job).ledger.folder)).has_any(fingerprint):
            from rowmill.runner.execute.batches.answers import BatchAnswers

            # Read before the replies: a batch's record goes only after those are stored.
            left.out = list(store.key_hashes(store.open_batches(), fingerprint).values())
            left.answers = stack.enter_context(closing(BatchAnswers(replace(assignment, batches=store.folder))))
        yield left


def left_for_attempt(
    table: PlannedTable, number: int, progress: AttemptProgress, options: RunOptions
) -> dict[str, Any]:
    """The figures of the rows that are known to wait for a later attempt, and for which it has no result."""
    counts = {"rows_left": 0, "rows_undecided": progress.rows_undecided}
    if not progress.waiting:
        return counts
    planned, parts = table.attempts[number], list(progress.waiting)
    stage = AttemptStage(planned, table.stored_attempts, number, progress.waiting)
    footers, _ = planned.stored_parts(parts)
    assignment = stage.assignment(planned, planned.execution, footers, attempt_options(table, number, options))
    reader = ShardReader(assignment, set())
    with work_left(planned, assignment) as left:
        for split in planned.input.files.splits(planned.input.scan, planned.plan.rows_per_part, parts):
            for piece in reader.pieces(split):
                counts["rows_left"] += piece.rows_waiting
                left.add([request for group in piece.groups for request in group])
        return counts | left.as_data()
