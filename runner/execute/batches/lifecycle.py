"""Takes a batch from its submission to its stored replies, so that a kill at any point buys nothing twice.

Submitting stores the record as `prepared`, the keys and the reservation; uploads; stores `sent`; calls create, once;
and stores `created`. Collecting stores the replies, settles the reservation, and removes the record. After a kill:

    prepared   nothing was bought. The reservation is released
    sent       it is looked for in the provider's list. Only if that has long failed to show it, it was not bought
    created    it is collected once it has ended. Doing that twice changes nothing
"""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO

from loguru import logger

from rowmill.backends.server.apis import api_of
from rowmill.backends.server.batch_apis import (
    BATCH_APIS,
    BatchApi,
    LostReplyError,
    MissingError,
    QueueFullError,
    RemoteBatch,
)
from rowmill.backends.server.budget import spending_of
from rowmill.runner.output.accounts import Allowance, Payer
from rowmill.runner.output.batch_store import BatchStore, StoredOutcome, new_label
from rowmill.runner.output.claims import live_claims
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowmillError, RunError
from rowmill.schemas.hardware import Price, Server
from rowmill.schemas.retries import temporary_space
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.spending import LedgerEntry, OpenBatch, Spending

# How long a provider may take to list a batch, and how far apart the clocks of its own machines may be.
LISTING_SECONDS = 600.0
_QUEUE_GROWTH = 1.25


@dataclass
class Draft:
    """The requests of a batch that has not been submitted."""

    label: str = field(default_factory=new_label)
    lines: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    # An ordered set.
    keys: dict[str, None] = field(default_factory=dict)
    # The API's path, which all its requests share.
    path: str = ""
    size: int = 0
    max_cost: float = 0.0

    @property
    def next_id(self) -> str:
        return f"{self.label}-{len(self.keys)}"


