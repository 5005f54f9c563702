"""The pass that submits the requests which have no result, and waits for their batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from loguru import logger

from rowmill.backends.server.batch_apis import QueueFullError
from rowmill.backends.server.protocol import SingleRequest
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.batches.answers import BatchAnswers, single_requests
from rowmill.runner.execute.batches.lifecycle import Batches, Draft
from rowmill.runner.execute.shard_reader import ShardReader
from rowmill.runner.inputs.splits import InputSplit
from rowmill.runner.output.key_index import is_among, key_hashes
from rowmill.runner.plan.scanning import ScannedInput
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import ClaimError, PendingError, RowError, RowmillError, RunError
from rowmill.schemas.retries import pauses, temporary_space
from rowmill.schemas.spending import OpenBatch


def buy(batches: Batches, assignment: Assignment, source: ScannedInput, wanted: Sequence[int], waits: bool) -> None:
    """Return when no row of the `wanted` parts needs a batch. Without `waits`, raise PendingError while one does.

    Without `hardware.server.batch` nothing is submitted, and only the batches that are out already count.
    """
    pause, plan, store = pauses(), assignment.plan, batches.store
    stage = digest(batches.path, repr(batches.allowance.shard))
    work = digest(plan.id, list(wanted), plan.job["hardware"]["server"])
    while True:
        problems, obstacle = collect(batches, partial(_is_own, batches)), None
        if not (awaited := store.awaited(plan.fingerprint.id, stage, work)):
            with temporary_space(), closing(_Round(batches, assignment)) as submitting:
                submitting.run(source.files.splits(source.scan, plan.rows_per_part, wanted))
            awaited, obstacle = submitting.awaited, submitting.obstacle
            if awaited and not (obstacle or waits):
                store.set_awaited(plan.fingerprint.id, stage, work, awaited)
        for label in awaited & problems.keys():
            raise problems[label]
        if obstacle:  # Any batch that ends frees money, and room in the queue.
            before = {batch.label for batch in store.open_batches() if batches.is_at_our_server(batch)}
            awaited |= before - collect(batches, batches.is_at_our_server).keys()
            if not awaited and submitting.is_final:
                raise obstacle
        elif not awaited:
            return
        _wait(batches, awaited, pause, waits, for_any=bool(obstacle))


def collect(batches: Batches, is_chosen: Callable[[OpenBatch], bool]) -> dict[str, RowmillError]:
    """Advance the chosen batches. Returns the errors of those that stay open: they matter only if a row needs them."""
    problems = {}
    for batch in filter(is_chosen, batches.store.open_batches()):
        try:
            batches.advance(batch)
        except RowmillError as error:
            if batches.store.get(batch.label):
                problems[batch.label] = error
            elif batch.fingerprint == batches.fingerprint:
                raise
    return problems


def collect_leftovers(batches: Batches) -> None:
    """Store and settle what has ended of a finished stage's batches, whose rows an edit has taken away."""
    try:
        problems = list(collect(batches, partial(_is_own, batches)).values())
    except RowmillError as error:
        problems = [error]
    for problem in problems:
        logger.warning("An earlier batch, which no row needs, has a problem: {}", problem)


def _is_own(batches: Batches, batch: OpenBatch) -> bool:
    is_of_stage = batch.path == batches.path and batches.is_at_our_server(batch)
    return is_of_stage or batch.fingerprint == batches.fingerprint


def _wait(batches: Batches, labels: set[str], pause: Iterator[None], waits: bool, for_any: bool) -> None:
    """Return when all these batches are closed, or with `for_any` one."""
    out = list(filter(None, map(batches.store.get, sorted(labels))))
    if not labels:
        next(pause)
    if not out or (for_any and len(out) < len(labels)):
        return
    count = f"{len(out):,} batch{'es' * (len(out) > 1)} of {sum(batch.requests for batch in out):,} requests"
    if not waits:
        raise PendingError(f"The provider is at work on {count}. Run the command again to collect the results.")
    logger.info("Waiting for {}. They go on if this is interrupted, and the same command resumes", count)
    for _ in pause:
        left = [batch for batch in out if not batches.advance(batch)]
        if not left or (for_any and len(left) < len(out)):
            return
        out = left


