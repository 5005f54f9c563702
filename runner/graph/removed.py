"""Marks the tables of steps and combinations that a job no longer has as out of date, once what they read changes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rowmill.runner.graph.stored_steps import input_files, plans_in, steps_read
from rowmill.runner.output.folder import SUCCESS, OutputFolder
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import Plan


@dataclass(frozen=True)
class StoredInput:
    """The input files that a stored table was made from."""

    # A digest of the settings that chose the files.
    address: str
    # Digests of the files' stamps and, if known, of their contents. Inputs that share one are the same.
    versions: frozenset[str]

    @classmethod
    def of(cls, plan: Plan, steps: Collection[str]) -> "StoredInput | None":
        """None for a table that read nothing but `steps`."""
        if not (files := input_files(plan, steps)):
            return None
        contents = [file.digest for file in plan.contents]
        versions = [[file.model_dump() for file in files], *([contents] if contents and all(contents) else [])]
        return cls(digest([plan.job["input"].get(key) for key in ("uri", "format")]), frozenset(map(digest, versions)))

    def is_among(self, others: Collection["StoredInput"]) -> bool:
        return any(self.versions & other.versions for other in others)


def withdraw_readers(folder: OutputFolder, steps: Collection[str], changing: Collection[str]) -> None:
    """Withdraw the tables in `folder` that are not among the job's `steps`, and read a `changing` step."""
    _withdraw(folder, plans_in(folder, _others(folder, steps)), changing)


def inputs_of(folder: OutputFolder, members: Collection[str]) -> set[StoredInput]:
    """What the tables of these steps or combinations have read. Empty if `folder` has no others to compare it with."""
    tables = _tables(folder, members) if _others(folder, members) else ()
    return {read for parent, plans in tables for read in _inputs(parent, plans).values()}


def withdraw_after_new_input(folder: OutputFolder, members: Collection[str], before: Collection[StoredInput]) -> None:
    """Withdraw the other tables in `folder` that were made from an earlier version of the `members`' input.

    The members are the steps or combinations that have just run, and `before` is what they had read until then.
    """
    if not (others := _others(folder, members)):
        return
    now = inputs_of(folder, members)
    addresses = {read.address for read in now}
    for parent, plans in _tables(folder, others):
        outdated = [
            name
            for name, read in _inputs(parent, plans).items()
            if not read.is_among(now) and (read.address in addresses or read.is_among(before))
        ]
        if outdated and parent is not folder:
            parent.remove(SUCCESS)
        _withdraw(parent, plans, outdated)


def _others(folder: OutputFolder, members: Collection[str]) -> list[str]:
    return [name for name in folder.subfolders() if name not in members]


def _tables(folder: OutputFolder, members: Collection[str]) -> Iterator[tuple[OutputFolder, dict[str, Plan]]]:
    """The members that are tables, and the steps of each other member, with the folder that they lie in."""
    yield folder, (plans := plans_in(folder, members))
    for combination in (folder.member(name) for name in members if name not in plans):
        yield combination, plans_in(combination, combination.subfolders())


def _inputs(folder: OutputFolder, plans: dict[str, Plan]) -> dict[str, StoredInput]:
    steps = folder.subfolders() if plans else []
    return {name: read for name, plan in plans.items() if (read := StoredInput.of(plan, steps))}


def _withdraw(folder: OutputFolder, plans: dict[str, Plan], changing: Collection[str]) -> None:
    """Mark the tables among `plans` that are `changing`, or read one that is, directly or not."""
    sources, stale = {name: steps_read(plan) for name, plan in plans.items()}, set(changing)
    while readers := {name for name, read in sources.items() if read & stale} - stale:
        stale |= readers
    for name in sorted(stale & plans.keys()):
        folder.member(name).mark_stale()
