"""Beginning a table and publishing its parts. Each is idempotent, and stops a run that another has overtaken."""

from contextlib import suppress
from itertools import count
from typing import IO

from rowmill.runner.output.folder import PLAN, SAVED, STALE, SUCCESS, TEMPORARY, OutputFolder, displaced_name, part_name
from rowmill.runner.part_format import read_footer
from rowmill.schemas.errors import RunError
from rowmill.schemas.stored import FileStamp, PartFooter, Plan


def begin(folder: OutputFolder, plan: Plan) -> None:
    """Withdraw the folder's table, and make `plan` the one that parts must belong to."""
    folder.remove(SUCCESS)
    if plan.set_aside:
        saved = {stamp.path for stamp in folder.listing(SAVED)}
        for footer in folder.footers().values():
            if footer and footer.plan_id in plan.set_aside and displaced_name(footer) not in saved:
                _save_part(folder, footer)
    earlier = folder.plan()
    folder.write_record(PLAN, plan)
    if earlier and earlier.id != plan.id:
        # A run of the earlier plan may have been allowed a write that has yet to land, or has landed just now.
        for draft in folder.listing(TEMPORARY):
            folder.remove(draft.path)
        folder.remove(SUCCESS)
    folder.remove(STALE)


def check_plan(folder: OutputFolder, plan: Plan, withdraw: bool = False) -> None:
    """Raise RunError if another run has replaced the plan. There are no locks, so an overtaken run finds out here.

    A run that has written since it last looked may have spoilt the other's table, and must `withdraw` `_SUCCESS`.
    """
    current = folder.plan()
    if current is None or current.id != plan.id:
        if withdraw:
            folder.remove(SUCCESS)
        raise overtaken(folder)


def overtaken(folder: OutputFolder) -> RunError:
    return RunError(f"Another run has replaced the plan of {folder.name}. Let it end, then run the job that you want.")


def publish(
    folder: OutputFolder, plan: Plan, footer: PartFooter, data: IO[bytes], old: PartFooter | None
) -> FileStamp | None:
    """Write a part and return its stamp, or None if another run's part of the same rows has fewer failures.

    `old` is the footer of the part that it replaces, if that part's rows are still of use.
    """
    name, attempts = part_name(footer.index), count()
    other = folder.footer(name) if footer.retryable else None
    is_twin = other and plan.owns(other, footer.index) and other.input_digest == footer.input_digest
    if other and is_twin and len(other.retryable) < len(footer.retryable):
        return None
    # The old part's rows may belong in a later one, and this run may not live to write that.
    if old and old.input_digest != footer.input_digest:
        _save_part(folder, old)

    def fence() -> None:
        check_plan(folder, plan, withdraw=next(attempts) > 0)
        folder.remove(SUCCESS)

    folder.write(name, data, fence)
    stamp = folder.stamp(name)
    check_plan(folder, plan, withdraw=True)
    return stamp


def _save_part(folder: OutputFolder, old: PartFooter) -> None:
    with suppress(ValueError), folder.open_whole(part_name(old.index)) as stream:
        # A worker that was lost may have replaced it already, after saving it.
        if read_footer(stream, folder.name).plan_id == old.plan_id:
            folder.write(displaced_name(old), stream)
