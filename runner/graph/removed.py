"""Marks the tables of steps and combinations that a job no longer has as out of date, once what they read changes."""

from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from rowmill.runner.output.folder import DATA, SUCCESS, OutputFolder
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import FileStamp, Plan

# The plans of the tables in one folder, by name.
Plans = dict[str, Plan]


def withdraw_readers(folder: OutputFolder, steps: Collection[str], changing: Collection[str]) -> None:
    """Withdraw the tables in `folder` that are not among the job's `steps`, and read a `changing` step."""
    _withdraw(folder, _plans(folder, (name for name in folder.subfolders() if name not in steps)), changing)


def withdraw_behind_input(folder: OutputFolder, members: Collection[str]) -> None:
    """Withdraw the tables in `folder` that are not among the job's `members`, and read other input files than they.

    The members are the steps or combinations that have just been brought up to date.
    """
    if not (removed := [name for name in folder.subfolders() if name not in members]):
        return
    current = {
        _input_key(plan): files
        for parent, plans in _tables(folder, members)
        for plan in plans.values()
        if (files := _input_files(plan, parent.subfolders()))
    }
    for parent, plans in _tables(folder, removed):
        steps = parent.subfolders()
        read = {name: _input_files(plan, steps) for name, plan in plans.items()}
        behind = [
            name for name, files in read.items() if files and current.get(_input_key(plans[name]), files) != files
        ]
        if behind and parent is not folder:
            parent.remove(SUCCESS)
        _withdraw(parent, plans, behind)


def _tables(folder: OutputFolder, members: Collection[str]) -> Iterable[tuple[OutputFolder, Plans]]:
    """The members that are tables, and the steps of each other member, with the folder that they lie in."""
    yield folder, (plans := _plans(folder, members))
    for combination in (folder.member(name) for name in members if name not in plans):
        yield combination, _plans(combination, combination.subfolders())


def _plans(folder: OutputFolder, names: Iterable[str]) -> Plans:
    return {name: plan for name in names if (plan := folder.member(name).plan())}


def _withdraw(folder: OutputFolder, plans: Plans, changing: Collection[str]) -> None:
    """Mark the tables among `plans` that are `changing`, or read one that is, directly or not."""
    sources = {name: set(map(_step_of, plan.inputs)) for name, plan in plans.items()}
    stale = set(changing)
    while readers := {name for name, read in sources.items() if read & stale} - stale:
        stale |= readers
    for name in sorted(stale & plans.keys()):
        folder.member(name).mark_stale()


def _step_of(file: FileStamp) -> str | None:
    """The step that a file is a part of, if its path is OUT/STEP/data/PART."""
    parent = PurePosixPath(file.path).parent
    return parent.parent.name if parent.name == DATA else None


def _input_files(plan: Plan, steps: Collection[str]) -> set[FileStamp]:
    return {file for file in plan.inputs if _step_of(file) not in steps}


def _input_key(plan: Plan) -> str:
    """A digest of the settings that choose a table's input files."""
    return digest([plan.job["input"].get(key) for key in ("uri", "format")])
