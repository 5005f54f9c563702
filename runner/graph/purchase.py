"""What a model's stage does beyond computing, when its server is paid: it claims its rows, and buys its batches."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.base import Executor
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions
from rowmill.runner.output.accounts import Allowance, Payer
from rowmill.runner.output.batch_store import BatchStore
from rowmill.runner.output.folder import TURNS
from rowmill.runner.plan.planner import PlannedJob
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.errors import RowmillError
from rowmill.schemas.job import Job
from rowmill.schemas.spending import PayingShard

if TYPE_CHECKING:  # Other jobs need not wait for an HTTP client.
    from rowmill.runner.execute.batches.lifecycle import Batches

# A matrix runs its waiting combinations at least once in so many polls: only they can report their batches' errors.
_POLLS_PER_ROUND = 20


class Purchase:
    """The paid side of one planned stage. Without a server, its methods do nothing."""

    def __init__(self, planned: PlannedJob, executor: Executor, options: RunOptions) -> None:
        self._planned, self._executor, self._waits = planned, executor, options.wait
        self._server, self._fingerprint = planned.job.hardware.server, planned.plan.fingerprint.id
        plan_id = options.table_plan_id or planned.plan.id
        self.shard = options.shard and PayingShard(plan_id=plan_id, index=options.shard[0], count=options.shard[1])

    @property
    def costs_money(self) -> bool:
        return bool(self._server and (self._server.price or self._server.batch))

    def claim(self) -> None:
        """Raises ClaimError if the rows cost money, and another run is paying for them."""
        if self.costs_money:
            self._executor.payer.claim(self.shard)

    def buy_batches(self, assignment: Assignment, wanted: Sequence[int]) -> Assignment:
        """Have batches answer the `wanted` parts. Returns the assignment, with where the replies are.

        Replies that are stored or on their way are used even if the job no longer has `batch`.
        """
        payer, planned = self._executor.payer, self._planned
        if not self._server or payer.is_sample:
            return assignment
        if not (self._server.batch or BatchStore(payer.ledger.folder).has_any(self._fingerprint)):
            return assignment
        from rowmill.runner.execute.batches.buying import buy

        assignment = replace(assignment, batches=payer.ledger.folder)
        with closing(self._batches()) as batches:
            buy(batches, assignment, planned.input, wanted, self._waits)
        return assignment

    def finish(self) -> None:
        """For a complete table: collect the batches that an edit has left over, and drop old replies and turns."""
        if not self._server or self._executor.payer.is_sample:
            return
        if (store := BatchStore(self._executor.payer.ledger.folder)).open_batches():
            from rowmill.runner.execute.batches.buying import collect_leftovers

            with closing(self._batches()) as batches:
                collect_leftovers(batches)
        store.tidy(self._fingerprint)
        for stamp in self._planned.folder.listing(TURNS) if self._planned.job.episode.is_set else ():
            self._planned.folder.remove(stamp.path)

    def _batches(self) -> "Batches":
        payer = self._executor.payer
        return _batches_of(
            payer, self._planned.job, self.shard, payer.ledger.path_of(self._planned.folder), self._fingerprint
        )


def await_change(payer: Payer, jobs: Sequence[Job], pause: Iterator[None]) -> None:
    """Return when one of the open batches at these jobs' servers has ended, or else after some minutes."""
    with ExitStack() as stack:
        attempts = (attempt for job in jobs for attempt in attempt_jobs(job))
        by_server = {job.hardware.server.model_dump_json(): job for job in attempts if job.hardware.server}
        reaches = [stack.enter_context(closing(_batches_of(payer, job, None, "", ""))) for job in by_server.values()]
        for _ in zip(range(_POLLS_PER_ROUND), pause, strict=False):
            for batch in (out := BatchStore(payer.ledger.folder).open_batches()):
                batches = next((one for one in reaches if one.is_at_our_server(batch)), None)
                with suppress(RowmillError):
                    if not (batches and batch.id) or batches.api.get(batch.id).has_ended:
                        return
            if not out:
                return


def may_pay(job: Job) -> bool:
    """Whether the job, or a fallback of it, may use a server."""
    return bool(job.hardware.server or job.errors.fallback)


def note_spending(result: RunResult, payer: Payer) -> None:
    """Fill in the `spending` of a whole run's result, and of its steps or combinations."""

    def note(member: RunResult, path: str) -> None:
        member.spending.update(payer.ledger.summary(path))
        for name, inner in (member.steps | member.combinations).items():
            note(inner, posixpath.join(path, name))

    note(result, payer.ledger.read().path_of(payer.folder))
    if result.spending:
        result.spending["this_run"] = payer.cost


def _batches_of(payer: Payer, job: Job, shard: PayingShard | None, path: str, fingerprint: str) -> "Batches":
    from rowmill.runner.execute.batches.lifecycle import Batches

    assert job.hardware.server is not None
    return Batches(payer, Allowance(payer.ledger, job.budget.max_cost, shard), job.hardware.server, path, fingerprint)
