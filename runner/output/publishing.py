"""Publishing a part. It is idempotent, and stops a run that another has overtaken."""

from contextlib import suppress
from typing import IO

from rowmill.runner.output.folder import SUCCESS, OutputFolder, displaced_name, part_name
from rowmill.runner.part_format import read_footer
from rowmill.schemas.errors import RunError
from rowmill.schemas.stored import FileStamp, PartFooter, Plan


def check_plan(folder: OutputFolder, plan: Plan, withdraw: bool = False) -> None:
    """There are no locks: a run that has been overtaken finds out here. If it has written since it last looked, it
    may have spoilt the other's table, and withdraws any claim of success."""
    current = folder.plan()
    if current is None or current.id != plan.id:
        if withdraw:
            folder.remove(SUCCESS)
        raise RunError(
            f"Another run has replaced the plan of {folder.name}. Let it end, then run the job that you want."
        )


def publish(
    folder: OutputFolder, plan: Plan, footer: PartFooter, data: IO[bytes], old: PartFooter | None
) -> FileStamp | None:
    """`old` is the part that it replaces, if that one's rows are still of use. Returns the stamp of what it wrote."""
    name = part_name(footer.index)
    other = folder.footer(name) if footer.retryable else None
    if other and plan.owns(other, footer.index) and len(other.retryable) < len(footer.retryable):
        return None  # Another run has had more luck.
    # The old part's rows may belong in a later one, and this run may not live to write that.
    if old and old.input_digest != footer.input_digest:
        _keep(folder, old)

    def before() -> None:
        check_plan(folder, plan, withdraw=bool(attempts))
        folder.remove(SUCCESS)
        attempts.append(name)

    attempts: list[str] = []
    folder.write(name, data, before)
    stamp = folder.stamp(name)
    check_plan(folder, plan, withdraw=True)
    return stamp


def _keep(folder: OutputFolder, old: PartFooter) -> None:
    with suppress(ValueError), folder.open_whole(part_name(old.index)) as stream:
        # A worker that was lost may have replaced it already, after keeping it.
        if read_footer(stream, folder.name).plan_id == old.plan_id:
            folder.write(displaced_name(old), stream)
