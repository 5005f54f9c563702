"""Keeps runs within `budget.max_cost`. Money is reserved in the ledger before it can be spent.

A run writes its reservation and then reads all others. Of any two, the later reader sees both, so the reservations that
pass this check never add up to more than the budget.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from rowmill.backends.types.funds import Statement
from rowmill.runner.output.claims import RENEWAL_SECONDS, Claim, begin_run, end_run, is_alive
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.ledger import Ledger, money, outermost
from rowmill.schemas.errors import BudgetError, RowmillError
from rowmill.schemas.job import Job
from rowmill.schemas.spending import LedgerEntry, Owner, PayingShard, Spending

# How soon the ledger learns of spending that it already covers.
_UPDATE_SECONDS = 5.0


@dataclass(frozen=True)
class Allowance:
    """What a stage may spend: the rest of the budget, and for one of N shards, 1/N of what was left to them all."""

    ledger: Ledger
    max_cost: float | None
    shard: PayingShard | None

    def limit(self, account: str = "", hopeful: bool = False) -> float:
        """The most that `account` may come to, by the ledger as it was last read.

        With `hopeful`, the requests that other runs have in flight are taken to cost nothing.
        """
        if self.max_cost is None:
            return float("inf")
        shard, outside, own, siblings = self.shard, 0.0, 0.0, 0.0
        for entry in (entry for entry in self.ledger.entries.values() if entry.account != account):
            may_shrink = hopeful and entry.reserved and entry.owner and is_alive(entry.owner, entry.written)
            total = entry.spent.cost if may_shrink else entry.total
            if not (shard and entry.shard and (entry.shard.plan_id, entry.shard.count) == (shard.plan_id, shard.count)):
                outside += total
            elif entry.shard.index == shard.index:
                own += total
            else:
                siblings += total
        left = self.max_cost - outside
        return min(left - siblings, left / (shard.count if shard else 1)) - own

    def exhausted(self, needed: float) -> BudgetError:
        """The error for a request that may cost `needed`, and does not fit."""
        summary, shard = self.ledger.summary() or {"cost": 0.0, "reserved": 0.0}, self.shard
        reserved = f" and {money(summary['reserved'])} is reserved" if summary["reserved"] else ""
        share = f" Shard {shard.index}/{shard.count} may spend only its share of the rest." if shard else ""
        return BudgetError(
            f"budget.max_cost: {money(summary['cost'])} of {money(self.max_cost or 0)} is spent{reserved}, and the "
            f"next request may cost {money(needed)} at its limit of tokens.{share} Finished rows are kept. "
            "Raise budget.max_cost and run the command again, which buys only the rest."
        )


class Payer:
    """All that one run pays: its claim, and its accounts in the ledger. It touches no storage until it is used."""

    def __init__(self, folder: OutputFolder, is_sample: bool = False) -> None:
        """A sample's rows go into no table, so it claims nothing, and sends live requests in place of batches."""
        self.folder, self.is_sample = folder, is_sample
        self.cost = 0.0
        self._claim: Claim | None = None
        self._owner: Owner | None = None

    @classmethod
    def of(cls, job: Job, is_sample: bool = False) -> "Payer":
        return cls(OutputFolder((job.output.uri, *job._enclosing)[-1], job.output.storage_options), is_sample)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(outermost(self.folder))

    @property
    def owner(self) -> Owner:
        self._owner = self._owner or begin_run()
        return self._owner

    def claim(self, shard: PayingShard | None) -> None:
        """Claim the folder until `close`. Raises ClaimError if another run has."""
        if not (self._claim or self.is_sample):
            self._claim = Claim(self.ledger.folder, self.owner, shard)
        self.check_claim()

    def check_claim(self) -> None:
        if self._claim:
            self._claim.check()

    @contextmanager
    def account(self, job: Job, shard: PayingShard | None = None) -> Iterator["Account"]:
        """An account for a job's live requests."""
        path = self.ledger.path_of(OutputFolder(job.output.uri, job.output.storage_options))
        account = Account(self, Allowance(self.ledger, job.budget.max_cost, shard), path)
        try:
            yield account
        finally:
            with suppress(RowmillError):  # The last entry covers all that was spent.
                account.close()

    def close(self) -> None:
        owner, claim, self._owner, self._claim = self._owner, self._claim, None, None
        try:
            if claim:
                claim.release()
        finally:
            if owner:
                end_run(owner)


