"""The commit that ends a run. It is idempotent, and trusts only what storage holds."""

from functools import partial
from typing import Any

from rowmill.runner.metrics import evaluate
from rowmill.runner.metrics.python import GRADES, grader_versions
from rowmill.runner.output.attempts import settle_attempts
from rowmill.runner.output.fencing import check_plan
from rowmill.runner.output.folder import (
    DATA,
    DROPPED,
    EXAMPLES,
    MANIFEST,
    REPORT,
    SAVED,
    SUCCESS,
    TEMPORARY,
    OutputFolder,
    part_name,
)
from rowmill.runner.output.footers import damaged_parts, environments_of, finished_parts, level_of, notices_of
from rowmill.runner.output.parts import merge_errors
from rowmill.runner.output.report import render_report
from rowmill.runner.output.results import Results
from rowmill.runner.output.saved import kept_saved_files
from rowmill.schemas.digests import file_digest
from rowmill.schemas.errors import RunError
from rowmill.schemas.job import Job
from rowmill.schemas.metrics import Metric
from rowmill.schemas.stored import FileStamp, Manifest, PartFooter, Plan, RunRecord


def commit(
    job: Job, folder: OutputFolder, plan: Plan, run: RunRecord, sound: set[FileStamp], job_files: dict[str, bytes]
) -> Manifest:
    """Check that all parts are there, and write the metrics, the report, the manifest and `_SUCCESS`.

    A part is read whole unless its stamp is among `sound`.
    """
    check_plan(folder, plan)
    try:
        everything, names = folder.listing(DATA), set(map(part_name, range(plan.parts)))
        footers = _all_footers(folder, plan, everything)
        listing = tuple(stamp for stamp in everything if stamp.path in names)
        for name, damage in damaged_parts(folder, listing, sound).items():
            folder.remove(SUCCESS)
            raise RunError(f"{folder.name}/{name} is damaged: {damage}. Run the command again to mend it.")
        for name in {stamp.path for stamp in everything} - names:
            folder.remove(name)
        manifest = _write_manifest(job, folder, plan, run, listing, footers, job_files)
        saved = [stamp.path for stamp in folder.listing(SAVED)]
        kept = kept_saved_files(folder, plan, saved, "upstream" in manifest.errors)
        for name in (
            *(name for name in saved if name not in kept),
            *(stamp.path for stamp in folder.listing(TEMPORARY)),
        ):
            folder.remove(name)
        # An overtaken run may have landed a part since the first listing. Only on Azure can one land after this.
        _check_unchanged(folder, plan, manifest)
        folder.write(SUCCESS, b"", partial(check_plan, folder, plan))
        _check_unchanged(folder, plan, manifest)
        return manifest
    finally:
        check_plan(folder, plan, withdraw=True)


def _all_footers(folder: OutputFolder, plan: Plan, listing: tuple[FileStamp, ...]) -> list[PartFooter]:
    parts = finished_parts(plan, folder.footers(listing))
    if missing := [index for index in range(plan.parts) if index not in parts]:
        folder.remove(SUCCESS)
        raise RunError(
            f"{folder.name}/{part_name(missing[0])} was removed or replaced during the run. Run the command again."
        )
    return list(parts.values())


def _check_unchanged(folder: OutputFolder, plan: Plan, manifest: Manifest) -> None:
    if (listing := folder.listing(DATA)) != manifest.parts:
        digests = tuple(footer.data_digest for footer in _all_footers(folder, plan, listing))
        if len(listing) > plan.parts or digests != manifest.part_digests:
            folder.remove(SUCCESS)
            raise RunError(f"Another run has written to {folder.name}. Let it end, then run the command again.")


def _write_manifest(
    job: Job, folder: OutputFolder, plan: Plan, run: RunRecord, listing: tuple[FileStamp, ...],
    footers: list[PartFooter], job_files: dict[str, bytes],
) -> Manifest:  # fmt: skip
    errors = merge_errors(footer.errors for footer in footers)
    metrics, ungraded, grades = evaluate(Results(job, folder, plan))
    attempts = settle_attempts(folder, plan, footers)
    engines = {footer.engine for footer in footers}.union(*(attempt.engines for attempt in attempts))
    manifest = Manifest(
        plan_id=plan.id,
        fingerprint=plan.fingerprint,
        job=plan.job,
        model=plan.model,
        inputs=plan.inputs,
        snapshots=plan.snapshots,
        parts=listing,
        part_digests=tuple(footer.data_digest for footer in footers),
        reproducibility=level_of(footers),
        engines=tuple(sorted(engines)),
        environments=tuple(environments_of(footers)),
        input_rows=plan.input_rows,
        rows=sum(footer.rows for footer in footers),
        rows_failed=sum(count.rows for count in errors.values()),
        errors=errors,
        prompt_tokens=sum(footer.prompt_tokens for footer in footers),
        generated_tokens=sum(footer.generated_tokens for footer in footers),
        reasoning_tokens=sum(footer.reasoning_tokens for footer in footers),
        run=run,
        metrics=metrics,
        notices=notices_of(plan, footers) | ungraded,
        graders=grader_versions(job),
        attempts=attempts,
    )
    files = job_files | grades | {REPORT: render_report(folder, plan, manifest, footers).encode(errors="replace")}
    for name, data in files.items():
        folder.write(name, data)
    for name in {f"{EXAMPLES}.jsonl", f"{EXAMPLES}.parquet", GRADES, DROPPED} - files.keys():
        folder.remove(name)
    manifest = manifest.model_copy(update={"files": {name: file_digest(data) for name, data in files.items()}})
    folder.write(MANIFEST, manifest.serialize(), partial(check_plan, folder, plan))
    return manifest


def is_settled(job: Job, folder: OutputFolder, manifest: Manifest, settings: dict[str, Any]) -> bool:
    """Whether a complete table has this job's metrics, and is as it was written. `settings` are the job as stored."""
    stored = [Metric.model_construct(**metric).model_dump(mode="json") for metric in manifest.job["metrics"]]
    same_metrics = (stored, manifest.graders) == (settings["metrics"], grader_versions(job))
    has_grades = not manifest.graders or folder.exists(GRADES)
    return same_metrics and has_grades and manifest.parts == folder.listing(DATA) and not folder.altered(manifest.files)
