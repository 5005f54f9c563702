"""Claims, which keep two runs from paying for the same rows.

A run writes a file of its own and then reads the others. Of two runs, at least one sees the other, on any storage:
not all of them have an exclusive create, and shards overlap under different names.
"""

import math
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas import retries
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import ClaimError, RowmillError
from rowmill.schemas.spending import ClaimRecord, Owner, PayingShard

CLAIMS = "_rowmill/claims"
EXPIRY_SECONDS, RENEWAL_SECONDS = 120.0, 15.0
# Two runs that start together may each see the other, and both step back.
_ATTEMPTS = 4
# The ids of the runs in this process that have not ended.
_running: set[str] = set()


def begin_run() -> Owner:
    """An identity for a run in this process, which counts as alive until `end_run`."""
    owner = Owner(id=uuid.uuid4().hex, machine=_machine(), pid=os.getpid(), started=_started(psutil.Process()))
    _running.add(owner.id)
    return owner


def end_run(owner: Owner) -> None:
    _running.discard(owner.id)


def is_alive(owner: Owner, written: float) -> bool:
    """Whether a run may still be at work, given when it last wrote. On this machine, its process tells at once."""
    if time.time() - written > EXPIRY_SECONDS:
        return False
    if owner.machine != _machine():
        return True
    if owner.pid == os.getpid():
        return owner.id in _running
    try:
        process = psutil.Process(owner.pid)
        # A later process may have got the same id.
        return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - owner.started) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True


def live_claims(folder: OutputFolder) -> list[ClaimRecord]:
    """The claims that hold. The others are removed, by which a run that was only asleep learns of its loss."""
    claims = []
    for name in (stamp.path for stamp in folder.listing(CLAIMS)):
        try:
            claim = ClaimRecord.parse(folder.read(name) or b"", f"{folder.name}/{name}")
        except ValueError:
            continue
        if is_alive(claim.owner, claim.written):
            claims.append(claim)
        else:
            folder.remove(name)
    return claims


class Claim:
    """A run's claim on an outermost output folder, or on one shard of it. A thread renews it."""

    def __init__(self, folder: OutputFolder, owner: Owner, shard: PayingShard | None) -> None:
        """Raises ClaimError if another run pays for any of the same parts."""
        self._folder, self._owner, self._shard, self._name = folder, owner, shard, f"{CLAIMS}/{owner.id}.json"
        self._lock, self._released, self._is_lost = threading.Lock(), threading.Event(), False
        for attempt in range(_ATTEMPTS):
            time.sleep(random.uniform(0, attempt * retries.FIRST_WAIT))
            if (rival := self._rival() or self._write()) is None:
                threading.Thread(target=self._keep_renewing, daemon=True).start()
                return
            folder.remove(self._name)
        where = f"process {rival.owner.pid}" if rival and rival.owner.machine == _machine() else "another machine"
        raise ClaimError(
            f"Another run ({where}) is paying for the rows of {folder.name}. Let it end, and run this again. "
            f"If it was killed, its claim expires within {EXPIRY_SECONDS:.0f} seconds."
        )

    def check(self) -> None:
        """Raise ClaimError unless the run may go on paying."""
        if time.time() - self._written > 2 * RENEWAL_SECONDS:
            self._renew()
        if self._is_lost:
            raise ClaimError(
                f"This run's claim on {self._folder.name} has expired, and another run has taken it over. "
                "Finished work is kept. Let that run end, and run this again."
            )

    def release(self) -> None:
        self._released.set()
        with self._lock, suppress(RowmillError):  # It would expire.
            self._folder.remove(self._name)

    def _write(self) -> ClaimRecord | None:
        """Store the claim, and return another that is in its way."""
        record = ClaimRecord(owner=self._owner, shard=self._shard, written=time.time())
        self._folder.write_record(self._name, record)
        rival, self._written = self._rival(), record.written
        return rival

    def _rival(self) -> ClaimRecord | None:
        others = (claim for claim in live_claims(self._folder) if claim.owner.id != self._owner.id)
        return next((claim for claim in others if _overlap(claim.shard, self._shard)), None)

    def _renew(self) -> None:
        with self._lock:
            if not (self._is_lost or self._released.is_set()):
                # A rival that has left our file in place has seen it, and steps back.
                self._is_lost = not self._folder.exists(self._name) or bool(self._write() and self._has_rival())

    def _has_rival(self) -> bool:
        time.sleep(4 * retries.FIRST_WAIT)
        return self._rival() is not None

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(RowmillError):  # `check` tries again, and raises.
                self._renew()


def _overlap(first: PayingShard | None, second: PayingShard | None) -> bool:
    if not (first and second and first.plan_id == second.plan_id):
        return True
    return (first.index - second.index) % math.gcd(first.count, second.count) == 0


@cache
def _machine() -> str:
    """Containers may share a host's name, and still each number their own processes."""
    with suppress(OSError):
        return digest(Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink()))
    return digest(socket.gethostname(), uuid.getnode())


def _started(process: psutil.Process) -> float:
    """Counted from the boot, so that setting the clock does not move it."""
    return process.create_time() - psutil.boot_time()