class Account:
    """The live requests of one stage in one run. All its replicas get their money here."""

    def __init__(self, payer: Payer, allowance: Allowance, path: str) -> None:
        self._payer, self._allowance, self._path, self._id = payer, allowance, path, uuid.uuid4().hex
        self._spent = Spending()
        # By replica: what it may spend. One that is listed may also have results that it has yet to hand on.
        self._held: dict[int, float] = {}
        # What the ledger covers, as checked against the budget.
        self._ceiling = 0.0
        self._last: LedgerEntry | None = None

    def __call__(self, statement: Statement) -> float:
        """See `Funds`."""
        held, needed = self._held.pop(statement.replica, 0.0), statement.needed
        spent = Spending.lost(held) if statement.is_gone else statement.spent
        self._spent, self._payer.cost = self._spent + spent, self._payer.cost + spent.cost
        if not (statement.is_idle or statement.is_gone):
            self._held[statement.replica] = statement.in_flight
        if needed or statement.wanted:
            self._payer.check_claim()
        total = self._total
        if needed and total + needed > self._ceiling:
            self._reserve(total + needed, total + needed + statement.wanted)
        fits = total + needed <= self._ceiling
        if granted := max(needed, min(needed + statement.wanted, self._ceiling - total)) if fits else 0.0:
            self._held[statement.replica] = statement.in_flight + granted
        self._update(is_urgent=not fits)
        if needed and not fits and not self._held and total + needed > self._allowance.limit(self._id, hopeful=True):
            raise self._allowance.exhausted(needed)
        return float(granted)

    def close(self) -> None:
        for replica in list(self._held):
            self(Statement(is_gone=True, replica=replica))
        if self._last:
            self._update(is_urgent=True)
            self._allowance.ledger.compact()

    @property
    def _total(self) -> float:
        return self._spent.cost + sum(self._held.values())

    def _reserve(self, least: float, most: float) -> None:
        """Raise the ceiling to `most`, or as far as the budget allows if that is `least` or more."""
        allowance, ledger = self._allowance, self._allowance.ledger
        has_budget = allowance.max_cost is not None
        if has_budget and (self._last is None or allowance.limit(self._id) < most):
            ledger.read()
        if (ceiling := min(most, allowance.limit(self._id))) >= least:
            self._write(ceiling)
            if has_budget:
                ledger.read()
            self._ceiling = max(self._ceiling, min(ceiling, allowance.limit(self._id)))

    def _update(self, is_urgent: bool) -> None:
        """Record what was spent, give back what no replica holds, and show that the run is alive."""
        if last := self._last:
            age, has_changed = time.time() - last.written, (last.spent, last.reserved) != (self._spent, self._reserved)
            if (has_changed and (is_urgent or age > _UPDATE_SECONDS)) or (last.reserved and age > RENEWAL_SECONDS):
                self._ceiling = self._total
                self._write(self._total)

    @property
    def _reserved(self) -> float:
        return self._total - self._spent.cost

    def _write(self, total: float) -> None:
        self._last = LedgerEntry(
            account=self._id,
            number=self._last.number + 1 if self._last else 0,
            path=self._path,
            shard=self._allowance.shard,
            spent=self._spent,
            reserved=total - self._spent.cost,
            owner=self._payer.owner,
            written=time.time(),
        )
        self._allowance.ledger.write(self._last)
