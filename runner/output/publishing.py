"""Publishing a part. It is idempotent, and stops a run that another has overtaken."""

from rowmill.runner.output.folder import SAVED, SUCCESS, OutputFolder, part_name
from rowmill.schemas.errors import RunError
from rowmill.schemas.stored import PartFooter, Plan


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
    folder: OutputFolder, plan: Plan, footer: PartFooter, data: bytes, found: dict[str, PartFooter | None]
) -> None:
    name = part_name(footer.index)
    other = folder.footer(name) if footer.retryable else None
    if other and other.plan_id == plan.id and len(other.retryable) < len(footer.retryable):
        return  # Another run has had more luck.
    old = found.get(name)
    # The old part's rows may belong in a later one, and this run may not live to write that.
    moved = old and old.fingerprint == footer.fingerprint and old.input_digest != footer.input_digest
    if old and moved and (kept := folder.read(name)):
        folder.write(f"{SAVED}/{old.plan_id}-{old.index:05d}.parquet", kept)

    def before() -> None:
        check_plan(folder, plan, withdraw=bool(attempts))
        folder.remove(SUCCESS)
        attempts.append(name)

    attempts: list[str] = []
    folder.write(name, data, before)
    check_plan(folder, plan, withdraw=True)