class _Round:
    """One pass over the rows. It submits what the budget and the provider's queue have room for."""

    def __init__(self, batches: Batches, assignment: Assignment) -> None:
        server = assignment.execution.server
        assert server is not None
        self._batches, self._assignment, self._server = batches, assignment, server
        # Read before the replies: a batch's record goes only after those are stored.
        open_batches = batches.store.open_batches()
        self._queued = sum(batch.size for batch in open_batches if batches.is_at_our_server(batch))
        self._out = batches.store.key_hashes(open_batches, batches.fingerprint)
        self._answers, self._drafts = BatchAnswers(assignment), dict[str, Draft]()
        self._queue_limit, self._lost_replies = batches.store.queue_limit(batches.fingerprint), 0
        self._money = self._money_left()
        # The batches that rows wait for.
        self.awaited: set[str] = set()
        # Why some rows were not submitted, and whether only the end of one of our batches can change that.
        self.obstacle: RowmillError | None = None
        self.is_final = False

    def run(self, splits: Iterator[InputSplit]) -> None:
        if not (self._server.batch or self._out):
            return
        reader = ShardReader(self._assignment, set())
        for piece in (piece for split in splits for piece in reader.pieces(split)):
            singles = dict(one for group in piece.groups for request in group for one in single_requests(request))
            missing = self._not_out(self._answers.unsettled(singles))
            while missing and self._server.batch and not self.obstacle:
                missing = self._not_out(self._add(missing))
            if self.obstacle:
                break
        for path in list(self._drafts):
            self._submit(path)

    def close(self) -> None:
        self._answers.close()
        for draft in self._drafts.values():
            draft.lines.close()

    def _not_out(self, requests: dict[str, SingleRequest]) -> dict[str, SingleRequest]:
        hashes = key_hashes(list(requests))
        is_out = np.zeros(len(hashes), bool)
        for label, held in self._out.items():
            is_held = is_among(hashes, held)
            is_out |= is_held
            self.awaited |= {label} if is_held.any() else set()
        return {key: request for (key, request), skip in zip(requests.items(), is_out, strict=True) if not skip}

    def _add(self, requests: dict[str, SingleRequest]) -> dict[str, SingleRequest]:
        """Add requests to the drafts, until one is full and is submitted. Returns those that are left."""
        api, price = self._batches.api, self._server.price
        for position, (key, request) in enumerate(requests.items()):
            if (path := self._answers.path(request)) not in self._drafts:
                self._drafts[path] = Draft(path=path)
            if key in (draft := self._drafts[path]).keys:
                continue
            try:
                line = self._answers.line(request, draft.next_id)
            except RowError:  # The worker makes it the row's error.
                continue
            cost, size = price.cost(line.max_usage) if price else 0.0, len(line.data)
            drafted = [sum(getattr(one, name) for one in self._drafts.values()) for name in ("max_cost", "size")]
            queued = self._queued + drafted[1]
            if drafted[0] + cost > self._money:
                self.obstacle = self._batches.allowance.exhausted(cost)
                self.is_final = cost > self._batches.allowance.limit(hopeful=True)
            elif queued and queued + size > self._queue_limit:
                self.obstacle = RunError("The provider's queue is full. Run the command again later.")
                self.is_final = True
            elif len(draft.keys) == api.max_requests or draft.size + size > api.max_bytes:
                self._submit(path)
            else:
                draft.lines.write(line.data)
                draft.keys[key], draft.size, draft.max_cost = None, draft.size + size, draft.max_cost + cost
                continue
            return dict(list(requests.items())[position:])
        return {}

    def _submit(self, path: str) -> None:
        draft = self._drafts.pop(path)
        with draft.lines:
            if not draft.keys:
                return
            try:
                batch = self._batches.submit(draft, self._queued)
            except QueueFullError as error:
                if len(draft.keys) == 1 and not self._queued:
                    raise self._batches.queue_stays_full(str(error)) from None
                logger.info("{}, so less is submitted at a time", error)
                self.obstacle, self.is_final = error, False
                return
        if batch is None:
            self.obstacle, self.is_final = ClaimError("Another run has reserved the money."), False
        else:
            self._out[batch.label] = np.sort(key_hashes(list(draft.keys)))
            self.awaited.add(batch.label)
            self._queued, self._money = self._queued + batch.size, self._money_left()
            self._lost_replies += batch.state == "sent"
            if self._lost_replies > 1:
                self.obstacle = self.obstacle or RunError("The provider confirms no batch.")

    def _money_left(self) -> float:
        allowance = self._batches.allowance
        if allowance.max_cost is not None:
            allowance.ledger.read()
        return allowance.limit()
