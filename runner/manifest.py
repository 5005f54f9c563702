"""The commit that ends a run. It is idempotent: it trusts only what storage holds."""

from collections.abc import Iterable

from rowmill.runner.folder import DATA, MANIFEST, REPORT, SAVED, SUCCESS, TEMPORARY, OutputFolder, part_name
from rowmill.runner.metrics import evaluate
from rowmill.runner.parts import merge_errors
from rowmill.runner.report import render_report
from rowmill.runner.results import Results
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job
from rowmill.schemas.stored import Environment, Level, Manifest, PartFooter, Plan, RunRecord, lowest_level


def finished_parts(plan: Plan, footers: dict[str, PartFooter | None]) -> dict[int, PartFooter]:
    """The parts that belong to this plan, in order."""
    found = ((index, footers.get(part_name(index))) for index in range(plan.parts))
    return {index: footer for index, footer in found if footer and (footer.plan_id, footer.index) == (plan.id, index)}


def environments_of(footers: Iterable[PartFooter]) -> list[Environment]:
    return list({each.model_dump_json(): each for footer in footers for each in footer.environments}.values())


def level_of(footers: list[PartFooter]) -> Level:
    limits = {footer.batch_limits for footer in footers} - {None}
    return "none" if len(limits) > 1 else lowest_level(footer.level for footer in footers)


def check_plan(folder: OutputFolder, plan: Plan) -> None:
    """There are no locks: a run that has been overtaken finds out here, and takes back any claim of success."""
    current = folder.plan()
    if current is None or current.id != plan.id:
        folder.remove(SUCCESS)
        raise RunError(
            f"Another run has replaced the plan of {folder.name}. Let it end, then run the job that you want."
        )


def commit(job: Job, folder: OutputFolder, plan: Plan, run: RunRecord) -> Manifest:
    check_plan(folder, plan)
    found = folder.footers()
    parts = finished_parts(plan, found)
    if len(parts) < plan.parts:
        missing = next(index for index in range(plan.parts) if index not in parts)
        raise RunError(f"{folder.name}/{part_name(missing)} went missing during the run. Run the command again.")
    for name in found.keys() - set(map(part_name, parts)):
        folder.remove(name)
    footers = list(parts.values())
    errors = merge_errors(footer.errors for footer in footers)
    manifest = Manifest(
        plan_id=plan.id,
        fingerprint=plan.fingerprint,
        job=plan.job,
        model=plan.model,
        inputs=plan.inputs,
        parts=folder.listing(DATA),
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
    check_plan(folder, plan)
    return manifest
