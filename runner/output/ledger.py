"""The ledger of an outermost output folder: what all its steps, combinations and runs have spent and reserved.

Files are only ever added, and one is removed only when a later file says as much. Each entry is the whole state of its
account, so reading one twice counts nothing twice.
"""

import posixpath
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rowmill.runner.output.claims import is_alive
from rowmill.runner.output.folder import ATTEMPTS, OutputFolder
from rowmill.schemas.errors import JobError
from rowmill.schemas.spending import LedgerEntry, LedgerFile, Spending

LEDGER = "_rowmill/ledger"
_MAX_FILES = 32


def outermost(folder: OutputFolder) -> OutputFolder:
    """The folder of the whole job, of which `folder` may be a step, a combination or an attempt."""
    if posixpath.dirname(folder.uri).endswith(f"/{ATTEMPTS}"):
        return outermost(folder.member("..").member("..").member(".."))
    with suppress(JobError):  # Credentials need not reach beyond an output.
        overview = (around := folder.member("..")).overview()
        if overview and posixpath.basename(folder.uri) in (member.name for member in overview.members):
            return outermost(around)
    return folder


class Ledger:
    """The entries in a folder's `_rowmill/ledger`."""

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder
        # The latest entry of each account, as far as it has been read.
        self.entries: dict[str, LedgerEntry] = {}
        self._files: set[str] = set()

    def read(self) -> "Ledger":
        """Take in what has been written since the last call."""
        # A listing can miss both a file that is being removed and the one that replaces it. The next one does not.
        whole_listings = 0
        while whole_listings < 2:
            names = {stamp.path for stamp in self.folder.listing(LEDGER)}
            new = sorted(names - self._files)
            files = self.folder.for_each(self._read_file, new)
            for entry in (entry for file in files if file for entry in file.entries):
                self._take(entry)
            self._files = names - {name for name, file in zip(new, files, strict=True) if file is None}
            whole_listings += all(files)
        return self

    def write(self, entry: LedgerEntry) -> None:
        self.folder.write_record(_name_of(entry.account, entry.number), LedgerFile(entries=(entry,)))
        self._take(entry)
        if entry.number >= 2:
            self.folder.remove(_name_of(entry.account, entry.number - 2))

    def compact(self) -> None:
        """Replace many files by one. Other runs may read, write and compact meanwhile."""
        if len(self.folder.listing(LEDGER)) > _MAX_FILES:
            replaced = sorted(self.read()._files)
            # Its name sorts after those of accounts, as a newer entry's does after an older one's.
            name = f"{LEDGER}/merged-{uuid.uuid4().hex}.json"
            self.folder.write_record(name, LedgerFile(entries=tuple(self.entries.values())))
            self.folder.for_each(self.folder.remove, replaced)

    def path_of(self, folder: OutputFolder) -> str:
        """A step's or combination's folder, as entries name it. Empty for any other."""
        return folder.uri[len(self.folder.uri) + 1 :] if folder.uri.startswith(f"{self.folder.uri}/") else ""

    def summary(self, path: str = "") -> dict[str, Any]:
        """What commands report of the spending under `path`. Empty if there was none."""
        entries = [entry for entry in self.entries.values() if is_within(entry.path, path)]
        return summary_of(entries) if entries else {}

    def _take(self, entry: LedgerEntry) -> None:
        known = self.entries.get(entry.account)
        if known is None or (entry.number, entry.total) > (known.number, known.total):
            self.entries[entry.account] = entry

    def _read_file(self, name: str) -> LedgerFile | None:
        if (data := self.folder.read(name)) is None:
            return None
        try:
            return LedgerFile.parse(data, f"{self.folder.name}/{name}")
        except ValueError:
            raise JobError(
                f"{self.folder.name}/{name} is damaged, so what has been spent is not known. "
                "Restore that file, or delete it and lower budget.max_cost by what it held."
            ) from None


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}/".startswith(f"{outer}/")


def summary_of(entries: Iterable[LedgerEntry]) -> dict[str, Any]:
    """The fields of `Spending`, and what is `reserved`. What a killed run had reserved counts as spent."""
    spent, reserved = Spending(), 0.0
    for entry in entries:
        is_forfeit = entry.reserved and entry.owner and not is_alive(entry.owner, entry.written)
        spent += entry.spent + Spending.lost(entry.reserved) if is_forfeit else entry.spent
        reserved += 0 if is_forfeit else entry.reserved
    return spent.model_dump() | {"reserved": reserved}


def spending_in(folder: OutputFolder) -> dict[str, Any]:
    """`Ledger.summary` for any output folder."""
    ledger = Ledger(outermost(folder)).read()
    return ledger.summary(ledger.path_of(folder))


def money(amount: float) -> str:
    """An amount in cents, or with three significant digits where those are finer."""
    decimals = max(2, 2 - int(f"{amount:e}".partition("e")[2])) if amount else 2
    whole, _, fraction = f"{amount:,.{decimals}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def describe_spending(summary: dict[str, Any]) -> str:
    """A `Ledger.summary` in one line."""
    amounts = [money(summary["cost"])]
    amounts += [f"{money(summary['this_run'])} of it in this run"] if "this_run" in summary else []
    amounts += [f"{money(summary['unconfirmed'])} of it for replies that were lost"] * bool(summary["unconfirmed"])
    amounts += [f"and {money(summary['reserved'])} reserved for requests under way"] * bool(summary["reserved"])
    return ", ".join(amounts) + (
        "; {requests:,} requests, {prompt_tokens:,} prompt tokens ({cached_tokens:,} cached), "
        "{new_tokens:,} new tokens ({thought_tokens:,} thought)"
    ).format(**summary)


def _name_of(account: str, number: int) -> str:
    return f"{LEDGER}/{account}-{number:08d}.json"