class Batches:
    """The open batches of an outermost folder, as one stage can reach them through its server."""

    def __init__(self, payer: Payer, allowance: Allowance, server: Server, path: str, fingerprint: str) -> None:
        self._payer, self._server, self.allowance = payer, server, allowance
        self.store, self.path, self.fingerprint = BatchStore(payer.ledger.folder), path, fingerprint
        self._server_id = digest(server.api, hide_uri_secrets(server.urls[0]), server.api_key_env)
        # The ids of batches that turned out to be someone else's, by our label.
        self._strangers: set[tuple[str, str]] = set()

    @cached_property
    def api(self) -> BatchApi:
        return BATCH_APIS[self._server.api](self._server)

    def is_at_our_server(self, batch: OpenBatch) -> bool:
        return batch.server == self._server_id

    def close(self) -> None:
        if "api" in vars(self):
            self.api.close()

    def submit(self, draft: Draft, queued: int) -> OpenBatch | None:
        """Buy a draft. None if another run has just reserved the money. `queued` is the size of our open batches.

        Raises QueueFullError, or another RowmillError, where the provider has refused it.
        """
        price, store = self._server.price, self.store
        self._payer.check_claim()
        batch = store.put(
            OpenBatch(
                label=draft.label,
                owner=self._payer.owner.id,
                path=self.path,
                shard=self.allowance.shard,
                fingerprint=self.fingerprint,
                server=self._server_id,
                price=price and price.model_dump(),
                max_cost=draft.max_cost,
                requests=len(draft.keys),
                generates=draft.path != "embeddings",
                size=draft.size,
                queued=queued + draft.size,
            )
        )
        store.put_keys(batch, draft.keys)
        self._enter(batch, 0, Spending(), batch.max_cost)
        if self.allowance.max_cost is not None:
            self.allowance.ledger.read()
            if batch.max_cost > self.allowance.limit(batch.label):
                self._settle(batch, Spending())
                return None
        try:
            uploaded, earlier = self.api.upload(draft.lines, batch.label), self.api.newest()
            self._payer.check_claim()
        except RowmillError:
            self._settle(batch, Spending())
            raise
        latest = max((one.created for one in earlier), default=0.0)
        batch = store.put(batch, state="sent", earlier=tuple(one.id for one in earlier), earlier_time=latest)
        try:
            batch_id = self.api.create(uploaded, draft.path, batch.label)
        except LostReplyError as error:
            logger.warning("{}. The batch may exist, so it is looked for and not sent again", error)
            return batch
        except RowmillError as error:
            if isinstance(error, QueueFullError):
                self._note_full_queue(batch)
            self._settle(batch, Spending())
            raise
        logger.info("Submitted batch {}, with {:,} requests", batch_id, batch.requests)
        return store.put(batch, state="created", id=batch_id, earlier=())

    def advance(self, batch: OpenBatch) -> bool:
        """Find or collect a batch, as far as that can be done now. Returns whether it is closed."""
        may_be_submitting = batch.state != "created" and batch.owner != self._payer.owner.id
        if may_be_submitting and batch.owner in {claim.owner.id for claim in live_claims(self.store.folder)}:
            return False
        # Its owner has ended, and may have got further since the caller read the record.
        if (current := self.store.get(batch.label)) is None:
            return True
        batch = current
        if batch.state == "prepared":
            self._settle(batch, Spending())
            return True
        if not (keys := self.store.keys(batch)):
            self.store.close(batch)
            return True
        if batch.state == "sent":
            if not self.is_at_our_server(batch):
                raise self._out_of_reach(batch)
            return self._look_for(batch, keys)
        try:
            remote = self.api.get(batch.id)
        except MissingError:
            raise self._out_of_reach(batch) from None
        if remote.has_ended:
            self._collect(batch, remote, keys)
        return remote.has_ended

    def _look_for(self, batch: OpenBatch, keys: list[str]) -> bool:
        """Adopt the batch by its label, or where the provider keeps none, by its size and then its requests' ids."""
        listed, now = self.api.since(batch.earlier_time - LISTING_SECONDS)
        suspects, has_lost_results = [], False
        for remote in (one for one in listed if one.id not in batch.earlier):
            is_ours = remote.label == batch.label
            may_be_ours = remote.label is None and remote.requests == batch.requests
            may_be_ours &= batch.suspects is None or remote.id in batch.suspects
            if may_be_ours and (batch.label, remote.id) not in self._strangers:
                if not remote.has_ended:
                    suspects.append(remote.id)
                    continue
                try:
                    is_ours = self.api.first_id(remote).startswith(f"{batch.label}-")
                except MissingError:
                    has_lost_results = True
                    continue
                self._strangers |= set() if is_ours else {(batch.label, remote.id)}
            if is_ours:
                logger.info("Found batch {}, whose creation was not confirmed", remote.id)
                return self.advance(self.store.put(batch, state="created", id=remote.id, earlier=(), suspects=None))
        if batch.missed_time is None:
            self.store.put(batch, missed_time=now)
        elif now - batch.missed_time > LISTING_SECONDS:
            if not suspects:
                spent = Spending.lost(batch.max_cost * has_lost_results)
                self._give_up(batch, keys, "the server did not take its batch", spent)
                return True
            if batch.suspects is None:
                self.store.put(batch, suspects=tuple(suspects))
        return False

    def _collect(self, batch: OpenBatch, remote: RemoteBatch, keys: list[str]) -> None:
        if remote.faults:
            return self._close_failed(batch, remote, keys)
        with temporary_space(), tempfile.TemporaryFile() as spool:
            try:
                download = self.api.retried(partial(self._download, batch, remote, spool))
            except MissingError:
                spent = Spending.lost(batch.max_cost if remote.replies else 0.0)
                return self._give_up(batch, keys, "the server no longer has its batch's results", spent)
            # In the order of the rows, so that a worker reads each row group once.
            self.store.put_outcomes(batch, "replies", download.stored(keys))
        unanswered = (at for at in range(len(keys)) if at not in download.places)
        failures = [StoredOutcome(keys[at], False, download.failures.get(at, "its batch ended")) for at in unanswered]
        # A fault of the account or the job uses up none of a row's tries.
        self.store.put_outcomes(batch, "failures", () if download.denial else failures)
        if (limit := self.store.queue_limit(batch.fingerprint)) < float("inf"):
            self.store.set_queue_limit(batch.fingerprint, max(limit, batch.size) * _QUEUE_GROWTH)
        self._settle(batch, download.spent)
        logger.info("Collected batch {}: {:,} of {:,} requests are done", remote.id, len(download.places), len(keys))
        if download.denial:
            raise JobError(
                f"hardware.server: in batch {remote.id}, {download.denial}. Check the model's name, the key and the "
                "account's credit, and run the command again: finished work is kept."
            )
        return None

    def _download(self, batch: OpenBatch, remote: RemoteBatch, spool: IO[bytes]) -> "_Download":
        download, api, replies = _Download(spool), api_of(self._server), 0
        price = Price(**batch.price) if batch.price else None
        is_uncounted = False
        for custom_id, kind, value in self.api.outcomes(remote):
            label, _, number = custom_id.partition("-")
            if label != batch.label or not 0 <= (position := int(number)) < batch.requests:
                raise ValueError("it answers another request")
            if position in download.places:
                continue
            if kind == "reply":
                download.add(position, True, json.dumps(value, separators=(",", ":")))
                usage, replies = replace(api.usage(value), is_batch=True), replies + 1
                is_uncounted |= usage.prompt_tokens is None or (usage.new_tokens is None and batch.generates)
                download.spent += spending_of(usage, price) if price else Spending()
            elif kind == "refused":
                download.add(position, False, value)
            else:
                download.failures[position] = value
                download.denial = value if kind == "denied" else download.denial
        if replies < remote.replies:
            raise ValueError(f"it has {replies:,} of {remote.replies:,} replies")
        if is_uncounted:
            download.spent += Spending.lost(max(0.0, batch.max_cost - download.spent.cost))
        return download

    def _close_failed(self, batch: OpenBatch, remote: RemoteBatch, keys: list[str]) -> None:
        """A batch that failed as a whole: for a full queue, for some invalid requests, or for the job's settings."""
        reasons = "; ".join(list(dict.fromkeys(reason for _, reason in remote.faults))[:3])
        if remote.found_queue_full:
            logger.info("The provider's queue has no room for batch {}, so less is submitted at a time", remote.id)
            self._note_full_queue(batch)
            self._settle(batch, Spending())
            if batch.requests == 1 and batch.queued == batch.size:
                raise self.queue_stays_full(reasons)
            return
        invalid = {at: reason for at, reason in remote.faults if at is not None and 0 <= at < len(keys)}
        # Where every request is wrong, the provider names the first so many.
        blames_rows = len(invalid) < len(keys) and (len(invalid) == 1 or sorted(invalid) != [*range(len(invalid))])
        if invalid and blames_rows:
            refusals = (StoredOutcome(keys[at], False, f"the server says: {invalid[at]}") for at in sorted(invalid))
            self.store.put_outcomes(batch, "replies", refusals)
            self._give_up(batch, [key for at, key in enumerate(keys) if at not in invalid], reasons, Spending())
            return
        self._settle(batch, Spending())
        raise JobError(
            f"hardware.server.batch: batch {remote.id} failed as a whole, and cost nothing: {reasons}. "
            "Check the model's name and the job's settings, and run the command again."
        )

    def queue_stays_full(self, reason: str) -> RunError:
        """The error for a queue that takes not even one request. The next run begins with whole batches again."""
        self.store.set_queue_limit(self.fingerprint, float("inf"))
        return RunError(f"The provider's queue is full of other work ({reason}). Run the command again later.")

    def _note_full_queue(self, batch: OpenBatch) -> None:
        limit = min(self.store.queue_limit(batch.fingerprint), batch.queued - batch.size / 2)
        self.store.set_queue_limit(batch.fingerprint, limit)

    def _give_up(self, batch: OpenBatch, keys: list[str], reason: str, spent: Spending) -> None:
        logger.warning("{:,} requests have no reply: {}", len(keys), reason)
        self.store.put_outcomes(batch, "failures", (StoredOutcome(key, False, reason) for key in keys))
        self._settle(batch, spent)

    def _settle(self, batch: OpenBatch, spent: Spending) -> None:
        self._enter(batch, 1, spent, 0.0)
        self._payer.cost += spent.cost
        self.store.close(batch)
        self.allowance.ledger.compact()

    def _enter(self, batch: OpenBatch, number: int, spent: Spending, reserved: float) -> None:
        if batch.price:
            entry = LedgerEntry(
                account=batch.label, number=number, path=batch.path, shard=batch.shard, spent=spent, reserved=reserved,
                written=time.time(),
            )  # fmt: skip
            self.allowance.ledger.write(entry)

    def _out_of_reach(self, batch: OpenBatch) -> JobError:
        return JobError(
            f"hardware.server: batch {batch.id or batch.label} was submitted with another URL or key, or has been "
            "deleted. Run once with that URL and key to collect it, or delete "
            f"{self.store.folder.name}/{self.store.record_name(batch.label)} to buy its rows again."
        )


class _Download:
    """A batch's outcomes. Those that are final wait in a temporary file."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self.spent, self.denial = spool, Spending(), ""
        # By position: whether it is a reply, and its text's offset and size; or why it failed.
        self.places: dict[int, tuple[bool, int, int]] = {}
        self.failures: dict[int, str] = {}
        spool.seek(0)

    def add(self, position: int, is_reply: bool, text: str) -> None:
        self.places[position] = is_reply, self._spool.tell(), self._spool.write(text.encode())

    def stored(self, keys: list[str]) -> Iterator[StoredOutcome]:
        for position, (is_reply, offset, size) in sorted(self.places.items()):
            self._spool.seek(offset)
            yield StoredOutcome(keys[position], is_reply, self._spool.read(size).decode())
