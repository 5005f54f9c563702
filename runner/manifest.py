"""Publishing a part, and the commit that ends a run. Both are idempotent, and trust only what storage holds."""

from collections.abc import Iterable

from rowmill.runner.folder import DATA, MANIFEST, REPORT, SAVED, SUCCESS, TEMPORARY, OutputFolder, part_name
from rowmill.runner.metrics import evaluate
from rowmill.runner.parts import merge_errors
from rowmill.runner.report import render_report
from rowmill.runner.results import Results
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job
from rowmill.schemas.stored import Environment, FileStamp, Level, Manifest, PartFooter, Plan, RunRecord, combined_level


def finished_parts(plan: Plan, footers: dict[str, PartFooter | None]) -> dict[int, PartFooter]:
    """The parts that belong to this plan, in order."""
    found = ((index, footers.get(part_name(index))) for index in range(plan.parts))
    return {index: footer for index, footer in found if footer and (footer.plan_id, footer.index) == (plan.id, index)}


def environments_of(footers: Iterable[PartFooter]) -> list[Environment]:
    return list({each.model_dump_json(): each for footer in footers for each in footer.environments}.values())


def level_of(footers: list[PartFooter]) -> Level:
    return combined_level(footer.way for footer in footers)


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


def commit(job: Job, folder: OutputFolder, plan: Plan, run: RunRecord) -> Manifest:
    check_plan(folder, plan)
    try:
        return _commit(job, folder, plan, run)
    finally:
        check_plan(folder, plan, withdraw=True)


def _whole_table(folder: OutputFolder, plan: Plan, listing: tuple[FileStamp, ...]) -> dict[int, PartFooter]:
    parts = finished_parts(plan, folder.footers(listing))
    if len(parts) < plan.parts:
        folder.remove(SUCCESS)
        missing = next(index for index in range(plan.parts) if index not in parts)
        raise RunError(
            f"{folder.name}/{part_name(missing)} was removed or replaced during the run. Run the command again."
        )
    return parts


def _commit(job: Job, folder: OutputFolder, plan: Plan, run: RunRecord) -> Manifest:
    everything, names = folder.listing(DATA), set(map(part_name, range(plan.parts)))
    parts = _whole_table(folder, plan, everything)
    listing = tuple(stamp for stamp in everything if stamp.path in names)
    for stamp in everything:
        if stamp.path not in names:
            folder.remove(stamp.path)
    footers = list(parts.values())
    errors = merge_errors(footer.errors for footer in footers)
    manifest = Manifest(
        plan_id=plan.id,
        fingerprint=plan.fingerprint,
        job=plan.job,
        model=plan.model,
        inputs=plan.inputs,
        parts=listing,
        part_digests=tuple(footer.data_digest for footer in footers),
        reproducibility=level_of(footers),
        engines=tuple(sorted({footer.engine for footer in footers})),
        environments=tuple(environments_of(footers)),
        input_rows=plan.input_rows,
        rows=sum(footer.rows for footer in footers),
        rows_failed=sum(count.rows for count in errors.values()),
        errors=errors,
        prompt_tokens=sum(footer.prompt_tokens for footer in footers),
        generated_tokens=sum(footer.generated_tokens for footer in footers),
        run=run,
        metrics=evaluate(Results(job, folder, plan)),
    )
    folder.write(REPORT, render_report(folder, plan, manifest, footers).encode(errors="replace"))
    folder.write_record(MANIFEST, manifest)
    for leftover in folder.listing(SAVED) + folder.listing(TEMPORARY):
        folder.remove(leftover.path)
    folder.write(SUCCESS, b"")
    # An overtaken run may have landed a part since the first listing, and looked for _SUCCESS too early.
    if (again := folder.listing(DATA)) != listing:
        digests = tuple(part.data_digest for part in _whole_table(folder, plan, again).values())
        if len(again) > plan.parts or digests != manifest.part_digests:
            folder.remove(SUCCESS)
            raise RunError(f"Another run has written to {folder.name}. Let it end, then run the command again.")
    return manifest
